// A modal form for a change that needs some values, such as a booking.

import { clearFeedback, perform } from "../actions.js";
import { isOutcomeUnknown } from "../api.js";
import { h, update } from "../dom.js";
import { button, formValues, input } from "../widgets.js";

/** `crypto.randomUUID` is missing on pages that are served over plain HTTP. */
const newKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

/** A button that opens a dialog. Like an `actionButton`, it is greyed while it does not apply. */
export const dialogButton = (label, { applies = true, open, ...attributes }) =>
  h(
    "button",
    {
      type: "button",
      "aria-haspopup": "dialog",
      "aria-disabled": String(!applies),
      ...attributes,
      onclick: () => applies && open(),
    },
    label,
  );

/** A labelled text field of a dialog. */
export const field = (label, name, attributes = {}) => input(label, name, { type: "text", ...attributes });

/**
 * Opens the dialog, and gives its form. The dialog is removed when its scope ends.
 *
 * `actionOf` gets the form's values and a key for the request, and gives an action for `perform`. It may throw an error
 * about the values. The key stays the same until a value changes, so sending the form again cannot do the work twice.
 * After a failure, the dialog stays open with the reason. After a success it closes, unless `reportOf` gives elements
 * for the result and the values, which then take the place of the form.
 */
export function openDialog(scope, { title, content, submitLabel, actionOf, reportOf = () => null }) {
  const problem = h("p", { class: "problem sentence", role: "alert" });
  const submit = h("button", { class: "primary" }, submitLabel);
  const close = button("Close", () => dialog.close());
  const body = h("div", { class: "stack" }, content, problem);
  const form = h(
    "form",
    { class: "stack", onsubmit },
    h("h2", {}, title),
    body,
    h("div", { class: "row" }, close, submit),
  );
  const dialog = h("dialog", { class: "card", "aria-label": title }, form);
  let key = newKey();

  async function onsubmit(event) {
    event.preventDefault();
    if (submit.ariaBusy === "true") return;
    const values = formValues(form);
    update(problem);
    let action;
    try {
      action = actionOf(values, key);
    } catch (error) {
      return showProblem(error);
    }
    submit.ariaBusy = "true";
    update(submit, "Sending…");
    await perform({ ...action, work: () => action.work().then((result) => showResult(result, values), rethrow) });
    submit.ariaBusy = "false";
    update(submit, submitLabel);
  }

  function showResult(result, values) {
    const report = reportOf(result, values);
    if (report) {
      body.replaceChildren(h("div", { class: "stack", role: "status" }, report));
      submit.remove();
      close.focus();
    } else dialog.close();
    return result;
  }

  function showProblem(error) {
    update(problem, error.message, isOutcomeUnknown(error) ? ", so the change may or may not have been made." : ".");
    problem.scrollIntoView({ block: "nearest" });
  }

  function rethrow(error) {
    showProblem(error);
    throw error;
  }

  form.addEventListener("input", () => (key = newKey()));
  dialog.onclose = () => {
    if (problem.firstChild) clearFeedback(); // The user has read this failure in the dialog.
    dialog.remove();
  };
  scope.signal.addEventListener("abort", () => dialog.close());
  document.body.append(dialog);
  dialog.showModal();
  return form;
}
