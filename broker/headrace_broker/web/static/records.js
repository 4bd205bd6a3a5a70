// The record browser. It reads only when asked, so that what is being looked at stays put.
// Its place is in the address: a partition, one of `offset`, `before` and `time`, and any `open` record.

import { get, of } from "./api.js";
import { card, failure, h, kept } from "./dom.js";
import { count, zone } from "./format.js";
import { moveButton } from "./parts.js";
import { record } from "./record.js";
import { link } from "./shell.js";

const PAGE = 25;
const END = Number.MAX_SAFE_INTEGER;

/** Return the page at a place. One that would be empty at an end of the log is the page at that end. */
async function read(name, { partition, offset, before, time }) {
  const ask = (where) => get(of("topics", name, "/records"), { partition, limit: PAGE, values: "preview", ...where });
  if (time) return ask({ time_ms: Math.max(Date.parse(time), 0) });
  const page = await ask(offset ? { offset } : { before: before ?? END });
  if (page.records.length) return page;
  if (offset) return page.next_offset < page.end_offset ? page : ask({ before: END });
  return before && page.previous_offset <= page.start_offset ? ask({ offset: 0 }) : page;
}

function whyEmpty({ start_offset, end_offset, previous_offset, next_offset }, { time }) {
  if (time && next_offset >= end_offset) return "This partition has no committed record at or after that time.";
  if (previous_offset > start_offset) return `No committed record was found back to offset ${count(previous_offset)}. Older goes on looking.`;
  if (next_offset < end_offset) return `No committed record was found up to offset ${count(next_offset)}. Newer goes on looking.`;
  return "This partition has no committed records.";
}

/** `end_offset` is the last stable offset. A leader of the last release gives no `high_watermark`. */
function heldBack({ end_offset, high_watermark }) {
  return high_watermark > end_offset && h(
    "p.alert.warn.held-back",
    { role: "status" },
    `An open transaction holds back the records from offset ${count(end_offset)} on, even those that are not part of it. `,
    "They are shown once it ends, unless they are aborted.",
  );
}

function placeForm({ partition, offset, time }, go) {
  const input = (label, attributes) => kept(h("input", { type: "number", min: 0, "aria-label": label, ...attributes }));
  const local = time && new Date(time).toLocaleString("sv").replace(" ", "T");
  const inputs = {
    partition: input("Partition", { class: "narrow", value: partition }),
    offset: input("Offset", { class: "narrow", placeholder: "newest", value: offset, oninput: () => (inputs.time.value = "") }),
    time: input("Time", { type: "datetime-local", min: null, step: 1, value: local, oninput: () => (inputs.offset.value = "") }),
  };
  function onsubmit(event) {
    event.preventDefault();
    const where = inputs.time.value ? { time: new Date(inputs.time.value).toISOString() } : inputs.offset.value && { offset: inputs.offset.value };
    go({ partition: inputs.partition.value || 0, ...where });
  }
  const labelled = [["Partition", inputs.partition], ["Offset", inputs.offset], [`Time (${zone(time ?? Date.now())})`, inputs.time]];
  return kept(h("form.row.tools", { onsubmit }, labelled.map((each) => h("label.inline", each)), h("button.primary", "Show")));
}

export function recordsTab(name, query) {
  const place = { partition: 0, ...query };
  const linkTo = (where) => link("topics", { name, tab: "Records", partition: place.partition, ...where });
  let [page, list] = [null, null];
  function go(where) {
    if (location.hash !== linkTo(where)) location.hash = linkTo(where);
    else dispatchEvent(new Event("hashchange"));
  }
  function records() {
    if (!page.records.length) return h("p.empty", whyEmpty(page, place));
    const mark = (open) => history.replaceState(null, "", linkTo({ offset: page.records[0].offset, ...(open !== null && { open }) }));
    const head = h("div.record-head", ["Offset", "Time", "Key", "Value"].map((text) => h("span", text)), h("span.number", "Size"));
    const source = { topic: name, partition: place.partition };
    return [head, page.records.map((each) => record(each, source, { isOpen: String(each.offset) === place.open, mark }))];
  }
  const form = placeForm(place, go);
  const button = (text, where, isPossible = true) => moveButton(text, () => go(where), isPossible, "button");
  return async () => {
    if (!page) {
      try {
        page = await read(name, place);
      } catch (error) {
        if (!error.status || error.status === 401) throw error;
        return card(null, form, failure(error.message));
      }
      list = kept(h("div", records()));
    }
    const before = page.previous_offset ?? page.records[0]?.offset ?? page.next_offset;
    const moves = h(
      "div.row.tools",
      h("span.muted.grow", `It starts at offset ${count(page.start_offset)}, and its next is ${count(page.high_watermark ?? page.end_offset)}.`),
      h("span.row", button("Oldest", { offset: 0 }), button("Older", { before }, before > page.start_offset), button("Newer", { offset: page.next_offset }), button("Newest", {})),
    );
    return card(null, form, moves, heldBack(page), list);
  };
}
