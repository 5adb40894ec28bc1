// Draws one checkpoint's long-context scores by length, and by where the needle lies.

import { card, showCards } from "charts";
import { data, pointsOf } from "data";
import { $, offer, plain, sayEmpty } from "dom";
import { FILTERING, nothingMatches, selection } from "filter";
import { counted, figure, joined, score } from "format";
import { change, follow, view } from "view";

const SHADES = [[0, "#d1483a"], [0.5, "#f4e3a1"], [1, "#2f9469"]];

const byLength = data.measures.filter((measure) => measure.length && measure.main);
const apartFromLength = (options) => options.split(", ").filter((part) => !/^(length|variant) /.test(part)).join(", ");

function heatMap(title, subtitle, cells, yTitle) {
  const lengths = [...new Set(cells.map((cell) => cell.length))].sort((one, other) => one - other);
  const rows = [...new Set(cells.map((cell) => cell.row))];
  const laidOut = (pick, none = null) => rows.map((row) => lengths.map((length) => {
    const cell = cells.find((other) => other.row === row && other.length === length);
    return cell && cell.value !== null ? pick(cell) : none;
  }));
  return card(title, subtitle, Math.max(130, 70 + 30 * rows.length), () => ({
    traces: [{
      type: "heatmap", x: lengths.map((length) => (length % 1024 ? `${length}` : `${length / 1024}k`)), y: rows.map(plain),
      z: laidOut((cell) => cell.value), text: laidOut((cell) => cell.value.toFixed(2), ""), texttemplate: "%{text}",
      hovertext: laidOut((cell) => plain(cell.detail)), hoverinfo: "text", hoverongaps: false, textfont: { color: "#1c2430" },
      zmin: 0, zmax: 1, colorscale: SHADES, showscale: false, xgap: 2, ygap: 2,
    }],
    layout: {
      xaxis: { type: "category", showgrid: false, title: { text: "length in tokens", standoff: 4 } },
      yaxis: { type: "category", showgrid: false, autorange: "reversed", title: { text: yTitle, standoff: 6 } },
    },
  }));
}

function lengthMaps(measures, index, name) {
  const cells = measures.flatMap((measure) => pointsOf(measure).filter((point) => point.index === index).map((point) => ({
    row: [measure.task, measure.options.match(/variant \w+/)].join(" ").trim(), options: apartFromLength(measure.options),
    length: measure.length, value: point.value, detail: joined(score(point), point.note),
  })));
  return [...Map.groupBy(cells, (cell) => cell.options)].map(([options, group]) => heatMap("Tasks by length", joined(name, options), group, ""));
}

function depthMaps(depths, name) {
  const subtitle = (depth) => joined(name, apartFromLength(depth.options), depth.options.match(/variant \w+/)?.[0]);
  return [...Map.groupBy(depths, (depth) => JSON.stringify([depth.task, subtitle(depth)]))].map(([key, results]) => {
    const cells = results.flatMap(({ length, bands }) => bands.map((band, place) => ({
      row: `${(100 * place) / bands.length}–${(100 * (place + 1)) / bands.length}%`, length,
      value: band && band[0], detail: band && `${figure(band[0])} over ${counted(band[1], "sample")}`,
    })));
    return heatMap(...JSON.parse(key), cells, "needle's depth");
  });
}

function show() {
  const { hasTask, hasLine } = selection();
  const measures = byLength.filter((measure) => hasTask(measure.task));
  const indexes = [...new Set(measures.flatMap((measure) => measure.subjects))].sort((one, other) => other - one);
  const names = indexes.map((index) => data.subjects[index]).filter(({ line }) => hasLine(line)).map(({ name }) => name);
  const name = offer($("#ruler select"), names.map((one) => [one, one]), view.checkpoint);
  const index = data.subjects.findIndex((subject) => subject.name === name);
  const depths = data.depths.filter((depth) => depth.subject === index && hasTask(depth.task));
  sayEmpty("ruler", !names.length && nothingMatches());
  showCards("ruler", [...lengthMaps(measures, index, name), ...depthMaps(depths, name)]);
}

export function start() {
  $("#ruler select").onchange = (event) => change({ checkpoint: event.target.value });
  follow([...FILTERING, "checkpoint"], show);
  return byLength.length > 0;
}
