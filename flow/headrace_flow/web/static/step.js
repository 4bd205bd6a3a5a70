// One step: what went into it, what came out, its log and its metrics.

import { get, post } from "./api.js";
import { ask, card, facts, failure, h, table } from "./dom.js";
import { amount, count, size } from "./format.js";
import { dataCard, source } from "./lineage.js";
import { logViewer } from "./log.js";
import { plotter } from "./plots.js";
import { status, stepLink, took } from "./states.js";

/** Return the functions that fetch and draw a step's panel, and that scroll its log once it is drawn. */
export function stepPanel(id, step) {
  const [log, plot] = [logViewer(id, step), plotter()];
  let [lineage, lineageOf] = [null, null];
  async function draw() {
    const about = await get(`runs/${id}/step`, { step });
    // A lineage can span many runs. It changes only when the step's inputs become known.
    const [state, version] = [`${about.status} ${about.key}`, about.ended_ms];
    const [plots, found] = await Promise.all([
      plot("Metrics over time", [{ id, step, version }]),
      state === lineageOf ? lineage : get(`runs/${id}/lineage`, { step }),
      log.load(),
    ]);
    [lineage, lineageOf] = [found, state];
    const [left, right] = [[making(id, step, about), dataCard(lineage)], [log.draw(), plots]];
    return h("div.columns.panel", h("div.stack", left), h("div.stack", right));
  }
  return { draw, scroll: log.scroll };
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
      ["Made in", maker && stepLink(maker.run, maker.step, `run ${maker.run}`)],
      ["Took", took(about)],
      ["Host", about.host],
      ["Attempts", about.attempts > 1 && about.attempts],
      ["Code", h("span.row", h("span.grow", amount(Object.keys(about.code).length, "file")), buttons(undefined))],
    ]),
    section("Parameters", about.params, String),
    section("Inputs", about.inputs, (input) => source(id, step, input)),
    section("Metrics", about.metrics, (text) => text ?? "–"),
    outputs.length > 0 && [h("h3", "Outputs"), facts(outputs)],
  );
}

const tell = (title, body, id, step, output) => ask({ title, body, verb: "Download", submit: () => save(id, step, output) });
const trouble = (error) => failure(error.message);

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
