// The flame graph of the modules and their ops. A box too narrow to see waits for a zoom.
{
  const HEIGHT = matchMedia("(pointer: coarse)").matches ? 32 : 24;
  const NARROWEST = 2; // pixels
  const graph = byId("flame");
  // There is room for the deepest module's ops, so that zooming moves nothing below.
  const levels = 3 + modules.reduce((most, node) => Math.max(most, node.depth), 0);
  let rows;
  let top;
  let zoom = []; // the keys of the rows from the top down to the one that fills the width
  let boxes = [];

  const parentOf = (row) => row.parent ?? (row === top ? null : top);
  const partsOf = (row) => (row === top ? rows.top.filter((each) => !each.isRegion) : rows.allBelow(row));
  const amountOf = (row) => row.values[view.size] ?? 0;
  const hasBounds = () => columns.get("bound").isShown && columns.get(view.size).perPhase;
  const current = () => boxes.find(({ row }) => selection?.is(row));

  function zoomTo(row) {
    for (zoom = []; row !== top; row = parentOf(row)) zoom.unshift(row.key);
  }

  function zoomed() {
    let row = top;
    for (const key of zoom) {
      const part = partsOf(row).find((each) => each.key === key);
      if (!part) break;
      row = part;
    }
    return row;
  }

  // Every box is to one scale. Where parts overlap, as tied weights do, the smaller ones give way.
  function roomOf(parts, room) {
    const given = new Map();
    for (const part of parts.toSorted((a, b) => amountOf(b) - amountOf(a))) {
      given.set(part, Math.min(amountOf(part), room));
      room -= given.get(part);
    }
    return given;
  }

  function place(focus) {
    const [scale, least] = [amountOf(focus), (NARROWEST * amountOf(focus)) / graph.parentElement.clientWidth];
    const overlapping = [];
    boxes = [];
    for (let row = focus; row; row = parentOf(row)) boxes.unshift({ row, left: 0, width: 1, isAbove: row !== focus });
    for (const pending = scale ? [[focus, 0, scale]] : []; pending.length; ) {
      let [row, left, room] = pending.shift();
      const parts = partsOf(row).filter(amountOf);
      const given = roomOf(parts, room);
      for (const part of parts) {
        const width = given.get(part);
        const isCut = amountOf(part) - width >= least;
        if (isCut && room === amountOf(row)) overlapping.push(part);
        if (width >= least) {
          boxes.push({ row: part, left: left / scale, width: width / scale, isCut });
          pending.push([part, left, width]);
        }
        left += width;
      }
    }
    return overlapping;
  }

  function drawBox({ row, left, width, isAbove, isCut }, index) {
    const amount = shownValue(row.values, view.size) || "0";
    const pixels = width * graph.parentElement.clientWidth;
    const label = row.ops ? row.label.replace(/^\w+::/, "") : row.label;
    const text = pixels > 7 * (label.length + amount.length) + 24 ? `${label}  ${amount}` : pixels > 24 ? label : "";
    const made = element("div", (hasBounds() && row.values.bound) || "", text);
    made.title = `${row.name} ${row.detail}\n${amount}, ${percent(amountOf(row) / amountOf(top))}`;
    Object.assign(made, { id: `box-${index}`, role: "option", ariaLabel: made.title, ariaSelected: Boolean(selection?.is(row)) });
    for (const [name, isSo] of Object.entries({ above: isAbove, cut: isCut, op: row.ops || row.part })) made.classList.toggle(name, Boolean(isSo));
    Object.assign(made.style, { left: `${100 * left}%`, width: `${100 * width}%`, top: `${(row.depth + 1) * HEIGHT}px` });
    made.addEventListener("click", () => enter(row));
    return made;
  }

  function drawPath(focus) {
    const path = [];
    for (let row = focus; row; row = parentOf(row)) path.unshift(row);
    const link = (row) => button("", row.label, () => (graph.focus({ preventScroll: true }), enter(row)));
    byId("zoom").replaceChildren(...path.map(link));
  }

  function draw() {
    const focus = zoomed();
    const { title } = data.graphs.find(({ key }) => key === view.size);
    const overlapping = amountOf(top) ? place(focus) : (boxes = []);
    graph.style.setProperty("--height", `${HEIGHT}px`);
    graph.style.height = `${HEIGHT * levels}px`;
    graph.replaceChildren(...boxes.map(drawBox));
    graph.setAttribute("aria-activedescendant", current() ? `box-${boxes.indexOf(current())}` : "");
    const bounds = new Set(boxes.map(({ row }) => row.values.bound));
    drawKey(byId("flame-key"), hasBounds() ? bounds : new Set());
    graph.classList.toggle("plain", !hasBounds());
    drawPath(focus);
    const names = overlapping.slice(0, 3).map((row) => `${row.name} (${shownValue(row.values, view.size)})`);
    const reason = view.size === "params" ? "Tied weights are drawn once" : "Some parts overlap, and are drawn once";
    byId("flame-note").textContent = !amountOf(focus)
      ? `${focus === top ? "The profile" : focus.name} has no ${title}${view.phase === data.allPhases ? "" : ` in ${view.phase}`}.`
      : names.length
        ? `${reason}, which leaves less room or none for ${names.join(", ")}${overlapping.length > 3 ? " and others" : ""}.`
        : "";
  }

  function load() {
    rows = new Rows({ by: "tree", phase: view.phase, all: view.all, search: "", sort: null, depth: null });
    top = wholeRow();
  }

  function find(isWanted, leadsThrough) {
    for (const pending = partsOf(top).toReversed(); pending.length; ) {
      const row = pending.pop();
      if (isWanted(row)) return row;
      if (leadsThrough(row)) for (const part of partsOf(row).toReversed()) pending.push(part);
    }
  }

  function enter(row) {
    zoomTo(row);
    select(row === top ? null : row, "flame");
  }

  function step(choose) {
    const from = current() ?? boxes.find(({ row }) => row === zoomed());
    const to = choose(from);
    if (to) select(to.row === top ? null : to.row, "flame");
  }

  const below = ({ row }) => boxes.filter((box) => parentOf(box.row) === row).sort((a, b) => b.width - a.width)[0];
  const level = ({ row }) => boxes.filter((box) => box.row.depth === row.depth).sort((a, b) => a.left - b.left);
  const beside = (offset) => (from) => level(from)[level(from).indexOf(from) + offset];
  const zoomOut = () => enter(parentOf(zoomed()) ?? top);
  onKeys(graph, {
    ArrowDown: () => step(below),
    ArrowUp: () => step(({ row }) => boxes.find((box) => box.row === parentOf(row))),
    ArrowLeft: () => step(beside(-1)),
    ArrowRight: () => step(beside(1)),
    Enter: () => enter(current()?.row ?? top),
    Backspace: zoomOut,
  });

  listeners.selection.push((source) => {
    draw();
    if (!selection || source === "flame" || (current() && !current().isAbove)) return;
    const row = find((each) => selection.is(each), (each) => selection.leadsThrough(each));
    if (!row) return;
    // The widest view in which it can be seen.
    let widest = row;
    while (parentOf(widest) && amountOf(row) * graph.parentElement.clientWidth >= 2 * NARROWEST * amountOf(parentOf(widest))) widest = parentOf(widest);
    zoomTo(widest);
    draw();
  });
  listeners.view.push((changed) => {
    if (changed.has("phase") || changed.has("all")) {
      const before = zoomed();
      load();
      // A folded row and its blocks stand for each other.
      const node = before.ops ? before.ops[0].node : before.nodes[0];
      const path = withAncestors([node]);
      const isSame = (row) => !row.ops && !row.part && row.nodes.includes(node);
      const leadsThrough = (row) => !row.ops && row.nodes.some((each) => path.has(each));
      if (changed.has("all") && before.depth >= 0) zoomTo(find(isSame, leadsThrough) ?? top);
    } else if (!changed.has("size")) return;
    draw();
  });
  onNewWidth(graph.parentElement, draw);
  load();
  draw();
}
