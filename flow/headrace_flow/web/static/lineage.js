// Where a step's inputs came from, back to the topics and files.

import { card, h } from "./dom.js";
import { amount, count, size } from "./format.js";
import { stepLink } from "./states.js";

const MAX_SOURCES = 50;
const MAX_LINKS = 8;

function links(steps) {
  const shown = steps.slice(0, MAX_LINKS).map((each, at) => [at > 0 && ", ", each]);
  return [shown, steps.length > MAX_LINKS && ` and ${count(steps.length - MAX_LINKS)} more`];
}

/** Describe one input of a step of a run. */
export function source(id, step, input) {
  if (input.steps) return [`${input.from}, of `, links(input.steps.map((name) => stepLink(id, name)))];
  if (!("run" in input)) return `${input.from}, ${extent(input)}`;
  return input.run ? [`${input.from}, of `, stepLink(input.run, step, `run ${input.run}`), `, ${size(input.size_bytes)}`] : `${input.from}, none yet`;
}

function extent(input) {
  if (!input.snapshot) return `${size(input.size_bytes)}, ${input.id.slice(0, 12)}`;
  const offsets = input.start_offsets.map((start, at) => `${count(start)} to ${count(input.end_offsets[at])}`);
  return [contents(input), `snapshot ${input.snapshot}`, `offsets ${offsets.join("; ")}`, input.times].filter(Boolean).join(", ");
}

/** How much a snapshot has: rows if it has tables, else records, or null if unknown. */
function contents({ rows, records }) {
  if (rows !== null) return amount(rows, "row");
  return records === null ? null : amount(records, "record");
}

/** A card of all the topics and files that went into a step, with the steps that read them. */
export function dataCard(lineage) {
  const sources = new Map();
  for (const { run, steps } of [lineage, ...lineage.earlier]) {
    for (const [name, { inputs }] of Object.entries(steps)) {
      for (const input of Object.values(inputs).filter((each) => !each.steps && !("run" in each))) {
        const key = `${input.from} ${input.snapshot ?? input.id}`;
        if (!sources.has(key)) sources.set(key, { input, readers: new Map() });
        const reader = run === lineage.run ? name : `${name} in run ${run}`;
        sources.get(key).readers.set(reader, [run, name, reader]);
      }
    }
  }
  const items = [...sources.values()].slice(0, MAX_SOURCES).map(({ input, readers }) => {
    const steps = [...readers.values()].map((reader) => stepLink(...reader));
    return h("li", h("b", input.from), h("div", extent(input)), h("div.muted", "Read by ", links(steps)));
  });
  const more = sources.size > MAX_SOURCES && h("p.muted", `And ${count(sources.size - MAX_SOURCES)} more, which headrace flow lineage prints.`);
  const lost = lineage.earlier.find(({ steps }) => !Object.keys(steps).length);
  const gap = lost && h("p.warn", `It also goes back to run ${lost.run}, which was deleted.`);
  return (items.length > 0 || gap) && card("Data that went into it", h("ul.sources", items), more, gap);
}
