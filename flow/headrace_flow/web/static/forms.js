// Starting and cloning, with parameters to edit. Only what was changed is sent.

import { get, post } from "./api.js";
import { ask, field, h } from "./dom.js";
import { link } from "./shell.js";
import { asText } from "./states.js";

const shown = ({ value, grid }) => (grid ? JSON.stringify(grid) : asText(value));

function fields(parameters) {
  const rows = Object.entries(parameters).map(([key, each]) => {
    const box = h("input", { type: "checkbox", name: `sweep ${key}`, checked: !!each.grid, "aria-label": `Sweep ${key}` });
    const value = field(key, { name: `value ${key}`, value: shown(each) });
    return h("div.row", { style: { alignItems: "end" } }, h("div.grow", value), h("label.inline", box, "sweep"));
  });
  return rows.length ? [rows, h("p.muted", "To sweep, give values with commas between them.")] : null;
}

function edits(parameters, form) {
  const [params, grid] = [{}, {}];
  for (const [key, each] of Object.entries(parameters)) {
    const [text, isSwept] = [form.get(`value ${key}`), form.has(`sweep ${key}`)];
    const isSame = text === shown(each).replace(/[\r\n]/g, "") && isSwept === !!each.grid;
    if (!isSame) (isSwept ? grid : params)[key] = text;
  }
  return { params, grid };
}

export function show({ id }) {
  location.hash = link("run", { id });
}

export async function askToStart(project, flow) {
  const parameters = await get("parameters", { project, flow }).catch((error) => error);
  const trouble = parameters instanceof Error && h("p.alert", { role: "alert" }, parameters.message);
  ask({
    title: `Start ${flow}`,
    body: trouble || [h("p.muted", "It takes its code and its data as they are now."), fields(parameters)],
    verb: "Start",
    submit: async (form) => show(await post("runs", { project, flow, ...edits(trouble ? {} : parameters, form) })),
  });
}

export function askToClone({ id, parameters }) {
  const fresh = h("label.inline", h("input", { type: "checkbox", name: "fresh" }), "On fresh data");
  ask({
    title: `Clone run ${id}`,
    body: [h("p.muted", "It has the same code, and takes what is unchanged from the cache."), fields(parameters), fresh],
    verb: "Start",
    submit: async (form) => show(await post(`runs/${id}/clone`, { ...edits(parameters, form), fresh: form.has("fresh") })),
  });
}
