// Pans and zooms what is on the stage. A view is a scale and the point at the middle, so it outlasts a resize.

class Stage {
  static LARGEST_FIT = 1.35;
  static LEGIBLE = 0.82; // the smallest type is then over 9 pixels
  static READING = 0.92;

  constructor(frame, world, onMove) {
    Object.assign(this, { frame, world, onMove, size: { width: 1, height: 1 }, view: { scale: 1, x: 0, y: 0 } });
    this.pointers = new Map();
    frame.addEventListener("wheel", (event) => this.onWheel(event), { passive: false });
    frame.addEventListener("pointerdown", (event) => {
      this.pointers.set(event.pointerId, { x: event.clientX, y: event.clientY });
      this.dragged = false;
    });
    addEventListener("pointermove", (event) => this.onDrag(event));
    for (const end of ["pointerup", "pointercancel"]) addEventListener(end, (event) => this.pointers.delete(event.pointerId));
    new ResizeObserver(() => this.look(this.view)).observe(frame);
  }

  // The part of the world that is in sight.
  get window() {
    const { scale, x, y } = this.view;
    const [width, height] = [this.frame.clientWidth / scale, this.frame.clientHeight / scale];
    return { x: x - width / 2, y: y - height / 2, width, height };
  }

  scaleToFit({ width, height }) {
    return Math.min(this.frame.clientWidth / width, this.frame.clientHeight / height, Stage.LARGEST_FIT);
  }

  // The middle stays over the drawing, so that it cannot be lost off the screen.
  look({ scale, x, y }) {
    this.view = { scale: clamp(scale, 0.02, 8), x: clamp(x, 0, this.size.width), y: clamp(y, 0, this.size.height) };
    this.world.setAttribute("transform", `scale(${this.view.scale}) translate(${-this.window.x} ${-this.window.y})`);
    this.onMove();
  }

  fit() {
    this.look({ scale: this.scaleToFit(this.size), x: this.size.width / 2, y: this.size.height / 2 });
  }

  // All of it if that can be read, and otherwise the part around one element.
  frameLegibly(anchor) {
    this.fit();
    if (this.view.scale >= Stage.LEGIBLE) return;
    this.look({ ...this.view, scale: Stage.READING });
    if (anchor) this.centre(anchor);
  }

  // As near to the middle as it can be with no blank margin.
  centre(drawn) {
    const [area, sight] = [this.areaOf(drawn), this.window];
    const along = (start, side) => {
      const [half, whole] = [sight[side] / 2, this.size[side]];
      return whole < sight[side] ? whole / 2 : clamp(area[start] + area[side] / 2, half, whole - half);
    };
    this.look({ scale: this.view.scale, x: along("x", "width"), y: along("y", "height") });
  }

  reveal(drawn) {
    const [area, sight] = [this.areaOf(drawn), this.window];
    const isCutOff = (start, side) => area[start] < sight[start] || area[start] + area[side] > sight[start] + sight[side];
    if (isCutOff("x", "width") || isCutOff("y", "height")) this.centre(drawn);
  }

  areaOf(drawn) {
    const { x, y, width, height } = drawn.getBBox();
    const shift = drawn.closest(".column")?.transform.baseVal.getItem(0).matrix ?? { e: 0, f: 0 };
    return { x: x + shift.e, y: y + shift.f, width, height };
  }

  pan(dx, dy) {
    const { scale, x, y } = this.view;
    this.look({ scale, x: x - dx / scale, y: y - dy / scale });
  }

  // What lies under the point `about`, in the window's pixels, stays there.
  zoom(factor, about = null) {
    const frame = this.frame.getBoundingClientRect();
    const [dx, dy] = about ? [about.x - frame.x - frame.width / 2, about.y - frame.y - frame.height / 2] : [0, 0];
    const { scale, x, y } = this.view;
    const next = clamp(scale * factor, 0.02, 8);
    this.look({ scale: next, x: x + dx / scale - dx / next, y: y + dy / scale - dy / next });
  }

  onWheel(event) {
    event.preventDefault();
    const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
    this.zoom(Math.exp(-pixels / 500), { x: event.clientX, y: event.clientY });
  }

  // One pointer pans, and two pinch.
  onDrag(event) {
    const [from, to] = [this.pointers.get(event.pointerId), { x: event.clientX, y: event.clientY }];
    const distance = (a, b) => Math.hypot(a.x - b.x, a.y - b.y);
    if (!from || (!this.dragged && distance(from, to) < 4)) return; // a click with an unsteady hand
    const other = [...this.pointers.values()].find((pointer) => pointer !== from);
    this.dragged = true;
    this.pointers.set(event.pointerId, to);
    if (other) this.zoom(distance(to, other) / distance(from, other) || 1, other);
    else this.pan(to.x - from.x, to.y - from.y);
  }
}
