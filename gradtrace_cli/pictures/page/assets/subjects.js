// A subject is something that lights up a part of the graph: a tensor, a module, a table's row or a search.
// It has a `kind` and a `name` for the address, what the details show, and the `tensors` and `edges` that it lights.
// A finding also lights the boxes that bear its badge.

function tensorSubject(tensor) {
  const names = [tensor.name.replace(" (output)", ""), ...tensor.aliases];
  const isNews = (alias) => alias !== names[0] && !(alias.endsWith("#1") && names.includes(alias.slice(0, -"#1".length)));
  const rows = [
    ["kind", tensor.id ? `${tensor.op} (${tensor.id})` : tensor.op],
    ["module", tensor.module],
    ["also called", tensor.aliases.filter(isNews).join(", ")],
    ["shape", tensor.shape],
    ["gradient", tensor.gradient],
  ];
  return {
    kind: "tensor", name: tensor.name, title: tensor.name, result: tensor.tensor, tensors: runsOf([tensor.tensor]),
    details: [...rows.filter(([, value]) => value), ...tensor.site.details],
  };
}

const tensorEntry = ({ name, gradient, tensor }) => [name, gradient, tensor];

function moduleSubject(module) {
  return {
    kind: "module", name: module.path, title: module.path, tensors: module.tensors, tints: module.tints,
    details: [["class", module.kind]],
    lists: module.parameters.length ? [{ title: "parameters", tensors: module.parameters, count: module.parameters.length }] : [],
  };
}

const rowSubject = (kind, row) => ({ ...row, kind });

function setSubject({ name, title, members }) {
  const entries = members.map((member) => (member.path ? [member.path, member.kind, member] : tensorEntry(member)));
  return {
    kind: "all", name, title, stays: true, details: [],
    tensors: runsOf(members.flatMap((member) => (member.path ? numbersIn(member.tensors) : [member.tensor]))),
    lists: [{ title: "matches", entries, count: entries.length }],
  };
}

// The inverse of `${subject.kind}:${subject.name}`. Gives null for what this page does not hold.
function findSubject(text) {
  const [, kind, name] = /^([^:]*):(.*)$/s.exec(text) ?? [];
  const made = (found, make) => (found ? make(found) : null);
  if (kind === "tensor") return made([...tensors.values()].find((tensor) => tensor.name === name), tensorSubject);
  if (kind === "module") return made(modules.get(name), moduleSubject);
  if (kind === "all") return made(findSet(name), setSubject);
  const rows = Object.hasOwn(data.tables, kind) ? data.tables[kind].rows : [];
  return made(rows.find((row) => row.name === name), (row) => rowSubject(kind, row));
}

const isSameSubject = (a, b) => a?.kind === b?.kind && a?.name === b?.name;

const isMarked = (item, subject) => item.findings?.includes(subject.badge?.number);

function litItems(drawing, subject) {
  const isLit = (item) => countInBoth(item.tensors, subject.tensors) || countInBoth(item.edges, subject.edges) || isMarked(item, subject);
  return subject ? drawing.items.filter(isLit) : [];
}

// Higher is better: more of the subject's edges apart, then more of it in sight, then boxes that hold little else.
function clarity(drawing, subject) {
  const boxes = drawing.boxes.filter((box) => !box.outside && countInBoth(box.tensors, subject.tensors));
  const lines = drawing.links.filter((link) => countInBoth(link.edges, subject.edges)).length;
  if (boxes.some((box) => box.result !== undefined && box.result === subject.result)) return 2;
  const held = boxes.reduce((count, box) => count + countInBoth(box.tensors, subject.tensors), 0);
  const purity = held / boxes.reduce((count, box) => count + countIn(box.tensors), 0) || 0;
  return 2 * lines + Math.min(1, held / countIn(subject.tensors)) + purity / 2;
}

// The drawing that shows a subject best. The one that is open wins a tie.
function bestDrawing(subject, open) {
  const fallback = litItems(open, subject).length ? open : wholeGraph;
  if (subject.stays) return fallback;
  let best = { drawing: fallback, score: clarity(fallback, subject) };
  for (const drawing of data.drawings) {
    const score = clarity(drawing, subject);
    if (score > best.score) best = { drawing, score };
  }
  return best.drawing;
}
