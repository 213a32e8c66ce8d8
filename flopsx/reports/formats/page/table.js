// The table. Only the rows in sight are in the document, so its size hardly matters.
{
  const MARGIN = 300; // pixels of rows that are drawn beyond those in sight
  const MOST_REVEALED = 200;
  const LINE = 16;
  const box = byId("table");
  const lines = new Map(); // the rows' elements, by their places in `shown`
  let rows;
  let keys; // of the columns
  let whole;
  let shown = [];
  let tops = [0];
  let layout;

  // A row is "closed", "full" with all its children and ops, or "auto": as the text report has it.
  const fresh = (usual) => ({ usual, chosen: new Map() });
  let opened = { tree: fresh("auto") }; // by view. A search has its own, so that it loses nothing.
  const opening = () => (opened[view.search.trim() ? "search" : view.by] ??= fresh("auto"));
  const stateOf = (row) => opening().chosen.get(row.key) ?? opening().usual;

  function childrenShown(row) {
    const state = stateOf(row);
    return state === "closed" ? [] : state === "full" ? rows.allBelow(row) : rows.below(row);
  }

  function arrange() {
    const focused = shown[placeOf(document.activeElement)]?.row.key;
    shown = [];
    for (const pending = rows.top.toReversed(); pending.length; ) {
      const row = pending.pop();
      const children = childrenShown(row);
      const more = children.length && stateOf(row) !== "full" ? rows.countBelow(row) - children.length : 0;
      shown.push({ row, isOpen: children.length > 0, more });
      for (let place = children.length; place--; ) pending.push(children[place]);
    }
    byId("row-count").textContent = plural(shown.length, "row") + (rows.hidden ? `, ${rows.hidden} small hidden` : "");
    byId("no-rows").hidden = shown.length > 0;
    byId("try-ops").hidden = !view.search.trim() || isOfOps(view.by) || !ops.length;
    box.ariaRowCount = shown.length + 1;
    layOut();
    if (focused) focus(shown.findIndex(({ row }) => row.key === focused));
  }

  // Names wrap rather than being cut. Their font is of one width, so heights need no measuring.
  function layOut() {
    const width = box.clientWidth;
    const isNarrow = width < 640;
    const least = keys.map((key) => Math.max(68, 7 * widest(key) + (key === sortKey() ? 34 : 18)));
    const spare = Math.floor(Math.max(0, width - 480 - sum(least, (each) => each)) / keys.length);
    const widths = least.map((each) => each + Math.min(spare, 36));
    const name = isNarrow ? width - 110 : Math.max(330, width - sum(widths, (each) => each));
    const main = [view.sort, "time", "flops"].find((key) => keys.includes(key));
    const order = isNarrow ? [main, ...keys.filter((key) => key !== main)].filter(Boolean) : keys;
    layout = { order, step: isNarrow ? 8 : 14, deepest: isNarrow ? 8 : 12 };
    box.style.setProperty("--grid", [name, ...order.map((key) => widths[keys.indexOf(key)])].join("px ") + "px");
    box.style.setProperty("--name", `${name}px`);
    const letter = byId("ruler").getBoundingClientRect().width / byId("ruler").textContent.length;
    const padding = isNarrow || matchMedia("(pointer: coarse)").matches ? 20 : 10;
    const letters = (text) => text.length + (text.match(/[\u1100-\uffff]/g)?.length ?? 0);
    tops = [0];
    for (const { row, more } of shown) {
      const room = Math.max(4, Math.floor((name - indentOf(row) - 30 - (more ? 44 : 0)) / letter));
      const [label, detail] = [letters(row.label), letters(detailOf(row))];
      const needed = label + 1 + detail <= room ? 1 : Math.ceil(label / room) + Math.ceil(detail / room);
      tops.push(tops.at(-1) + padding + LINE * Math.max(1, needed));
    }
    byId("rows").style.height = `${tops.at(-1)}px`;
    drawTitles();
    lines.clear();
    byId("rows").replaceChildren();
    draw();
  }

  const textsOf = (key) => (isText(key) && key !== "bound" ? shown.map(({ row }) => row.values[key] ?? "") : []);
  const widest = (key) => textsOf(key).reduce((most, text) => Math.max(most, text.length), columns.get(key).title.length);
  const sortKey = () => view.sort ?? (view.by === "tree" ? null : keys.includes("time") ? "time" : "flops");
  const indentOf = (row) => layout.step * Math.min(row.depth, layout.deepest);
  const detailOf = (row) => (row.detail === row.label ? "" : row.detail);
  const placeOf = (target) => Number(target?.closest("#rows .row")?.ariaRowIndex ?? 1) - 2;

  function drawTitles() {
    const focused = byId("titles").contains(document.activeElement) && document.activeElement.id;
    const titles = ["name", ...layout.order].map((key) => {
      const isSorted = key === sortKey();
      const isUpward = isText(key) !== view.reversed;
      // Presses go from sorted, to reversed, to the original order.
      const press = () => changeView({ sort: isSorted && view.reversed ? null : key, reversed: isSorted && !view.reversed });
      const title = button("", columns.get(key).title + (isSorted ? (isUpward ? " ↑" : " ↓") : ""), press);
      title.id = `sort-${key}`;
      const cell = element("div", "", title);
      cell.role = "columnheader";
      if (isSorted) cell.ariaSort = isUpward ? "ascending" : "descending";
      return cell;
    });
    byId("titles").replaceChildren(...titles);
    if (focused) byId(focused)?.focus();
  }

  function setState(row, state) {
    box.style.height = "";
    opening().chosen.set(row.key, state);
    arrange();
  }

  function opener(className, text, label, place, state) {
    const made = button(className, text, (event) => {
      event.stopPropagation();
      focus(place);
      setState(shown[place].row, state);
    });
    made.tabIndex = -1; // the row takes the keys
    made.ariaLabel = made.title = label;
    return made;
  }

  function nameCell(place) {
    const { row, isOpen, more } = shown[place];
    let toggle = element("span", "toggle");
    if (rows.countBelow(row)) {
      toggle = opener("toggle", isOpen ? "▾" : "▸", isOpen ? "Close" : "Open", place, isOpen ? "closed" : "full");
      toggle.ariaExpanded = isOpen;
      if (!row.ops) toggle.id = `toggle-${row.nodes[0].index - 1}`;
    }
    const words = element("span", "words", element("span", "label", row.label), element("span", "detail", detailOf(row)));
    const cell = element("div", "name", toggle, words);
    if (more) cell.append(opener("more", `+${count(more)}`, `Show ${more} more of its modules and ops`, place, "full"));
    cell.title = `${row.name} ${row.detail}`;
    cell.style.paddingLeft = `${indentOf(row)}px`;
    return cell;
  }

  function valueCell({ values }, key) {
    const value = values[key];
    const cell = element("div", key === "bound" ? "word" : "", shownValue(values, key));
    if (value) cell.title = value.toLocaleString("en", { maximumFractionDigits: 9 });
    if (value && whole[key] && data.graphs.some((graph) => graph.key === key)) {
      cell.className = "share";
      cell.style.setProperty("--share", Math.min(1, value / whole[key]));
    }
    return cell;
  }

  function lineAt(place) {
    const { row } = shown[place];
    const cells = [nameCell(place), ...layout.order.map((key) => valueCell(row, key))];
    for (const cell of cells) cell.role = "cell";
    const line = element("div", `row ${(row.ops || row.part) && row.depth ? "op " : ""}${row.values.bound ?? ""}`, ...cells);
    Object.assign(line, { role: "row", tabIndex: 0, ariaRowIndex: place + 2 });
    Object.assign(line.style, { top: `${tops[place]}px`, height: `${tops[place + 1] - tops[place]}px` });
    return line;
  }

  // A line stays as long as it is wanted, and so do the focused one and its neighbours: Tab goes on.
  function draw() {
    const wanted = new Set();
    let place = tops.findIndex((top) => top >= box.scrollTop - MARGIN);
    for (; place >= 0 && tops[place] < box.scrollTop + box.clientHeight + MARGIN; place++) wanted.add(place);
    const focused = placeOf(document.activeElement);
    if (focused >= 0) for (const step of [-1, 0, 1]) wanted.add(focused + step);
    for (const [place, line] of lines) if (!wanted.has(place) && lines.delete(place)) line.remove();
    let next = null;
    for (const place of [...wanted].filter((each) => shown[each]).sort((a, b) => b - a)) {
      if (!lines.has(place)) lines.set(place, byId("rows").insertBefore(lineAt(place), next));
      next = lines.get(place);
      const { row } = shown[place];
      next.ariaCurrent = selection?.is(row) ? "true" : null;
      next.classList.toggle("related", view.by !== "tree" && Boolean(selection?.touches(row)));
    }
    const beyond = box.scrollWidth - box.clientWidth;
    byId("more-columns").hidden = beyond < 2;
    byId("more-columns").textContent = box.scrollLeft < beyond - 2 ? "More columns →" : "← First columns";
    box.classList.toggle("slid", box.scrollLeft > 0);
  }

  function scrollTo(place, isCentred) {
    const room = box.clientHeight - byId("titles").offsetHeight;
    const [least, most] = [tops[place + 1] - room, tops[place]];
    if (box.scrollTop < least || box.scrollTop > most) {
      box.scrollTop = isCentred ? (least + most) / 2 : Math.min(most, Math.max(least, box.scrollTop));
    }
    draw();
  }

  function focus(place) {
    if (!shown[place]) return;
    scrollTo(place);
    lines.get(place).focus({ preventScroll: true });
  }

  function load() {
    rows = new Rows(view);
    whole = wholeRow().values;
    const applies = ({ key, isShown }) => isShown && appliesTo(view.by, key);
    keys = data.columns.slice(1).filter(applies).map(({ key }) => key);
    byId("fold").hidden = byId("unfold").hidden = view.by !== "tree";
    byId("depth").hidden = !["tree", "module"].includes(view.by);
    arrange();
  }

  // Opens the way to the selection's rows, if this tree has any.
  function openToSelection() {
    const found = [];
    for (const pending = rows.top.toReversed(); pending.length && found.length < MOST_REVEALED; ) {
      const row = pending.pop();
      if (selection.is(row)) found.push(row);
      else if (selection.leadsThrough(row)) for (const child of rows.allBelow(row).toReversed()) pending.push(child);
    }
    const seen = new Set();
    for (let row of found) {
      for (; row.parent && !seen.has(row); row = row.parent) {
        seen.add(row);
        if (childrenShown(row.parent).includes(row)) continue;
        opening().chosen.set(row.parent.key, rows.below(row.parent).includes(row) ? "auto" : "full");
      }
    }
    if (found.length) arrange();
  }

  // Changes as little of the view as it takes to have a row of the selection.
  function reveal() {
    for (const change of [{}, { search: "" }, view.by === "tree" ? {} : { by: "tree" }, { all: true }]) {
      changeView(change);
      if (view.by === "tree") openToSelection();
      let place = shown.findIndex(({ row }) => selection.is(row));
      if (place < 0 && view.by !== "tree") place = shown.findIndex(({ row }) => selection.touches(row));
      if (place >= 0) return place;
    }
    return -1;
  }

  listeners.selection.push((source) => {
    const place = selection && source !== "table" && !selection.row.isStep ? reveal() : -1;
    if (place < 0) return draw();
    scrollTo(place, true);
    if (source !== "finding") return;
    focus(place);
    box.scrollIntoView({ block: "nearest" });
  });
  listeners.view.push((changed) => {
    if (changed.size === 1 && (changed.has("size") || changed.has("order"))) return;
    if (box.closest("section").contains(document.activeElement)) box.style.height = "";
    if (changed.has("search") || changed.has("by")) delete opened.search;
    if (changed.has("depth")) opened = {};
    // Another phase has the same tree, in which the reader keeps their place.
    if (view.by !== "tree" || view.sort || changed.size > 1 || !changed.has("phase")) box.scrollTop = 0;
    if (changed.has("sort") && box.clientWidth < 640) box.scrollLeft = 0; // its column is now the first
    load();
  });

  function onRow(action) {
    return (event) => {
      const place = placeOf(event.target);
      if (place >= 0) action(place, shown[place]);
    };
  }

  function moveTo(place) {
    place = Math.max(0, Math.min(place, shown.length - 1));
    focus(place);
    select(shown[place].row, "table");
    lines.get(place).firstChild.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  const flip = onRow((place, { row, isOpen }) => {
    select(row, "table");
    setState(row, isOpen ? "closed" : "full");
  });
  onKeys(byId("rows"), {
    ArrowDown: onRow((place) => moveTo(place + 1)),
    ArrowUp: onRow((place) => moveTo(place - 1)),
    PageDown: onRow((place) => moveTo(place + 12)),
    PageUp: onRow((place) => moveTo(place - 12)),
    Home: onRow(() => moveTo(0)),
    End: onRow(() => moveTo(Infinity)),
    ArrowRight: onRow((place, { row, isOpen, more }) => (isOpen && !more ? moveTo(place + 1) : setState(row, "full"))),
    ArrowLeft: onRow((place, { row, isOpen }) => {
      if (isOpen) setState(row, "closed");
      else if (row.parent) moveTo(shown.findIndex((each) => each.row === row.parent));
    }),
    Enter: flip,
    " ": onRow(moveTo),
  });
  byId("rows").addEventListener("click", onRow((_, { row }) => select(row, "table")));
  byId("rows").addEventListener("dblclick", (event) => event.target.closest("button") || flip(event));
  byId("rows").addEventListener("focusin", draw);
  box.addEventListener("scroll", draw);
  new ResizeObserver(() => draw()).observe(box); // as when a notebook's frame gets its height
  onNewWidth(box, arrange);
  // While the reader works in the plots below, the table keeps its height, whatever rows they open.
  for (const event of ["pointerdown", "keydown"]) {
    for (const plots of [byId("plots"), byId("steps")]) {
      plots.addEventListener(event, () => (box.style.height = `${box.offsetHeight}px`), true);
    }
  }

  function setAll(usual) {
    Object.assign(opening(), fresh(usual));
    box.scrollTop = 0;
    arrange();
  }

  byId("unfold").addEventListener("click", () => {
    changeView({ all: true, depth: null });
    setAll("auto");
  });
  byId("fold").addEventListener("click", () => setAll("closed"));
  byId("try-ops").addEventListener("click", () => changeView({ by: "op" }));
  byId("more-columns").addEventListener("click", () => {
    const isAtEnd = box.scrollLeft >= box.scrollWidth - box.clientWidth - 2;
    const edge = box.getBoundingClientRect().left + box.clientWidth + 2;
    const cut = [...byId("titles").children].find((title) => title.getBoundingClientRect().right > edge);
    box.scrollLeft = isAtEnd || !cut ? 0 : cut.offsetLeft - byId("titles").firstChild.offsetWidth;
    draw();
  });
  load();
}
