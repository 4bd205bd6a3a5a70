// The record browser. It reads only when asked, so that what is being looked at stays put.

import { get, of } from "./api.js";
import { card, facts, h, kept, table } from "./dom.js";
import { count, moment, size } from "./format.js";
import { refresh } from "./shell.js";

const PAGE = 25;

export function recordsTab(name, query) {
  const input = (label, attributes) => kept(h("input.narrow", { type: "number", min: 0, "aria-label": label, ...attributes }));
  const [partition, offset] = [input("Partition", { value: query.partition ?? 0 }), input("Offset", { placeholder: "newest" })];
  let [wanted, page, list] = [{ offset: -PAGE }, null, null];
  const go = (to, limit = PAGE) => (([wanted, page] = [{ offset: to, limit }, null]), refresh());
  function onsubmit(event) {
    event.preventDefault();
    go(offset.value === "" ? -PAGE : offset.value);
  }
  function older() {
    const end = page?.records[0]?.offset ?? page?.next_offset;
    if (end > page?.start_offset) go(Math.max(end - PAGE, 0), Math.min(PAGE, end - page.start_offset));
  }
  const button = (text, onclick) => h("button", { type: "button", onclick }, text);
  return async () => {
    if (!page) {
      const asked = wanted;
      const found = await get(of("topics", name, "/records"), { partition: partition.value || 0, limit: PAGE, values: "preview", ...asked })
        .catch((error) => ({ records: [], error }));
      if (asked === wanted) [page, list] = [found, kept(h("div", found.error ? h("p.alert", found.error.message) : records(found.records)))];
    }
    const bounds = page && !page.error && `It has offsets ${count(page.start_offset)} to ${count(page.end_offset)}.`;
    const form = h(
      "form.row.tools",
      { onsubmit },
      h("label.inline", "Partition", partition), h("label.inline", "Offset", offset), h("button.primary", "Show"),
      h("span.muted.grow", bounds),
      button("Oldest", () => go(0)), button("Older", older), button("Newer", () => go(page?.next_offset ?? 0)), button("Newest", () => go(-PAGE)),
    );
    return card(null, form, list);
  };
}

function records(found) {
  if (!found.length) return h("p.empty", "There are no records here.");
  const head = h("div.record-head", ["Offset", "Time", "Key", "Value"].map((text) => h("span", text)), h("span.number", "Size"));
  return [head, found.map(record)];
}

const brief = ({ kind, text }) => (kind === "null" ? h("span.muted", "null") : h(kind === "table" ? "span" : "code", text));

function record({ offset, timestamp_ms, key, value, headers, size_bytes }) {
  return h(
    "details.record",
    h("summary", h("span", count(offset)), h("span.muted", moment(timestamp_ms)), brief(key), brief(value), h("span.number", size(size_bytes))),
    h(
      "div",
      key.kind !== "null" && [h("h3", `Key (${key.kind})`), whole(key)],
      h("h3", `Value (${value.kind})`),
      whole(value),
      headers.length > 0 && [h("h3", "Headers"), facts(headers.map((each) => [each.name, brief(each.value)]))],
    ),
  );
}

function whole({ kind, text, columns, rows }) {
  if (kind !== "table") return h("pre", text);
  return table(columns.map((name, at) => [` ${name}`, (row) => row[at]]), rows, "It has no rows.");
}
