// One topic, and its tabs.

import { get, of, send } from "./api.js";
import { ask, failure, field, h } from "./dom.js";
import { amount, count, size } from "./format.js";
import { partitionsTab } from "./partitions.js";
import { contents, rate, rates, tile } from "./parts.js";
import { recordsTab } from "./records.js";
import { schemaTab } from "./schemas.js";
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
    const content = await drawTab(topic).catch((error) => (error.status ? failure(error.message) : Promise.reject(error)));
    return [
      h(
        "div.row",
        h("h1.grow", name),
        h("button", { onclick: () => askToGrow(topic) }, "Add partitions"),
        h("button.danger", { onclick: () => askToDelete(topic) }, "Delete topic"),
      ),
      h(
        "div.tiles",
        contentsTile(topic),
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

function contentsTile(topic) {
  const [figure, unit] = contents(topic);
  return tile({ row: "Rows", record: "Records", offset: "Offsets" }[unit], count(figure), `in ${amount(topic.partition_count, "partition")}`);
}

function askToGrow({ name, partition_count }) {
  const body = [
    h("p.muted", "Partitions cannot be taken away again, and keys will go to other partitions than before."),
    field("Partitions in all", { name: "count", type: "number", min: partition_count + 1, value: partition_count + 1, required: true }),
  ];
  const submit = (form) => send("PATCH", of("topics", name), { partitions: Number(form.get("count")) }).then(refresh);
  ask({ title: `Add partitions to ${name}`, body, verb: "Add", submit });
}

function askToDelete(topic) {
  const { name, size_bytes } = topic;
  async function submit(form) {
    if (form.get("name") !== name) throw new Error("That is not this topic's name.");
    await send("DELETE", of("topics", name));
    location.hash = link("topics");
  }
  const loss = `This deletes ${amount(...contents(topic))}, ${size(size_bytes)} in all, and the topic's snapshots, for good.`;
  const body = [h("p", loss), field("Type its name to confirm", { name: "name" })];
  ask({ title: `Delete ${name}`, body, verb: "Delete", submit, isDangerous: true });
}
