// The token lives only as long as the tab, and never stays in the address.

import { request } from "./shell.js";

export function takeTokenFromAddress() {
  if (!location.hash.startsWith("#token=")) return;
  sessionStorage.token = location.hash.slice("#token=".length);
  history.replaceState(null, "", location.pathname);
}

const headers = () => ({ Authorization: `Bearer ${(sessionStorage.token ?? "").replace(/[^ -~]/g, "?")}` });
export const get = (path, query) => request("GET", path, { query, headers: headers() });
export const post = (path, body, query) => request("POST", path, { body, query, headers: headers() });
