// Formats numbers as flopsx/units.py does. A test holds the two together.

const threeDigits = (value) => value.toFixed(value >= 99.95 ? 0 : value >= 9.995 ? 1 : 2);

function scaled(value, units) {
  let unit = 0;
  for (; value >= 999.5 && unit < units.length - 1; unit++) value /= 1000;
  return (unit ? threeDigits(value) : value.toFixed(0)) + units[unit];
}

const count = (value) => scaled(value, ["", ..."kMGTPEZY"]);
const calls = (value) => (value % 1 && value < 10 ? String(Number(value.toPrecision(2))) : count(value));
const percent = (share) => (share > 0 && share < 0.001 ? "under 0.1%" : `${(100 * share).toFixed(1)}%`);
const plural = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const roundNumber = (text) => text.replace(/\.0+(?!\d)/, "");

function duration(seconds) {
  if (seconds >= 99.95 * 60) return `${threeDigits(seconds / 3600)}h`;
  if (seconds >= 999.5) return `${(seconds / 60).toFixed(0)}min`;
  return seconds ? scaled(seconds * 1e9, ["ns", "µs", "ms", "s"]) : "0";
}
