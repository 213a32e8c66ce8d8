"use strict";
// Elements and axes. Names only ever reach the page as text.

const byId = (id) => document.getElementById(id);

function element(tag, className = "", ...content) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...content);
  return made;
}

function button(className, text, onClick) {
  const made = element("button", className, text);
  made.addEventListener("click", onClick);
  return made;
}

function shape(parent, tag, attributes, text = "") {
  const made = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return parent.appendChild(made);
}

function onKeys(target, actions) {
  target.addEventListener("keydown", (event) => {
    if (!Object.hasOwn(actions, event.key) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    actions[event.key](event);
  });
}

function onNewWidth(target, redraw) {
  let width = target.clientWidth;
  addEventListener("resize", () => {
    if (width !== (width = target.clientWidth)) redraw();
  });
}

// A finger is less exact than a dot is small, so a plot takes the nearest mark within its reach.
function nearest(marks, svg, event) {
  const { left, top } = svg.getBoundingClientRect();
  const distance = ({ x, y, r }) => Math.hypot(left + x - event.clientX, top + y - event.clientY) - r;
  return marks.filter((mark) => distance(mark) < 20).sort((a, b) => distance(a) - distance(b))[0];
}

const sum = (items, valueOf) => items.reduce((total, item) => total + valueOf(item), 0);

// From a value to its pixel, over whole powers of ten.
function logAxis(values, from, to) {
  const low = Math.floor(Math.log10(values.reduce((a, b) => Math.min(a, b)) / 1.2));
  const high = Math.ceil(Math.log10(values.reduce((a, b) => Math.max(a, b)) * 1.5));
  const place = (value) => from + ((Math.log10(value) - low) / (high - low)) * (to - from);
  const every = Math.ceil((34 * (high - low)) / Math.abs(to - from));
  place.ticks = Array.from({ length: (high - low) / every + 1 }, (_, step) => 10 ** (low + every * step));
  return place;
}

// A key to the colours that a plot has used, and to no others.
function drawKey(target, bounds) {
  const used = data.bounds.filter((bound) => bounds.has(bound));
  const keys = used.map((bound) => element("span", `key ${bound ?? ""}`, bound ? `${bound}-bound` : "no bound found"));
  target.replaceChildren(...keys);
}
