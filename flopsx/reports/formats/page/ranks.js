// The heat map of the ranks: a cell for each, which is darker the longer that rank works in a step.
if (data.ranks.length) {
  const MOST_LABELLED = 16; // so few cells have room for their figures
  const LEAST_RANGE = 0.2; // of the longest time, so that noise does not look like a straggler
  const map = byId("rank-map");
  const ranks = data.ranks.map(([rank, seconds]) => ({ rank, seconds }));
  const byTime = ranks.toSorted((a, b) => a.seconds - b.seconds);
  const [median, most] = [byTime[(ranks.length - 1) >> 1].seconds, byTime.at(-1).seconds];
  const least = Math.min(byTime[0].seconds, (1 - LEAST_RANGE) * most);
  const isLabelled = ranks.length <= MOST_LABELLED;
  let across; // a multiple of eight, so that a node's ranks stay side by side
  let current;

  function describe({ rank, seconds }) {
    const change = median ? Math.round(100 * (seconds / median - 1)) : 0;
    const beside = change ? `${Math.abs(change)}% ${change > 0 ? "longer" : "shorter"} than` : "as long as";
    return `Rank ${rank} works ${duration(seconds)} a step, ${beside} the median rank.`;
  }

  function point(place) {
    current = Math.max(0, Math.min(place, ranks.length - 1));
    ranks.forEach(({ cell }, each) => (cell.ariaSelected = each === current));
    map.setAttribute("aria-activedescendant", ranks[current].cell.id);
    byId("rank-note").textContent = describe(ranks[current]);
  }

  function draw() {
    const room = (map.clientWidth - (isLabelled ? 0 : 40)) / (isLabelled ? 84 : 9);
    const widest = ranks.length > 512 ? 64 : 32;
    across = Math.min(ranks.length, [64, 32, 16, 8, 4].find((each) => each <= Math.min(room, widest)) ?? 2);
    map.style.gridTemplateColumns = isLabelled ? `repeat(${across}, minmax(0, 120px))` : `36px repeat(${across}, minmax(0, 22px))`;
    const label = (each, place) => (isLabelled || place % across ? [] : [element("span", "quiet", each.rank)]);
    map.replaceChildren(...ranks.flatMap((each, place) => [...label(each, place), each.cell]));
  }

  ranks.forEach((each, place) => {
    each.cell = element("div", "", isLabelled ? `${each.rank}: ${duration(each.seconds)}` : "");
    Object.assign(each.cell, { id: `rank-${each.rank}`, role: "option", title: describe(each), ariaLabel: describe(each) });
    const heat = most > least ? (each.seconds - least) / (most - least) : 0;
    each.cell.style.setProperty("--heat", `${Math.round(8 + (isLabelled ? 42 : 92) * heat)}%`);
    each.cell.addEventListener("click", () => point(place));
  });
  onKeys(map, {
    ArrowRight: () => point(current + 1),
    ArrowLeft: () => point(current - 1),
    ArrowDown: () => point(current + across),
    ArrowUp: () => point(current - across),
  });
  byId("ranks").hidden = false;
  byId("rank-key").textContent = `Time a step without waits for other ranks, from ${duration(least)} (faint) to ${duration(most)} (strong).`;
  onNewWidth(map, draw);
  draw();
  point(ranks.indexOf(byTime.at(-1)));
}
