// Chooses and orders a view's rows by the rules of selection.py, except that no region is cut. A test
// holds the two together.

// As fnmatch reads it: "*", or a test of one letter, for each part of the glob.
function partsOfGlob(glob) {
  return glob.match(/\*+|\[!?[^][^\]]*\]|[^]/gu).map((part) => {
    if (part[0] === "*") return "*";
    if (part === "?") return () => true;
    if (part[0] !== "[" || part.length === 1) return (letter) => letter === part;
    const isNegated = part[1] === "!";
    const ranges = [...part.slice(isNegated ? 2 : 1, -1).matchAll(/([^])(?:-([^]))?/gu)];
    return (letter) => ranges.some(([, low, high = low]) => low <= letter && letter <= high) !== isNegated;
  });
}

// Only the last star is ever tried again, so no glob takes long.
function fitsGlob(text, parts) {
  const letters = [...text];
  let [part, star, resumed] = [0, -1, 0];
  for (let place = 0; place < letters.length; ) {
    if (parts[part] === "*") [star, resumed] = [part++, place];
    else if (parts[part]?.(letters[place])) [part, place] = [part + 1, place + 1];
    else if (star >= 0) [part, place] = [star + 1, ++resumed];
    else return false;
  }
  return parts.slice(part).every((each) => each === "*");
}

function matcher(wanted) {
  const globs = /[*?[]/.test(wanted) ? [wanted, `*.${wanted}`].map(partsOfGlob) : [];
  const known = new Map();
  const test = (name) => name.includes(wanted) || globs.some((parts) => fitsGlob(name, parts));
  return (...names) => !wanted || names.some((name) => known.get(name) ?? known.set(name, test(name.toLowerCase())).get(name));
}

function commonName(some) {
  if (some.length === 1) return some[0].name || some[0].type;
  const [first, ...others] = some.map((node) => node.name.split(/([0-9]+)/));
  return first.map((piece, place) => (others.every((pieces) => pieces[place] === piece) ? piece : "*")).join("");
}

const hasWork = ({ values }) => data.work.some((key) => values[key]);

// `top` are the first level's rows. The levels below are made when they are first asked for.
class Rows {
  constructor(view) {
    const wanted = view.search.trim().toLowerCase();
    this.view = { ...view };
    this.phases = data.phaseChoices[view.phase];
    this.matches = matcher(wanted);
    this.folds = data.fold && !view.all && !wanted;
    this.leastShare = view.all ? 0 : (data.leastShare ?? (wanted ? 0 : 0.01));
    this.kept = wanted && withAncestors(modules.filter((node) => this.matches(node.name, node.type)));
    if (view.by === "tree") {
      this.whole = wholeRow(data.phases).values;
      const models = this.#modulesBelow(null).filter((row) => this.#isKept(row));
      this.top = [...models, ...this.#outside(), ...this.#regions()];
    } else {
      this.whole = wholeRow(this.phases).values;
      const found = view.by === "module" ? this.#modules() : view.by === "class" ? this.#classes() : this.#ops();
      this.top = this.#inOrder(found, view.sort ?? "time", "name").filter((row) => this.#isLarge(row));
      this.hidden = found.length - this.top.length;
    }
  }

  // The children that the text report shows.
  below(row) {
    const { by, depth, phase } = this.view;
    if (by !== "tree" || row.ops || row.isOwn || row.depth >= (depth ?? Infinity)) return [];
    const isIdle = (child) => phase !== data.allPhases && this.leastShare && !hasWork(child);
    const overAllPhases = (child) => (phase === data.allPhases ? child : new Row(data.phases, child));
    row.shownChildren ??= this.#modulesBelow(row).filter((child) => this.#isKept(child) && !isIdle(child) && this.#isLarge(overAllPhases(child)));
    return row.shownChildren;
  }

  // What a row opens onto: a module onto its children and its ops, and an op onto its modules.
  allBelow(row) {
    if (row.part) return [];
    if (row.ops) return row.depth ? [] : (row.children ??= this.#placesOf(row));
    const children = this.view.by === "tree" && !row.isOwn ? this.#modulesBelow(row) : [];
    return (row.children ??= [...children, ...this.#opsOf(row), ...this.#otherTimeOf(row)]);
  }

  countBelow(row) {
    return this.allBelow(row).length;
  }

  #row(fields, parent = null) {
    return new Row(this.phases, { ...fields, parent, depth: parent ? parent.depth + 1 : 0 });
  }

  #isKept(row) {
    return !this.kept || this.kept.has(row.nodes[0]);
  }

  #isLarge(row) {
    if (!this.leastShare) return true;
    const sizes = data.largeBy.filter((key) => this.whole[key]);
    return !sizes.length || sizes.some((key) => (row.values[key] ?? 0) / this.whole[key] >= this.leastShare);
  }

  // Names go upward, and amounts downward.
  #inOrder(rows, sort, nameField) {
    const sign = this.view.reversed && sort === this.view.sort ? -1 : 1;
    const text = (row) => (sort === "name" ? row[nameField] : (row.values[sort] ?? ""));
    const by = (key, a, b) => (b.values[key] ?? 0) - (a.values[key] ?? 0);
    if (columns.has(sort) && isText(sort)) return rows.sort((a, b) => sign * ((text(a) > text(b)) - (text(a) < text(b))));
    return rows.sort((a, b) => sign * (by(sort, a, b) || (sort === "time" ? by("flops", a, b) : 0)));
  }

  #groupsBelow(parents) {
    const [first] = parents;
    const groups = (this.folds && data.folds[first.index]) || first.children.map((child, place) => [child.label, [place]]);
    return groups.map(([label, places]) => {
      const some = parents.flatMap((parent) => places.map((place) => parent.children[place]));
      return { name: commonName(some), label, detail: some[0].type, nodes: some };
    });
  }

  #modulesBelow(row) {
    if (row?.modules) return row.modules;
    const found = this.#groupsBelow(row?.nodes ?? [total]).map((group) => this.#row(group, row));
    if (this.view.sort) this.#inOrder(found, this.view.sort, "label");
    if (row) row.modules = found;
    return found;
  }

  #opsOf(row) {
    const within = this.view.by === "tree" || row.isOwn ? row.nodes : [...withDescendants(row.nodes)];
    const own = within.flatMap((node) => node.ops).filter((op) => this.phases.includes(op.kind.phase));
    const found = [...Map.groupBy(own, (op) => op.kind)].map(([{ name, detail }, ops]) => this.#row({ name, detail, ops }, row));
    return found.length > 1 ? this.#inOrder(found, this.view.sort ?? "time", "name") : found;
  }

  #otherTimeOf(row) {
    if (row.isRegion || data.isPredicted || !ops.length) return [];
    const within = this.view.by === "tree" || row.isOwn ? row.nodes : [...withDescendants(row.nodes)];
    const rowFor = ([part, words]) => this.#row({ name: `${words} of ${labelOf(row.name)}`, label: `(${words})`, nodes: within, isOwn: true, part }, row);
    return Object.entries({ code: "own code", waits: "communication" }).map(rowFor).filter(({ values }) => values.time);
  }

  #placesOf(row) {
    const placeOf = ({ node }) => (this.folds ? node.name.replace(/(?<![^.])\d+(?![^.])/g, "*") : node.name) + (node === total);
    const found = [...Map.groupBy(row.ops, placeOf).values()].map((ops) => {
      const some = [...new Set(ops.map((op) => op.node))];
      const label = labelOf(commonName(some));
      return this.#row({ name: `${row.name} in ${label}`, label, detail: some.length > 1 ? `×${some.length}` : some[0].type, ops }, row);
    });
    return this.#inOrder(found, this.view.sort ?? "time", "name");
  }

  #outside() {
    const row = this.#row({ name: total.name, nodes: [total], isOwn: true });
    return this.matches(row.name) && (hasWork(row) || row.values.memory) ? [row] : [];
  }

  #regions() {
    const found = regions.filter((node) => this.matches(node.name));
    return found.map((node) => this.#row({ name: node.name, detail: node.type, nodes: [node], isRegion: true }));
  }

  // A module at the deepest level stands for all below it.
  #modules() {
    const found = [];
    for (const pending = this.#groupsBelow([total]).reverse(); pending.length; ) {
      const { name, detail, nodes } = pending.pop();
      const isOwn = nodes[0].depth !== this.view.depth;
      const label = nodes.length > 1 ? `${labelOf(name)} ×${nodes.length}` : name;
      if (this.matches(nodes[0].name, detail)) found.push(this.#row({ name, label, detail, nodes, isOwn }));
      if (isOwn) for (const group of this.#groupsBelow(nodes).reverse()) pending.push(group);
    }
    return [...found, ...this.#outside()];
  }

  #classes() {
    const classes = Map.groupBy(modules.filter((node) => this.matches(node.name, node.type)), (node) => node.type);
    const found = [...classes].map(([name, nodes]) => this.#row({ name, detail: `×${nodes.length}`, nodes, isOwn: true }));
    return [...found, ...this.#outside()];
  }

  #ops() {
    const isWanted = ({ kind, node }) => this.matches(kind.name) || (node !== total && this.matches(node.name));
    const detailOf = ({ kind }) => [kind.isUncounted && "uncounted", this.view.by === "shape" && kind.shape].filter(Boolean).join(" ");
    const wanted = ops.filter((op) => this.phases.includes(op.kind.phase) && isWanted(op));
    const groups = Map.groupBy(wanted, (op) => `${op.kind.name}\n${detailOf(op)}`);
    return [...groups.values()].map((ops) => this.#row({ name: ops[0].kind.name, detail: detailOf(ops[0]), ops }));
  }
}
