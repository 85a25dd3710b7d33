// A small map of the drawing, shown while some of it is out of sight. Click or drag in it to move.

class Minimap {
  static LARGEST_SIDE = 150;

  constructor(svg, stage) {
    Object.assign(this, { svg, stage, sight: svgElement("rect", { class: "sight" }) });
    const moveTo = (event) => {
      const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
      stage.look({ scale: stage.view.scale, x, y });
    };
    svg.addEventListener("pointerdown", (event) => {
      svg.setPointerCapture(event.pointerId);
      moveTo(event);
    });
    svg.addEventListener("pointermove", (event) => svg.hasPointerCapture(event.pointerId) && moveTo(event));
  }

  draw(boxes) {
    const { width, height } = this.stage.size;
    const scale = Minimap.LARGEST_SIDE / Math.max(width, height);
    fill(this.svg, { viewBox: `0 0 ${width} ${height}`, width: Math.max(30, width * scale), height: Math.max(30, height * scale) });
    this.svg.replaceChildren(...boxes.map((drawn) => svgElement("rect", this.stage.areaOf(drawn))), this.sight);
  }

  update() {
    const [sight, { width, height }] = [this.stage.window, this.stage.size];
    const hidden = Math.max(sight.x, sight.y, width - sight.x - sight.width, height - sight.y - sight.height);
    fill(this.sight, sight);
    this.svg.classList.toggle("needed", hidden > Columns.MARGIN);
  }
}
