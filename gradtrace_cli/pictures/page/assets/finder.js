// The search box and its list of results. The focus stays in the box while the arrows move through the list.

class Finder {
  static MOST_SHOWN = 60;

  constructor(onChoose, onLeave) {
    Object.assign(this, { input: byId("search"), list: byId("results"), onChoose, onLeave, found: [] });
    for (const kind of ["input", "focus"]) this.input.addEventListener(kind, () => this.update());
    this.input.addEventListener("blur", () => this.setOpen(false));
    this.input.addEventListener("keydown", (event) => this.onKey(event));
    this.list.addEventListener("mousedown", (event) => event.preventDefault()); // or the box would blur before the click
  }

  setOpen(isOpen) {
    this.list.hidden = !isOpen;
    this.input.setAttribute("aria-expanded", isOpen);
  }

  update() {
    const all = search(this.input.value);
    this.found = all.slice(0, Finder.MOST_SHOWN);
    // A tensor that was found by another of its names says which.
    const typed = this.input.value.trim().toLowerCase();
    const aliasOf = ({ label, tensor }) => !label.toLowerCase().includes(typed) && tensor?.aliases.find((alias) => alias.toLowerCase().includes(typed));
    const noteOf = (result) => [aliasOf(result), result.note].filter(Boolean).join(" · ");
    const options = this.found.map((result, at) =>
      element("div", { id: `result-${at}`, role: "option", onclick: () => this.choose(result) },
        element("span", {}, breakable(result.label)), element("span", { class: "faint" }, noteOf(result))));
    this.list.replaceChildren();
    fill(this.list, {}, [
      options,
      faint(!all.length && "Nothing in this page has that name."),
      faint(all.length > options.length && `${(all.length - options.length).toLocaleString("en")} more. Type more of the name.`),
      faint(data.index.leftOut && `To keep the page small, ${counted(data.index.leftOut, "tensor")} cannot be searched for.`),
    ]);
    this.setOpen(this.input.value.trim() !== "");
    this.point(0);
  }

  point(at) {
    this.at = clamp(at, 0, this.found.length - 1);
    this.list.querySelectorAll("[role=option]").forEach((option, number) => option.setAttribute("aria-selected", number === this.at));
    this.input.setAttribute("aria-activedescendant", `result-${this.at}`);
    byId(`result-${this.at}`)?.scrollIntoView({ block: "nearest" });
  }

  choose(result) {
    if (!result) return;
    this.onLeave();
    this.onChoose(result);
  }

  onKey(event) {
    const action = {
      ArrowDown: () => this.point(this.at + 1),
      ArrowUp: () => this.point(this.at - 1),
      Enter: () => this.choose(this.found[this.at]),
      Escape: this.onLeave,
    }[event.key];
    event.stopPropagation(); // here the page's own keys are only letters
    if (!action || event.isComposing) return;
    event.preventDefault();
    action();
  }
}
