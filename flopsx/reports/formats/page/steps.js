// The chart of step times: each stretch of steps from its quickest to its slowest, and its mean.
if (data.steps) {
  const { series, median, slowest } = data.steps;
  const svg = byId("step-chart");
  const stretches = series.map(([first, steps, mean, min, max]) => ({ first, steps, mean, min, max }));
  const end = stretches.at(-1).first + stretches.at(-1).steps;
  let place; // from a step and its seconds to a pixel
  let cursor;
  let current = -1;

  function linearTicks(low, high, most) {
    const rough = (high - low) / most;
    const step = [1, 2, 5, 10].map((each) => each * 10 ** Math.floor(Math.log10(rough))).find((each) => each >= rough);
    const first = Math.ceil(low / step);
    return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => (first + index) * step);
  }

  function draw() {
    const [left, right, top, bottom] = [56, svg.clientWidth - 12, 10, 140];
    const start = stretches[0].first;
    const longest = Math.max(...stretches.map((each) => each.max)) || 1;
    // A long stall would flatten all else on a linear scale.
    const times = stretches.flatMap((each) => [each.min, each.max]).filter(Boolean);
    const log = longest > 20 * median && times.length ? logAxis(times, bottom, top) : null;
    const x = (step) => left + ((step + 0.5 - start) / (end - start)) * (right - left);
    const y = (seconds) => Math.min(bottom, log ? log(seconds) : bottom - (seconds / (1.08 * longest)) * (bottom - top));
    place = { x: ({ first, steps }) => x(first + (steps - 1) / 2), top, bottom };
    svg.replaceChildren();
    for (const tick of log ? log.ticks : linearTicks(0, 1.08 * longest, 5)) {
      shape(svg, "line", { x1: left, x2: right, y1: y(tick), y2: y(tick) });
      shape(svg, "text", { x: left - 5, y: y(tick) + 4, "text-anchor": "end" }, roundNumber(duration(tick)));
    }
    const most = Math.min(end - start, (right - left) / 70);
    for (const tick of linearTicks(start, end - 1 + 1e-9, most).filter(Number.isInteger)) {
      shape(svg, "text", { x: x(tick), y: bottom + 16, "text-anchor": "middle" }, tick.toLocaleString("en"));
    }
    shape(svg, "text", { x: (left + right) / 2, y: bottom + 33, "text-anchor": "middle" }, `step${log ? " (times on a log scale)" : ""}`);
    const along = (field) => stretches.map((each) => [place.x(each), y(each[field])]);
    shape(svg, "polygon", { class: "band", points: [...along("max"), ...along("min").reverse()].join(" ") });
    shape(svg, "line", { class: "median", x1: left, x2: right, y1: y(median), y2: y(median) });
    shape(svg, "polyline", { class: "mean", points: along("mean").join(" ") });
    cursor = shape(svg, "path", { class: "cursor" });
    for (const step of slowest) {
      Object.assign(step, { x: x(step.index), y: y(step.seconds), r: 5 });
      shape(shape(svg, "circle", { class: "slow", cx: step.x, cy: step.y, r: step.r }), "title", {}, step.text);
    }
    if (current >= 0) point(current);
  }

  function point(index) {
    current = Math.max(0, Math.min(index, stretches.length - 1));
    const { first, steps, mean, min, max } = stretches[current];
    cursor.setAttribute("d", `M${place.x(stretches[current])} ${place.top} V${place.bottom}`);
    const number = (step) => step.toLocaleString("en");
    byId("step-note").textContent =
      steps === 1
        ? `Step ${number(first)} took ${duration(mean)}.`
        : `Steps ${number(first)} to ${number(first + steps - 1)} took ${duration(min)} to ${duration(max)}, and ${duration(mean)} on average.`;
    for (const step of slowest) step.line.ariaCurrent = step.index >= first && step.index < first + steps ? "true" : null;
  }

  function pick(step, source = "steps") {
    point(stretches.findLastIndex(({ first }) => first <= step.index));
    if (step.target) follow({ ...step.target, phase: step.phase }, source);
    else selectCurrent();
    if (!step.target && source === "finding") svg.focus();
  }

  function selectCurrent() {
    const [, name, detail] = byId("step-note").textContent.match(/(.*?) (took .*)\.$/);
    select({ name, detail, nodes: [total], isStep: true }, "steps");
  }

  function pickCurrent() {
    point(current);
    const step = slowest.find(({ line }) => line.ariaCurrent);
    if (step) pick(step);
    else selectCurrent();
  }

  for (const step of slowest) {
    step.line = button("slow", element("span", "key", step.text), () => pick(step));
    byId("slowest").append(step.line);
  }
  svg.addEventListener("click", (event) => {
    const step = nearest(slowest, svg, event);
    if (step) return pick(step);
    const distances = stretches.map((each) => Math.abs(svg.getBoundingClientRect().left + place.x(each) - event.clientX));
    point(distances.indexOf(Math.min(...distances)));
    pickCurrent();
  });
  onKeys(svg, {
    ArrowRight: () => point(current + 1),
    ArrowLeft: () => point(current - 1),
    Enter: pickCurrent,
    Home: () => point(0),
    End: () => point(Infinity),
  });
  listeners.step.push((index) => pick(slowest.find((step) => step.index === index), "finding"));
  byId("steps").hidden = false;
  byId("band-key").hidden = stretches.every(({ steps }) => steps === 1);
  byId("median-key").textContent = `median ${duration(median)}`;
  byId("slow-key").hidden = !slowest.length;
  onNewWidth(byId("steps"), draw);
  draw();
}
