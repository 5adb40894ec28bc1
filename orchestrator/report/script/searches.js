// Shows past races and bisections: each one's verdict, and how far it took each checkpoint.

import { bars, card, showCards } from "charts";
import { data } from "data";
import { element, plain, sayEmpty } from "dom";
import { FILTERING, nothingMatches, selection } from "filter";
import { counted, figure } from "format";
import { follow } from "view";

const STATES = { best: "#1aa672", tied: "#3b82e6", tried: "#3b82e6", worse: "#7f8b9a" };

function draw(points) {
  const places = points.map((_, place) => place);
  const trace = {
    x: points.map((point) => point.value), y: places, mode: "markers", error_x: bars(points, "#8793a1"), showlegend: false,
    marker: { size: 8, color: points.map((point) => STATES[point.state] ?? STATES.worse) }, hoverinfo: "text",
    hovertext: points.map((point) => plain(`${point.name}: ${figure(point.value)} on ${counted(point.n, "sample")}`)),
  };
  const ticktext = points.map((point) => plain(`${point.name} (${point.state})`));
  return { traces: [trace], layout: { yaxis: { tickvals: places, ticktext, range: [points.length - 0.5, -0.5] } } };
}

function searchCard(search) {
  const points = search.checkpoints.filter((point) => point.value !== null);
  const subtitle = `run ${search.run}, ${search.metric}, ${Math.round(100 * search.share)}% of a full sweep's requests`;
  const node = card(`${search.kind} on ${search.task}`, subtitle, 50 + 18 * points.length, () => draw(points));
  node.append(element("p", { className: "verdict" }, search.sentence));
  return node;
}

function show() {
  const { hasTask, hasLine } = selection();
  const searches = data.searches.filter((search) => search.tasks.some(hasTask) && search.lines.some(hasLine));
  sayEmpty("searches", !searches.length && nothingMatches());
  showCards("searches", searches.map(searchCard));
}

export function start() {
  follow(FILTERING, show);
  return data.searches.length > 0;
}
