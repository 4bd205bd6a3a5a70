// Projects with their flows, and a flow's runs.

import { get } from "./api.js";
import { badge, card, h, table } from "./dom.js";
import { duration, moment, size } from "./format.js";
import { askToStart } from "./forms.js";
import { link, refresh } from "./shell.js";
import { origin, runBadges, runLink, status, tally, took, valueIn } from "./states.js";

const PAGE = 50;
const MAX_METRIC_COLUMNS = 6;
const chosenRuns = new Set();

export function overview(projects) {
  const none = card(null, h("p.empty", "No flow has run here. Give one to headrace flow run, or to headrace flow serve."));
  return [h("h1", "Projects"), projects.length ? projects.map(projectCard) : none];
}

function projectCard({ name: project, flows, size_bytes, quota_bytes, ttl_ms }) {
  const quota = quota_bytes === null ? "" : ` of ${size(quota_bytes)}`;
  const start = (flow) => h("button.small", { onclick: () => askToStart(project, flow), "aria-label": `Start ${flow.name}` }, "Start");
  const columns = [
    ["Flow", ({ name }) => h("a", { href: link("flow", { flow: name, project }) }, name)],
    ["Last run", ({ last_run }) => last_run && runLink(last_run.id)],
    ["Status", ({ last_run }) => last_run && status(last_run)],
    ["Started", ({ last_run }) => moment(last_run?.started_ms)],
    ["#Action", start],
  ];
  const keeps = h("p.muted", `Keeps ${size(size_bytes)}${quota}, for ${duration(ttl_ms)} after each run.`);
  return card(project, keeps, h("div.wide", table(columns, flows, "No flows yet.")));
}

function chooser({ id }) {
  const onchange = ({ target }) => (chosenRuns[target.checked ? "add" : "delete"](id), refresh());
  return h("label.inline", h("input", { type: "checkbox", value: id, onchange, "aria-label": `Compare run ${id}` }), runLink(id));
}

/** A refresh reuses a row for another run, and an attribute does not change a box that was clicked. */
function tickChosenRuns() {
  for (const box of document.querySelectorAll("main td input")) box.checked = chosenRuns.has(Number(box.value));
}

/** Text that may wrap only between its parts, and so lets its column be narrow. */
const wrapping = (parts, between) => parts.map((part, at) => [at > 0 && between(), h("span.whole", part)]);
const dottedName = (name) => wrapping(name.split(/(?<=\.)/), () => h("wbr"));
const words = (text) => wrapping(text.split(" "), () => " ");

function runTable(runs, whenEmpty) {
  const namesOf = (key) => [...new Set(runs.flatMap((run) => Object.keys(run[key])))];
  const column = (key, mark) => (name) => [mark + name, (run) => h("span.value", valueIn(run[key], name) ?? "–"), dottedName(name)];
  const columns = [
    // The first column stays in place when the others scroll, so a verdict there is never cut.
    ["Run", (run) => [chooser(run), run.parent && h("small.origin", origin(run))]],
    ["Status", (run) => [h("span.row", runBadges(run)), h("small.muted", tally(run))]],
    ...namesOf("differing_params").map(column("differing_params", "")),
    ...namesOf("metrics").slice(0, MAX_METRIC_COLUMNS).map(column("metrics", "#")),
    ["Started", (run) => words(moment(run.started_ms))],
    ["#Took", took],
  ];
  return h("div.runs", table(columns, runs, whenEmpty));
}

function compareBar() {
  const ids = [...chosenRuns].sort((a, b) => a - b);
  const open = () => (location.hash = link("compare", { runs: ids.join(",") }));
  const clear = () => (chosenRuns.clear(), refresh());
  return h(
    "div.row",
    h("button", { onclick: open, disabled: ids.length < 2 }, "Compare"),
    h("span.muted", ids.length ? `Chosen: ${ids.join(", ")}` : "Tick two or more runs to see them side by side."),
    ids.length > 0 && h("button.small", { onclick: clear }, "Clear"),
  );
}

export const flowPage = ({ project, flow, before }) => async (projects) => {
  const runs = await get("runs", { project, flow, before });
  const entry = projects.find(({ name }) => name === project)?.flows.find(({ name }) => name === flow);
  const older = runs.length === PAGE && h("a", { href: link("flow", { flow, project, before: runs.at(-1).id }) }, "Older runs");
  const start = entry && h("button.primary", { onclick: () => askToStart(project, entry) }, "Start");
  requestAnimationFrame(tickChosenRuns);
  return [
    h("div", h("div.row", h("h1", flow), badge(project), h("span.grow"), start), h("code.muted", entry?.file)),
    card(null, h("div.stack", runs.length > 0 && compareBar(), runTable(runs, before ? "There are no older runs." : "It has not run yet."), older)),
  ];
};
