// Starts each section. One whose `start` returns false has nothing to show in this report.

import { fitAll, paintAll } from "charts";
import * as curves from "curves";
import { data } from "data";
import * as differences from "differences";
import { $, element } from "dom";
import * as flips from "flips";
import { counted } from "format";
import * as header from "header";
import * as ruler from "ruler";
import * as table from "scores";
import * as searches from "searches";
import * as settings from "settings";
import * as time from "time";
import { change, follow, view } from "view";

const sections = { curves, differences, table, searches, ruler, flips, settings, time };

function goToSection() {
  if (Object.hasOwn(sections, view.section)) $(`#${view.section}`).scrollIntoView();
}

function link(id) {
  const onclick = (event) => {
    event.preventDefault();
    change({ section: id });
    goToSection();
    $(`#${id}`).focus({ preventScroll: true });
  };
  return element("a", { href: `#section=${id}`, onclick }, $(`#${id} h2`).textContent);
}

const tasks = new Set(data.measures.map((measure) => measure.task));
const size = `${counted(data.subjects.length, "checkpoint")} on ${counted(tasks.size, "task")}, as of ${data.made}.`;
$("#summary").textContent = [size, ...data.notices].join("\n");
header.start();
for (const [id, section] of Object.entries(sections)) {
  $(`#${id}`).hidden = !section.start();
  if (!$(`#${id}`).hidden) $("#contents").append(link(id));
}
follow(["section"], goToSection);
addEventListener("beforeprint", paintAll);
matchMedia("print").addEventListener("change", fitAll);
