// The elements that several views share, such as cards, tables and filter forms.

import { withQuery } from "./api.js";
import { h } from "./dom.js";
import { number } from "./format.js";

const ROWS_PER_PAGE = 50;

export const badge = (state) => h("span", { class: `badge ${state}` }, state);
export const note = (...text) => h("p", { class: "note" }, text);
export const link = (path, query, ...text) => h("a", { href: withQuery(`#/${path}`, query) }, text);
export const jobLink = (id) => link(`jobs/${encodeURIComponent(id)}`, {}, id);

export const button = (text, onclick, label) => h("button", { type: "button", "aria-label": label, onclick }, text);

/** The top of a page. The view fills the element `details`, usually with `subject`, once its data has come. */
export const pageTitle = (heading, details) => h("div", { class: "row title" }, h("h1", {}, heading), details);

/** The name and the state of what a page is about, and the buttons that change it. */
export const subject = (name, state, buttons) => [
  h("span", { class: "subject" }, name),
  state && badge(state),
  h("span", { class: "gap" }),
  buttons,
];

export const card = (title, content, aside = null) =>
  h(
    "section",
    { class: "card", "aria-label": title, "data-key": title },
    h("div", { class: "head" }, h("h2", {}, title), aside),
    content,
  );

export const legend = (...kinds) =>
  h(
    "div",
    { class: "legend" },
    kinds.map((kind) => h("span", { class: kind }, kind)),
  );

export const meter = ({ used, total }, format) =>
  h(
    "div",
    { class: "meter" },
    h("progress", { value: used, max: total || 1, "aria-hidden": "true" }),
    `${format(used)} / ${format(total)}`,
  );

/** Pairs of a name and a value. Those without a value are left out. */
export const fields = (values) =>
  h(
    "dl",
    {},
    Object.entries(values).map(([name, value]) => (value ?? "") !== "" && [h("dt", {}, name), h("dd", {}, value)]),
  );

/** `columns` maps each heading to a function of a row. A heading such as `Jobs|number` gives its cells a CSS class. */
export function table(rows, keyOf, columns, ifEmpty) {
  if (!rows.length) return note(ifEmpty);
  const cells = Object.entries(columns).map(([heading, cell]) => {
    const [name, kind] = heading.split("|");
    return { name, kind, cell };
  });
  const head = h(
    "tr",
    {},
    cells.map(({ name, kind }) => h("th", { class: kind, scope: "col" }, name)),
  );
  const line = (row) =>
    h(
      "tr",
      { "data-key": keyOf(row) },
      cells.map(({ kind, cell }) => h("td", { class: kind }, cell(row))),
    );
  const whole = h("table", {}, h("thead", {}, head), h("tbody", {}, rows.map(line)));
  // The keyboard can scroll a table only while the focus is on it or in it.
  return h("div", { class: "scroll", tabindex: !whole.querySelector("a, button, summary") && 0 }, whole);
}

export const pager = (...links) =>
  links.some(Boolean) && h("nav", { class: "pager", "aria-label": "Paging" }, links.filter(Boolean));

/** Gives one page of a list that the gateway sends whole, and links to the others. Pages are counted from 1. */
export function pageOf(all, wantedPage, path, query) {
  const last = Math.max(1, Math.ceil(all.length / ROWS_PER_PAGE));
  const page = Math.min(Math.max(1, parseInt(wantedPage) || 1), last);
  const skipped = (page - 1) * ROWS_PER_PAGE;
  const rows = all.slice(skipped, skipped + ROWS_PER_PAGE);
  const range = `${number(skipped + 1)} to ${number(skipped + rows.length)} of ${number(all.length)}`;
  const links = [
    last > 1 && h("span", { class: "note" }, range),
    page > 1 && link(path, { ...query, page: page - 1 }, "Previous"),
    page < last && link(path, { ...query, page: page + 1 }, "Next"),
  ];
  return { rows, pager: pager(...links) };
}

export const input = (label, name, attributes = {}) =>
  h("label", {}, label, h("input", { name, type: "search", autocomplete: "off", spellcheck: "false", ...attributes }));

/** Each option is `[value, text]`, or `[value]` if the two are the same. */
export const choice = (label, name, options) =>
  h(
    "label",
    {},
    label,
    h(
      "select",
      { name },
      options.map(([value, text]) => h("option", { value }, text ?? value)),
    ),
  );

export const stateChoice = (states) => choice("State", "state", [["", "any"], ...states.map((state) => [state])]);

export const period = (...options) => choice("Last", "last", options);

export const formValues = (form) =>
  Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, value.trim()]));

/** A form whose values are kept in the URL. `show` is called with them at once, and whenever they change. */
export function filters(query, controls, show) {
  const form = h("form", { class: "filters", role: "search" }, controls);
  for (const control of form.elements) {
    control.value = query[control.name] ?? control.value;
    if (control.selectedIndex === -1) control.selectedIndex = 0; // The address names a choice that is not offered.
  }
  let timer;
  const apply = () => {
    if (!form.isConnected) return;
    history.replaceState(null, "", withQuery(location.hash.split("?")[0], formValues(form)));
    show(formValues(form));
  };
  form.oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(apply, 200);
  };
  form.onsubmit = (event) => event.preventDefault();
  show({ ...query, ...formValues(form) });
  return form;
}
