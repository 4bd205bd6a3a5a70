// One run: its graph, its rankings, and what can be done with it.

import { get, post } from "./api.js";
import { ask, badge, card, h, table } from "./dom.js";
import { figure, moment } from "./format.js";
import { askToClone, show } from "./forms.js";
import { graph } from "./graph.js";
import { link, refresh } from "./shell.js";
import { status, tally, took } from "./states.js";
import { stepPanel } from "./step.js";

const ACTIONS = {
  cancel: ["Cancel", "Its running steps are stopped. What is done stays cached."],
  resume: ["Resume", "The steps that are not done run, on the same code and data."],
  reproduce: ["Reproduce", "Every step runs again on the same code and data, and the outputs are compared."],
  pin: ["Pin", "Its code, outputs and rows are kept until it is unpinned."],
  unpin: ["Unpin", "It may then expire."],
};

export function runPage({ id, step }) {
  id = Number(id);
  const panel = step && stepPanel(id, step);
  const linkTo = (name) => link("run", { id, step: name });
  return async () => {
    const [run, details] = await Promise.all([get(`runs/${id}`), panel?.()]);
    return [
      heading(run),
      h("div.muted", `Started ${moment(run.started_ms)} on ${run.processor} · ${took(run)} · ${tally(run)}`, origin(run)),
      run.error && h("p.alert", run.error),
      card(null, graph(run.steps, step, linkTo)),
      details || h("div.muted", "Choose a step to see its inputs, outputs and log."),
      Object.entries(run.rankings).map(([name, each]) => each.steps.length > 1 && ranking(run, name, each, linkTo)),
    ];
  };
}

function origin({ kind, parent, steps }) {
  const differing = Object.values(steps).filter((step) => step.differs?.length).length;
  const verdict = kind === "reproduction" && (differing ? h("b.bad", ` · ${differing} step(s) differ`) : " · no output differs");
  return parent && [` · ${kind} of `, h("a", { href: link("run", { id: parent }) }, `run ${parent}`), verdict];
}

function heading(run) {
  const { id, flow, project } = run;
  const isRunning = run.status === "running";
  const button = (action) => {
    const [verb, meaning] = ACTIONS[action];
    const submit = async () => (show(await post(`runs/${id}/${action}`)), refresh());
    const question = { title: `${verb} run ${id}`, body: h("p", meaning), verb: `${verb} run`, submit };
    return h("button", { onclick: () => ask({ ...question, isDangerous: action === "cancel" }) }, verb);
  };
  return h(
    "div.row",
    h("h1", h("a", { href: link("flow", { flow, project }) }, flow), ` / run ${id}`),
    h("span.row.grow", { role: "status" }, status(run), run.pinned && badge("pinned"), run.expired && badge("expired")),
    h("span.row", isRunning ? button("cancel") : [run.status !== "succeeded" && button("resume"), button("reproduce")]),
    button(run.pinned ? "unpin" : "pin"),
    h("button.primary", { onclick: () => askToClone(run) }, "Clone"),
  );
}

function ranking(run, name, { metric, maximize, steps }, linkTo) {
  const metrics = new Set([metric, ...steps.flatMap((step) => Object.keys(run.steps[step].metrics))]);
  const valueOf = (step, key) => (Object.hasOwn(run.steps[step].metrics, key) ? run.steps[step].metrics[key] : null);
  const columns = [
    ["Rank", (step, at) => (valueOf(step, metric) === null ? "-" : at + 1)],
    ["Step", (step) => h("a", { href: linkTo(step) }, step)],
    ["Status", (step) => status(run.steps[step])],
    ...[...metrics].map((key) => [`#${key}`, (step) => figure(valueOf(step, key))]),
  ];
  return card(`${name}, by the ${maximize ? "most" : "least"} ${metric}`, table(columns, steps));
}
