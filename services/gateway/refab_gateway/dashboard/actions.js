// Carries out what the user asks for with a click, and says that it has begun and how it has ended.

import { isOutcomeUnknown } from "./api.js";
import { h, update } from "./dom.js";
import { refresh } from "./scope.js";
import { isGatewayUnreachable } from "./status.js";

const RESULT_MS = 10_000;

const feedback = document.querySelector("#feedback");
/** The `doing` texts of the actions that are under way. Views redraw their buttons, so those cannot remember it. */
const underWay = new Set();
let clearTimer;

function say(text, kind = "") {
  clearTimeout(clearTimer);
  feedback.className = kind;
  update(feedback, text);
}

export const clearFeedback = () => say(null);

/** A result stays while the gateway is unreachable, because the page cannot show the outcome until then. */
function clearLater() {
  clearTimer = setTimeout(() => (isGatewayUnreachable() ? clearLater() : clearFeedback()), RESULT_MS);
}

/**
 * Runs `work`, and gives whether it succeeded. `doing` describes it, as in "Holding job 5". `done` is the text for its
 * success, or a function that makes that text from the result. The same action is not started again while it runs.
 */
export async function perform({ doing, done, work }) {
  if (underWay.has(doing)) return false;
  underWay.add(doing);
  say(`${doing}…`);
  try {
    const result = await work();
    say(`${typeof done === "function" ? done(result) : done}.`);
    return true;
  } catch (error) {
    if (error.name === "AbortError" || error.status === 401) clearFeedback();
    else say(`${doing} ${isOutcomeUnknown(error) ? "may have" : "has"} failed: ${error.message}.`, "failed");
    return false;
  } finally {
    underWay.delete(doing);
    clearLater();
    refresh();
  }
}

/**
 * A button that calls `perform` with the action. With a `question`, it asks first and looks dangerous.
 * If it does not apply, it is greyed but stays in place, so that the keyboard's focus is not lost.
 */
export function actionButton(label, { applies = true, question, ...action }) {
  async function onclick({ currentTarget: button }) {
    if (!applies || underWay.has(action.doing) || (question && !confirm(question))) return;
    button.ariaBusy = "true";
    await perform(action);
    button.ariaBusy = "false";
  }
  const states = { "aria-disabled": String(!applies), "aria-busy": String(underWay.has(action.doing)) };
  return h("button", { type: "button", class: question ? "danger" : null, ...states, onclick }, label);
}
