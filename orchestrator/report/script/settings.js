// Lists what each score was measured with: its task's options, and its model's engine.

import { data } from "data";
import { $, element, refill, sayEmpty, table } from "dom";
import { FILTERING, nothingMatches, shownMeasures } from "filter";
import { follow } from "view";

const row = (name, ...texts) =>
  element("tr", {}, element("th", { scope: "row" }, name), ...texts.map((text) => element("td", { className: "text" }, text)));

function show() {
  const measures = shownMeasures();
  sayEmpty("settings", !measures.length && nothingMatches());
  const shown = new Set(measures.flatMap((measure) => measure.points.map((point) => point.line)));
  const lines = data.lines.filter((line) => shown.has(line.name));
  const variants = new Map(measures.map((measure) => [measure.variant + measure.task, measure])).values();
  refill($("#settings .models"), table(["model", "engine", "engine key"], lines.map((line) => row(line.name, line.engine, line.key))));
  refill($("#settings .tasks"), table(["task", "settings", "variant"], [...variants].map((one) => row(one.task, one.settings, one.variant))));
}

export function start() {
  follow([...FILTERING, "metric", "x", "range"], show);
  return true;
}
