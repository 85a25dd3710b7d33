// Puts one drawing on the stage, and marks what is selected and what is lit.
// The stage itself keeps the keyboard's focus, so that no change of drawing can drop it.

class Graph {
  static COMFORTABLE = 0.96; // at this scale, one more column is not worth the cut
  static WORTH_A_COLUMN = 1.12;

  constructor({ onSelect, onOpen, onMove }) {
    const frame = byId("stage");
    this.stage = new Stage(frame, byId("world"), () => {
      this.minimap.update();
      onMove();
    });
    this.minimap = new Minimap(byId("minimap"), this.stage);
    const itemAt = (event) => this.drawing.items.find(({ id }) => id === event.target.closest(".item")?.dataset.item);
    // The browser counts the clicks. After the first, the element under the pointer may be another one.
    frame.addEventListener("click", (event) => {
      if (this.stage.dragged) return;
      if (event.detail > 1) {
        if (this.clicked?.opens) onOpen(this.clicked);
        this.clicked = null;
      } else if (event.target.closest(".opener")) {
        this.clicked = null;
        onOpen(itemAt(event));
      } else {
        this.clicked = itemAt(event) ?? null;
        onSelect(this.clicked);
      }
    });
  }

  get view() {
    return { ...this.stage.view, columns: this.count };
  }

  // `anchor` is the item to keep in sight if the drawing is too large to read whole.
  show(drawing, { view, anchor, wraps }) {
    const svg = new DOMParser().parseFromString(drawing.svg, "image/svg+xml");
    const parts = [...svg.querySelectorAll(".graph > g")].map((part) => document.importNode(part, true));
    this.stage.world.replaceChildren(...parts);
    this.drawing = drawing;
    for (const item of drawing.items) this.prepare(item);
    this.columns = new Columns(parts);
    this.arrange(view ? Math.min(view.columns, this.columns.most) : this.bestCount(wraps));
    if (view) this.stage.look(view);
    else this.stage.frameLegibly(this.drawnFor(anchor ?? drawing.boxes.findLast((box) => box.root) ?? drawing.boxes[0])[0]);
  }

  prepare(item) {
    const drawn = this.stage.world.querySelector(`#${item.id}`);
    if (!drawn) return; // a frame whose boxes are all hidden
    drawn.removeAttribute("id");
    drawn.classList.add("item");
    drawn.classList.toggle("junction", Boolean(item.junction));
    fill(drawn, { "data-item": item.id, role: "button", "aria-label": item.title });
  }

  bestCount(wraps) {
    let best = { count: 1, scale: this.stage.scaleToFit(this.columns.plan(1)) };
    for (let count = 2; wraps && count <= this.columns.most && best.scale < Graph.COMFORTABLE; count += 1) {
      const scale = this.stage.scaleToFit(this.columns.plan(count));
      if (scale > best.scale * Graph.WORTH_A_COLUMN) best = { count, scale };
    }
    return best.count;
  }

  arrange(count) {
    const plan = this.columns.plan(count);
    this.count = count;
    this.stage.size = { width: plan.width, height: plan.height };
    this.stage.world.replaceChildren(...Columns.draw(plan));
    this.drawn = new Map(this.drawing.items.map((item) => [item.id, []]));
    for (const drawn of this.stage.world.querySelectorAll(".item")) this.drawn.get(drawn.dataset.item).push(drawn);
    const boxes = this.drawing.boxes.map((box) => [box, this.drawnFor(box)[0]]);
    this.minimap.draw(boxes.map(([, drawn]) => drawn));
    this.outlines = new Map(boxes.map(([box, drawn]) => [box, drawn.getBBox()]));
    for (const [box, drawn] of boxes) this.decorateBox(box, drawn);
    for (const drawn of this.drawing.links.flatMap((link) => this.drawnFor(link))) {
      drawn.prepend(svgElement("path", { class: "halo", d: drawn.querySelector("path")?.getAttribute("d") }));
    }
  }

  decorateBox(box, drawn) {
    const { x, y, width, height } = this.outlines.get(box);
    drawn.id = box.id;
    drawn.querySelector("path, polygon").classList.add("shape");
    drawn.append(svgElement("rect", { class: "ring", x: x - 4, y: y - 4, width: width + 8, height: height + 8, rx: 9 }));
    if (!box.opens || !box.folded) return;
    drawn.append(svgElement("g", { class: "opener", transform: `translate(${x + width - 1} ${y + 1})` },
      svgElement("circle", { r: 7 }), svgElement("path", { d: "M-3.5 0h7M0-3.5v7" })));
  }

  // Several elements, if it is cut into columns.
  drawnFor(item) {
    return this.drawn.get(item?.id) ?? [];
  }

  mark(selected, lit, { dimsTheRest }) {
    for (const item of this.drawing.items) {
      for (const drawn of this.drawnFor(item)) {
        drawn.classList.toggle("selected", item === selected);
        drawn.classList.toggle("lit", lit.includes(item));
      }
    }
    this.stage.frame.classList.toggle("dimmed", dimsTheRest && lit.length > 0);
    this.stage.frame.setAttribute("aria-activedescendant", this.outlines.has(selected) ? selected.id : "");
  }

  reveal(item) {
    const [drawn] = this.drawnFor(item?.ends?.[0] ?? item);
    if (drawn) this.stage.reveal(drawn);
  }

  fit(wraps) {
    this.arrange(this.bestCount(wraps));
    this.stage.fit();
  }
}
