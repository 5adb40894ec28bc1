// Draws a chart in a card, and saves it. Its colours suit both themes, and the style sheet gives its text theirs.

import { lines } from "data";
import { $, download, element, plain } from "dom";

export const COLOURS = ["#3b82e6", "#e07b16", "#1aa672", "#d0509f", "#8f6fe0", "#14a0b8", "#a8863d", "#7f8b9a"];
const SYMBOLS = ["circle", "square-open", "diamond-open", "triangle-up-open", "hexagon-open", "star-open", "cross-open"];
const DASHES = ["solid", "dash", "dashdot", "longdash", "longdashdot"];

/** Lines differ in shape and dash as well as colour, so that none hides another that it lies on, even in grey print. */
export function styleOf(line) {
  const place = lines.indexOf(line);
  const pick = (styles) => styles[place % styles.length];
  return { color: pick(COLOURS), symbol: pick(SYMBOLS), dash: pick(DASHES), size: place % SYMBOLS.length ? 8 : 5 };
}

export function band(points, x, color) {
  const bounded = points.filter((point) => point.low !== null);
  const places = bounded.map((point) => point[x]);
  return {
    name: "band", x: [...places, ...places.toReversed()], fill: "toself", fillcolor: `${color}26`, mode: "none",
    y: [...bounded.map((point) => point.high), ...bounded.map((point) => point.low).reverse()],
    hoverinfo: "skip", showlegend: false,
  };
}

export function bars(points, color) {
  const reach = (end) => points.map((point) => Math.abs((point[end] ?? point.value) - point.value));
  return { symmetric: false, array: reach("high"), arrayminus: reach("low"), color, thickness: 1.2, width: 3 };
}

function figureOf({ traces, layout }) {
  // A swipe is for scrolling the page. The range is set in the header, where the address can hold it.
  const axis = (settings) => ({ automargin: true, fixedrange: true, gridcolor: "#8884", zeroline: false, ...settings });
  return {
    data: traces,
    layout: {
      margin: { l: 10, r: 10, t: 8, b: 10 }, font: { family: "system-ui, sans-serif", size: 11, color: "#39424e" },
      paper_bgcolor: "#0000", plot_bgcolor: "#0000", hoverlabel: { bgcolor: "#fff", font: { color: "#1c2430" } },
      showlegend: false, hovermode: "closest", dragmode: false, ...layout, xaxis: axis(layout.xaxis), yaxis: axis(layout.yaxis),
    },
  };
}

// A chart is drawn only when it comes into view, since there may be hundreds.
const undrawn = new Map();
const watcher = new IntersectionObserver((entries) => {
  for (const entry of entries) if (entry.isIntersecting) paint(entry.target);
}, { rootMargin: "200px" });

function paint(chart) {
  const draw = undrawn.get(chart);
  forget(chart);
  if (draw) Plotly.newPlot(chart, { ...figureOf(draw()), config: { displayModeBar: false, responsive: true } });
}

function forget(chart) {
  watcher.unobserve(chart);
  undrawn.delete(chart);
}

export function paintAll() {
  for (const chart of [...undrawn.keys()]) paint(chart);
}

export function fitAll() {
  for (const chart of document.querySelectorAll(".js-plotly-plot")) Plotly.relayout(chart, { autosize: true });
}

async function save(title, subtitle, height, draw, format) {
  const { data, layout } = figureOf(draw());
  Object.assign(layout, {
    title: { text: plain(title), subtitle: { text: plain(subtitle) }, x: 0.02 }, margin: { l: 20, r: 20, t: 70, b: 20 },
    showlegend: true, legend: {}, paper_bgcolor: "#fff", font: { ...layout.font, size: 13 },
  });
  const size = { width: 900, height: Math.max(480, height + 100), scale: format === "png" ? 2 : 1 };
  download(`${title}.${format}`, await Plotly.toImage({ data, layout }, { format, ...size }));
}

export function card(title, subtitle, height, draw, className = "card") {
  const chart = element("div", { className: "chart", style: `height: ${height}px`, role: "img", ariaLabel: `${title}: ${subtitle}` });
  undrawn.set(chart, draw);
  watcher.observe(chart);
  const buttons = ["png", "svg"].map((format) => element("button", {
    ariaLabel: `Save ${title} as ${format.toUpperCase()}`, onclick: () => save(title, subtitle, height, draw, format),
  }, format.toUpperCase()));
  const head = element("div", { className: "head" }, element("h3", {}, title), element("span", { className: "save" }, ...buttons));
  return element("div", { className }, head, element("small", {}, subtitle), chart);
}

export function showCards(section, cards) {
  for (const chart of document.querySelectorAll(`#${section} .chart`)) {
    forget(chart);
    Plotly.purge(chart);
  }
  $(`#${section} .cards`).replaceChildren(...cards);
}
