// The words and colours for the state of a run or a step, and the links to them.

import { badge, h } from "./dom.js";
import { duration } from "./format.js";
import { link } from "./shell.js";

const TONES = {
  running: "busy", ran: "good", succeeded: "good", cached: "other",
  failed: "bad", crashed: "bad", cancelled: "warn",
};
const VERDICT_TONES = { same: "good", differs: "bad", pending: "muted", unknown: "warn" };

export const tone = (status) => TONES[status] ?? "";
export const status = (of) => badge(of.status, tone(of.status));
export const runBadges = (run) => [status(run), run.pinned && badge("pinned"), run.expired && badge("expired")];
export const tally = (run) => Object.entries(run.counts).map(([state, n]) => `${n} ${state}`).join(", ");
export const runLink = (id, text = `Run ${id}`) => h("a.whole", { href: link("run", { id }) }, text);
export const stepLink = (id, step, text = step) => h("a", { href: link("run", { id, step }) }, text);
export const flowLink = ({ flow_label, project }) => h("a", { href: link("flow", { flow: flow_label, project }) }, flow_label);

/** A value from an object whose keys are a user's names, such as `constructor`. */
export const valueIn = (values, name) => (Object.hasOwn(values, name) ? values[name] : null);

export function took({ status, started_ms, ended_ms }) {
  const end = status === "running" ? Date.now() : ended_ms;
  return started_ms && end ? duration(Math.max(end - started_ms, 0)) : null;
}

/** The run that a run is a clone or a reproduction of, and what a reproduction has shown. */
export function origin({ kind, parent, parent_deleted, verdict }) {
  const original = parent_deleted ? `run ${parent} (deleted)` : runLink(parent, `run ${parent}`);
  return parent && [`${kind} of `, original, verdict && [": ", h(`b.verdict.${VERDICT_TONES[verdict.result]}`, verdict.text)]];
}
