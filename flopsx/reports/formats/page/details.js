// The figures of the selection, in a bar that stays in sight. Findings select what they are about.
{
  function figure(title, text) {
    return element("span", "figure", element("span", "quiet", title), " ", element("b", "", text));
  }

  function shareOfRoof() {
    const phases = chosenPhases();
    const judged = ops.filter((op) => op.leastSeconds && phases.includes(op.kind.phase) && selection.covers(op));
    const { time, isUnresolved } = measure({ ops: judged }, phases);
    return time && !isUnresolved ? [figure("of its roof", percent(sum(judged, (op) => op.leastSeconds) / time))] : [];
  }

  function draw() {
    byId("details").hidden = !selection;
    if (!selection) return;
    const { values, name, detail, isOwn } = new Row(chosenPhases(), selection.row);
    const whole = wholeRow().values;
    const figures = data.columns.slice(1).flatMap(({ key, title, isShown }) => {
      if (!isShown || !values[key]) return [];
      const hasShare = whole[key] && data.graphs.some((graph) => graph.key === key);
      return figure(title, shownValue(values, key) + (hasShare ? ` (${percent(values[key] / whole[key])})` : ""));
    });
    const hasChildren = isOwn && [...selection.nodes].some((node) => node !== total && node.children.length);
    const many = selection.row.nodes.length > 1 && !isOwn ? ` ×${selection.row.nodes.length}` : "";
    const about = [detail + many, hasChildren && "without children", view.phase !== data.allPhases && `in ${view.phase}`];
    byId("picked").replaceChildren(element("b", "", name), element("span", "detail", about.filter(Boolean).join(", ")));
    byId("figures").replaceChildren(...figures, ...shareOfRoof());
    document.documentElement.style.scrollPaddingBottom = `${byId("details").offsetHeight + 8}px`;
  }

  function follow(target) {
    const phase = target.phase in data.phaseChoices ? target.phase : data.allPhases;
    changeView({ by: target.by, phase, search: "" });
    select(rowOf(target), "finding");
  }

  for (const link of byId("findings").querySelectorAll("a[data-finding]")) {
    link.addEventListener("click", (event) => {
      event.preventDefault();
      follow(data.findings[link.dataset.finding]);
    });
  }
  // Not by the address: in a notebook's frame, that would load the notebook.
  for (const link of document.querySelectorAll("a[data-jump]")) {
    link.addEventListener("click", (event) => {
      event.preventDefault();
      document.querySelector(link.getAttribute("href")).focus();
    });
  }
  byId("unpick").addEventListener("click", () => select(null));
  addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.defaultPrevented && event.target !== byId("search")) select(null);
  });
  listeners.selection.push(draw);
  listeners.view.push(draw);
}
