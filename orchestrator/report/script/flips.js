// Shows how two checkpoints compare on each task, and the samples of one task that they answer differently.

import { data } from "data";
import { $, element, offer, refill, sayEmpty, table } from "dom";
import { FILTERING, nothingMatches, selection } from "filter";
import { counted, figure, interval, pValue, signed } from "format";
import { change, follow, view } from "view";

const HEADS = ["task", "before", "after", "change", "95% interval", "p (Holm)", "fixed", "broke", "verdict", "notes"];

const nameOf = (comparison) => `${comparison.a} → ${comparison.b}`;

function flipCard(flip, comparison) {
  const side = (title, text) => element("div", {}, element("small", {}, title), element("pre", {}, text));
  return element("div", { className: "card" },
    element("h3", {}, element("span", { className: flip.flip }, flip.flip), ` ${flip.task}, doc ${flip.doc_id}`),
    element("pre", { className: "prompt" }, flip.prompt),
    element("div", { className: "sides" }, side("target", flip.target),
      ...[comparison.a, comparison.b].map((name, place) => side(`${name}: ${flip.scores[place]}`, flip.answers[place]))));
}

function showSamples(task, comparison) {
  const total = task.fixed + task.broke;
  let text = `${counted(total, "sample")} flipped.`;
  if (total > task.flips.length) text = `${task.flips.length} of ${total} are shown. \`evalsweep samples --flipped\` has all.`;
  if (task.fixed === null) text = "Its samples cannot be paired as right or wrong.";
  refill($("#flips .samples"), element("p", {}, `${task.name}: ${text}`), ...task.flips.map((flip) => flipCard(flip, comparison)));
  for (const prompt of document.querySelectorAll("#flips .prompt")) prompt.scrollTop = prompt.scrollHeight;
}

function taskRow(task, isChosen) {
  const cells = [figure(task.value_a), figure(task.value_b), signed(task.difference), interval(task), pValue(task.p_holm), task.fixed ?? "", task.broke ?? ""];
  // The row takes the button's click, whether that comes from a pointer or the keyboard.
  return element("tr", { className: isChosen ? "chosen" : "", onclick: () => change({ task: task.name }) },
    element("th", { scope: "row" }, element("button", { name: task.name, ariaPressed: isChosen }, task.name), element("small", {}, task.metric)),
    ...cells.map((cell) => element("td", {}, `${cell}`)), element("td", { className: `text ${task.verdict}` }, task.verdict),
    element("td", { className: "text" }, element("small", {}, task.notes.join("; "))));
}

function show() {
  const { hasTask, hasLine } = selection();
  const comparisons = data.comparisons.filter((one) => one.lines.every(hasLine) && one.tasks.some(({ task }) => hasTask(task)));
  const name = offer($("#flips select"), comparisons.map((one) => [nameOf(one), nameOf(one)]), view.change);
  const comparison = comparisons.find((one) => nameOf(one) === name);
  sayEmpty("flips", !comparison && nothingMatches());
  if (!comparison) return;
  const tasks = comparison.tasks.filter(({ task }) => hasTask(task));
  const broken = tasks.map((task) => (task.flips.length ? task.broke : -1));
  const chosen = tasks.find((task) => task.name === view.task) ?? tasks[broken.indexOf(Math.max(...broken))];
  $("#flips .hint").textContent = ["Choose a task to see its samples.", ...comparison.notices.map((text) => `Note: ${text}`)].join("\n");
  refill($("#flips .scroll"), table(HEADS, tasks.map((task) => taskRow(task, task === chosen))));
  showSamples(chosen, comparison);
}

export function start() {
  $("#flips select").onchange = (event) => change({ change: event.target.value, task: "" });
  follow([...FILTERING, "change", "task"], show);
  return data.comparisons.length > 0;
}
