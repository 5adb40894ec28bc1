// Connects the header's controls and the legend to the view. They show what the address says, and nothing else.

import { styleOf } from "charts";
import { AXES, data, lines } from "data";
import { $, element, offer, refill } from "dom";
import { axis, hiddenLines, metric, selection } from "filter";
import { change, follow, view } from "view";

const GLYPHS = { circle: "●", square: "□", diamond: "◇", triangle: "△", hexagon: "⬡", star: "☆", cross: "✚" };

function showControls() {
  offer($("#metric"), [["", "main"], ...data.metrics.map((name) => [name, name])], metric());
  offer($("#x"), data.axes.map((name) => [name, AXES[name]]), axis());
  document.documentElement.dataset.theme = offer($("#theme"), [["", "auto"], ["light", "light"], ["dark", "dark"]], view.theme);
  $("#search").value = view.filter;
  $("#range").value = view.range;
  $("#members").checked = Boolean(view.members);
  const { unmatched } = selection();
  $("#unmatched").textContent = unmatched.length ? `No task or model matches ${unmatched.join(", ")}.` : "";
}

function showLegend() {
  const hidden = hiddenLines();
  refill($("#legend"), ...lines.map((line) => {
    const others = hidden.filter((other) => other !== line);
    const onchange = (event) => change({ hide: JSON.stringify(event.target.checked ? others : [...others, line]) });
    const { color, symbol } = styleOf(line);
    const box = element("input", { type: "checkbox", name: line, checked: !hidden.includes(line), style: `accent-color: ${color}`, onchange });
    const glyph = element("span", { style: `color: ${color}`, ariaHidden: true }, GLYPHS[symbol.split("-")[0]]);
    return element("label", { className: hidden.includes(line) ? "off" : "" }, box, " ", glyph, ` ${line}`);
  }));
}

export function start() {
  for (const name of ["metric", "x", "theme"]) $(`#${name}`).onchange = (event) => change({ [name]: event.target.value });
  $("#x").onchange = (event) => change({ x: event.target.value, range: "" });
  $("#search").oninput = (event) => change({ filter: event.target.value, page: 0 }, { isTyped: true });
  $("#range").oninput = (event) => change({ range: event.target.value, page: 0 }, { isTyped: true });
  $("#members").onchange = (event) => change({ members: event.target.checked ? "1" : "" });
  $("#members").closest("label").hidden = data.measures.every((measure) => measure.top);
  follow(["metric", "x", "theme", "filter", "range", "members"], showControls);
  follow(["hide"], showLegend);
  const header = $("header");
  new ResizeObserver(() => document.documentElement.style.setProperty("--header", `${header.offsetHeight}px`)).observe(header);
}
