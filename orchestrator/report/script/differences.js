// Draws one run less another, with the band of that difference and each task's verdict.

import { band, bars, card, showCards, styleOf } from "charts";
import { AXES, data } from "data";
import { $, element, offer, plain, sayEmpty } from "dom";
import { FILTERING, axis, isInRange, metric, nothingMatches, selection } from "filter";
import { counted, interval, joined, pValue, signed } from "format";
import { change, follow, view } from "view";

const nameOf = (pair) => `${pair.b} less ${pair.a}`;

function draw(pair, points, x) {
  const { color } = styleOf(pair.b);
  const trace = {
    name: plain(nameOf(pair)), x: points.map((point) => point[x]), y: points.map((point) => point.value),
    mode: "lines+markers", line: { color }, marker: { size: 5 }, error_y: points.length === 1 ? bars(points, color) : undefined,
    hovertext: points.map((point) => plain(`${point.b}: ${signed(point.value)} (${interval(point) || "untested"})`)), hoverinfo: "text",
  };
  const xaxis = { title: { text: AXES[x], standoff: 4 }, exponentformat: x === "flops" ? "e" : "B" };
  return { traces: [band(points, x, color), trace], layout: { xaxis, yaxis: { zeroline: true, zerolinecolor: "#888", rangemode: "tozero" } } };
}

function differenceCard(pair, curve, x) {
  const { overall } = curve;
  const points = curve.points.filter((point) => isInRange(point[x]));
  const subtitle = joined(curve.title, curve.label, curve.sign < 0 && "lower is better");
  const node = card(curve.task, subtitle, 180, () => draw(pair, points, x));
  const over = overall.points < curve.shared ? `${overall.points} of ${curve.shared} points` : counted(overall.points, "point");
  const test = joined(interval(overall), overall.p_holm !== null && `p ${pValue(overall.p_holm)}`);
  node.append(element("p", { className: "verdict" }, element("span", { className: overall.verdict }, overall.verdict),
    ` ${signed(overall.difference)} over ${over}${test && ` (${test})`}`));
  return node;
}

function show() {
  const { hasTask, hasLine } = selection();
  const x = axis();
  const pairs = data.differences.filter((pair) => hasLine(pair.a) && hasLine(pair.b));
  const name = offer($("#differences select"), pairs.map((pair) => [nameOf(pair), nameOf(pair)]), view.runs);
  const pair = pairs.find((other) => nameOf(other) === name);
  const placed = (pair?.curves ?? []).filter((curve) => curve.axes.includes(x));
  const curves = placed.filter((curve) => curve.metric === metric() && hasTask(curve.task));
  const reason = pair && !placed.length ? `These runs have no checkpoints at the same ${AXES[x]}.` : nothingMatches();
  sayEmpty("differences", !curves.length && reason);
  showCards("differences", curves.map((curve) => differenceCard(pair, curve, x)));
}

export function start() {
  $("#differences select").onchange = (event) => change({ runs: event.target.value });
  follow([...FILTERING, "metric", "x", "range", "runs"], show);
  return data.differences.length > 0;
}
