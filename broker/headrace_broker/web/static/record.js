// One record: a line that opens to show its whole key and value, or any part of its table.

import { get, of } from "./api.js";
import { facts, failure, grid, h, patch, show } from "./dom.js";
import { count, moment, size } from "./format.js";
import { moveButton } from "./parts.js";

const [ROWS, COLUMNS] = [20, 40];
const TOMBSTONE = "This record has no value. In a compacted topic, it deletes the earlier records of its key.";

/** What is null is put in words, `whenNull`, since "null" would pass for the JSON text. */
const brief = ({ kind, text }, whenNull) => (kind === "null" ? h("i.muted", whenNull) : h(kind === "table" ? "span" : "code", text));

/** `mark` is told the record's offset when it opens, and null when it closes. */
export function record(preview, { topic, partition }, { isOpen, mark }) {
  const { offset, timestamp_ms, key, value, size_bytes } = preview;
  const read = (more) => get(of("topics", topic, "/record"), { partition, offset, ...more });
  const body = h("div");
  async function open(corner = { row: 0, column: 0 }) {
    try {
      patch(body, contents(await read(corner), { corner, open, read }));
    } catch (error) {
      patch(body, failure(`Only the start of this record is shown: ${error.message}`), contents(preview));
    }
  }
  function ontoggle(event) {
    mark(event.target.open ? offset : null);
    if (event.target.open) open();
  }
  const time = timestamp_ms < 0 ? "no time" : moment(timestamp_ms);
  const line = h("summary", h("span", count(offset)), h("span.muted", time), brief(key, "no key"), brief(value, "tombstone"), h("span.number", size(size_bytes)));
  return h("details.record", { open: isOpen, ontoggle }, line, body);
}

/** `browser` moves about in a table. Without one, only what has been read is shown. */
function contents({ key, value, headers }, browser) {
  return [
    key.kind !== "null" && [h("h3", `Key (${key.kind})`), whole(key)],
    value.kind === "null" ? [h("h3", "Tombstone"), h("p.muted", TOMBSTONE)] : [h("h3", `Value (${value.kind})`), whole(value, browser)],
    headers.length > 0 && [h("h3", "Headers"), facts(headers.map((each) => [each.name, brief(each.value, "no value")]))],
  ];
}

function whole(value, browser) {
  if (value.kind !== "table") return [h("pre", value.text), value.is_cut && h("p.muted", "This is only its start. headrace consume prints all of it.")];
  const cell = (name, column) => (row, at) => {
    if (!browser || !row[column].endsWith("…")) return row[column];
    const place = { row: browser.corner.row + at, column: browser.corner.column + column };
    return h("button.cell", { title: "Open this cell", onclick: () => openCell(name, place, browser.read) }, row[column]);
  };
  return [
    grid(value.columns.map((name, at) => [name, cell(name, at)]), value.rows, "It has no rows."),
    browser && h("div.row.tools", mover("row", value.rows.length, value.row_count, ROWS, browser), mover("column", value.columns.length, value.column_count, COLUMNS, browser)),
  ];
}

function mover(axis, shown, total, step, { corner, open }) {
  const first = corner[axis];
  const button = (text, to, isPossible) => moveButton(`${text} ${axis}s`, () => open({ ...corner, [axis]: to }), isPossible);
  return shown < total && h(
    "span.row.grow",
    h("span.muted", `Showing ${axis}s ${count(first + 1)} to ${count(first + shown)} of ${count(total)}`),
    button("Previous", first - step, first > 0),
    button("Next", first + step, first + step < total),
  );
}

async function openCell(name, place, read) {
  const body = await read({ ...place, cell: true }).then(({ value }) => h("pre", value.rows[0][0]), (error) => failure(error.message));
  show(`${name}, row ${count(place.row + 1)}`, body);
}
