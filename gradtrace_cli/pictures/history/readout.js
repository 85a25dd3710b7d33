// Shows the values under the pointer. It runs inside the SVG, alone or in a page.
(() => {
  const layer = document.getElementById("readout");
  const svg = layer.ownerSVGElement;
  const { box, edges, columns, layers } = JSON.parse(layer.dataset.values);
  const { width, height } = svg.viewBox.baseVal;

  function add(parent, kind, attributes, text = "") {
    const element = document.createElementNS(svg.namespaceURI, kind);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    element.textContent = text;
    return parent.appendChild(element);
  }

  function linesAt(x, y) {
    const step = edges[0] + ((x - box.left) / (box.right - box.left)) * (edges.at(-1) - edges[0]);
    const column = Math.max(0, edges.findIndex((edge) => edge >= step) - 1);
    if (y < box.heat) return columns[column];
    const row = Math.floor(((y - box.heat) / (box.bottom - box.heat)) * layers.length);
    const { label, cells } = layers[Math.min(row, layers.length - 1)];
    if (!cells[column]) return [label, "no gradient"];
    const names = ["step", "gradient norm", "weight norm", "update ratio"];
    return [label, ...cells[column].split(" ").map((value, at) => `${names[at]} ${value}`)];
  }

  svg.addEventListener("pointerleave", () => layer.replaceChildren());
  svg.addEventListener("pointermove", (event) => {
    layer.replaceChildren();
    const point = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    const [x, y] = [point.x / width, point.y / height];
    if (x < box.left || x > box.right || y < box.top || y > box.bottom) return;
    const ruler = { x1: point.x, x2: point.x, y1: box.top * height, y2: box.bottom * height };
    add(layer, "line", { ...ruler, stroke: "#495057", "stroke-width": 0.5 });
    const tip = add(layer, "g", { "font-family": "sans-serif", "font-size": 9, "pointer-events": "none" });
    const back = add(tip, "rect", { fill: "#212529", rx: 3 });
    linesAt(x, y).forEach((line, at) => {
      add(tip, "text", { x: 6, y: 13 + 12 * at, fill: "white", "font-weight": at ? "normal" : "bold" }, line);
    });
    const text = tip.getBBox();
    const [wide, high] = [text.x + text.width + 6, text.y + text.height + 5];
    back.setAttribute("width", wide);
    back.setAttribute("height", high);
    const left = point.x + 12 + wide > width ? point.x - 12 - wide : point.x + 12;
    tip.setAttribute("transform", `translate(${left} ${Math.min(point.y + 8, height - high)})`);
  });
})();
