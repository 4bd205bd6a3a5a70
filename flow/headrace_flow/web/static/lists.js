// Projects with their flows, and a flow's runs.

import { get } from "./api.js";
import { badge, card, h, table } from "./dom.js";
import { duration, moment, size } from "./format.js";
import { askToStart } from "./forms.js";
import { link } from "./shell.js";
import { status, tally, took } from "./states.js";

const PAGE = 50;
const runLink = (id) => h("a", { href: link("run", { id }) }, `Run ${id}`);

export function overview(projects) {
  const none = card(null, h("p.empty", "No flow has run here. Give one to headrace flow run, or to headrace flow serve."));
  return [h("h1", "Projects"), projects.length ? projects.map(projectCard) : none];
}

function projectCard({ name: project, flows, size_bytes, quota_bytes, ttl_ms }) {
  const quota = quota_bytes === null ? "" : ` of ${size(quota_bytes)}`;
  const start = (flow) => h("button.small", { onclick: () => askToStart(project, flow), "aria-label": `Start ${flow}` }, "Start");
  const columns = [
    ["Flow", ({ name }) => h("a", { href: link("flow", { flow: name, project }) }, name)],
    ["Last run", ({ last_run }) => last_run && runLink(last_run.id)],
    ["Status", ({ last_run }) => last_run && status(last_run)],
    ["Started", ({ last_run }) => moment(last_run?.started_ms)],
    ["#Action", ({ name }) => start(name)],
  ];
  const keeps = h("p.muted", `Keeps ${size(size_bytes)}${quota}, for ${duration(ttl_ms)} after each run.`);
  return card(project, keeps, table(columns, flows, "No flows yet."));
}

export const flowPage = ({ project, flow, before }) => async () => {
  const runs = await get("runs", { project, flow, before });
  const columns = [
    ["Run", ({ id }) => runLink(id)],
    ["Status", (run) => h("span.row", status(run), run.pinned && badge("pinned"), run.expired && badge("expired"))],
    ["Steps", tally],
    ["From", ({ kind, parent }) => parent && [`${kind} of `, runLink(parent)]],
    ["Started", (run) => moment(run.started_ms)],
    ["#Took", took],
  ];
  const older = runs.length === PAGE && h("a", { href: link("flow", { flow, project, before: runs.at(-1).id }) }, "Older runs");
  const start = h("button.primary", { onclick: () => askToStart(project, flow) }, "Start");
  return [
    h("div.row", h("h1", flow), badge(project), h("span.grow"), start),
    card(null, table(columns, runs, "It has not run yet."), older),
  ];
};
