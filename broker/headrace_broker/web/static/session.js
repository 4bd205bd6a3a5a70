// Who is using the console: the sign-in form, the user's name, and signing out.

import { get, send } from "./api.js";
import { card, failure, field, h, kept, patch, show } from "./dom.js";
import { bearer, refresh } from "./shell.js";

const account = document.querySelector("#account");
let form = null;

/** What `/api/v1/session` last said, or null before that and while the form is shown. */
export let session = null;

/** Return a function that draws the page or, if the broker asks who we are, the sign-in form. */
export const signedIn = (draw) => async () => {
  if (form) return form;
  try {
    if (!session) setSession(await get("session"));
    return await draw();
  } catch (error) {
    if (error.status !== 401) throw error;
    setSession(null);
    return (form ??= signInForm(error.message));
  }
};

function setSession(found) {
  session = found;
  account.hidden = !found?.user;
  const button = found?.is_signed_in && h("button.small", { onclick: signOut }, "Sign out");
  patch(account, h("b", { title: "Signed in as" }, found?.user), button);
}

async function signOut() {
  try {
    await send("DELETE", "session");
  } catch (error) {
    if (error.status !== 401) return show("You are still signed in", failure(error.message));
  }
  location.reload();
}

function authorization(given) {
  const token = given.get("token")?.trim();
  if (token) return bearer(token);
  const bytes = new TextEncoder().encode(`${given.get("user") ?? ""}:${given.get("password") ?? ""}`);
  return `Basic ${btoa(String.fromCodePoint(...bytes))}`;
}

/** `cause` is the broker's refusal, which names the ways in which it takes a login. */
function signInForm(cause) {
  const [takesPasswords, takesTokens] = [cause.includes("password"), cause.includes("token")];
  if (!takesPasswords && !takesTokens) return card("Sign in", h("p", `To sign in, ${cause}.`));
  const trouble = h("p.alert", { role: "alert", hidden: true });
  async function onsubmit(event) {
    event.preventDefault();
    try {
      await send("POST", "session", undefined, { Authorization: authorization(new FormData(event.target)) });
      const found = await get("session").catch((error) => {
        throw error.status === 401 ? new Error("This browser does not keep the session's cookie; allow cookies here.") : error;
      });
      setSession(found);
      form.remove();
      form = null;
      refresh();
    } catch (error) {
      Object.assign(trouble, { textContent: error.message, hidden: false });
    }
  }
  const fields = [
    takesPasswords && field("User", { name: "user", autocomplete: "username", autocapitalize: "none", autofocus: true, required: !takesTokens }),
    takesPasswords && field("Password", { name: "password", type: "password", autocomplete: "current-password" }),
    takesTokens && field(takesPasswords ? "Or a token" : "Token", { name: "token", type: "password", required: !takesPasswords }),
  ];
  return kept(h("form.card.stack.sign-in", { onsubmit }, h("h1", "Sign in"), fields, trouble, h("button.primary", "Sign in")));
}
