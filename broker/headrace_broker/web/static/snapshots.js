import { get, of, send } from "./api.js";
import { ask, badge, card, field, h } from "./dom.js";
import { count, moment } from "./format.js";
import { listing, sum, topicLink } from "./parts.js";
import { refresh } from "./shell.js";

const change = (method, { topic, name }, body) => send(method, of("topics", topic, of("/snapshots", name)), body).then(refresh);

function actions(snapshot) {
  const { name, pinned, expired } = snapshot;
  const button = (verb, meaning, submit) => {
    const onclick = () => ask({ title: `${verb} ${name}`, body: h("p", meaning), verb, submit, isDangerous: verb === "Drop" });
    return [" ", h("button.small", { onclick, "aria-label": `${verb} ${name}` }, verb)];
  };
  const pin = pinned ? ["Unpin", "It expires once it has gone unused."] : ["Pin", "Its rows are kept until it is unpinned or dropped."];
  return [
    !expired && button(...pin, () => change("PATCH", snapshot, { pinned: !pinned })),
    button("Drop", "The name is forgotten, and retention may take its rows.", () => change("DELETE", snapshot)),
  ];
}

const COLUMNS = [
  ["Snapshot", (each) => each.name],
  ["State", (each) => (each.pinned ? badge("pinned", "other") : each.expired ? badge("expired") : badge("live", "good"))],
  ["Made", (each) => moment(each.created_ms)],
  ["Last used", (each) => moment(each.used_ms)],
  ["#Records", (each) => count(sum(each.end_offsets, Number) - sum(each.start_offsets, Number))],
  ["#Action", actions],
];
const NONE = "There are no named snapshots. A name keeps the same rows for every trainer that asks for it.";

export function snapshotsPage() {
  const list = listing("snapshots", (each) => `${each.topic} ${each.name}`);
  const columns = [["Topic", (each) => topicLink(each.topic)], ...COLUMNS];
  return async () => [h("h1", "Snapshots"), card(null, list(columns, await get("snapshots"), NONE))];
}

export function snapshotsTab(topic) {
  const list = listing("snapshots");
  const submit = (form) => change("PUT", { topic, name: form.get("name") });
  const onclick = () => ask({ title: `Name ${topic} as it is now`, body: field("Name", { name: "name", required: true }), verb: "Create", submit });
  return async () => {
    const snapshots = (await get(of("topics", topic, "/snapshots"))).map((each) => ({ ...each, topic }));
    return card(null, h("div.row.tools", h("button", { onclick }, "Create snapshot")), list(COLUMNS, snapshots, NONE));
  };
}
