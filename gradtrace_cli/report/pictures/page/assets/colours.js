// Colours the boxes by one measure, and says under the drawing what the colours and the percentages mean.
// A tint has a `text`, and either an `amount` from 0 to 1, or `parts`: one signed share for each swatch.

const swatchColour = (number) => `var(--swatch-${number})`;

// Each part's size as a fraction of them all. A negative part is drawn hollow.
function segmentsOf(parts) {
  const whole = parts.reduce((sum, part) => sum + Math.abs(part), 0) || 1;
  let start = 0;
  return parts.map((part, swatch) => {
    const size = Math.abs(part) / whole;
    start += size;
    return { start: start - size, size, colour: swatchColour(swatch), isNegative: part < 0 };
  }).filter(({ size }) => size > 0.005);
}

function tintBar(tint, colouring, { x, y, width, height }) {
  const segments = tint.parts ? segmentsOf(tint.parts) : [{ start: 0, size: tint.amount, colour: `var(--${colouring.ink})` }];
  return segments.map(({ start, size, colour, isNegative }) => svgElement("rect", {
    class: "segment", x: x + start * width, y, width: size * width, height,
    style: `stroke:${colour};fill:${isNegative ? "var(--paper)" : colour}`,
  }));
}

function washOf(tint, colouring) {
  const largest = tint.parts && segmentsOf(tint.parts).sort((a, b) => b.size - a.size)[0];
  const [colour, strength] = largest ? [largest.colour, 0.7 * largest.size] : [`var(--${colouring.ink})`, Math.sqrt(tint.amount ?? 0)];
  return `color-mix(in srgb, ${colour} ${Math.round(36 * strength)}%, var(--operation))`;
}

// Only a large amount gets a solid badge, so that the eye goes there first.
function badge({ text, amount }, colouring, x, y) {
  const width = 6.2 * text.length + 8;
  return svgElement("g", { class: amount >= 0.1 ? "badge large" : "badge", style: `--badge:var(--${colouring.ink})` },
    svgElement("rect", { x, y: y - 11, width, height: 14, rx: 7 }),
    svgElement("text", { x: x + width / 2, y }, text));
}

function paintTints(graph, colouring) {
  for (const old of graph.stage.world.querySelectorAll(".tint")) old.remove();
  for (const [box, { x, y, width, height }] of graph.outlines) {
    const [drawn] = graph.drawnFor(box);
    const tint = box.tints?.[colouring.name];
    const wash = tint ? washOf(tint, colouring) : "var(--operation)";
    // An alarm keeps its own colour, whatever the boxes are coloured by.
    drawn.querySelector(".shape").style.fill = colouring.washes && !box.alarm ? wash : "";
    if (!tint) continue;
    const bar = tint.parts ? tintBar(tint, colouring, { x: x + 6, y: y + height - 2, width: width - 12, height: 5 }) : [];
    drawn.append(svgElement("g", { class: "tint" }, bar, badge(tint, colouring, x - 12, y)));
  }
}

function showKey(colouring) {
  const swatches = (colouring.swatches ?? []).map((name, number) =>
    element("span", { class: "swatch", style: `--swatch:${swatchColour(number)}` }, name));
  byId("key").replaceChildren(...swatches, colouring.key);
  for (const button of byId("colourings").children) button.setAttribute("aria-pressed", button.name === colouring.name);
}
