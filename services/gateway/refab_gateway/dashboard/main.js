// The frame around the views: the session, the theme, keys, and choosing the view that the URL names.

import { clearFeedback } from "./actions.js";
import { me, token } from "./api.js";
import { h } from "./dom.js";
import { Scope } from "./scope.js";
import { accounting } from "./views/accounting/page.js";
import { devices } from "./views/devices/page.js";
import { events } from "./views/events.js";
import { image, images } from "./views/images.js";
import { job } from "./views/job/page.js";
import { jobs } from "./views/jobs.js";
import { nodes } from "./views/nodes.js";
import { overview } from "./views/overview.js";
import { reference } from "./views/reference.js";
import { reservations } from "./views/reservations/page.js";
import { signIn } from "./views/sign_in.js";
import { workflow, workflows } from "./views/workflows.js";

// A view is called with its scope, the URL's query and the id in its path, and gives its elements.
const VIEWS = {
  "": overview,
  jobs,
  "jobs/": job,
  devices,
  workflows,
  "workflows/": workflow,
  events,
  nodes,
  images,
  "images/": image,
  reservations,
  accounting,
  api: reference,
};

/** Every page asks this often who is signed in, and so notices a revoked token or a gateway that hangs. */
const IDENTIFY_MS = 3000;
/** Views put the id into the paths of their requests, so it must not hold anything that leads to another route. */
const ID = /^\w[\w.+-]*$/;

const main = document.querySelector("main");
const signOut = document.querySelector("#sign-out");
const theme = document.querySelector("#theme");
const userLabel = document.querySelector("#user");
const links = [...document.querySelectorAll("nav a")];
const nextScope = new Scope().childScopes();

/** `refusal` is the gateway's reason for ending the session, which the sign-in form then shows. */
function show(refusal) {
  const scope = nextScope();
  const { pathname, searchParams } = new URL(`refab:/${location.hash.replace(/^#\/*/, "")}`);
  const [, page, id] = pathname.split("/");
  const name = id ? `${page}/` : page;
  const exists = Object.hasOwn(VIEWS, name) && (!id || ID.test(id));
  const view = exists ? VIEWS[name] : () => [h("h1", {}, "No such page")];
  // A parameter that is repeated, as in `type=a&type=b`, reads as `a,b`.
  const query = Object.fromEntries([...searchParams.keys()].map((key) => [key, searchParams.getAll(key).join(",")]));
  const isSignedIn = Boolean(token.get());
  if (isSignedIn) scope.repeat(() => identify(scope), IDENTIFY_MS);
  main.replaceChildren(...(isSignedIn ? view(scope, query, id) : signIn(refusal, show)));
  for (const link of links) link.ariaCurrent = link.hash === `#/${page}` ? "page" : null;
  signOut.hidden = !isSignedIn;
  document.title = `${main.querySelector("h1").textContent} · Refab`;
  (main.querySelector("[type=password]") ?? main).focus({ preventScroll: true });
}

async function identify(scope) {
  me.user = (await scope.get("whoami")).user;
  userLabel.textContent = `${me.user.name} (${me.user.role})`;
}

function endSession(refusal) {
  token.forget();
  me.user = null;
  userLabel.textContent = "";
  clearFeedback();
  show(refusal);
}

function applyTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const chosen = localStorage.getItem("refab-theme") ?? system;
  document.documentElement.dataset.theme = chosen;
  theme.value = chosen === "dark" ? "light" : "dark";
  theme.textContent = chosen === "dark" ? "Light theme" : "Dark theme";
}

theme.onclick = () => {
  localStorage.setItem("refab-theme", theme.value);
  applyTheme();
};
signOut.onclick = () => endSession();
matchMedia("(prefers-color-scheme: dark)").onchange = applyTheme;
addEventListener("hashchange", () => show());
addEventListener("token-refused", (event) => endSession(token.get() ? event.detail : null));
addEventListener("keydown", (event) => {
  if (document.querySelector("dialog[open]")) return;
  if (event.key === "Escape") return main.focus({ preventScroll: true });
  if (event.target.matches("input, select") || event.ctrlKey || event.metaKey || event.altKey) return;
  const search = event.key === "/" && main.querySelector("input[type=search]");
  if (search) {
    event.preventDefault();
    search.focus();
  } else if (/^\d$/.test(event.key)) links.at(event.key - 1)?.click(); // 0 opens the last page.
});

applyTheme();
show();
