import { get, send } from "./api.js";
import { ask, badge, card, field, h } from "./dom.js";
import { amount, count, size } from "./format.js";
import { firstSteps } from "./first-steps.js";
import { contents, listing, rate, rates, sum, topicLink } from "./parts.js";
import { link } from "./shell.js";
import { tierBar, tierKeys } from "./tiers.js";

/** Trainers read in bursts. */
const READ_WINDOW_MS = 10_000;

export const withRates = (topics, rateOf) => topics.map((topic) => ({
  ...topic,
  inRate: rateOf(`in ${topic.id}`, topic.produced_bytes),
  outRate: rateOf(`out ${topic.id}`, topic.fetched_bytes + topic.fed_bytes, READ_WINDOW_MS),
}));

export const topicColumns = [
  ["Topic", (topic) => [topicLink(topic.name), topic.leaderless > 0 && [" ", badge(`${topic.leaderless} offline`, "bad")]]],
  ["Tiers", (topic) => tierBar(topic)],
  ["#Partitions", (topic) => count(topic.partition_count)],
  ["#Contents", (topic) => amount(...contents(topic))],
  ["#Size", (topic) => size(topic.size_bytes)],
  ["#Written", (topic) => rate(topic.inRate)],
  ["#Read", (topic) => rate(topic.outRate)],
];

export function topicsPage() {
  const [list, rateOf] = [listing("topics", (topic) => topic.name), rates()];
  return async () => {
    const topics = withRates(await get("topics", { summary: true }), rateOf);
    const totals = `${amount(topics.length, "topic")}, ${amount(sum(topics, (each) => each.partition_count), "partition")}`;
    return [
      h("div.row", h("h1", "Topics"), h("span.muted.grow", totals), tierKeys(), h("button.primary", { onclick: askToCreate }, "Create topic")),
      topics.length ? card(null, list(topicColumns, topics)) : firstSteps(),
    ];
  };
}

function settingsIn(text) {
  return Object.fromEntries(text.split("\n").filter((line) => line.trim()).map((line) => {
    const [name, value] = line.split(/=(.*)/);
    if (value === undefined) throw new Error(`"${line}" has no value; write it as NAME=VALUE.`);
    return [name.trim(), value.trim()];
  }));
}

function askToCreate() {
  const number = (label, name) => field(label, { name, type: "number", min: 1, placeholder: "The broker's default" });
  async function submit(form) {
    const [name, config] = [form.get("name"), settingsIn(form.get("config"))];
    const [partitions, replication_factor] = ["partitions", "replicas"].map((key) => Number(form.get(key)) || undefined);
    await send("POST", "topics", { name, partitions, replication_factor, config });
    location.hash = link("topics", { name });
  }
  const body = [
    field("Name", { name: "name", required: true }),
    number("Partitions", "partitions"),
    number("Replicas", "replicas"),
    h("label", "Settings, one on each line", h("textarea.mono", { name: "config", rows: 3, placeholder: "retention.ms=7d" })),
  ];
  ask({ title: "Create a topic", body, verb: "Create", submit });
}
