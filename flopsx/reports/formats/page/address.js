// Keeps the view and the selection in the address, so that a reload or a link shows the same.
{
  const { hash } = byId("data").dataset;
  const file = hash.replace(/\W/g, "").slice(0, 8); // a file that was written anew has other rows
  const FLAGS = ["isOwn", "isStep"];

  // Evenly spaced numbers, such as those of like blocks, become a first, a step and a count.
  function toRuns(items) {
    const runs = [];
    for (const { index } of items) {
      const run = runs.at(-1);
      if (run?.[2] === 1) run[1] = index - run[0];
      if (run && index === run[0] + run[1] * run[2]) run[2]++;
      else runs.push([index, 0, 1]);
    }
    return runs.flat().join(".");
  }

  function fromRuns(text, items) {
    const [numbers, found] = [text.split(".").map(Number), []];
    for (let place = 0; place + 2 < numbers.length; place += 3) {
      const [first, step, length] = numbers.slice(place, place + 3);
      for (let n = 0; n < length && found.length < items.length; n++) found.push(items[first + n * step]);
    }
    return found.filter(Boolean);
  }

  function write() {
    const fields = new URLSearchParams();
    for (const [key, value] of Object.entries(view)) if (value !== data.start[key]) fields.set(key, value ?? "");
    if (selection) {
      const { row } = selection;
      fields.set(row.ops ? "ops" : "nodes", toRuns(row.ops ?? row.nodes));
      for (const key of ["name", "detail", "part", ...FLAGS]) if (row[key]) fields.set(key, row[key]);
    }
    if (fields.size) fields.set("file", file);
    try {
      history.replaceState(null, "", fields.size ? `#${fields}` : location.href.split("#")[0]);
    } catch {
      // A notebook's frame has no address, and browsers limit how often an address may change.
    }
  }

  function read() {
    const fields = new URLSearchParams(location.hash.slice(1));
    if (fields.get("file") !== file) return;
    const changes = { ...data.start };
    for (const [key, text] of fields) {
      const choices = byId(key)?.options && [...byId(key).options].map((option) => option.value);
      if (key === "search") changes.search = text;
      else if (key === "all" || key === "reversed") changes[key] = text === "true";
      else if (key === "sort") changes.sort = columns.has(text) ? text : null;
      else if (key in CONTROLS && choices?.includes(text)) changes[key] = CONTROLS[key].read ? CONTROLS[key].read(text) : text;
    }
    changeView(changes);
    const kind = fields.has("ops") ? "ops" : "nodes";
    const some = fromRuns(fields.get(kind) ?? "", { ops, nodes }[kind]);
    const row = { name: fields.get("name") ?? "", detail: fields.get("detail") ?? "", part: fields.get("part"), [kind]: some };
    for (const key of FLAGS) row[key] = fields.has(key);
    select(some.length ? row : null, "address");
  }

  read();
  addEventListener("hashchange", read);
  listeners.view.push(write);
  listeners.selection.push(write);
}
