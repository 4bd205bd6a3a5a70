// One step: what went into it, what came out, and its log.

import { get, post } from "./api.js";
import { ask, card, facts, h, kept, table } from "./dom.js";
import { count, figure, size } from "./format.js";
import { link } from "./shell.js";
import { asText, status, took } from "./states.js";

const MAX_LOG_CHARACTERS = 4 << 20;

export function stepPanel(id, step) {
  const log = kept(h("pre", { tabindex: 0, role: "log", "aria-label": "Log" }));
  let position = 0;
  return async () => {
    const asked = position;
    const [about, more] = await Promise.all([get(`runs/${id}/step`, { step }), get(`runs/${id}/log`, { step, position })]);
    if (more.text && asked === position) {
      const isAtEnd = log.scrollTop + log.clientHeight >= log.scrollHeight - 8;
      log.append(more.text);
      if (log.textContent.length > 2 * MAX_LOG_CHARACTERS) log.textContent = log.textContent.slice(-MAX_LOG_CHARACTERS);
      if (isAtEnd) requestAnimationFrame(() => (log.scrollTop = log.scrollHeight));
      position = more.position;
    }
    return h("div.columns", making(id, step, about), card("Log", position ? log : h("p.empty", "It has printed nothing.")));
  };
}

function making(id, step, about) {
  const maker = about.made_by;
  const section = (title, values, show) => {
    const pairs = Object.entries(values).map(([name, value]) => [name, show(value)]);
    return pairs.length > 0 && [h("h3", title), facts(pairs)];
  };
  const buttons = (output) => ["View", "Download"].map((verb) => {
    const onclick = () => (verb === "View" ? view : download)(id, step, output);
    return h("button.small", { onclick, "aria-label": `${verb} ${output ?? "code"}` }, verb);
  });
  const outputs = Object.entries(about.outputs).map(([name, { size_bytes }]) => [
    name,
    h("span.row", h("span.grow", size(size_bytes), about.differs?.includes(name) && h("b.bad", " differs")), buttons(name)),
  ]);
  return card(
    [step, " ", status(about)],
    about.reason && h(about.status === "failed" ? "p.alert" : "p.muted", about.reason),
    facts([
      ["Command", h("code", about.command.map((word) => (/\s/.test(word) ? JSON.stringify(word) : word)).join(" "))],
      ["Operation", about.operation],
      ["Made in", maker && h("a", { href: link("run", { id: maker.run, step: maker.step }) }, `run ${maker.run}`)],
      ["Took", took(about)],
      ["Host", about.host],
      ["Attempts", about.attempts > 1 && about.attempts],
      ["Code", h("span.row", h("span.grow", `${Object.keys(about.code).length} file(s)`), buttons(undefined))],
    ]),
    section("Parameters", about.params, asText),
    section("Inputs", about.inputs, source),
    section("Metrics", about.metrics, figure),
    outputs.length > 0 && [h("h3", "Outputs"), facts(outputs)],
  );
}

function source(input) {
  if (input.steps) return `${input.from}, of ${input.steps.join(", ")}`;
  if ("run" in input) return `${input.from}, ${input.run ? `of run ${input.run}, ${size(input.size_bytes)}` : "none yet"}`;
  if (!input.snapshot) return `${input.from}, ${size(input.size_bytes)}`;
  const offsets = input.start_offsets.map((start, at) => `${count(start)} to ${count(input.end_offsets[at])}`);
  return `${input.from}, snapshot ${input.snapshot}, offsets ${offsets.join("; ")}${input.times ? `, ${input.times}` : ""}`;
}

const tell = (title, body, id, step, output) => ask({ title, body, verb: "Download", submit: () => save(id, step, output) });
const trouble = (error) => h("p.alert", { role: "alert" }, error.message);

async function save(id, step, output) {
  const { url } = await post(`runs/${id}/download`, null, { step, output });
  h("a", { href: url, download: "" }).click();
}

function download(id, step, output) {
  save(id, step, output).catch((error) => tell(output ?? "Code", trouble(error), id, step, output));
}

async function view(id, step, output) {
  tell(output ?? "Code", await get(`runs/${id}/preview`, { step, output }).then(preview, trouble), id, step, output);
}

function preview({ text, files, count: all }) {
  if (!files) return text === null ? h("p.muted", "It is not text, or is too large to show.") : h("pre", { tabindex: 0 }, text);
  const columns = [["File", (file) => file.path], ["#Size", (file) => size(file.size_bytes)]];
  return [table(columns, files, "It is an empty folder."), all > files.length && h("p.muted", `And ${count(all - files.length)} more.`)];
}
