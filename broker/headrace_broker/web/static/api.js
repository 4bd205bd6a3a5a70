import { request } from "./shell.js";

export const get = (path, query) => request("GET", path, { query });
export const send = (method, path, body) => request(method, path, { body });
export const of = (kind, name, rest = "") => `${kind}/${encodeURIComponent(name)}${rest}`;
