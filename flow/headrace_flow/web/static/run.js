// One run: its graph, its rankings, and what can be done with it.

import { get, post } from "./api.js";
import { ask, card, h } from "./dom.js";
import { count, moment } from "./format.js";
import { askToClone, show } from "./forms.js";
import { graph, revealBox } from "./graph.js";
import { link, refresh } from "./shell.js";
import { flowLink, origin, runBadges, tally, took } from "./states.js";
import { stepPanel } from "./step.js";
import { resetRankingChoices, sweeps } from "./sweeps.js";

const MAX_PROBLEMS = 5;
const PANEL_PEEK_PX = 260;
const ACTIONS = {
  cancel: ["Cancel", "Its running steps are stopped. What is done stays cached."],
  resume: ["Resume", "The steps that are not done run, on the same code and data."],
  reproduce: ["Reproduce", "Every step runs again on the same code and data, and the outputs are compared."],
  pin: ["Pin", "Its code, outputs and rows are kept until it is unpinned."],
  unpin: ["Unpin", "It may then expire."],
};

export function runPage({ id, step, minimize, maximize }) {
  id = Number(id);
  const panel = step ? stepPanel(id, step) : null;
  const ranking = minimize ? { minimize } : maximize ? { maximize } : {};
  const linkTo = (name) => link("run", { id, step: name, ...ranking });
  const rankBy = (order, metric) => (location.hash = link("run", { id, ...(step && { step }), [order]: metric }));
  let isNew = true;
  function afterDrawing() {
    panel?.scroll();
    if (!isNew) return;
    isNew = false;
    resetRankingChoices();
    revealBox();
    revealPanel();
  }
  return async () => {
    const [run, details] = await Promise.all([get(`runs/${id}`, ranking), panel?.draw()]);
    const parent = origin(run);
    requestAnimationFrame(afterDrawing);
    // The parts keep their places from one refresh to the next, so that they keep their scroll positions.
    return [
      heading(run),
      h("div.muted", `Started ${moment(run.started_ms)} on ${run.processor} · ${took(run)} · ${tally(run)}`, parent && [" · ", parent]),
      h("div.stack.optional", run.error && h("p.alert", run.error), problems(run, linkTo)),
      card(null, graph(run.steps, step, linkTo)),
      details ?? h("div.muted", "Choose a step to see its inputs, outputs and log."),
      sweeps(run, linkTo, rankBy),
    ];
  };
}

function revealPanel() {
  const top = document.querySelector(".panel")?.getBoundingClientRect().top;
  if (top > innerHeight - PANEL_PEEK_PX) scrollBy(0, top - innerHeight / 3);
}

/** Links to the steps that have failed or, in a reproduction, differ. */
function problems({ steps, status }, linkTo) {
  const found = Object.entries(steps).filter(([, step]) => step.status === "failed" || step.differs?.length);
  const lines = found.slice(0, MAX_PROBLEMS).map(([name, { status, reason, differs }]) => {
    const what = status === "failed" ? ` failed: ${reason}` : ` differs in ${differs.join(", ")}`;
    return h("div", h("a", { href: linkTo(name) }, name), what);
  });
  const rest = found.slice(MAX_PROBLEMS).map(([name]) => h("div", h("a", { href: linkTo(name) }, name)));
  const more = rest.length > 0 && h("details", h("summary", `And ${count(rest.length)} more`), rest);
  const isTolerated = status === "succeeded" && found.every(([, step]) => step.status === "failed");
  return found.length > 0 && h(`section.alert.problems.${isTolerated ? "warn" : ""}`, { "aria-label": "Problems" }, lines, more);
}

function heading(run) {
  const { id } = run;
  const isRunning = run.status === "running";
  const button = (action) => {
    const [verb, meaning] = ACTIONS[action];
    const submit = async () => (show(await post(`runs/${id}/${action}`)), refresh());
    const question = { title: `${verb} run ${id}`, body: h("p", meaning), verb: `${verb} run`, submit };
    return h("button", { onclick: () => ask({ ...question, isDangerous: action === "cancel" }) }, verb);
  };
  return h(
    "div.row",
    h("h1", flowLink(run), ` / run ${id}`),
    h("span.row.grow", { role: "status" }, runBadges(run)),
    h("span.row", isRunning ? button("cancel") : [run.status !== "succeeded" && button("resume"), button("reproduce")]),
    button(run.pinned ? "unpin" : "pin"),
    h("button.primary", { onclick: () => askToClone(run) }, "Clone"),
  );
}
