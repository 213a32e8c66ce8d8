// The figures of the selection, in a bar that stays in sight. Findings select what they are about.
{
  function figure(title, text) {
    return element("span", "figure", element("span", "quiet", title), " ", element("b", "", text));
  }

  // A module's time includes its own code, which is no nearer to any roof.
  function shareOfRoof({ time, isUnresolved }) {
    const phases = chosenPhases();
    const least = sum(ops, (op) => (phases.includes(op.kind.phase) && selection.covers(op) ? op.leastSeconds : 0));
    return time && least && !isUnresolved && !selection.row.part ? [figure("of its roof", percent(least / time))] : [];
  }

  function draw() {
    byId("details").hidden = !selection;
    if (!selection) return;
    const { values, name, detail, isOwn, part, isStep } = new Row(chosenPhases(), selection.row);
    const whole = wholeRow().values;
    const figures = data.columns.slice(1).flatMap(({ key, title, isShown }) => {
      if (!isShown || !values[key]) return [];
      const hasShare = whole[key] && data.graphs.some((graph) => graph.key === key);
      return figure(title, shownValue(values, key) + (hasShare ? ` (${percent(values[key] / whole[key])})` : ""));
    });
    const hasChildren = isOwn && !part && [...selection.nodes].some((node) => node !== total && node.children.length);
    const many = selection.row.nodes.length > 1 && !isOwn ? ` ×${selection.row.nodes.length}` : "";
    const about = [detail + many, hasChildren && "without children", view.phase !== data.allPhases && !isStep && `in ${view.phase}`];
    byId("picked").replaceChildren(element("b", "", labelOf(name)), element("span", "detail", about.filter(Boolean).join(", ")));
    byId("figures").replaceChildren(...(isStep ? [] : [...figures, ...shareOfRoof(values)]));
    document.documentElement.style.scrollPaddingBottom = `${byId("details").offsetHeight + 8}px`;
  }

  for (const link of byId("findings").querySelectorAll("a[data-finding]")) {
    link.addEventListener("click", (event) => {
      event.preventDefault();
      link.focus({ preventScroll: true }); // Safari does not, and Escape returns here
      const target = data.findings[link.dataset.finding];
      if ("step" in target) for (const listener of listeners.step) listener(target.step);
      else follow(target, "finding");
    });
  }
  // Not by the address: in a notebook's frame, that would load the notebook.
  for (const link of document.querySelectorAll("a[data-jump]")) {
    link.addEventListener("click", (event) => {
      event.preventDefault();
      document.querySelector(link.getAttribute("href")).focus();
    });
  }
  byId("unpick").addEventListener("click", leaveSelection);
  addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.defaultPrevented && event.target !== byId("search")) leaveSelection();
  });
  listeners.selection.push(draw);
  listeners.view.push(draw);
}
