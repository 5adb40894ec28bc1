// Writes numbers as the command line does.

export const joined = (...parts) => parts.filter(Boolean).join(", ");
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const signed = (value) => (value > 0 ? "+" : "") + figure(value);
export const interval = ({ low, high }) => (low === null ? "" : `${signed(low)} to ${signed(high)}`);

export function figure(value) {
  const size = Math.abs(value);
  if (size < 100) return value.toFixed(4);
  return size < 1e6 ? value.toFixed(1) : value.toExponential(3);
}

/** Returns ± the standard error, or the 95% interval where that would mislead, as it does at 0 of 40. */
export function spread({ value, stderr, low, high }) {
  const reach = 2 * stderr;
  const crosses = (value < reach && low >= 0) || (high <= 1 && value + reach > 1);
  if (low !== null && low < high && (!reach || crosses)) return `[${figure(low)}, ${figure(high)}]`;
  return stderr === null ? "" : `±${figure(stderr)}`;
}

export const score = (point) => (point.value === null ? "diverged" : `${figure(point.value)} ${spread(point)}`.trim());

export function pValue(p) {
  if (p === null) return "";
  return p < 0.001 ? "<0.001" : p.toFixed(3);
}

export function caption(measure) {
  const hardware = !measure.options.includes(measure.hardware) && measure.hardware;
  return joined(measure.title, measure.options, hardware, measure.sign < 0 && "lower is better");
}
