// The roofline plot: each group of like ops by its FLOPs per byte and its FLOP/s, on log scales.
{
  const LEAST_INTENSITY = 0.01; // FLOPs a byte; ops with fewer would only stretch the axes
  const LEAST_FLOPS = 64; // a call, likewise
  const MOST_LISTED = 6;
  const { peaks, bandwidth } = data.roofline;
  const { isPredicted } = data;
  const svg = byId("roofline");
  let points = []; // in the chosen order
  let slowest;
  let dots = [];
  let ring;

  const rateOf = (values) => values.flops / values.time;
  const isPicked = (point) => selection?.ops?.size === point.ops.length && selection.is(point);
  const isWithin = (point) => !selection || point.ops.some((op) => selection.covers(op));
  const isAboveRoof = ({ ops, values }) => sum(ops, (op) => op.leastSeconds) > values.time;
  const pick = (point) => point && select(point, "roofline");
  const shareOf = ({ ops, values }) => sum(ops, (op) => op.leastSeconds) / values.time || Infinity;
  const inOrder = (some) => some.sort((a, b) => (view.order === "roof" && shareOf(a) - shareOf(b)) || b.values.time - a.values.time);

  // Of a point that spans like blocks, only the part that passes the test, named for that part.
  function narrowed(point, isWanted) {
    const some = point.ops.filter(isWanted);
    if (some.length === point.ops.length) return point;
    const [before, after] = [point.ops, some].map((each) => commonName([...new Set(each.map((op) => op.node))]));
    return new Row(point.phases, { name: point.name.replace(` ${before}`, () => ` ${after}`), ops: some, whole: point });
  }

  function whyLeftOut({ ops: [{ kind }], values }) {
    if (!kind.isOnDevice) return "on another device";
    if (kind.isUncounted) return "without a formula";
    if (values.flops < Math.max(LEAST_INTENSITY * values.bytes, LEAST_FLOPS * values.calls)) return "with next to no arithmetic";
    if (values.isUnresolved) return "too short for events to time";
    return !values.time ? "without a time" : !values.bytes ? "without traffic" : null;
  }

  function load() {
    const phases = chosenPhases();
    const groups = Map.groupBy(ops.filter((op) => phases.includes(op.kind.phase)), (op) => op.group);
    const matches = matcher(view.search.trim().toLowerCase());
    const found = withDescendants(modules.filter((node) => matches(node.name, node.type)));
    const isWanted = (op) => found.has(op.node) || matches(op.kind.name);
    const all = [...groups].map(([group, ops]) => new Row(phases, { name: strings[group], ops }));
    const rows = all.filter((row) => row.ops.some(isWanted)).map((row) => Object.assign(narrowed(row, isWanted), { whole: null }));
    const byReason = Map.groupBy(rows, whyLeftOut);
    points = inOrder(byReason.get(null) ?? []);
    slowest = points.reduce((most, { values }) => Math.max(most, values.time), 0);
    byReason.delete(null);
    const reasons = [...byReason].map(([reason, some]) => `${some.length} ${reason}`).join(", ");
    const notes = points.length
      ? [
          !peaks.length && "No peak is known, so there is no roof: see --peaks.",
          reasons && `${plural(rows.length - points.length, "group")} of ops left out: ${reasons}.`,
          points.some(isAboveRoof) && "A point above its roof had its data in a cache or skipped masked work, or the peak is too low.",
        ]
      : [view.search.trim() ? "No op that can be plotted matches the search." : `No op was both counted and timed${view.phase === data.allPhases ? "" : ` in ${view.phase}`}, so there is no plot.`];
    byId("roofline-note").textContent = notes.filter(Boolean).join(" ");
    byId("order").hidden = !peaks.length;
    byId("roofline-parts").hidden = byId("roofline-hint").hidden = !points.length;
    draw();
  }

  // A point that another would cover joins that one's dot, so each can be reached.
  function gather(x, y) {
    const byPixel = new Map();
    dots = [];
    for (const point of points.toSorted((a, b) => b.values.time - a.values.time)) {
      const { values } = point;
      const r = Math.max(3.5, 11 * Math.sqrt(values.time / slowest));
      Object.assign(point, { x: x(values.flops / values.bytes), y: y(rateOf(values)), r });
      const pixel = `${Math.round(point.x)} ${Math.round(point.y)}`;
      point.dot = byPixel.get(pixel) ?? dots.find((dot) => Math.hypot(dot.x - point.x, dot.y - point.y) < dot.r + 2);
      if (!point.dot) dots.push((point.dot = { x: point.x, y: point.y, r: point.r, points: [] }));
      point.dot.points.push(point);
      byPixel.set(pixel, point.dot);
    }
  }

  function draw() {
    svg.replaceChildren();
    if (!points.length) return;
    const width = svg.clientWidth;
    const [left, right, top, bottom] = [52, width - 14, 10, 252];
    const rates = peaks.map(([, rate]) => rate);
    const ridges = bandwidth ? rates.map((rate) => rate / bandwidth) : [];
    const x = logAxis([...points.map(({ values }) => values.flops / values.bytes), ...ridges], left, right);
    const y = logAxis([...points.map(({ values }) => rateOf(values)), ...rates], bottom, top);
    const label = (value) => (value < 1 ? value.toPrecision(1) : roundNumber(count(value)));
    const middle = { "text-anchor": "middle" };
    for (const tick of x.ticks) {
      shape(svg, "line", { x1: x(tick), x2: x(tick), y1: top, y2: bottom });
      shape(svg, "text", { x: x(tick), y: bottom + 16, ...middle }, label(tick));
    }
    for (const tick of y.ticks) {
      shape(svg, "line", { x1: left, x2: right, y1: y(tick), y2: y(tick) });
      shape(svg, "text", { x: left - 5, y: y(tick) + 4, "text-anchor": "end" }, label(tick));
    }
    shape(svg, "text", { x: (left + right) / 2, y: bottom + 34, ...middle }, "FLOPs per byte");
    shape(svg, "text", { transform: `translate(10 ${(top + bottom) / 2}) rotate(-90)`, ...middle }, `${isPredicted ? "predicted " : ""}FLOP/s`);
    let lastLabel = -Infinity;
    for (const [dtype, rate] of peaks.toSorted((a, b) => b[1] - a[1])) {
      let corners = [[left, y(rate)]];
      if (bandwidth) {
        const start = Math.max(x.ticks[0], y.ticks[0] / bandwidth);
        corners = [[x(start), y(start * bandwidth)], [x(rate / bandwidth), y(rate)]];
      }
      shape(svg, "polyline", { points: [...corners, [right, y(rate)]].join(" ") });
      lastLabel = Math.max(y(rate) - 6, lastLabel + 14);
      shape(svg, "text", { x: Math.max(left + 100, corners.at(-1)[0] - 8), y: lastLabel, "text-anchor": "end" }, `${dtype} ${count(rate)}`);
    }
    gather(x, y);
    for (const dot of dots) {
      dot.circle = shape(svg, "circle", { cx: dot.x, cy: dot.y, r: dot.r, class: dot.points[0].values.bound ?? "" });
      dot.circle.classList.toggle("several", dot.points.length > 1);
      const lines = dot.points.slice(0, MOST_LISTED).map((point) => `${point.name}: ${figuresOf(point).join(", ")}`);
      if (dot.points.length > MOST_LISTED) lines.push(`and ${dot.points.length - MOST_LISTED} more`);
      shape(dot.circle, "title", {}, lines.join("\n"));
    }
    ring = shape(svg, "path", { class: "ring" });
    drawKey(byId("roofline-key"), new Set(dots.map((dot) => dot.points[0].values.bound)));
    mark();
  }

  function figuresOf({ ops, values }) {
    const least = sum(ops, (op) => op.leastSeconds);
    const time = shownValue(values, "time") + (isPredicted ? " predicted" : "");
    return [time, least ? `${percent(least / values.time)} of its roof` : `${count(rateOf(values))} FLOP/s`];
  }

  const partWithin = (point) => (selection ? narrowed(point, (op) => selection.covers(op)) : point);

  function mark() {
    if (!points.length) return;
    for (const dot of dots) dot.circle.classList.toggle("faint", !dot.points.some(isWithin));
    const picked = points.find(isPicked);
    const r = picked?.r + 4;
    ring.setAttribute("d", picked ? `M${picked.x - r} ${picked.y} a${r} ${r} 0 1 0 ${2 * r} 0 a${r} ${r} 0 1 0 ${-2 * r} 0` : "");
    // Beside a picked point come the others of its dot.
    const some = picked ? inOrder([...picked.dot.points]) : inOrder(points.filter(isWithin).map(partWithin));
    const first = MOST_LISTED * Math.floor(Math.max(0, some.indexOf(picked)) / MOST_LISTED);
    const listed = some.slice(first, first + MOST_LISTED);
    const focused = document.activeElement.id;
    byId("points").replaceChildren(
      ...listed.map((point) => {
        const line = button(point.values.bound ?? "", element("span", "key", point.name), () => pick(point));
        line.append(...figuresOf(point).map((text) => element("span", "", text)));
        return Object.assign(line, { id: `point-${points.indexOf(point.whole ?? point)}`, ariaCurrent: point === picked ? "true" : null });
      }),
    );
    if (focused.startsWith("point-")) byId(focused)?.focus();
    const of = picked ? "in this dot" : selection ? "in the selection" : "in all";
    byId("points-title").textContent = `${plural(some.length, "point")} ${of}`;
  }

  function step(offset) {
    const place = points.findIndex(isPicked);
    pick(place < 0 ? (points.find(isWithin) ?? points[0]) : points[place + offset]);
  }

  svg.addEventListener("click", (event) => {
    const some = nearest(dots, svg, event)?.points;
    if (some) pick(some[(some.findIndex(isPicked) + 1) % some.length]);
  });
  onKeys(svg, {
    ArrowRight: () => step(1),
    ArrowDown: () => step(1),
    ArrowLeft: () => step(-1),
    ArrowUp: () => step(-1),
    Enter: () => step(0),
    Home: () => pick(points[0]),
    End: () => pick(points.at(-1)),
  });
  listeners.selection.push(mark);
  listeners.view.push((changed) => ["phase", "search", "order"].some((key) => changed.has(key)) && load());
  onNewWidth(svg.closest("section"), draw);
  load();
}
