import { get } from "./api.js";
import { badge, card, h } from "./dom.js";
import { count, moment, size } from "./format.js";
import { troubles } from "./overview.js";
import { listing, topicLink } from "./parts.js";

function concern({ leader, waiting_for, moving_to, in_sync, replicas, loss }) {
  if (leader === null) return badge(`no leader; it waits for broker ${waiting_for.join(" or ")}`, "bad");
  if (moving_to) return badge(`moving to ${moving_to.join(", ")}`, "busy");
  if (in_sync.length < replicas.length) return badge(`${in_sync.length} of ${replicas.length} in sync`, "warn");
  return badge(`may have lost records on ${moment(loss.elected_ms)}`, "warn");
}

const PARTITION_COLUMNS = [
  ["Topic", (each) => topicLink(each.topic)],
  ["#Partition", (each) => String(each.partition)],
  ["Concern", concern],
  ["Replicas", (each) => each.replicas.join(", ")],
  ["In sync", (each) => each.in_sync.join(", ")],
];

function brokerColumns(cluster) {
  const roles = ({ node_id, state = "up", draining }) => h(
    "span.row",
    badge(state, { up: "good", down: "bad" }[state] ?? "warn"),
    node_id === cluster?.controller && badge("controller", "other"),
    draining && badge("draining", "warn"),
  );
  const ofCluster = [
    ["Address", (each) => each.port && `${each.host ?? location.hostname}:${each.port}`],
    ["Rack", (each) => each.rack],
    ["#Leads", (each) => `${count(each.leads)} of ${count(each.holds)}`],
  ];
  return [
    ["Broker", (each) => String(each.node_id)],
    ["State", roles],
    ...(cluster ? ofCluster : []),
    ["Hot tier", ({ hot_tier }) => hot_tier && `${size(hot_tier.size_bytes)}, ${hot_tier.kind}`],
    ["#Mapped", (each) => size(each.hot_tier?.leased_bytes)],
    ["#Backlog", (each) => size(each.unspilled_bytes)],
    ["#At risk", (each) => size(each.at_risk_bytes)],
    ["#Connections", (each) => count(each.connections)],
    ["Version", (each) => each.version],
  ];
}

export function brokersPage() {
  const [brokers, partitions] = [listing("brokers"), listing("partitions", (each) => each.topic)];
  return async () => {
    const activity = await get("activity", { seconds: 0 });
    const cluster = activity.is_cluster ? await get("cluster") : null;
    const reports = new Map(activity.brokers.map((each) => [each.node_id, each]));
    const rows = cluster?.brokers.map((each) => ({ ...reports.get(each.node_id), ...each })) ?? activity.brokers;
    return [
      h("div.row", h("h1", "Brokers"), h("code.muted", activity.brokers[0].cluster_id)),
      troubles(activity),
      card(null, brokers(brokerColumns(cluster), rows)),
      cluster && card("Partitions that need attention", partitions(PARTITION_COLUMNS, cluster.partitions, "Every partition has all of its replicas.")),
    ];
  };
}
