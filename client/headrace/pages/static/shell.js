// A page's frame: its address, its refreshes, its theme, and telling of trouble.

import { patch } from "./dom.js";

const main = document.querySelector("main");
const trouble = document.querySelector("#trouble");
const view = document.querySelector("#view");

export class Refusal extends Error {
  constructor(status, cause) {
    super(cause);
    this.status = status;
  }
}

/** Call an API that answers in JSON, and names a failure's cause in `error`. */
export async function request(method, path, { query = {}, body, headers } = {}) {
  const given = Object.entries(query).filter(([, value]) => value !== undefined && value !== null);
  const url = `api/v1/${path}${given.length ? "?" : ""}${new URLSearchParams(given)}`;
  const options = { method, headers, body: body && JSON.stringify(body) };
  const response = await fetch(url, options).catch(() => {
    throw new Refusal(0, "The server does not answer. Trying again.");
  });
  const answer = await response.json().catch(() => ({ error: response.statusText }));
  if (!response.ok) throw new Refusal(response.status, answer.error);
  return answer;
}

/** Names travel as a query, where none can be taken for part of a path. */
export const link = (page, query = {}) =>
  `#${page}${Object.keys(query).length ? "?" : ""}${new URLSearchParams(query)}`;

export function place() {
  const [page, query] = location.hash.slice(1).split(/\?(.*)/);
  return { page, query: Object.fromEntries(new URLSearchParams(query)) };
}

let [turn, timer, shown] = [0, undefined, undefined];
export let refresh = () => {};

/** `open(place)` returns an async function that draws it. That is called again and again. */
export function run(open, { everyMs, restFactor }) {
  let draw;
  refresh = async () => {
    const [mine, began] = [++turn, performance.now()];
    clearTimeout(timer);
    try {
      const content = document.hidden ? null : await draw();
      if (mine !== turn) return;
      if (content) patch(view, content);
      trouble.hidden = true;
    } catch (error) {
      if (mine !== turn) return;
      Object.assign(trouble, { textContent: error.message, hidden: false });
      if (!(error instanceof Refusal)) console.error(error);
    }
    // A page that is slow to make is made seldom, so that it stays a small part of the load.
    timer = setTimeout(refresh, Math.max(everyMs, Math.min(restFactor * (performance.now() - began), 15_000)));
  };
  const enter = () => {
    const { page, query } = place();
    const subject = JSON.stringify([page, Object.values(query)[0]]);
    if (subject !== shown) {
      view.replaceChildren();
      if (shown) main.focus();
    }
    [shown, draw] = [subject, open({ page, query })];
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
