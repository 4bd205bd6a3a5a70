import { get, setToken, takeTokenFromAddress, token } from "./api.js";
import { comparePage } from "./compare.js";
import { card, failure, field, h, patch } from "./dom.js";
import { flowPage, overview } from "./lists.js";
import { runPage } from "./run.js";
import { link, refresh, run } from "./shell.js";

const PAGES = { compare: comparePage, flow: flowPage, run: runPage };
const PROJECTS_EVERY_MS = 5000;
const signOut = document.querySelector("#sign-out");

function signIn() {
  function onsubmit(event) {
    event.preventDefault();
    setToken(new FormData(event.target).get("token").trim());
    refresh();
  }
  const hint = token()
    ? failure("That is not this server's token.")
    : h("p.muted", "It is in the address that the server printed, or in its HEADRACE_FLOW_TOKEN.");
  const input = field("Token", { name: "token", type: "password", required: true });
  return h("form.sign-in", { onsubmit }, card("Sign in", h("div.stack", hint, input, h("button.primary", "Sign in"))));
}

function drawNavigation(projects, query) {
  const entry = (project, { name }) => {
    const isHere = query.flow === name && query.project === project;
    return h("a", { href: link("flow", { flow: name, project }), "aria-current": isHere && "page" }, name);
  };
  const groups = projects.map(({ name, flows }) => [h("h3", name), flows.map((flow) => entry(name, flow))]);
  patch(document.querySelector("nav"), groups);
}

function open({ page, query }) {
  const draw = Object.hasOwn(PAGES, page) ? PAGES[page](query) : overview;
  let [projects, askedAt] = [null, -Infinity];
  return async () => {
    try {
      if (draw === overview || performance.now() - askedAt > PROJECTS_EVERY_MS) {
        [projects, askedAt] = [await get("projects"), performance.now()];
        drawNavigation(projects, query);
        signOut.hidden = false;
      }
      return await draw(projects);
    } catch (error) {
      if (error.status !== 401) throw error;
      [askedAt, signOut.hidden] = [-Infinity, true];
      drawNavigation([], query);
      return signIn();
    }
  };
}

signOut.onclick = () => (setToken(""), refresh());
takeTokenFromAddress();
addEventListener("hashchange", takeTokenFromAddress);
run(open, { everyMs: 700, restFactor: 5 });
