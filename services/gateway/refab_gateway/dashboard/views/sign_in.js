// The form that asks for a token, and says why the gateway has refused the last one.

import { request, token } from "../api.js";
import { h, update } from "../dom.js";
import { note } from "../widgets.js";

const UNKNOWN_TOKEN = "That is not this cluster's token.";

/** The gateway's advice about a token that it has never known is meant for the command line. */
const explain = ({ message }) =>
  /^the token (expired|was revoked) /.test(message) ? `${message.replace("the", "Your")}.` : UNKNOWN_TOKEN;

export function signIn(refusal, onSignedIn) {
  const secret = h("input", { type: "password", required: true, autocomplete: "current-password" });
  const remember = h("input", { type: "checkbox" });
  const problem = h("p", { class: "problem", role: "alert" }, refusal && explain(refusal));
  const submit = h("button", { class: "primary" }, "Sign in");

  async function onsubmit(event) {
    event.preventDefault();
    const given = secret.value.trim();
    if (!/^[!-~]+$/.test(given)) return update(problem, UNKNOWN_TOKEN);
    update(problem);
    update(submit, "Signing in…");
    const answer = await request("whoami", { secret: given }).catch((error) => error);
    update(submit, "Sign in");
    // Any other failure says nothing about the token, and the view will show it.
    if (answer.status === 401) return update(problem, explain(answer));
    token.set(given, remember.checked);
    onSignedIn();
  }
  return [
    h(
      "form",
      { class: "card sign-in", onsubmit },
      h("h1", {}, "Sign in"),
      note(h("code", {}, "refab dashboard"), " prints your token, or an operator makes you one."),
      h("label", {}, "Token", secret),
      h("label", { class: "check" }, remember, "Remember it in this browser"),
      problem,
      submit,
    ),
  ];
}
