// A page's frame: its address, its refreshes, its theme, and telling of trouble.

import { patch } from "./dom.js";
import { moment } from "./format.js";

const main = document.querySelector("main");
const trouble = document.querySelector("#trouble");
const view = document.querySelector("#view");

const TIMEOUT_MS = 20_000;
/** A page says that it is out of date once a refresh has taken this long. */
const OVERDUE_MS = 4000;

/** A failed request. Its status is 0 if no answer came. */
export class Refusal extends Error {
  constructor(status, cause) {
    super(cause);
    this.status = status;
  }
}

/** The `Authorization` header for a token. `fetch` throws at a character that a header cannot hold. */
export const bearer = (token) => `Bearer ${token.replace(/[^ -~]/g, "?")}`;

export function apiUrl(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value !== undefined && value !== null);
  return `api/v1/${path}${given.length ? "?" : ""}${new URLSearchParams(given)}`;
}

/**
 * Call an API that answers in JSON, and names a failure's cause in `error` or `message`.
 * `read` turns a successful response into the result. It too must end within `timeoutMs`.
 */
export async function request(method, path, { query, body, headers, timeoutMs = TIMEOUT_MS, read = (response) => response.json() } = {}) {
  const stop = new AbortController();
  const timer = setTimeout(() => stop.abort(), timeoutMs);
  try {
    const response = await fetch(apiUrl(path, query), { method, headers, body: body && JSON.stringify(body), signal: stop.signal });
    if (response.ok) return await read(response);
    const answer = await response.json().catch(() => ({}));
    throw new Refusal(response.status, answer.error ?? answer.message ?? `The server answered ${response.status}.`);
  } catch (error) {
    if (error instanceof Refusal) throw error;
    const advice = method === "GET" ? "" : " The change may not have been made; check, and try again.";
    throw new Refusal(0, `The server does not answer.${advice}`);
  } finally {
    clearTimeout(timer);
  }
}

/** Names travel as a query, where none can be taken for part of a path. */
export const link = (page, query = {}) =>
  `#${page}${Object.keys(query).length ? "?" : ""}${new URLSearchParams(query)}`;

export function place() {
  const [page, query] = location.hash.slice(1).split(/\?(.*)/);
  return { page, query: Object.fromEntries(new URLSearchParams(query)) };
}

let [turn, timer, overdue, shown, drawnAt] = [0];
export let refresh = () => {};

/** Show why the page is out of date or, with no cause, that it is not. */
function tell(cause) {
  const age = drawnAt && view.hasChildNodes() ? ` What is shown is from ${moment(drawnAt)}.` : "";
  Object.assign(trouble, { textContent: cause ? `${cause}${age}` : "", hidden: !cause });
  view.classList.toggle("stale", Boolean(cause));
}

/** `open(place)` returns an async function that draws it. That is called again and again. */
export function run(open, { everyMs, restFactor }) {
  let draw, lastMs;
  refresh = async () => {
    const [mine, began] = [++turn, performance.now()];
    let restMs = everyMs;
    clearTimeout(timer);
    overdue ??= setTimeout(() => tell("The server does not answer yet."), OVERDUE_MS);
    try {
      const content = document.hidden ? null : await draw();
      if (mine !== turn) return;
      if (content) {
        patch(view, content);
        drawnAt = Date.now();
      }
      // A page that is slow to make is made seldom, so that it stays a small part of the load.
      // One slow refresh, such as a page's first, does not count.
      const tookMs = performance.now() - began;
      [restMs, lastMs] = [Math.max(everyMs, Math.min(restFactor * Math.min(tookMs, lastMs), 15_000)), tookMs];
      tell(null);
    } catch (error) {
      if (mine !== turn) return;
      tell(error.status === 0 ? `${error.message} Trying again.` : error.message.replace(/\.?$/, "."));
      if (!(error instanceof Refusal)) console.error(error);
    }
    clearTimeout(overdue);
    [overdue, timer] = [undefined, setTimeout(refresh, restMs)];
  };
  const enter = () => {
    const { page, query } = place();
    const subject = JSON.stringify([page, Object.values(query)[0]]);
    if (subject !== shown) {
      view.replaceChildren();
      for (const dialog of document.querySelectorAll("dialog")) dialog.close();
      if (shown) main.focus();
    }
    [shown, draw, lastMs] = [subject, open({ page, query }), 0];
    refresh();
  };
  addEventListener("hashchange", enter);
  document.addEventListener("visibilitychange", () => refresh());
  enter();
}

function setTheme(theme) {
  if (theme) document.documentElement.dataset.theme = localStorage.theme = theme;
}

setTheme(localStorage.theme);
document.querySelector("#theme").onclick = () => {
  const usual = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  setTheme((localStorage.theme ?? usual) === "dark" ? "light" : "dark");
};
