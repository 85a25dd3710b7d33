// The page of a history. Its state is the `place` of the cursor, the `measure` that the heat map shows and the open
// `tab`, and the address holds all three: #step=170&layer=head&map=update&tab=Notes
// The pointer moves the cursor only while it is over the chart. A click or a key leaves it there.

const data = JSON.parse(byId("data").textContent);
const { edges, layers, measures } = data.readout;
const LAST_COLUMN = edges.length - 2;
const LONG_STRIDE = 10;

const parsedSvg = (text) => document.importNode(new DOMParser().parseFromString(text, "image/svg+xml").documentElement, true);

// It may wrap between words, and not after the dashes of a flag.
const command = (line) => element("code", {}, line.trim().split(/( )/).map((word) => (word === " " ? word : element("span", {}, word))));

class HistoryPage {
  constructor() {
    this.buildHeader();
    this.buildLists();
    const chart = byId("chart");
    chart.addEventListener("pointermove", (event) => this.showValues(this.cursor.placeUnder(event) ?? this.state.place));
    chart.addEventListener("pointerleave", () => this.showValues(this.state.place));
    chart.addEventListener("click", (event) => this.go({ place: this.cursor.placeUnder(event) }));
    addEventListener("keydown", (event) => this.onKey(event));
    addEventListener("hashchange", () => this.go(stateInAddress()));
    this.go(stateInAddress());
    chart.focus({ focusVisible: false });
  }

  buildHeader() {
    byId("heading").textContent = byId("heading").title = data.title;
    byId("outcome").textContent = data.outcome;
    byId("outcome").classList.toggle("alarm", Boolean(data.crash) || data.alerts.some(({ ignored }) => !ignored));
    fill(byId("crash"), { hidden: !data.crash && "" }, [data.crash]);
    byId("measures").append(...Object.entries(measures).map(([measure, name]) =>
      element("button", { name: measure, title: `Map each layer's ${name} (c)`, onclick: () => this.go({ measure }) }, name)));
    if (data.legend) byId("legend").append(parsedSvg(data.legend));
    byId("theme").addEventListener("click", switchTheme);
    byId("help").addEventListener("click", () => byId("keys").showModal());
  }

  buildLists() {
    const alerts = data.alerts.map((alert, at) => element("section", { class: "event" },
      element("button", { class: "finding", onclick: () => this.goToAlert(at) },
        element("span", { class: "number", style: `background:var(--${alert.ignored ? "faint" : "alarm"})` }, String(at + 1)),
        element("strong", {}, breakable(alert.title)), alert.ignored && " (ignored)"),
      element("p", {}, prose(alert.message)),
      // Commands are on lines of their own.
      alert.fix.split("\n").map((line) => element("p", { class: "faint" }, /^\s|^gradtrace /.test(line) ? command(line) : prose(line)))));
    const letPass = data.letPass.map(({ title, message, column }) => element("section", { class: "event" },
      element("button", { class: "finding", onclick: () => this.go({ place: { column, row: null } }) }, breakable(title)),
      faint(message)));
    const none = faint(data.crash ? "No alert was raised before the crash." : "No alert was raised.");
    buildTabs({
      Alerts: { count: alerts.length, contents: alerts.length ? alerts : [none] },
      ...(letPass.length && { "Not alerts": { count: letPass.length, contents: letPass } }),
      ...(data.remarks.length && { Notes: { count: data.remarks.length, contents: data.remarks.map((remark) => element("p", { class: "remark" }, prose(remark))) } }),
    }, (tab) => this.go({ tab }));
  }

  go(changes) {
    const [before, state] = [this.state, { ...this.state, ...changes }];
    this.state = state;
    if (state.measure !== before?.measure) this.showDrawing(state.measure);
    showTab(state.tab);
    const mark = this.showValues(state.place);
    if ("place" in changes) mark?.scrollIntoView({ block: "nearest", inline: "nearest" });
    try {
      history.replaceState(null, "", location.href.split("#")[0] + addressOf(state));
    } catch {
      // A sandboxed frame has no history, and a browser limits how often it may change. The page works without.
    }
  }

  // To the layer that moved first, at the step when it did, in the map that shows that best.
  goToAlert(at) {
    const { first, column, measure } = data.alerts[at];
    this.alertAt = at;
    this.go({ place: first ?? { column, row: null }, measure, tab: "Alerts" });
    byId("panels").firstChild.children[at].scrollIntoView({ block: "nearest" });
  }

  stepThroughAlerts(step) {
    const count = data.alerts.length;
    if (count) this.goToAlert(((this.alertAt ?? (step > 0 ? -1 : 0)) + step + count) % count);
  }

  // Above the first row of the map are the curves.
  move(across, down) {
    const { column, row } = this.state.place ?? { column: across > 0 ? -1 : 0, row: null };
    const next = clamp((row ?? -1) + down, -1, layers.length - 1);
    this.go({ place: { column: clamp(column + across, 0, LAST_COLUMN), row: next < 0 ? null : next } });
  }

  showDrawing(measure) {
    const { svg, box } = data.drawings[measure];
    byId("chart").replaceChildren(parsedSvg(svg));
    this.cursor = new Cursor(byId("chart").firstChild, box, data.readout);
    for (const button of byId("measures").children) button.setAttribute("aria-pressed", button.name === measure);
  }

  showValues(place) {
    const section = ([title, values]) => element("section", {}, element("h3", {}, element("span", {}, breakable(title))),
      element("dl", {}, values.flatMap(([name, value]) => [element("dt", {}, breakable(name)), element("dd", {}, value)])));
    const hint = () => [faint("Point at the chart to read its values, or use the arrow keys. Click an alert to see what moved first.")];
    byId("details").replaceChildren(...(place ? this.cursor.read(place).map(section) : hint()));
    return this.cursor.draw(place);
  }

  onKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey || byId("keys").open) return;
    const stride = event.shiftKey ? LONG_STRIDE : 1;
    const onChart = {
      ArrowLeft: () => this.move(-stride, 0),
      ArrowRight: () => this.move(stride, 0),
      ArrowUp: () => this.move(0, -stride),
      ArrowDown: () => this.move(0, stride),
      Home: () => this.move(-Infinity, 0),
      End: () => this.move(Infinity, 0),
    };
    const anywhere = {
      n: () => this.stepThroughAlerts(1),
      p: () => this.stepThroughAlerts(-1),
      c: () => this.go({ measure: Object.keys(measures).find((measure) => measure !== this.state.measure) }),
      g: () => byId("chart").focus(),
      t: switchTheme,
      "?": () => byId("keys").showModal(),
      Escape: () => this.go({ place: null }),
    };
    const isOnTab = event.target.getAttribute("role") === "tab";
    const action = anywhere[event.key] ?? (!isOnTab && onChart[event.key]);
    if (!action) return;
    event.preventDefault();
    action();
  }
}

function addressOf({ place, measure, tab }) {
  const parts = {
    step: place && Math.ceil(edges[place.column]),
    layer: layers[place?.row]?.label,
    map: measure !== data.measure && measure,
    tab: tab !== tabNames()[0] && tab,
  };
  const text = new URLSearchParams(Object.entries(parts).filter(([, value]) => value)).toString();
  return text && `#${text}`;
}

// Whatever this page does not hold is dropped.
function stateInAddress() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const column = Math.min(LAST_COLUMN, edges.findLastIndex((edge) => edge <= Number(parameters.get("step"))));
  const row = layers.findIndex(({ label }) => label === parameters.get("layer"));
  return {
    place: column < 0 ? null : { column, row: row < 0 ? null : row },
    measure: Object.keys(measures).find((measure) => measure === parameters.get("map")) ?? data.measure,
    tab: tabNames().find((name) => name === parameters.get("tab")) ?? tabNames()[0],
  };
}

startTheme();
const page = new HistoryPage();
