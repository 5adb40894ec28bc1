// Shows the table of checkpoints against tasks, and saves it.

import { data } from "data";
import { $, download, element, refill, sayEmpty, table } from "dom";
import { FILTERING, nothingMatches, shownMeasures } from "filter";
import { caption, figure, joined, spread } from "format";
import { change, follow, view } from "view";

const PAGE_ROWS = 50;
const PRINTED_COLUMNS = 4;

function columnOf(measure) {
  const points = new Map(measure.points.map((point) => [point.index, point]));
  const merits = measure.points.filter((point) => point.value !== null).map((point) => measure.sign * point.value);
  const [worst, best] = [Math.min(...merits), Math.max(...merits)];
  const merit = (index) => ((points.get(index)?.value ?? null) === null ? -Number.MAX_VALUE : measure.sign * points.get(index).value);
  const cell = (index) => {
    const point = points.get(index);
    if (!point || point.value === null) return element("td", { className: "worse" }, point ? "diverged" : "");
    const shade = best > worst ? (merit(index) - worst) / (best - worst) : 0;
    const title = joined(point.note, measure.settings, data.lines.find((line) => line.name === point.line).engine);
    const properties = { className: shade === 1 ? "best" : "", title, style: `background: rgb(59 130 230 / ${0.32 * shade})` };
    return element("td", properties, (point.note ? "*" : "") + figure(point.value), element("small", {}, ` ${spread(point)}`));
  };
  return { measure, key: joined(measure.task, measure.title, measure.variant), points, merit, cell };
}

function contents() {
  const columns = shownMeasures().map(columnOf);
  const indexes = [...data.subjects.keys()].filter((index) => columns.some((column) => column.points.has(index)));
  const sorting = columns.find((column) => column.key === view.sort);
  if (sorting) indexes.sort((one, other) => sorting.merit(other) - sorting.merit(one));
  return { columns, indexes };
}

function tableOf(columns, indexes) {
  const head = (key, title, ...details) => element("th", { scope: "col", ariaSort: key && key === view.sort ? "descending" : null },
    element("button", { name: `sort ${key}`, onclick: () => change({ sort: key, page: 0 }) }, title + (key && key === view.sort ? " ▾" : "")),
    ...details.map((text) => element("small", {}, text)));
  const heads = columns.map(({ key, measure }) => head(key, measure.task, measure.title + (measure.sign < 0 ? " ↓" : ""), measure.options));
  const rows = indexes.map((index) =>
    element("tr", {}, element("th", { scope: "row" }, data.subjects[index].name), ...columns.map((column) => column.cell(index))));
  return table([head("", "checkpoint"), ...heads], rows);
}

function show() {
  const { columns, indexes } = contents();
  sayEmpty("table", !columns.length && nothingMatches());
  const pages = Math.ceil(indexes.length / PAGE_ROWS);
  const page = Math.max(0, Math.min(pages - 1, Math.floor(Number(view.page)) || 0));
  const [first, last] = [page * PAGE_ROWS, Math.min(indexes.length, (page + 1) * PAGE_ROWS)];
  refill($("#table .scroll"), tableOf(columns, indexes.slice(first, last)));
  const turns = Object.entries({ First: 0, Previous: page - 1, Next: page + 1, Last: pages - 1 }).map(([name, to]) => {
    const leadsAway = to >= 0 && to < pages && to !== page;
    return element("button", { name, ariaDisabled: !leadsAway, onclick: () => leadsAway && change({ page: to }) }, name);
  });
  refill($("#table .pages"), ...(pages > 1 ? [...turns, `${first + 1} to ${last} of ${indexes.length}`] : []));
}

/** Paper gets every row, in blocks of columns that fit it. */
function showForPrint() {
  const { columns, indexes } = contents();
  const blocks = Map.groupBy(columns, (_, place) => Math.floor(place / PRINTED_COLUMNS)).values();
  refill($("#table .scroll"), ...[...blocks].map((block) => tableOf(block, indexes)));
}

function save() {
  const { columns, indexes } = contents();
  // A spreadsheet would run some texts as formulas.
  const cell = (value) => (typeof value === "string" ? `"${value.replace(/^\s*[=+\-@]/, "'$&").replaceAll('"', '""')}"` : value ?? "");
  const parts = ["", " stderr", " 95% low", " 95% high", " notes"];
  const titles = columns.flatMap(({ measure }) => parts.map((part) => `${measure.task} (${caption(measure)})${part}`));
  const rows = indexes.map((index) => {
    const { name, line, step, tokens, flops } = data.subjects[index];
    const points = columns.map((column) => column.points.get(index) ?? {});
    const scores = points.flatMap(({ value, stderr, low, high, note }) => [value, stderr, low, high, value === null ? "diverged" : note]);
    return [name, data.lines.find((other) => other.name === line).engine, step, tokens, flops, ...scores];
  });
  const text = [["checkpoint", "engine", "step", "tokens", "flops", ...titles], ...rows].map((row) => `${row.map(cell).join(",")}\r\n`);
  download("scores.csv", URL.createObjectURL(new Blob(["\ufeff", ...text], { type: "text/csv" })));
}

export function start() {
  $("#table .save button").onclick = save;
  addEventListener("beforeprint", showForPrint);
  addEventListener("afterprint", show);
  follow([...FILTERING, "metric", "x", "range", "sort", "page"], show);
  return true;
}
