// The pieces that the console's pages share.

import { h, kept, table } from "./dom.js";
import { count, size } from "./format.js";
import { link, refresh } from "./shell.js";

const PAGE = 50;

export const rate = (bytes) => (bytes === undefined || bytes === null ? "–" : `${size(bytes)}/s`);
export const sum = (items, of) => items.reduce((total, each) => total + (of(each) ?? 0), 0);
export const topicLink = (name) => h("a", { href: link("topics", { name }) }, name);
export const groupLink = (name) => h("a", { href: link("groups", { name }) }, name);
export const key = (tone, ...text) => h(`span.key.${tone}`, h("span", text));

/** How much a topic or a snapshot has, as `[figure, unit]`: rows if it has tables, and offsets until its records are counted. */
export const contents = ({ rows, records, is_counted }) => (rows === null ? [records, is_counted ? "record" : "offset"] : [rows, "row"]);

export const tile = (label, value, remark, tone = "") =>
  h("section.card", h("span.muted", label), h(`b.${tone}`, value), remark && h("small", remark));

/** Return a function that gives a counter's rate, over at least `windowMs` once it has seen that much. */
export function rates() {
  const seen = new Map();
  return (id, total, windowMs = 500) => {
    const [now, marks] = [performance.now(), seen.get(id) ?? []];
    seen.set(id, marks);
    while (marks.length > 1 && now - marks[1].at >= windowMs) marks.shift();
    marks.push({ at: now, total });
    const elapsedMs = now - marks[0].at;
    return elapsedMs < 500 ? undefined : (1000 * Math.max(total - marks[0].total, 0)) / elapsedMs;
  };
}

/** A button that moves through a list. At the list's end it does nothing, but keeps the focus, which `disabled` would not. */
export const moveButton = (text, move, isPossible, tag = "button.small") =>
  h(tag, { onclick: () => isPossible && move(), "aria-disabled": String(!isPossible) }, text);

export function pager({ first, shown, total, go, step = PAGE }) {
  return total > step && h(
    "div.row.pager",
    h("span.muted.grow", `${count(first + 1)} to ${count(first + shown)} of ${count(total)}`),
    moveButton("Previous", () => go(Math.max(first - step, 0)), first > 0),
    moveButton("Next", () => go(first + step), first + step < total),
  );
}

/** Return a function that draws rows fifty at a time, with a search if `textOf` is given. */
export function listing(label, textOf) {
  let first = 0;
  const go = (to) => ((first = to), refresh());
  const attributes = { type: "search", placeholder: "Search (/)", "aria-label": `Search ${label}` };
  const search = kept(h("input", { ...attributes, oninput: () => go(0) }));
  return (columns, all, whenEmpty) => {
    const wanted = search.value.toLowerCase();
    const rows = wanted ? all.filter((row) => textOf(row).toLowerCase().includes(wanted)) : all;
    if (first >= rows.length) first = 0;
    const shown = rows.slice(first, first + PAGE);
    return [
      textOf && h("div.row.tools", search),
      table(columns, shown, wanted ? "Nothing matches." : whenEmpty),
      pager({ first, shown: shown.length, total: rows.length, go }),
    ];
  };
}
