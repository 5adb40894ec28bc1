// Shows where the time of each run of evalsweep went.

import { COLOURS, card, showCards } from "charts";
import { data } from "data";
import { plain, sayEmpty } from "dom";
import { FILTERING, nothingMatches, selection } from "filter";
import { counted } from "format";
import { follow } from "view";

const PARTS = { preparing: COLOURS[4], hashing: COLOURS[5], loading: COLOURS[1], computing: COLOURS[2], waiting: "#b8c0ca" };
// Each has its name, its seconds, and the length of run above which it is used.
const UNITS = [["hours", 3600, 7200], ["minutes", 60, 300]];

function draw(runs) {
  const longest = Math.max(...runs.map((run) => run.seconds.computing + run.seconds.waiting + run.seconds.loading));
  const [unit, size] = UNITS.find(([, , above]) => longest > above) ?? ["seconds", 1];
  const names = runs.map((run) => plain(`run ${run.id}, ${run.started_at.slice(0, 10)}, ${run.state}`));
  const traces = Object.entries(PARTS).map(([name, color]) => ({
    type: "bar", orientation: "h", name, marker: { color }, y: names, x: runs.map((run) => (run.seconds[name] || 0) / size),
    hovertemplate: `%{x:.1f} ${unit}`,
  }));
  const layout = {
    barmode: "stack", showlegend: true, legend: { orientation: "h", traceorder: "normal", y: 1, yanchor: "bottom", itemclick: false },
    xaxis: { title: { text: unit, standoff: 4 } }, yaxis: { autorange: "reversed" },
  };
  return { traces, layout };
}

function show() {
  const { hasTask, hasLine } = selection();
  const runs = data.runs.filter((run) => run.tasks.some(hasTask) && run.lines.some(hasLine));
  const tokens = (kind) => runs.reduce((sum, run) => sum + (run.tokens[kind] || 0), 0);
  const subtitle = `${counted(tokens("computed"), "token")} computed, ${tokens("saved").toLocaleString("en")} saved by shared prefixes`;
  sayEmpty("time", !runs.length && nothingMatches());
  showCards("time", runs.length ? [card(counted(runs.length, "run"), subtitle, 110 + 26 * runs.length, () => draw(runs), "card wide")] : []);
}

export function start() {
  follow(FILTERING, show);
  return data.runs.length > 0;
}
