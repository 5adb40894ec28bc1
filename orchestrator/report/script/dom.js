// Text reaches the page through `element` alone, and a chart through `plain`, so that it stays text.

export const $ = (selector) => document.querySelector(selector);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Plotly reads tags in its labels, and fills in %{...} in its templates.
export const plain = (text) => text.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);

export function table(heads, rows) {
  const cells = heads.map((head) => (head instanceof Node ? head : element("th", { scope: "col" }, head)));
  return element("table", {}, element("thead", {}, element("tr", {}, ...cells)), element("tbody", {}, ...rows));
}

/** Fills a selector with [value, text] pairs, and returns the value that it shows. */
export function offer(select, options, wanted) {
  select.replaceChildren(...options.map(([value, text]) => element("option", { value }, text)));
  select.value = options.some(([value]) => value === wanted) ? wanted : options[0]?.[0];
  select.closest("label").hidden = !options.length;
  return select.value;
}

/** Replaces a part of the page. The keyboard stays on the control with the same name, and scrolling starts afresh. */
export function refill(part, ...children) {
  const name = part.contains(document.activeElement) && document.activeElement.name;
  part.replaceChildren(...children);
  if (name) [...part.querySelectorAll("[name]")].find((control) => control.name === name)?.focus();
  else part.scrollTo(0, 0);
}

/** Says why a section is empty, or with no reason shows it again. */
export function sayEmpty(section, reason) {
  $(`#${section} .empty`).textContent = reason || "";
  $(`#${section} .content`).hidden = Boolean(reason);
}

export function download(name, address) {
  element("a", { download: name.replace(/[^\p{L}\p{N}.@_-]+/gu, "-"), href: address }).click();
}
