// Starting and cloning, with parameters to edit. Only what was changed is sent.

import { get, post } from "./api.js";
import { ask, failure, field, h } from "./dom.js";
import { link } from "./shell.js";

const shown = ({ value, grid }) => grid ?? value;

function fields(parameters, metrics) {
  const rows = Object.entries(parameters).map(([key, each]) => {
    const box = h("input", { type: "checkbox", name: `sweep ${key}`, checked: !!each.grid, "aria-label": `Sweep ${key}` });
    const value = field(key, { name: `value ${key}`, value: shown(each) });
    return h("div.row", { style: { alignItems: "end" } }, h("div.grow", value), h("label.inline", box, "sweep"));
  });
  return rows.length ? [rows, h("p.muted", "To sweep, give values with commas between them."), objective(metrics)] : null;
}

function objective(metrics) {
  const metric = field("Rank a sweep by", { name: "metric", list: "metrics", placeholder: "STEP.METRIC, or as the flow does" });
  const options = [h("option", { value: "minimize" }, "least first"), h("option", { value: "maximize" }, "most first")];
  const order = h("select", { name: "order", "aria-label": "Order" }, options);
  const known = h("datalist", { id: "metrics" }, metrics.map((value) => h("option", { value })));
  return h("div.row", { style: { alignItems: "end" } }, h("div.grow", metric), order, known);
}

function edits(parameters, form) {
  const [params, grid, metric] = [{}, {}, form.get("metric")?.trim()];
  for (const [key, each] of Object.entries(parameters)) {
    const [text, isSwept] = [form.get(`value ${key}`), form.has(`sweep ${key}`)];
    const isSame = text === shown(each).replace(/[\r\n]/g, "") && isSwept === !!each.grid;
    if (!isSame) (isSwept ? grid : params)[key] = text;
  }
  return { params, grid, ...(metric && { [form.get("order")]: metric }) };
}

function metricsOf(steps) {
  const names = Object.values(steps).flatMap(({ step, metrics }) => Object.keys(metrics).map((name) => `${step}.${name}`));
  return [...new Set(names)];
}

export function show({ id }) {
  location.hash = link("run", { id });
}

/** The flow is one of a project's, as the API lists them. */
export async function askToStart(project, { name: flow, file, last_run }) {
  const [parameters, last] = await Promise.all([
    get("parameters", { project, flow }).catch((error) => error),
    last_run && get(`runs/${last_run.id}`).catch(() => null),
  ]);
  const trouble = parameters instanceof Error && failure(parameters.message);
  const source = h("p.muted", "It runs ", h("code", file), ", with its code and its data as they are now.");
  ask({
    title: `Start ${flow}`,
    body: trouble || [source, fields(parameters, metricsOf(last?.steps ?? {}))],
    verb: "Start",
    submit: async (form) => show(await post("runs", { project, flow, ...edits(trouble ? {} : parameters, form) })),
  });
}

export function askToClone({ id, parameters, steps }) {
  const fresh = h("label.inline", h("input", { type: "checkbox", name: "fresh" }), "On fresh data");
  const source = h("p.muted", "It has the same code, and takes what is unchanged from the cache.");
  ask({
    title: `Clone run ${id}`,
    body: [source, fields(parameters, metricsOf(steps)), fresh],
    verb: "Start",
    submit: async (form) => show(await post(`runs/${id}/clone`, { ...edits(parameters, form), fresh: form.has("fresh") })),
  });
}
