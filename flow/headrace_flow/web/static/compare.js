// Chosen runs side by side.

import { get } from "./api.js";
import { card, h } from "./dom.js";
import { moment } from "./format.js";
import { plotter } from "./plots.js";
import { refresh } from "./shell.js";
import { flowLink, origin, runLink, status, stepLink, took, valueIn } from "./states.js";

const SECTIONS = { parameters: "Parameters", best: "Best of each sweep", failures: "Failed steps", metrics: "Metrics", outputs: "Outputs", data: "Data", code: "Code" };
const ALWAYS_WHOLE = ["best", "failures", "metrics"];
const MAX_PLOTTED_STEPS = 6;

export function comparePage({ runs: ids }) {
  let showsAll = false;
  const plotters = new Map();
  const onchange = ({ target }) => ((showsAll = target.checked), refresh());
  return async () => {
    const comparison = await get("compare", { runs: ids });
    const { runs } = comparison;
    const steps = [...new Set(runs.flatMap(({ plotted }) => Object.keys(plotted)))].slice(0, MAX_PLOTTED_STEPS);
    const plots = await Promise.all(steps.map((step) => {
      if (!plotters.has(step)) plotters.set(step, plotter());
      const sources = runs.map(({ id, plotted, ended_ms }) => ({ id, step: valueIn(plotted, step), label: `Run ${id}`, version: ended_ms }));
      return plotters.get(step)(`Metrics of ${step}`, sources.filter((source) => source.step));
    }));
    const toggle = h("label.inline", h("input", { type: "checkbox", onchange }), "Show what is the same");
    return [h("div.row", h("h1.grow", "Compare runs"), toggle), origins(runs), card(null, sideBySide(comparison, showsAll)), plots];
  };
}

/** The clones and reproductions, with their verdicts. These stand above the table, whose edge would cut them when it scrolls. */
function origins(runs) {
  return h("div.optional", runs.map((run) => run.parent && h("div", runLink(run.id), " is a ", origin(run))));
}

function sideBySide(comparison, showsAll) {
  const { runs } = comparison;
  const line = (name, cellOf, differs) => {
    const cells = runs.map((run, at) => h("td", { "data-label": `Run ${run.id}` }, cellOf(run, at)));
    return h(`tr.${differs ? "differs" : ""}`, h("th", { scope: "row" }, h("span.name", name)), cells);
  };
  const sections = Object.entries(SECTIONS).map(([key, title]) => {
    const rows = comparison[key].filter((row) => showsAll || row.differs || ALWAYS_WHOLE.includes(key));
    const lines = rows.map(({ name, texts, differs }) => line(name, ({ id }, at) => cell(key, id, name, texts[at]), differs));
    const note = rows.length ? null : h("span.muted", ": the same in all");
    const heading = h("tr.section", h("th", { colspan: runs.length + 1, scope: "rowgroup" }, title, note));
    return comparison[key].length > 0 && h("tbody", heading, lines);
  });
  const facts = [["Flow", flowLink], ["Status", status], ["Started", (run) => moment(run.started_ms)], ["Took", took]];
  const head = h("thead", h("tr", h("td"), runs.map(({ id }) => h("th", { scope: "col" }, runLink(id)))));
  return h("div.scroll", h("table.cards.comparison", head, h("tbody", facts.map(([name, of]) => line(name, of))), sections));
}

/** A cell that is about one step of a run leads to that step. */
function cell(section, id, name, text) {
  if (text === null) return "–";
  if (section === "best") return stepLink(id, text);
  return section === "failures" ? stepLink(id, name, text) : text;
}
