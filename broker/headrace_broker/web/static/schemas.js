// The schema registry's subjects, and a topic's schema.

import { download, fromRegistry, get, of } from "./api.js";
import { badge, card, facts, failure, h, show, table } from "./dom.js";
import { listing } from "./parts.js";
import { apiUrl, link } from "./shell.js";

const DETAILS_EVERY_MS = 30_000;
const FORMATS = ["parquet", "arrow", "csv", "jsonl"];
const TABLE_COLUMNS = [["Column", (each) => each.name], ["Type", (each) => h("code", each.type)], ["Nullable", (each) => (each.nullable ? "yes" : "no")]];

const subjectLink = (name, text = name, more = {}) => h("a", { href: link("schemas", { name, ...more }) }, text);
const versionOf = (subject, version) => fromRegistry(of("subjects", subject, of("/versions", version)));

/** Indent a schema that is JSON. Working on the text keeps large numbers exact. */
function source({ schema, schemaType }) {
  if (schemaType === "PROTOBUF") return h("pre", schema);
  let depth = 0;
  const line = (step) => `\n${"  ".repeat(Math.min((depth += step), 40))}`;
  const layouts = { "{": () => `{${line(1)}`, "[": () => `[${line(1)}`, "}": () => `${line(-1)}}`, "]": () => `${line(-1)}]`, ",": () => `,${line(0)}`, ":": () => ": " };
  return h("pre", schema.replace(/"(?:[^"\\]|\\.)*"|\[\]|\{\}|[{}[\],:]|\s+/g, (token) => layouts[token]?.() ?? token.trim()));
}

export function schemasPage() {
  const list = listing("subjects", (name) => name);
  let [latest, known, dueAt] = [new Map(), 0, 0];
  const columns = [
    ["Subject", (name) => subjectLink(name)],
    ["Type", (name) => latest.get(name)?.schemaType ?? "–"],
    ["#Latest version", (name) => String(latest.get(name)?.version ?? "–")],
    ["#Id", (name) => String(latest.get(name)?.id ?? "–")],
  ];
  return async () => {
    const subjects = await fromRegistry("subjects");
    // The details come with every schema's text, so they are fetched seldom.
    if (subjects.length !== known || performance.now() >= dueAt) {
      latest = new Map((await fromRegistry("schemas", { latestOnly: true })).map((each) => [each.subject, each]));
      [known, dueAt] = [subjects.length, performance.now() + DETAILS_EVERY_MS];
    }
    const none = `No schema is registered. Give a serializer ${new URL("registry", location.href)}, or run headrace schema register.`;
    return [h("h1", "Schemas"), card(null, list(columns, subjects, none))];
  };
}

export function subjectPage({ name, version = "latest" }) {
  return async () => {
    const [found, versions, config] = await Promise.all([
      versionOf(name, version),
      fromRegistry(of("subjects", name, "/versions")),
      fromRegistry(of("config", name), { defaultToGlobal: true }).catch(() => ({})),
    ]);
    const choices = versions.map((each) => (each === found.version ? h("b", String(each)) : subjectLink(name, String(each), { version: each })));
    const references = found.references?.map((each) => h("div", subjectLink(each.subject, each.name, { version: each.version })));
    return [
      h("div.row", h("h1", name), badge(found.schemaType)),
      card(null, facts([["Versions", h("div.row", choices)], ["Id", String(found.id)], ["Compatibility", config.compatibilityLevel], ["References", references]])),
      card(`Version ${found.version}`, source(found)),
    ];
  };
}

function downloadLink(topic, format) {
  const path = of("topics", topic, "/table");
  function onclick(event) {
    event.preventDefault();
    download(path, { format }).catch((error) => show("The download failed", failure(error.message)));
  }
  return h("a", { href: apiUrl(path, { format }), download: true, onclick }, format);
}

export function schemaTab(name) {
  let [columns, registered, seen] = [[], [], null];
  const ifAny = (error) => (error.status === 404 || error.status === 403 ? null : Promise.reject(error));
  return async ({ rows }) => {
    // Listing the columns reads the topic's indexes, so it is done only when they may have changed.
    if (!seen || (rows !== seen.rows && (!columns.length || performance.now() - seen.at > DETAILS_EVERY_MS))) {
      ({ columns } = await get(of("topics", name, "/schema")));
      registered = (await Promise.all(["key", "value"].map((part) => versionOf(`${name}-${part}`, "latest").catch(ifAny)))).filter(Boolean);
      seen = { rows, at: performance.now() };
    }
    const links = h("div.row.tools", h("span.muted", "Download all rows as"), FORMATS.map((format) => downloadLink(name, format)));
    return [
      columns.length > 0 && card(null, links, table(TABLE_COLUMNS, columns)),
      registered.map((each) => card([subjectLink(each.subject), `, version ${each.version}`], source(each))),
      !columns.length && !registered.length && card(null, h("p.empty", "It has no tables, and no schema in the registry.")),
    ];
  };
}
