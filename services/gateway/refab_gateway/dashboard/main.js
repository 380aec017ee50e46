// The frame around the views: signing in, the theme, keys, and choosing the view that the URL names.

import { me, request, Scope, token } from "./api.js";
import { h } from "./dom.js";
import { note } from "./widgets.js";
import { devices } from "./views/devices.js";
import { events } from "./views/events.js";
import { job } from "./views/job.js";
import { jobs } from "./views/jobs.js";
import { overview } from "./views/overview.js";
import { reference } from "./views/reference.js";
import { workflow, workflows } from "./views/workflows.js";

// A view is called with its scope, the URL's query and the id in its path, and gives its elements.
const VIEWS = { "": overview, jobs, "jobs/": job, devices, workflows, "workflows/": workflow, events, api: reference };

const [main, banner, signOut, theme, who] = ["main", "#trouble", "#sign-out", "#theme", "#user"].map((one) =>
  document.querySelector(one),
);
const links = [...document.querySelectorAll("nav a")];
const failures = new Map();

function report(source, error) {
  if (error?.status === 401) return endSession();
  if (error) failures.set(source, error);
  else failures.delete(source);
  const [first] = failures.values();
  if (first && !first.status) console.warn(first);
  const text = !first ? "" : first.status ? first.message : "the gateway does not answer, so this may be out of date";
  if (banner.textContent !== text) banner.textContent = text;
  banner.hidden = !first;
}

const nextScope = new Scope(report).parts();

function show() {
  const scope = nextScope();
  const { pathname, searchParams } = new URL(`refab:/${location.hash.replace(/^#\/*/, "")}`);
  const [, page, id] = pathname.split("/");
  const name = id ? `${page}/` : page;
  const view = !token.get() ? signIn : Object.hasOwn(VIEWS, name) ? VIEWS[name] : () => [h("h1", {}, "No such page")];
  if (view !== signIn) scope.repeat(() => identify(scope), 10_000);
  main.replaceChildren(...view(scope, Object.fromEntries(searchParams), id));
  for (const link of links) link.ariaCurrent = link.hash === `#/${page}` ? "page" : null;
  signOut.hidden = view === signIn;
  document.title = `${main.querySelector("h1").textContent} · Refab`;
  (main.querySelector("[type=password]") ?? main).focus({ preventScroll: true });
}

async function identify(scope) {
  me.user = (await scope.get("whoami")).user;
  who.textContent = `${me.user.name} (${me.user.role})`;
}

function endSession() {
  token.forget();
  [me.user, who.textContent] = [null, ""];
  show();
}

function signIn() {
  const secret = h("input", { type: "password", required: true, autocomplete: "current-password" });
  const remember = h("input", { type: "checkbox" });
  const problem = h("p", { class: "problem", role: "alert" });
  async function onsubmit(event) {
    event.preventDefault();
    const given = secret.value.trim();
    // Any other failure says nothing about the token, and the view will show it.
    const isWrong =
      !/^[!-~]+$/.test(given) || (await request("whoami", { secret: given }).catch((error) => error)).status === 401;
    if (isWrong) return problem.replaceChildren("That is not this cluster's token.");
    token.set(given, remember.checked);
    show();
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
      h("button", { class: "primary" }, "Sign in"),
    ),
  ];
}

function applyTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const chosen = (document.documentElement.dataset.theme = localStorage.getItem("refab-theme") ?? system);
  theme.value = chosen === "dark" ? "light" : "dark";
  theme.textContent = chosen === "dark" ? "Light theme" : "Dark theme";
}

theme.onclick = () => {
  localStorage.setItem("refab-theme", theme.value);
  applyTheme();
};
signOut.onclick = endSession;
matchMedia("(prefers-color-scheme: dark)").onchange = applyTheme;
addEventListener("hashchange", show);
addEventListener("keydown", (event) => {
  if (event.key === "Escape") return main.focus({ preventScroll: true });
  if (event.target.matches("input, select") || event.ctrlKey || event.metaKey || event.altKey) return;
  const search = event.key === "/" && main.querySelector("input[type=search]");
  if (search) {
    event.preventDefault();
    search.focus();
  } else if (/^[1-9]$/.test(event.key)) links[event.key - 1]?.click();
});

applyTheme();
show();
