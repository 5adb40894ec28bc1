"use strict";
// Every name and answer may be a model's or a stranger's text. It reaches the page through `element` or `plain` alone.

const data = JSON.parse(document.getElementById("data").textContent);
const $ = (selector) => document.querySelector(selector);

const COLOURS = ["#2a6fd6", "#e07b16", "#1a9a68", "#c2408f", "#7a57c9", "#14a0b8", "#8c6d31", "#5f6b7a"];
const SHADES = [[0, "#d1483a"], [0.5, "#f4e3a1"], [1, "#2f9469"]];
const PAGE_ROWS = 50;
const MOST_LEVELS = 4;
// Each has its name, its seconds, and the length of run above which it is used.
const TIME_UNITS = [["hours", 3600, 7200], ["minutes", 60, 300]];

const lines = [...new Set(data.subjects.map((subject) => subject.line))];
const hiddenLines = new Set();
const colour = (line) => COLOURS[lines.indexOf(line) % COLOURS.length];

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Plotly reads tags in its labels, and fills in %{...} in its templates.
const plain = (text) => text.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);
const joined = (...parts) => parts.filter(Boolean).join(", ");
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const signed = (value) => (value > 0 ? "+" : "") + figure(value);
const withError = (point) => figure(point.value) + (point.stderr === null ? "" : ` ± ${figure(point.stderr)}`);
const caption = (measure) => joined(measure.metric, measure.options, !measure.options.includes(measure.hardware) && measure.hardware, measure.sign < 0 && "lower is better");

function figure(value) {
  const size = Math.abs(value);
  if (size < 100) return value.toFixed(4);
  return size < 1e6 ? value.toFixed(1) : value.toExponential(3);
}

function pValue(p) {
  if (p === null) return "";
  return p < 0.001 ? "<0.001" : p.toFixed(3);
}

function pointsOf(measure) {
  return measure.subjects.map((index, place) => ({
    ...data.subjects[index], index, value: measure.values[place], stderr: measure.stderrs[place], note: measure.notes[place],
  }));
}

function shownMeasures() {
  const text = $("#search").value.trim().toLowerCase();
  return data.measures.filter((measure) =>
    (text ? measure.task.toLowerCase().includes(text) : measure.top || $("#members").checked));
}

function dropdown(label, options, onChoice) {
  const select = element("select", { onchange: () => onChoice(Number(select.value)) });
  for (const [value, text] of options) select.append(element("option", { value }, text));
  onChoice(options[0][0]);
  return element("label", {}, `${label} `, select);
}

// A chart is drawn only when it comes into view, since there may be hundreds.
const drawings = new WeakMap();
const watcher = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    watcher.unobserve(target);
    const { traces, layout } = drawings.get(target)();
    const axis = (settings) => ({ automargin: true, gridcolor: "#eceff3", zeroline: false, ...settings });
    Plotly.newPlot(target, traces, {
      margin: { l: 10, r: 10, t: 8, b: 10 }, font: { family: "system-ui, sans-serif", size: 11, color: "#4a5563" },
      showlegend: false, hovermode: "closest", ...layout, xaxis: axis(layout.xaxis), yaxis: axis(layout.yaxis),
    }, { displayModeBar: false, responsive: true });
  }
}, { rootMargin: "200px" });

function card(title, subtitle, height, draw, className = "card") {
  const chart = element("div", { className: "chart", style: `height: ${height}px` });
  drawings.set(chart, draw);
  watcher.observe(chart);
  return element("div", { className }, element("h3", {}, title), element("small", {}, subtitle), chart);
}

function showCards(section, cards) {
  for (const chart of document.querySelectorAll(`${section} .chart`)) {
    watcher.unobserve(chart);
    Plotly.purge(chart);
  }
  $(`${section} .cards`).replaceChildren(...cards);
}

// Curves

const hover = (points) => ({
  hovertext: points.map((point) => plain(joined(`${point.name}: ${withError(point)}`, point.note))), hoverinfo: "text",
});
const symbols = (points) => points.map((point) => (point.note ? "circle-open" : "circle"));
const bars = (points, color) => ({ array: points.map((point) => 1.96 * point.stderr), color, thickness: 1.2, width: 3 });

function curve(points, color) {
  const withErrors = points.filter((point) => point.stderr !== null);
  const edge = (way) => withErrors.map((point) => point.value + way * 1.96 * point.stderr);
  const steps = withErrors.map((point) => point.step);
  const band = {
    name: "band", x: [...steps, ...steps.toReversed()], y: [...edge(1), ...edge(-1).reverse()], fill: "toself",
    fillcolor: `${color}26`, mode: "none", hoverinfo: "skip",
  };
  const sizes = points.map((point) => (point.note ? 8 : points.length > 60 ? 0 : 5));
  return [band, {
    x: points.map((point) => point.step), y: points.map((point) => point.value), mode: "lines+markers", ...hover(points),
    line: { color, width: points.length > 60 ? 1.2 : 2 }, error_y: withErrors.length === 1 ? bars(points, color) : undefined,
    marker: { size: sizes, symbol: symbols(points), opacity: 1, line: { color, width: 1 } },
  }];
}

function overSteps(points) {
  const stepped = points.filter((point) => point.step !== null);
  const ends = [Math.min(...stepped.map((point) => point.step)), Math.max(...stepped.map((point) => point.step))];
  const levels = points.filter((point) => point.step === null).slice(0, MOST_LEVELS).map((point) => ({
    x: ends, y: [point.value, point.value], mode: "lines", line: { color: colour(point.line), dash: "dot", width: 1.5 },
    ...hover([point, point]),
  }));
  const curves = [...Map.groupBy(stepped, (point) => point.line)].flatMap(([line, linePoints]) => curve(linePoints, colour(line)));
  return { traces: [...levels, ...curves], layout: { xaxis: { title: { text: "step", standoff: 4 } } } };
}

function sideBySide(points) {
  const short = (name) => plain(name.length > 34 ? `…${name.slice(-33)}` : name);
  const places = points.map((_, place) => place);
  const trace = {
    x: points.map((point) => point.value), y: places, mode: "markers", error_x: bars(points, "#8793a1"), ...hover(points),
    marker: { size: 9, symbol: symbols(points), color: points.map((point) => colour(point.line)) },
  };
  const yaxis = { tickvals: places, ticktext: points.map((point) => short(point.name)), range: [points.length - 0.5, -0.5] };
  return { traces: [trace], layout: { yaxis } };
}

function showCurves() {
  showCards("#curves", shownMeasures().flatMap((measure) => {
    const points = pointsOf(measure).filter((point) => !hiddenLines.has(point.line));
    const steps = new Set(points.map((point) => point.step).filter((step) => step !== null));
    const [draw, height] = steps.size > 1 ? [overSteps, 200] : [sideBySide, Math.min(600, 50 + 26 * points.length)];
    return points.length ? [card(measure.task, caption(measure), height, () => draw(points))] : [];
  }));
}

function showLegend() {
  $("#legend").append(...lines.map((line) => {
    const box = element("input", { type: "checkbox", checked: true, style: `accent-color: ${colour(line)}` });
    box.onchange = () => {
      if (box.checked) hiddenLines.delete(line);
      else hiddenLines.add(line);
      showCurves();
    };
    return element("label", {}, box, ` ${line}`);
  }));
}

// The table

const table = { sortedBy: null, page: 0 };

function tableColumn(measure) {
  const points = new Map(pointsOf(measure).map((point) => [point.index, point]));
  const merits = measure.values.map((value) => measure.sign * value);
  const [worst, best] = [Math.min(...merits), Math.max(...merits)];
  const merit = (index) => (points.has(index) ? measure.sign * points.get(index).value : -Number.MAX_VALUE);
  const cell = (index) => {
    const point = points.get(index);
    if (!point) return element("td");
    const shade = best > worst ? (merit(index) - worst) / (best - worst) : 0;
    const properties = { className: shade === 1 ? "best" : "", title: point.note || "", style: `background: rgb(42 111 214 / ${0.32 * shade})` };
    const error = point.stderr === null ? "" : element("small", {}, ` ±${figure(point.stderr)}`);
    return element("td", properties, (point.note ? "*" : "") + figure(point.value), error);
  };
  return { measure, points, merit, cell };
}

function showTable(changes = {}) {
  Object.assign(table, { page: 0 }, changes);
  const columns = shownMeasures().map(tableColumn);
  const indexes = [...data.subjects.keys()].filter((index) => columns.some((column) => column.points.has(index)));
  const sorting = columns.find((column) => column.measure === table.sortedBy);
  if (sorting) indexes.sort((one, other) => sorting.merit(other) - sorting.merit(one));
  const heads = columns.map(({ measure }) => element("th", { onclick: () => showTable({ sortedBy: measure }) },
    measure.task + (measure === table.sortedBy ? " ▾" : ""),
    element("small", {}, measure.metric + (measure.sign < 0 ? " ↓" : "")), element("small", {}, measure.options)));
  const [first, last] = [table.page * PAGE_ROWS, Math.min(indexes.length, (table.page + 1) * PAGE_ROWS)];
  const rows = indexes.slice(first, last).map((index) =>
    element("tr", {}, element("td", {}, data.subjects[index].name), ...columns.map((column) => column.cell(index))));
  const corner = element("th", { onclick: () => showTable({ sortedBy: null }) }, "checkpoint");
  $("#table .scroll").replaceChildren(
    element("table", {}, element("thead", {}, element("tr", {}, corner, ...heads)), element("tbody", {}, ...rows)));
  const pages = Math.ceil(indexes.length / PAGE_ROWS);
  const turn = (text, page) =>
    element("button", { disabled: page < 0 || page >= pages || page === table.page, onclick: () => showTable({ page }) }, text);
  const turns = [turn("First", 0), turn("Previous", table.page - 1), turn("Next", table.page + 1), turn("Last", pages - 1)];
  $("#table .controls").replaceChildren(...(pages > 1 ? [...turns, `${first + 1} to ${last} of ${indexes.length}`] : []));
}

// Long context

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

function showRuler() {
  const measures = data.measures.filter((measure) => measure.length);
  const indexes = [...new Set(measures.flatMap((measure) => measure.subjects))].sort((one, other) => other - one);
  if (!indexes.length) return false;
  $("#ruler .controls").append(dropdown("Checkpoint", indexes.map((index) => [index, data.subjects[index].name]), (index) => {
    const cells = measures.flatMap((measure) => pointsOf(measure).filter((point) => point.index === index).map((point) => ({
      row: [measure.task, measure.options.match(/variant \w+/)].join(" ").trim(), options: apartFromLength(measure.options),
      length: measure.length, value: point.value, detail: joined(withError(point), point.note),
    })));
    const maps = [...Map.groupBy(cells, (cell) => cell.options)].map(([options, group]) => heatMap("Tasks by length", options, group, ""));
    const depths = Map.groupBy(data.depths.filter((depth) => depth.subject === index),
      (depth) => JSON.stringify([depth.task, joined(apartFromLength(depth.options), depth.options.match(/variant \w+/)?.[0])]));
    for (const [key, results] of depths) {
      const bands = results.flatMap(({ length, bands }) => bands.map((band, place) => ({
        row: `${(100 * place) / bands.length}–${(100 * (place + 1)) / bands.length}%`, length,
        value: band && band[0], detail: band && `${figure(band[0])} over ${counted(band[1], "sample")}`,
      })));
      maps.push(heatMap(...JSON.parse(key), bands, "needle's depth"));
    }
    showCards("#ruler", maps);
  }));
  return true;
}

// Flipped samples

function flipCard(flip, comparison) {
  const side = (title, text) => element("div", {}, element("small", {}, title), element("pre", {}, text));
  return element("div", { className: "card" },
    element("h3", {}, element("span", { className: flip.flip }, flip.flip), ` ${flip.task}, doc ${flip.doc_id}`),
    element("pre", { className: "prompt" }, flip.prompt),
    element("div", { className: "sides" }, side("target", flip.target),
      ...[comparison.a, comparison.b].map((name, place) => side(`${name}: ${flip.scores[place]}`, flip.answers[place]))));
}

function showComparison(comparison) {
  const pick = (task, row) => {
    $("#flips tr.chosen")?.classList.remove("chosen");
    row.classList.add("chosen");
    const total = task.fixed + task.broke;
    let text = `${counted(total, "sample")} flipped.`;
    if (total > task.flips.length) text = `${task.flips.length} of ${total} are shown. \`evalsweep samples --flipped\` has all.`;
    if (task.fixed === null) text = "Its samples cannot be paired as right or wrong.";
    $("#flips .samples").replaceChildren(element("p", {}, `${task.name}: ${text}`), ...task.flips.map((flip) => flipCard(flip, comparison)));
    for (const prompt of document.querySelectorAll("#flips .prompt")) prompt.scrollTop = prompt.scrollHeight;
  };
  const rows = comparison.tasks.map((task) => {
    const cells = [
      figure(task.value_a), figure(task.value_b), signed(task.difference),
      task.low === null ? "" : `${signed(task.low)} to ${signed(task.high)}`,
      pValue(task.p_holm), task.fixed ?? "", task.broke ?? "",
    ];
    const row = element("tr", { onclick: () => pick(task, row) }, element("td", {}, task.name, " ", element("small", {}, task.metric)),
      ...cells.map((cell) => element("td", {}, `${cell}`)), element("td", { className: `text ${task.verdict}` }, task.verdict),
      element("td", { className: "text" }, element("small", {}, task.notes.join("; "))));
    return row;
  });
  const heads = ["task", "before", "after", "change", "95% interval", "p (Holm)", "fixed", "broke", "", ""];
  $("#flips .hint").textContent = ["Click a task to see its samples.", ...comparison.notices.map((text) => `Note: ${text}`)].join("\n");
  $("#flips .scroll").replaceChildren(element("table", {},
    element("thead", {}, element("tr", {}, ...heads.map((head) => element("th", {}, head)))), element("tbody", {}, ...rows)));
  const broken = comparison.tasks.map((task) => (task.flips.length ? task.broke : -1));
  const worst = broken.indexOf(Math.max(...broken));
  pick(comparison.tasks[worst], rows[worst]);
}

function showFlips() {
  const options = data.comparisons.map((comparison, place) => [place, `${comparison.a} → ${comparison.b}`]);
  if (options.length) $("#flips .controls").append(dropdown("Change", options, (place) => showComparison(data.comparisons[place])));
  return options.length > 0;
}

// Time

function showTime() {
  const parts = { preparing: COLOURS[4], hashing: COLOURS[5], loading: COLOURS[1], computing: COLOURS[2], waiting: "#b8c0ca" };
  const longest = Math.max(...data.runs.map((run) => run.seconds.computing + run.seconds.waiting + run.seconds.loading));
  const [unit, size] = TIME_UNITS.find(([, , above]) => longest > above) ?? ["seconds", 1];
  const names = data.runs.map((run) => plain(`run ${run.id}, ${run.started_at.slice(0, 10)}, ${run.state}`));
  const traces = Object.entries(parts).map(([name, color]) => ({
    type: "bar", orientation: "h", name, marker: { color }, y: names, x: data.runs.map((run) => (run.seconds[name] || 0) / size),
    hovertemplate: `%{x:.1f} ${unit}`,
  }));
  const layout = {
    barmode: "stack", showlegend: true, legend: { orientation: "h", traceorder: "normal", y: 1, yanchor: "bottom" },
    xaxis: { title: { text: unit, standoff: 4 } }, yaxis: { autorange: "reversed" },
  };
  const tokens = (kind) => data.runs.reduce((sum, run) => sum + (run.tokens[kind] || 0), 0);
  const subtitle = `${counted(tokens("computed"), "token")} computed, ${tokens("saved").toLocaleString("en")} saved by shared prefixes`;
  showCards("#time", [card(counted(data.runs.length, "run"), subtitle, 110 + 26 * data.runs.length, () => ({ traces, layout }), "card wide")]);
  return data.runs.length > 0;
}

function showScores() {
  showCurves();
  showTable();
}

const tasks = new Set(data.measures.map((measure) => measure.task));
$("#summary").textContent = [
  `${counted(data.subjects.length, "checkpoint")} on ${counted(tasks.size, "task")}, as of ${data.made}.`, ...data.notices,
].join("\n");
$("#members-choice").hidden = data.measures.every((measure) => measure.top);
$("#members").onchange = $("#search").oninput = showScores;
showLegend();
showScores();
for (const [id, isShown] of Object.entries({ curves: true, table: true, ruler: showRuler(), flips: showFlips(), time: showTime() })) {
  $(`#${id}`).hidden = !isShown;
  if (isShown) $("#contents").append(element("a", { href: `#${id}` }, $(`#${id} h2`).textContent));
}
