import { get } from "./api.js";
import { badge, card, h } from "./dom.js";
import { amount, count, duration, percent } from "./format.js";
import { listing, rate, topicLink } from "./parts.js";

const tone = (share) => (share > 0.5 ? "bad" : share > 0.1 ? "warn" : "good");

export const trainerColumns = [
  ["Trainer", (each) => [each.job || "python", h("span.muted", ` on ${each.host}, process ${each.pid}`)]],
  ["Topic", (each) => h("span.unbroken", topicLink(each.topic))],
  ["Rank", (each) => h("span.unbroken", `${each.rank} of ${each.world_size}`)],
  ["Transport", (each) => badge(each.transport, each.transport === "local" ? "good" : "busy")],
  ["#Epoch", (each) => count(each.epoch)],
  ["#Step", (each) => count(each.step)],
  ["#Rows/s", (each) => count(each.rows_per_s)],
  ["#Data", (each) => rate(each.bytes_per_s)],
  ["#Stalled", (each) => badge(percent(each.stall_share), tone(each.stall_share))],
  ["#Behind", (each) => each.lag_rows !== null && `${amount(each.lag_rows, "row")}, ${duration(1000 * each.lag_seconds)}`],
];

export function trainersPage() {
  const list = listing("trainers", (each) => `${each.job} ${each.host} ${each.topic}`);
  return async () => [
    h("h1", "Trainers"),
    h("div.muted", "Stalled is the share of its time that a loop waits for its next batch. To see why, run it with HEADRACE_PROFILE=trace.json. A job that follows its topic shows how far behind it is on its first rank."),
    card(null, list(trainerColumns, await get("trainers"), "No stream is being read just now.")),
  ];
}
