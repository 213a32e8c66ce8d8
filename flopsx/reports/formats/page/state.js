// The controls and the one selection. Everything is drawn from these two.

const view = { ...data.start };
let selection = null;
let pickedFrom; // what had the focus when the selection was made
const listeners = { view: [], selection: [], step: [] };

const chosenPhases = () => data.phaseChoices[view.phase];
const wholeRow = (phases = chosenPhases()) => new Row(phases, { name: "all", nodes: [total], depth: -1 });

// Each control has the id of its field in the view.
const CONTROLS = {
  by: {},
  phase: {},
  size: {},
  order: {},
  search: { event: "input" },
  all: { property: "checked" },
  depth: { read: (text) => (text === "" ? null : Number(text)) },
};

function showControls() {
  for (const [id, { property = "value" }] of Object.entries(CONTROLS)) {
    if (byId(id)[property] !== (view[id] ?? "")) byId(id)[property] = view[id] ?? "";
  }
}

const isOfOps = (by) => ["op", "shape"].includes(by);
const appliesTo = (by, key) => !isOfOps(by) || columns.get(key).perPhase || ["name", "calls"].includes(key);

function changeView(changes) {
  const { by, sort } = { ...view, ...changes };
  if (sort && !appliesTo(by, sort)) changes = { ...changes, sort: null, reversed: false };
  const changed = new Set(Object.keys(changes).filter((key) => view[key] !== changes[key]));
  if (!changed.size) return;
  Object.assign(view, changes);
  showControls();
  for (const listener of listeners.view) listener(changed);
}

class Selection {
  constructor({ name, detail = "", nodes = [], ops, isOwn, part, isStep }) {
    this.row = { name, detail, nodes, ops, isOwn, part, isStep };
    this.ops = ops && new Set(ops);
    this.nodes = new Set(ops ? ops.map((op) => op.node) : nodes);
    this.scope = ops || isOwn ? this.nodes : withDescendants(nodes);
    this.path = withAncestors(this.nodes);
  }

  // All of the row is what was picked.
  is(row) {
    if (this.ops) return Boolean(row.ops?.every((op) => this.ops.has(op)));
    if ((row.part || null) !== (this.row.part || null) || this.row.isStep) return false;
    return !row.ops && row.depth >= 0 && row.nodes.every((node) => this.nodes.has(node));
  }

  covers(op) {
    return this.ops ? this.ops.has(op) : this.scope.has(op.node);
  }

  touches(row) {
    return row.ops ? row.ops.some((op) => this.covers(op)) : row.nodes.some((node) => this.scope.has(node));
  }

  leadsThrough(row) {
    return !row.ops && row.nodes.some((node) => this.path.has(node));
  }
}

// `source` is the part of the page that the reader picked it in. The others bring it into sight.
function select(row, source) {
  if (row) pickedFrom = document.activeElement;
  selection = row && new Selection(row);
  for (const listener of listeners.selection) listener(source);
}

// Clears the selection, and returns to where it was made. That element may have been drawn anew.
function leaveSelection() {
  if (!selection) return;
  select(null);
  (pickedFrom.isConnected ? pickedFrom : (byId(pickedFrom.id) ?? byId(pickedFrom.role === "row" ? "table" : "plots"))).focus();
}

// Shows what a finding or a slow step is about.
function follow(target, source) {
  changeView({ by: target.by, phase: target.phase in data.phaseChoices ? target.phase : data.allPhases, search: "" });
  select(rowOf(target), source);
}

for (const phase of Object.keys(data.phaseChoices)) byId("phase").append(new Option(phase));
for (const { key, title } of data.graphs) byId("size").append(new Option(`by ${title}`, key));
for (const depth of data.depths) byId("depth").append(new Option(`depth ${depth}`, depth));
if (view.sort && !appliesTo(view.by, view.sort)) view.sort = null;
showControls();
addEventListener("pageshow", showControls);
for (const [id, { event = "change", property = "value", read = (value) => value }] of Object.entries(CONTROLS)) {
  byId(id).addEventListener(event, () => changeView({ [id]: read(byId(id)[property]) }));
}

byId("theme").addEventListener("click", () => {
  const settings = document.documentElement.dataset;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  settings.theme = (settings.theme ?? system) === "dark" ? "light" : "dark";
});
