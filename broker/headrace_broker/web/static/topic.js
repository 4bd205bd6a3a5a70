// One topic, and its tabs.

import { get, of, send } from "./api.js";
import { ask, card, field, h, table } from "./dom.js";
import { count, size } from "./format.js";
import { partitionsTab } from "./partitions.js";
import { rate, rates, tile } from "./parts.js";
import { recordsTab } from "./records.js";
import { settingsTab } from "./settings.js";
import { link, refresh } from "./shell.js";
import { snapshotsTab } from "./snapshots.js";
import { withRates } from "./topics.js";

const TABS = new Map([
  ["Partitions", partitionsTab],
  ["Records", recordsTab],
  ["Schema", schemaTab],
  ["Settings", settingsTab],
  ["Snapshots", snapshotsTab],
]);

export function topicPage({ name, tab, ...query }) {
  const chosen = TABS.has(tab) ? tab : "Partitions";
  const [drawTab, rateOf] = [TABS.get(chosen)(name, query), rates()];
  const tabLink = (each) => h("a", { href: link("topics", { name, tab: each }), "aria-current": each === chosen && "page" }, each);
  return async () => {
    const [topic] = withRates([await get(of("topics", name), { summary: true })], rateOf);
    const content = await drawTab(topic).catch((error) => (error.status ? h("p.alert", error.message) : Promise.reject(error)));
    return [
      h(
        "div.row",
        h("h1.grow", name),
        h("button", { onclick: () => askToGrow(topic) }, "Add partitions"),
        h("button.danger", { onclick: () => askToDelete(topic) }, "Delete topic"),
      ),
      h(
        "div.tiles",
        tile("Records", count(topic.records), `in ${count(topic.partition_count)} partition(s)`),
        tile("Size", size(topic.size_bytes), `${size(topic.hot_bytes)} of it hot`),
        tile("On disk", size(topic.disk_bytes), `${size(topic.object_bytes)} in objects`),
        tile("Written", rate(topic.inRate)),
        tile("Read", rate(topic.outRate)),
      ),
      h("nav.tabs", { "aria-label": "Topic" }, [...TABS.keys()].map(tabLink)),
      content,
    ];
  };
}

function schemaTab(name) {
  let columns = [];
  return async () => {
    if (!columns.length) ({ columns } = await get(of("topics", name, "/schema")));
    const shown = [["Column", (each) => each.name], ["Type", (each) => h("code", each.type)], ["Nullable", (each) => (each.nullable ? "yes" : "no")]];
    const download = (format) => h("a", { href: `api/v1/${of("topics", name, "/table")}?format=${format}` }, format);
    const links = h("div.row.tools", h("span.muted", "Download all rows as"), ["parquet", "arrow", "csv", "jsonl"].map(download));
    return card(null, columns.length > 0 && links, table(shown, columns, "It has no tables, and so no schema."));
  };
}

function askToGrow({ name, partition_count }) {
  const body = [
    h("p.muted", "Partitions cannot be taken away again, and keys will go to other partitions than before."),
    field("Partitions in all", { name: "count", type: "number", min: partition_count + 1, value: partition_count + 1, required: true }),
  ];
  const submit = (form) => send("PATCH", of("topics", name), { partitions: Number(form.get("count")) }).then(refresh);
  ask({ title: `Add partitions to ${name}`, body, verb: "Add", submit });
}

function askToDelete({ name, records }) {
  async function submit(form) {
    if (form.get("name") !== name) throw new Error("That is not this topic's name.");
    await send("DELETE", of("topics", name));
    location.hash = link("topics");
  }
  const body = [h("p", `Its ${count(records)} record(s) and its snapshots go for good.`), field("Type its name to confirm", { name: "name" })];
  ask({ title: `Delete ${name}`, body, verb: "Delete", submit, isDangerous: true });
}
