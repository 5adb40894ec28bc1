// Draws each measure over the chosen axis, or its checkpoints side by side where there is no curve.

import { band, bars, card, showCards, styleOf } from "charts";
import { AXES } from "data";
import { $, plain, sayEmpty } from "dom";
import { FILTERING, axis, nothingMatches, shownMeasures } from "filter";
import { caption, joined, score } from "format";
import { follow } from "view";

const MOST_LEVELS = 4;
const MOST_MARKERS = 60;

const hover = (points) => ({
  hovertext: points.map((point) => plain(joined(`${point.name}: ${score(point)}`, point.note))), hoverinfo: "text",
});

function curve(line, linePoints, x) {
  const { color, symbol, dash, size } = styleOf(line);
  // A final save yields to the checkpoint at its place.
  const ordered = linePoints.toSorted((one, other) => one[x] - other[x] || one.numbered - other.numbered);
  const points = [...new Map(ordered.map((point) => [point[x], point])).values()];
  const isDense = points.length > MOST_MARKERS;
  return [band(points, x, color), {
    name: plain(line), x: points.map((point) => point[x]), y: points.map((point) => point.value), ...hover(points),
    mode: "lines+markers+text", text: points.map((point) => (point.note ? "*" : "")), textposition: "top center",
    textfont: { color, size: 14 }, line: { color, dash, width: isDense ? 1.2 : 2 }, cliponaxis: false,
    marker: { symbol, size: isDense ? 0 : size }, error_y: points.length === 1 ? bars(points, color) : undefined,
  }];
}

/** Plotly would give a flat curve a range of 1 each way. */
function rangeOf(points) {
  const ends = new Set(points.flatMap((point) => [point.value, point.low, point.high]).filter((end) => end !== null));
  const [value] = ends;
  const reach = Math.abs(value) / 10 || 0.05;
  return ends.size === 1 ? [value ? value - reach : -reach / 20, value + reach] : undefined;
}

function overAxis(all, x) {
  const points = all.filter((point) => point.value !== null);
  const placed = points.filter((point) => point[x] !== null);
  const ends = [Math.min(...placed.map((point) => point[x])), Math.max(...placed.map((point) => point[x]))];
  const levels = points.filter((point) => point.step === null && point[x] === null).slice(0, MOST_LEVELS).map((point) => ({
    name: plain(point.name), x: ends, y: [point.value, point.value], mode: "lines", ...hover([point, point]),
    line: { color: styleOf(point.line).color, dash: "dot", width: 1.5 },
  }));
  const curves = [...Map.groupBy(placed, (point) => point.line)].flatMap(([line, linePoints]) => curve(line, linePoints, x));
  const diverged = all.filter((point) => point.value === null && point[x] !== null);
  const crosses = {
    name: "diverged", x: diverged.map((point) => point[x]), y: diverged.map(() => 0.04), yaxis: "y2", mode: "markers",
    marker: { symbol: "x", size: 10, color: diverged.map((point) => styleOf(point.line).color) }, ...hover(diverged),
  };
  const layout = {
    hovermode: "x unified", xaxis: { title: { text: AXES[x], standoff: 4 }, exponentformat: x === "flops" ? "e" : "B" },
    yaxis: { range: rangeOf(points) }, yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
  };
  return { traces: [...levels, ...curves, ...(diverged.length ? [crosses] : [])], layout };
}

function sideBySide(points) {
  const short = (name) => plain(name.length > 34 ? `…${name.slice(-33)}` : name);
  const places = points.map((_, place) => place);
  const trace = {
    x: points.map((point) => point.value), y: places, mode: "markers", error_x: bars(points, "#8793a1"), ...hover(points),
    marker: { size: 9, color: points.map((point) => styleOf(point.line).color) }, showlegend: false,
  };
  const ticktext = points.map((point) => short(point.value === null ? `${point.name} (diverged)` : point.name + (point.note ? "*" : "")));
  return { traces: [trace], layout: { xaxis: { range: rangeOf(points) }, yaxis: { tickvals: places, ticktext, range: [points.length - 0.5, -0.5] } } };
}

function show() {
  const [measures, x] = [shownMeasures(), axis()];
  sayEmpty("curves", !measures.length && nothingMatches());
  const unplaced = new Set();
  showCards("curves", measures.map(({ points, ...measure }) => {
    if (new Set(points.map((point) => point[x]).filter((place) => place !== null)).size < 2) {
      return card(measure.task, caption(measure), Math.min(600, 50 + 26 * points.length), () => sideBySide(points));
    }
    for (const point of points) if (point[x] === null && point.step !== null) unplaced.add(point.line);
    return card(measure.task, caption(measure), 200, () => overAxis(points, x));
  }));
  $("#curves .unplaced").textContent = unplaced.size ? `Not drawn where its ${AXES[x]} are unknown: ${[...unplaced].join(", ")}.` : "";
}

export function start() {
  follow([...FILTERING, "metric", "x", "range"], show);
  return true;
}
