// The token never stays in the address. The browser keeps it for all of this server's tabs.

import { bearer, request } from "./shell.js";

export const token = () => localStorage.flowToken ?? "";

export function setToken(text) {
  if (text) localStorage.flowToken = text;
  else delete localStorage.flowToken;
}

export function takeTokenFromAddress() {
  if (!location.hash.startsWith("#token=")) return;
  setToken(location.hash.slice("#token=".length));
  history.replaceState(null, "", location.pathname);
}

const headers = () => ({ Authorization: bearer(token()) });

/** Parameters and metrics come as text, since JavaScript would round a long number. */
export const get = (path, query) => request("GET", path, { query: { ...query, values: "text" }, headers: headers() });
export const post = (path, body, query) => request("POST", path, { body, query, headers: headers() });
