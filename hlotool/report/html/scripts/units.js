// Figures as people read them, as in units.py.

/** Rounds the exact value, and a tie to even, as Python does: 31.25 GiB must read the same in the terminal. */
function rounder(options) {
  const format = new Intl.NumberFormat("en-US", { roundingMode: "halfEven", ...options });
  return (value) => format.format(value.toPrecision(40));
}

const countText = rounder({ maximumFractionDigits: 0 });
const smallText = rounder({ minimumSignificantDigits: 3, maximumSignificantDigits: 3 });
const threeFigures = (value) => (Math.abs(value) >= 99.95 ? countText : smallText)(value);

const TIME_UNITS = [[1, "s"], [1e-3, "ms"], [1e-6, "\u00b5s"], [1e-9, "ns"]];
const BYTE_UNITS = [[2 ** 40, "TiB"], [2 ** 30, "GiB"], [2 ** 20, "MiB"], [2 ** 10, "KiB"]];
const FLOP_UNITS = [[1e18, "EFLOP"], [1e15, "PFLOP"], [1e12, "TFLOP"], [1e9, "GFLOP"], [1e6, "MFLOP"], [1e3, "kFLOP"]];

function unitFor(value, units) {
  return units.find(([size]) => Math.abs(value) >= size * 0.9995);
}

function scaled(value, units, smallest) {
  const unit = unitFor(value, units);
  return unit ? `${threeFigures(value / unit[0])} ${unit[1]}` : `${countText(value)} ${smallest}`;
}

const secondsText = (seconds) => scaled(seconds, TIME_UNITS, seconds ? "ns" : "s");
const bytesText = (bytes) => scaled(bytes, BYTE_UNITS, "B");
const flopsText = (flops) => scaled(flops, FLOP_UNITS, "FLOP");
const percentText = (fraction) => `${(100 * fraction).toFixed(1)}%`;
const likelyText = (range, format) => `likely ${range.map((end) => format(end)).join(" to ")}`;
const signed = (value, format) => `${value > 0 ? "+" : value < 0 ? "\u2212" : ""}${format(Math.abs(value))}`;
const plural = (count, noun) => `${countText(count)} ${noun}${count === 1 ? "" : "s"}`;
const fileAndLine = (source) => source.split(/[/\\]/).at(-1);
const bareShape = (shape) => shape.replace(/\{[^}]*\}|\/\*.*?\*\//g, "");

/** For names that differ only in their numbers: a star stands where they do. */
function sharedName(names) {
  const pieces = names.map((name) => name.split(/(\d+)/));
  return pieces[0].map((piece, index) => (index % 2 && pieces.some((other) => other[index] !== piece) ? "*" : piece)).join("");
}

/** Keeps the end, which is where names differ. */
function clipped(text, length) {
  const kept = Math.min(5, length >> 1);
  return text.length > length ? `${text.slice(0, length - kept - 1)}\u2026${text.slice(-kept)}` : text;
}
