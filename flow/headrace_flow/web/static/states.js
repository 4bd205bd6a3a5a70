import { badge } from "./dom.js";
import { duration } from "./format.js";

const TONES = {
  running: "busy", ran: "good", succeeded: "good", cached: "other",
  failed: "bad", crashed: "bad", cancelled: "warn",
};

export const tone = (status) => TONES[status] ?? "";
export const status = (of) => badge(of.status, tone(of.status));
export const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));
export const tally = (run) => Object.entries(run.counts).map(([state, n]) => `${n} ${state}`).join(", ");

export function took({ status, started_ms, ended_ms }) {
  const end = status === "running" ? Date.now() : ended_ms;
  return started_ms && end ? duration(Math.max(end - started_ms, 0)) : null;
}
