// Holds what `page.py` has gathered. Every name and answer in it may be a model's or a stranger's text.

export const data = JSON.parse(document.getElementById("data").textContent);

/** A line is one model on one engine key, and so one curve of a chart. */
export const lines = data.lines.map((line) => line.name);

export const AXES = { step: "step", tokens: "tokens", flops: "FLOPs" };

export function pointsOf(measure) {
  return measure.subjects.map((index, place) => ({
    ...data.subjects[index],
    index,
    value: measure.values[place],
    stderr: measure.stderrs[place],
    low: measure.lows[place],
    high: measure.highs[place],
    note: measure.notes[place],
  }));
}
