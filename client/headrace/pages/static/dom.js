// Making elements. A string always becomes a text node, so users' text stays text.

const SVG = new Set(["svg", "g", "path", "rect", "text", "line", "circle", "title"]);

/** `h("td.number", {title}, child, ...)`. The attributes are optional; `onclick` and such listen. */
export function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) (node.listeners ??= {})[key] = node[key] = value;
    else if (key === "style") Object.assign(node.style, value);
    else if (isShown(value)) node.setAttribute(key, value === true ? "" : value);
  }
  node.append(...children.flat(Infinity).filter(isShown));
  return node;
}

const isShown = (value) => value !== null && value !== undefined && value !== false;

/**
 * Make an element's children like these, changing only what differs. So focus, selections, scroll
 * positions and what has been typed outlive a refresh. A node with `isKept` is placed as it is.
 */
export function patch(parent, ...children) {
  const wanted = children.flat(Infinity).filter(isShown);
  wanted.forEach((child, index) => {
    const [old, fresh] = [parent.childNodes[index], child.nodeType ? child : new Text(child)];
    if (old === fresh) return;
    if (!old) parent.append(fresh);
    else if (old.nodeName !== fresh.nodeName || old.isKept || fresh.isKept) old.replaceWith(fresh);
    else if (old.nodeType !== Node.TEXT_NODE) patchElement(old, fresh);
    else if (old.data !== fresh.data) old.data = fresh.data;
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function patchElement(old, fresh) {
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
  for (const key in { ...old.listeners, ...fresh.listeners }) old[key] = fresh[key];
  old.listeners = fresh.listeners;
  patch(old, [...fresh.childNodes]);
}

export const kept = (node) => Object.assign(node, { isKept: true });
export const badge = (text, tone = "") => h(`span.badge.${tone}`, text);
/** Why something that the user asked for has failed. A screen reader says it at once. */
export const failure = (text) => h("p.alert", { role: "alert" }, text);
export const card = (title, ...children) => h("section.card", title && h("h2", title), children);

export function facts(pairs) {
  const shown = pairs.filter(([, value]) => isShown(value));
  return h("dl", shown.map(([name, value]) => [h("dt", name), h("dd", value)]));
}

/**
 * A column is `[heading, cellOf]`, and a heading that starts with `#` marks figures.
 * A third item, if there is one, is drawn in place of the heading's text.
 * On a phone each row is a card, whose cells are labelled with their headings.
 */
export function table(columns, rows, whenEmpty) {
  const parse = ([heading, of, drawn]) => ({ name: heading.replace(/^#/, ""), kind: heading.startsWith("#") ? "number" : "", of, drawn });
  return tabulate("table.cards", columns.map(parse), rows, whenEmpty);
}

/** A table of a user's own data. Its headings are taken as they are, and it keeps its shape on a phone. */
export const grid = (columns, rows, whenEmpty) => tabulate("table", columns.map(([name, of]) => ({ name, kind: "", of })), rows, whenEmpty);

function tabulate(tag, columns, rows, whenEmpty) {
  if (!rows.length) return h("p.empty", whenEmpty);
  const head = columns.map(({ name, kind, drawn }) => h(`th.${kind}`, { scope: "col" }, drawn ?? name));
  const line = (row, at) => h("tr", columns.map(({ name, kind, of }) => h(`td.${kind}`, { "data-label": name }, of(row, at))));
  return h("div.scroll", h(tag, h("thead", h("tr", head)), h("tbody", rows.map(line))));
}

export const field = (label, attributes) =>
  h("label", label, h("input", { autocomplete: "off", spellcheck: "false", ...attributes }));

/** A button that fetches before it opens a dialog can be clicked twice, so a dialog that is open already is not repeated. */
function showDialog(title, content) {
  const twin = [...document.querySelectorAll("dialog[open]")].find((each) => each.ariaLabel === title);
  if (twin) return twin;
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, content);
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/** Show something until it is closed. */
export function show(title, body) {
  const close = h("button", { onclick: () => dialog.close() }, "Close");
  const dialog = showDialog(title, h("div.stack", h("h2", title), body, h("div.row", h("span.grow"), close)));
}

/** Show a form. It stays open, with the cause, if `submit` throws. That is given its `FormData`. */
export function ask({ title, body, verb, submit, isDangerous = false }) {
  const trouble = h("p.alert", { role: "alert", hidden: true });
  const confirm = h(`button.${isDangerous ? "danger" : "primary"}`, verb);
  const back = h("button", { type: "button", onclick: () => dialog.close() }, "Back");
  async function onsubmit(event) {
    event.preventDefault();
    confirm.disabled = true;
    try {
      await submit(new FormData(event.target));
      dialog.close();
    } catch (error) {
      Object.assign(trouble, { textContent: error.message, hidden: false });
    }
    confirm.disabled = false;
  }
  const buttons = h("div.row", h("span.grow"), back, confirm);
  const form = h("form.stack", { onsubmit }, h("h2", title), body, trouble, buttons);
  const dialog = showDialog(title, form);
}
