// Says what the filter, the switches and the legend leave to be shown. Every section asks here.

import { AXES, data, lines, pointsOf } from "data";
import { view } from "view";

/** These parts of the view decide what is shown. */
export const FILTERING = ["filter", "hide", "members"];

const tasks = [...new Set(data.measures.map((measure) => measure.task))];
const escaped = (text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");

function expression(glob) {
  const parts = glob.match(/\[!?[^\]]+\]|./gsu).map((part) => {
    if (part.length > 2) return `[${part.slice(1, -1).replace(/[\\^[]/g, "\\$&").replace(/^!/, "^")}]`;
    return { "*": ".*", "?": "." }[part] ?? escaped(part);
  });
  try {
    return new RegExp(`^${parts.join("").replace(/(\.\*)+/g, ".*")}$`, "is");
  } catch {
    return /$^/; // Its range is backwards, as in [9-0].
  }
}

/** A word is a name or a glob, as on the command line, and failing that a part of a name. It picks tasks or models. */
function meaning(word) {
  const pattern = expression(word);
  const tests = [(name) => name === word || pattern.test(name), (name) => name.toLowerCase().includes(word.toLowerCase())];
  for (const test of tests) {
    const found = { word, tasks: tasks.filter(test), lines: [] };
    if (!found.tasks.length) found.lines = data.lines.filter(({ name, model }) => test(name) || test(model)).map(({ name }) => name);
    if (found.tasks.length || found.lines.length) return found;
  }
  return { word, tasks: [], lines: [] };
}

export function hiddenLines() {
  try {
    return lines.filter((line) => JSON.parse(view.hide).includes(line));
  } catch {
    return []; // The address was cut short.
  }
}

export function selection() {
  const words = view.filter.split(",").map((word) => word.trim()).filter(Boolean).map(meaning);
  const unmatched = words.filter((word) => !word.tasks.length && !word.lines.length).map(({ word }) => word);
  const [named, models] = ["tasks", "lines"].map((kind) => new Set(words.flatMap((word) => word[kind])));
  const isVoid = words.length > 0 && unmatched.length === words.length;
  const hidden = new Set(hiddenLines());
  return {
    unmatched,
    hasTask: (task) => !isVoid && (!named.size || named.has(task)),
    hasLine: (line) => !isVoid && !hidden.has(line) && (!models.size || models.has(line)),
    showsMembers: named.size > 0 || Boolean(view.members),
  };
}

export const axis = () => (Object.hasOwn(AXES, view.x) && data.axes.includes(view.x) ? view.x : "step");
export const metric = () => (data.metrics.includes(view.metric) ? view.metric : "");

/** Tells whether a place lies within the range, which is written as 1000:5000 or 2B:. */
export function isInRange(place) {
  const [first, last] = view.range.split(":").map((end) => {
    const [, number, scale] = end.trim().toLowerCase().match(/^([\d.]+(?:e\+?\d+)?)([kmbt]?)$/) ?? [];
    return number * 1000 ** (scale ? "kmbt".indexOf(scale) + 1 : 0);
  });
  return place === null || !(place < first || place > last);
}

/** Returns the measures to show, each with the `points` that are left of it. */
export function shownMeasures() {
  const { hasTask, hasLine, showsMembers } = selection();
  const [x, name] = [axis(), metric()];
  return data.measures
    .filter((measure) => hasTask(measure.task) && (measure.top || showsMembers) && (name ? measure.metric === name : measure.main))
    .map((measure) => ({ ...measure, points: pointsOf(measure).filter((point) => hasLine(point.line) && isInRange(point[x])) }))
    .filter((measure) => measure.points.length);
}

export function nothingMatches() {
  const parts = [view.filter.trim() && `the filter “${view.filter.trim()}”`, metric() && `the metric ${metric()}`];
  parts.push(view.range && `the range ${view.range}`, hiddenLines().length && "the models that are ticked");
  return `Nothing here matches ${parts.filter(Boolean).join(" and ") || "this view"}.`;
}
