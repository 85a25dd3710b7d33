// The details of what was last clicked, or else of the drawing that is open.

const ENTRIES_AT_FIRST = 4;

function factList(rows) {
  return element("dl", {}, rows.flatMap(([key, value]) => [
    key ? element("dt", {}, key) : null,
    element("dd", { class: { source: "source", "": "message" }[key] }, key === "source" ? value : breakable(value)),
  ]));
}

// An entry is a text, a note, and what a click on it goes to.
function entryList({ title, count, ...given }, onFollow) {
  const entries = given.entries ?? given.tensors.filter((number) => tensors.has(number)).map((number) => tensorEntry(tensors.get(number)));
  const line = ([text, note, target]) => {
    const cells = [element("span", {}, breakable(text)), element("span", { class: "faint" }, note)];
    const leadsOn = typeof target === "number" ? tensors.has(target) : Boolean(target);
    return element("li", {}, leadsOn ? element("button", { onclick: () => onFollow(target) }, cells) : element("div", {}, cells));
  };
  const atFirst = entries.length > ENTRIES_AT_FIRST + 1 ? ENTRIES_AT_FIRST : entries.length;
  const list = element("ul", { class: "entries" }, entries.slice(0, atFirst).map(line));
  const toggle = (event) => {
    const expands = list.children.length === atFirst;
    list.replaceChildren(...entries.slice(0, expands ? undefined : atFirst).map(line));
    fill(event.target, { "aria-expanded": String(expands) }).textContent = expands ? "Show fewer" : showAll;
  };
  const showAll = `Show ${count > entries.length ? "the first" : "all"} ${entries.length.toLocaleString("en")}`;
  return element("section", {},
    element("h3", {}, `${title} (${count.toLocaleString("en")})`,
      atFirst < entries.length && element("button", { class: "link", "aria-expanded": "false", onclick: toggle }, showAll)),
    list);
}

// The lines of a box, so that they can be read and reached without hunting for them in the drawing.
function linesOf(drawing, box) {
  return [["gradient comes from", 0, 1], ["gradient goes on to", 1, 0]].map(([title, near, far]) => {
    const entries = drawing.links.filter(({ ends }) => ends[near] === box).map((link) => [link.ends[far].title, link.label, link]);
    return { title, entries, count: entries.length };
  }).filter(({ count }) => count);
}

// A box has no share of parameters that are also used elsewhere, so it gives that of its whole module.
function tintDetails({ name, tints = {}, opens }) {
  const ofModule = opens !== undefined && !tints.share && modules.get(name.split("#")[0])?.tints.share;
  const borrowed = ofModule ? ofModule.details.map(([key, value]) => [`${key}, all uses`, value]) : [];
  return [...borrowed, ...Object.values(tints).flatMap((tint) => tint.details)];
}

function aboutTheGraph() {
  const sample = ([text, ink, background, meaning]) => [
    element("dt", { style: `color:var(--${ink});background:${background ? `var(--${background})` : "none"}` }, text),
    element("dd", {}, meaning),
  ];
  return [
    faint("Click a box or a line for its details. Double-click a box marked + to open it."),
    element("dl", { id: "legend" }, data.legend.flatMap(sample)),
  ];
}

function showDetails({ drawing, selected, lit }, { onOpen, onFollow }) {
  const shown = selected ?? lit ?? drawing;
  const tintRows = tintDetails(shown);
  const [first, ...rest] = shown.details;
  const lists = [...(shown.lists ?? []), ...(selected ? linesOf(drawing, selected) : [])];
  const opens = shown !== drawing && shown.opens;
  const panel = byId("details");
  panel.replaceChildren();
  fill(panel, {}, [
    element("h2", {}, element("span", {}, breakable(shown.title)), opens && element("button", { onclick: () => onOpen(shown) }, "Open")),
    factList(first ? [first, ...tintRows, ...rest] : tintRows),
    faint(shown.folded && !shown.opens && "Its inside is not in this page. --focus draws it."),
    faint(shown === lit && !litItems(drawing, lit).length && "It has no box in this drawing."),
    shown.steps && plot({ ...shown.steps, title: "at the result of each" }, onFollow),
    lists.map((list) => entryList(list, onFollow)),
    shown === wholeGraph && aboutTheGraph(),
  ]);
  panel.scrollTop = 0;
}
