import { get, of, send } from "./api.js";
import { ask, badge, card, field, h } from "./dom.js";
import { amount, moment, size } from "./format.js";
import { contents, listing, sum, topicLink } from "./parts.js";
import { refresh } from "./shell.js";

const change = (method, { topic, name }, body) => send(method, of("topics", topic, of("/snapshots", name)), body).then(refresh);

/** Say how much a snapshot keeps from retention. */
async function atStake({ topic, name }) {
  const holds = await get("holds").catch(() => null);
  const hold = holds?.find((each) => each.kind === "snapshot" && each.topic === topic && each.name === name);
  if (!holds || hold?.expired_bytes === null) return "How much of its data is past retention is unknown.";
  if (!hold?.expired_bytes) return "None of its data is past retention.";
  return `${size(hold.expired_bytes)} of its data is past retention, and is then deleted unless something else holds it.`;
}

export function snapshotActions(snapshot) {
  const { name, pinned, expired } = snapshot;
  const button = (verb, meaning, submit) => {
    async function onclick() {
      const body = [h("p", meaning), verb !== "Pin" && h("p", await atStake(snapshot))];
      ask({ title: `${verb} ${name}`, body, verb, submit, isDangerous: verb === "Drop" });
    }
    return [" ", h("button.small", { onclick, "aria-label": `${verb} ${name}` }, verb)];
  };
  const pin = pinned ? ["Unpin", "It expires once it has gone unused."] : ["Pin", "Its rows are kept until it is unpinned or dropped."];
  return [
    !expired && button(...pin, () => change("PATCH", snapshot, { pinned: !pinned })),
    button("Drop", "The name is forgotten, and retention may take its rows.", () => change("DELETE", snapshot)),
  ];
}

function extent({ rows, records, start_offsets, end_offsets, since_ms, until_ms }) {
  const bounds = [since_ms !== null && `since ${moment(since_ms)}`, until_ms !== null && `until ${moment(until_ms)}`].filter(Boolean);
  const offsets = sum(end_offsets, Number) - sum(start_offsets, Number);
  const figure = amount(...contents({ rows, records: records ?? offsets, is_counted: records !== null }));
  return [bounds.length && rows === null ? "the records" : figure, bounds.map((each) => h("div.muted", each))];
}

const COLUMNS = [
  ["Snapshot", (each) => each.name],
  ["State", (each) => (each.pinned ? badge("pinned", "other") : each.expired ? badge("expired") : badge("live", "good"))],
  ["Made", (each) => moment(each.created_ms)],
  ["Last used", (each) => moment(each.used_ms)],
  ["#Contents", extent],
  ["#Action", snapshotActions],
];
const NONE = "There are no named snapshots. A name keeps the same rows for every trainer that asks for it.";

export function snapshotsPage() {
  const list = listing("snapshots", (each) => `${each.topic} ${each.name}`);
  const columns = [["Topic", (each) => topicLink(each.topic)], ...COLUMNS];
  return async () => [h("h1", "Snapshots"), card(null, list(columns, await get("snapshots"), NONE))];
}

export function snapshotsTab(topic) {
  const list = listing("snapshots");
  const submit = (form) => change("PUT", { topic, name: form.get("name") }, { exist_ok: false });
  const onclick = () => ask({ title: `Name ${topic} as it is now`, body: field("Name", { name: "name", required: true }), verb: "Create", submit });
  return async () => {
    const snapshots = (await get(of("topics", topic, "/snapshots"))).map((each) => ({ ...each, topic }));
    return card(null, h("div.row.tools", h("button", { onclick }, "Create snapshot")), list(COLUMNS, snapshots, NONE));
  };
}
