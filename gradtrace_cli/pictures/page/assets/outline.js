// The tree of modules. Each has a bar for what the boxes are coloured by.

class Outline {
  constructor(onChoose) {
    this.onChoose = onChoose;
    this.children = groupBy(modules.values(), ({ path }) => [Outline.holderOf(path)]);
    this.rows = new Map(); // by path, made when their holder is first expanded
    this.caption = element("p", { class: "faint" });
    this.tree = element("div", { role: "tree", "aria-label": "Modules", onkeydown: (event) => this.onKey(event) });
    roving(this.tree, () => [...this.tree.querySelectorAll("[role=treeitem]")].filter((row) => row.offsetParent));
  }

  static holderOf(path) {
    let holder = parentPath(path);
    while (holder && !modules.has(holder)) holder = parentPath(holder);
    return holder;
  }

  start(colouring) {
    this.colouring = colouring;
    this.tree.append(...this.branches("", 0));
    const tops = this.children.get("") ?? [];
    if (tops.length <= 3) for (const { path } of tops) this.expand(path, true);
    this.tree.querySelector("[role=treeitem]")?.setAttribute("tabindex", 0);
  }

  branches(holder, depth) {
    return (this.children.get(holder) ?? []).flatMap((module) => {
      const { path, kind } = module;
      const toggle = (event) => {
        event.stopPropagation();
        this.expand(path, row.getAttribute("aria-expanded") === "false");
      };
      const row = element("div",
        {
          role: "treeitem", tabindex: -1, "aria-level": depth + 1, "aria-expanded": this.children.has(path) && "false",
          "data-path": path, style: `--depth:${depth}`, title: `${path} (${kind})`, onclick: () => this.onChoose(module),
        },
        element("span", { class: "twisty", onclick: toggle }),
        element("span", { class: "name" }, path.slice(holder ? holder.length + 1 : 0), " ", element("span", { class: "faint" }, kind)),
        svgElement("svg", { width: 42, height: 10 }),
        element("span", { class: "amount" }));
      this.rows.set(path, row);
      this.tint(path);
      return [row, element("div", { role: "group", hidden: "" })];
    });
  }

  expand(path, isOpen) {
    const row = this.rows.get(path);
    if (!this.children.has(path)) return;
    const group = row.nextElementSibling;
    if (!group.children.length) group.append(...this.branches(path, Number(row.getAttribute("aria-level"))));
    row.setAttribute("aria-expanded", isOpen);
    group.hidden = !isOpen;
  }

  tint(path) {
    const { trouble } = modules.get(path);
    const tint = drawnTint(modules.get(path), this.colouring);
    const [, , bar, amount] = this.rows.get(path).children;
    bar.replaceChildren(...(tint ? tintBar(tint, this.colouring, { x: 1, y: 1, width: 40, height: 8 }) : []));
    amount.textContent = tint?.text ?? trouble?.text ?? "";
    amount.style.color = trouble ? `var(--${trouble.ink})` : "";
  }

  // Opens the way to the module that the graph shows.
  update(path, colouring) {
    this.colouring = colouring;
    this.caption.textContent = colouring.caption;
    const holders = [];
    for (let holder = modules.has(path) && Outline.holderOf(path); holder; holder = Outline.holderOf(holder)) holders.unshift(holder);
    for (const holder of holders) this.expand(holder, true);
    for (const [rowPath, row] of this.rows) {
      this.tint(rowPath);
      row.setAttribute("aria-selected", rowPath === path);
    }
    this.rows.get(path)?.scrollIntoView({ block: "nearest" });
  }

  focus() {
    (this.tree.querySelector("[aria-selected=true]") ?? this.tree.querySelector("[role=treeitem]")).focus();
  }

  onKey(event) {
    const { path } = event.target.dataset;
    const isOpen = event.target.getAttribute("aria-expanded") === "true";
    if (event.key === "ArrowRight") {
      this.expand(path, true);
      event.target.nextElementSibling.firstChild?.focus();
    } else if (event.key === "ArrowLeft" && isOpen) {
      this.expand(path, false);
    } else if (event.key === "ArrowLeft") {
      this.rows.get(Outline.holderOf(path))?.focus();
    }
  }
}
