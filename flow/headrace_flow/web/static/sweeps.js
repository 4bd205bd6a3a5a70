// A table for each sweep of a run, which can be ranked by any of its metrics.

import { card, h, table } from "./dom.js";
import { amount } from "./format.js";
import { status, valueIn } from "./states.js";

const MAX_METRIC_COLUMNS = 12;

/** `rankBy` is called with `minimize` or `maximize`, and `STEP.METRIC`. */
export function sweeps(run, linkTo, rankBy) {
  const families = Map.groupBy(Object.keys(run.steps), (name) => run.steps[name].step);
  return [...families].map(([family, names]) => names.length > 1 && sweep(run, family, names, linkTo, rankBy));
}

function sweep(run, family, names, linkTo, rankBy) {
  const { metric, maximize, steps } = valueIn(run.rankings, family) ?? { steps: names };
  const metrics = [...new Set([metric, ...steps.flatMap((step) => Object.keys(run.steps[step].metrics))])].filter(Boolean);
  if (!metrics.length) return null;
  const valueOf = (step, key) => valueIn(run.steps[step].metrics, key);
  const columns = [
    ["Rank", (step, at) => (metric && valueOf(step, metric) !== null ? at + 1 : "–")],
    ["Step", (step) => h("a.name", { href: linkTo(step) }, step)],
    ...metrics.slice(0, MAX_METRIC_COLUMNS).map((key) => [`#${key}`, (step) => valueOf(step, key) ?? "–"]),
    ["Status", (step) => status(run.steps[step])],
  ];
  const option = (key, order, words) => {
    const selected = key === metric && maximize === (order === "maximize");
    return h("option", { value: `${order} ${key}`, selected }, `the ${words} ${key}`);
  };
  const options = metrics.toSorted().map((key) => [option(key, "minimize", "least"), option(key, "maximize", "most")]);
  function onchange({ target }) {
    const [order, key] = target.value.split(/ (.*)/);
    rankBy(order, `${family}.${key}`);
  }
  const unranked = h("option", { disabled: true, selected: !metric, hidden: !!metric }, "Choose a metric");
  const choice = h("label.inline", "Rank by", h("select", { onchange, "aria-label": `Rank ${family} by` }, unranked, options));
  const title = metric ? `${family}, by the ${maximize ? "most" : "least"} ${metric}` : family;
  const hidden = metrics.length - MAX_METRIC_COLUMNS;
  const more = hidden > 0 && h("p.muted", `It has ${amount(hidden, "more metric")}. Rank by one to see it here.`);
  return card(null, h("div.row.heading", h("h2.grow", title), choice), h("div.wide", table(columns, steps)), more);
}

/** A choice that the user has made ignores its attributes, and so would outlast the browser's Back. */
export function resetRankingChoices() {
  for (const option of document.querySelectorAll("main option")) option.selected = option.defaultSelected;
}
