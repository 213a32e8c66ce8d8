// The modules and ops that page_data.py has packed, and the figures of a row made of them.

const data = JSON.parse(byId("data").textContent);
const { strings, vectors } = data;
const columns = new Map(data.columns.map((column) => [column.key, column]));
const isText = (key) => columns.get(key).unit === "text";

// The first is the total, whose own costs are the work outside any module.
const nodes = data.nodes.map(([parent, name, type, label, ...packed], index) => ({
  index,
  parent,
  name: strings[name],
  type: strings[type],
  label: strings[label],
  packed,
  children: [],
  ops: [],
  waits: data.waits[index] ?? {},
}));
const [total] = nodes;
const modules = nodes.slice(1, nodes.length - data.regions);
const regions = nodes.slice(nodes.length - data.regions);
for (const node of nodes) {
  node.parent = nodes[node.parent];
  node.parent?.children.push(node);
  node.depth = node.parent ? node.parent.depth + 1 : -1;
}

const ops = data.ops.map(([node, kind, group, calls, costs, leastSeconds], index) => {
  const op = { index, node: nodes[node], kind: data.opKinds[kind], group, calls, costs: vectors[costs], leastSeconds };
  op.node.ops.push(op);
  return op;
});

function withAncestors(some) {
  const found = new Set();
  for (let node of some) for (; node && !found.has(node); node = node.parent) found.add(node);
  return found;
}

function withDescendants(some) {
  const found = new Set(some);
  for (const node of found) for (const child of node.children) found.add(child);
  return found;
}

// Adds up each key's values. Null means not measured, and texts that differ become "various".
function combineInto(values, keys, lists) {
  keys.forEach((key, place) => {
    let result = null;
    for (const list of lists) {
      const value = list[place];
      if (value === null) continue;
      if (result === null) result = value;
      else if (typeof value === "string") result = result === value ? value : "various";
      else result += value;
    }
    values[key] = result;
  });
}

// A module's own time beside its ops has two parts: its "waits" for other ranks, and its "code".
function measurePart({ nodes, part, name }, phases) {
  const waits = sum(nodes, (node) => sum(phases, (phase) => node.waits[phase] ?? 0));
  if (part === "waits") return { name, time: waits || null, bound: null };
  const [own, inOps] = [measure({ nodes, isOwn: true }, phases), measure({ ops: nodes.flatMap((node) => node.ops) }, phases)];
  const time = own.time - inOps.time - waits;
  return { name, time: time > 1e-5 * own.time ? time : null, bound: "host" }; // less is rounding
}

// A row stands for `ops`, or else for `nodes`: without their children if it `isOwn`.
function measure({ nodes, ops, isOwn, part, name }, phases) {
  if (part) return measurePart({ nodes, part, name }, phases);
  const values = { name };
  const own = isOwn ? 1 : 0;
  const costs = [];
  if (ops) {
    const within = ops.filter((op) => phases.includes(op.kind.phase));
    for (const op of within) costs.push(op.costs);
    values.calls = sum(within, (op) => op.calls);
  } else {
    const places = phases.map((phase) => 2 + 2 * data.phases.indexOf(phase) + own);
    for (const node of nodes) for (const place of places) costs.push(vectors[node.packed[place]]);
    combineInto(values, data.figures, nodes.map((node) => vectors[node.packed[own]]));
  }
  combineInto(values, data.costs, costs);
  values.time = values[data.clock] ?? null;
  // The time of kernels that are too short for events is a lower bound.
  values.isUnresolved = values.launch_seconds > data.mostHidden * values.time;
  const time = data.isPredicted || values.isUnresolved ? null : values.time; // only what was measured has a rate
  values.rate = time && values.flops !== null ? values.flops / time : null;
  values.byte_rate = time && values.bytes !== null ? values.bytes / time : null;
  // Each list of costs ends in the seconds that each bound accounts for.
  const split = data.bounds.map((_, place) => sum(costs, (list) => list[data.costs.length + place]));
  values.bound = data.bounds[split.indexOf(Math.max(...split))];
  return values;
}

// A pattern that begins with the blocks' numbers would not say what they are.
const labelOf = (name) => (/^[*.]+$/.test(name) ? "numbered layers" : name.startsWith("*.") ? `layers ${name}` : name);

class Row {
  #values;
  label = "";
  detail = "";
  depth = 0;
  nodes = [];

  constructor(phases, fields) {
    Object.assign(this, fields);
    this.phases = phases;
    this.label ||= this.name;
  }

  get values() {
    return (this.#values ??= measure(this, this.phases));
  }

  // The same for a row that is made anew, as for another phase.
  get key() {
    if (this.ops) return `${this.parent?.key}/${this.name} ${this.detail}`;
    return `${this.nodes[0].index}×${this.nodes.length}${this.part ?? ""}`;
  }
}

// What a link from page_links.py points at.
const rowOf = (target) => ({ ...target, nodes: target.nodes?.map((index) => nodes[index]), ops: target.ops?.map((index) => ops[index]) });

function shownValue(values, key) {
  const value = values[key] ?? "";
  if (value === "" || isText(key)) return value;
  const mark = key === "time" && values.shared_seconds ? data.sharedMark : "";
  const bound = values.isUnresolved && ["time", "device_seconds"].includes(key) ? data.atLeast : "";
  return mark + bound + (columns.get(key).unit === "seconds" ? duration(value) : key === "calls" ? calls(value) : count(value));
}
