// Plots gradient norms on a log scale. The pointer or the arrow keys pick a point, and the readout names it.

const PLOT = { width: 340, height: 118, left: 44, right: 332, top: 16, bottom: 90 };
const TROUBLE_ROWS = { nonfinite: { y: PLOT.top - 10, label: "NaN, inf" }, zero: { y: PLOT.bottom + 10, label: "0" } };

// Whole powers of ten, unless the norms lie so close that those would flatten them.
function logTicks(logs) {
  const [low, high] = logs.length ? [Math.min(...logs), Math.max(...logs)] : [0, 0];
  if (high - low > 0.01 && high - low < 1.5) return [low, (low + high) / 2, high];
  const last = Math.ceil(high);
  const step = Math.max(1, Math.ceil((last - low) / 4));
  const count = Math.max(1, Math.ceil((last - low) / step));
  return Array.from({ length: count + 1 }, (_, at) => last - (count - at) * step);
}

function tickLabel(log) {
  if (Number.isInteger(log) && Math.abs(log) > 2) return `1e${log}`;
  const value = Number((10 ** log).toPrecision(Number.isInteger(log) ? 1 : 3));
  return Math.abs(log) > 2.5 ? value.toExponential(1).replace("+", "") : String(value);
}

function plot({ title, points, ends, caption }, onChoose) {
  if (!points.length) return null;
  const ticks = logTicks(points.filter(({ log }) => log !== null).map(({ log }) => log));
  const last = Math.max(1, points.at(-1).x);
  const xOf = ({ x }) => PLOT.left + (x / last) * (PLOT.right - PLOT.left);
  const yOfLog = (log) => PLOT.bottom - ((log - ticks[0]) / (ticks.at(-1) - ticks[0])) * (PLOT.bottom - PLOT.top);
  const yOf = ({ log, trouble }) => (log === null ? TROUBLE_ROWS[trouble ?? "nonfinite"].y : yOfLog(log));
  const label = (x, y, anchor, text) => svgElement("text", { x, y, "text-anchor": anchor }, text);

  const steps = points.filter((point) => !point.leaf);
  const trend = steps.map((point, at) => (point.log === null ? "" : `${at && steps[at - 1].log !== null ? "L" : "M"}${xOf(point)} ${yOf(point)}`));
  const cursor = svgElement("circle", { class: "cursor", r: 0 });
  const readout = element("figcaption", { "aria-live": "polite" }, caption);
  let current = -1;

  const pick = (at) => {
    current = clamp(at, 0, points.length - 1);
    fill(cursor, { cx: xOf(points[current]), cy: yOf(points[current]), r: 5 });
    readout.replaceChildren(element("strong", {}, points[current].label));
  };
  // Height counts for little, so that sweeping along the plot visits every step.
  const pickNearest = (event) => {
    const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    const distances = points.map((point) => Math.abs(xOf(point) - x) + Math.abs(yOf(point) - y) / 20);
    pick(distances.indexOf(Math.min(...distances)));
  };
  const onKey = (event) => {
    const to = { ArrowLeft: current - 1, ArrowRight: current + 1, Home: 0, End: points.length }[event.key];
    if (to !== undefined) pick(to);
    else if (event.key === "Enter" && current >= 0) onChoose(points[current].tensor);
    else return;
    event.preventDefault();
  };
  const putDown = () => {
    fill(cursor, { r: 0 });
    readout.textContent = caption;
  };

  const svg = svgElement("svg", {
    viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, tabindex: 0, role: "application",
    "aria-label": `Gradient norm ${title}. Left and right step through the points, and Enter finds one in the graph.`,
    onpointermove: pickNearest, onpointerleave: putDown, onblur: putDown, onkeydown: onKey,
    onclick: (event) => {
      pickNearest(event);
      onChoose(points[current].tensor);
    },
  },
  ticks.flatMap((log) => [
    svgElement("line", { class: "grid", x1: PLOT.left, x2: PLOT.right, y1: yOfLog(log), y2: yOfLog(log) }),
    label(PLOT.left - 5, yOfLog(log) + 3, "end", tickLabel(log)),
  ]),
  Object.entries(TROUBLE_ROWS).map(([trouble, row]) => points.some((point) => point.trouble === trouble) && label(PLOT.left - 5, row.y + 3, "end", row.label)),
  label(PLOT.left, PLOT.height - 4, "start", ends[0]),
  label(PLOT.right, PLOT.height - 4, "end", ends[1]),
  svgElement("path", { class: "trend", d: trend.join("") }),
  points.map((point) => svgElement("circle", {
    class: `point ${point.trouble ?? (point.leaf ? "leaf" : "step")}`, cx: xOf(point), cy: yOf(point),
    r: point.leaf || points.length < 60 ? 2.3 : 1.2,
  })),
  cursor);
  return element("figure", { class: "plot" }, element("h3", {}, `Gradient norm ${title}`), svg, readout);
}
