// What gradtrace wrote into the page. Names are only looked up in Maps, where "__proto__" is a name like any other.

const data = JSON.parse(byId("data").textContent);

const tensors = new Map(data.index.rows.map((row) => {
  const tensor = Object.fromEntries(data.index.columns.map((column, at) => [column, row[at]]));
  return [tensor.tensor, { ...tensor, site: data.index.sites[tensor.site] }];
}));

const modules = new Map(data.outline.map((row) => [row.path, row]));

const drawingsByName = new Map(data.drawings.map((drawing) => [drawing.name, drawing]));

for (const drawing of data.drawings) {
  drawing.parent = data.drawings[drawing.parent] ?? null;
  drawing.items = Object.entries(drawing.items).map(([id, item]) => Object.assign(item, { id }));
  const byItemId = new Map(drawing.items.map((item) => [item.id, item]));
  for (const item of [drawing, ...drawing.items]) {
    item.details = item.details.map((row) => data.rows[row]);
    item.opens = data.drawings[item.opens] ?? null;
    item.ends &&= item.ends.map((id) => byItemId.get(id));
  }
  drawing.boxes = drawing.items.filter((item) => item.id.startsWith("b"));
  drawing.frames = drawing.items.filter((item) => item.id.startsWith("f"));
  drawing.links = drawing.items.filter((item) => item.ends);
}

const wholeGraph = data.drawings[0];

// A set of tensors or of edges is a sorted list of runs, each a first and a last number.

function runsOf(numbers) {
  const runs = [];
  for (const number of [...new Set(numbers)].sort((a, b) => a - b)) {
    if (runs.at(-1)?.[1] === number - 1) runs.at(-1)[1] = number;
    else runs.push([number, number]);
  }
  return runs;
}

const numbersIn = (runs) => runs.flatMap(([low, high]) => Array.from({ length: high - low + 1 }, (_, at) => low + at));

const countIn = (runs) => runs.reduce((count, [low, high]) => count + high - low + 1, 0);

function countInBoth(these = [], those = []) {
  let count = 0;
  for (let i = 0, j = 0; i < these.length && j < those.length;) {
    count += Math.max(0, Math.min(these[i][1], those[j][1]) - Math.max(these[i][0], those[j][0]) + 1);
    if (these[i][1] < those[j][1]) i += 1;
    else j += 1;
  }
  return count;
}

const parentPath = (path) => path.slice(0, Math.max(0, path.lastIndexOf(".")));
