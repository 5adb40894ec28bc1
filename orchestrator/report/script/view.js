// Keeps the whole view in the address, so that a link, a reload and Back all show the same. Controls only change it.

const DEFAULTS = {
  filter: "", metric: "", x: "step", range: "", members: "", hide: "[]", theme: "",
  runs: "", sort: "", page: "0", checkpoint: "", change: "", task: "", section: "",
};

export const view = { ...DEFAULTS };
const listeners = [];

/** Calls `show` now, and whenever one of these parts of the view changes. */
export function follow(names, show) {
  listeners.push({ names, show });
  show();
}

/** Changes that come with each key that is typed are no steps for Back. */
export function change(changes, { isTyped = false } = {}) {
  const parts = Object.entries({ ...view, ...changes }).filter(([name, value]) => `${value}` !== DEFAULTS[name]);
  history[isTyped ? "replaceState" : "pushState"](null, "", `#${new URLSearchParams(parts)}`);
  read();
}

function read() {
  const given = new URLSearchParams(location.hash.slice(1));
  const changed = Object.keys(DEFAULTS).filter((name) => view[name] !== (given.get(name) ?? DEFAULTS[name]));
  for (const name of changed) view[name] = given.get(name) ?? DEFAULTS[name];
  for (const { names, show } of listeners) if (names.some((name) => changed.includes(name))) show();
}

read();
addEventListener("hashchange", read);
