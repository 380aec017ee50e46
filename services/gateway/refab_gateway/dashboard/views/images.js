// The list of images, and the page of one image that has sources, with the log of its build.

import { actionButton } from "../actions.js";
import { isOperator, mayRead, Refusal } from "../api.js";
import { h, update } from "../dom.js";
import { functionsText } from "../format.js";
import { matchesSearch } from "../lists.js";
import {
  badge, card, fields, filters, input, jobLink, link, note, pageOf, pageTitle, subject, table,
} from "../widgets.js";
import { output } from "./job/output.js";

/** Gives each image its `key`, its `build` if it has sources, and its `state` with the `reason` for that. */
async function readImages(scope) {
  const { images, quarantined, builds } = await scope.get("images");
  const buildsByName = new Map(Object.entries(builds));
  const quarantines = new Map(Object.entries(quarantined));
  return images.map((image) => {
    const key = image.owner ? `${image.owner}/${image.file}` : image.name;
    const build = buildsByName.get(key);
    const quarantine = quarantines.get(key);
    const state = quarantine ? "quarantined" : (build?.state ?? "ready");
    return { ...image, key, build, state, reason: (quarantine ?? build?.reason)?.message };
  });
}

function sourceOf({ build, owner, file, format }) {
  if (build) return `sources (${build.recipe})`;
  if (owner) return "your own file";
  return file ? (format ?? "a file") : "no file";
}

export function images(scope, query) {
  const list = h("div", { class: "card image-list" }, note("Reading the images…"));
  const columns = {
    "Image|name": (image) => (image.build ? link(`images/${image.name}`, {}, image.name) : image.name),
    State: (image) => badge(image.state),
    "Type|id": (image) => image.type,
    "Functions|list": (image) => functionsText(image.functions),
    "Made from|id": sourceOf,
    "Detail|wide": (image) => image.reason,
  };
  let all, wanted;

  function draw() {
    if (!all) return;
    const { page, text } = wanted;
    const textsOf = (image) => [image.name, image.type, image.state, ...Object.keys(image.functions)];
    const matches = all.filter((image) => matchesSearch(textsOf(image), text));
    const { rows, pager } = pageOf(matches, page, "images", { text });
    update(
      list,
      table(rows, (image) => image.key, columns, all.length ? "No images match." : "The catalogue is empty."),
      pager,
    );
  }

  const search = input("Search", "text", { placeholder: "A name, state or function" });
  const form = filters(query, [search], (values) => {
    wanted = values;
    draw();
  });
  scope.repeat(async () => {
    all = await readImages(scope);
    draw();
  }, 2000);
  return [h("h1", {}, "Images"), form, list];
}

export function image(scope, query, name) {
  const title = h("div", { class: "row" });
  const facts = h("div", {}, note("Reading the image…"));
  const log = buildLog(scope);
  scope.repeat(async () => {
    const [all] = await Promise.all([readImages(scope), scope.identified()]);
    const found = all.find((one) => one.key === name);
    const build = found?.build;
    update(title, subject(name, found?.state, build && isOperator() && buildButton(scope, build)));
    update(facts, found ? describe(found) : note("The catalogue has no such image."));
    await log.show(build);
  });
  return [pageTitle("Image", title), card("Status", facts), log.holder];
}

const buildButton = (scope, { image: name, state, reason }) =>
  actionButton(state === "failed" ? "Build again" : "Build", {
    applies: ["not-built", "failed"].includes(state) && reason?.code !== "no-build-tools",
    doing: `Asking for a build of ${name}`,
    done: (status) =>
      status.state === "building" ? `Asked for a build of ${name}` : `The image ${name} is ${status.state}`,
    work: () => scope.post(`images/${name}/build`),
  });

const describe = (found) => [
  found.reason && h("p", { class: "verdict" }, found.reason),
  fields({
    Type: found.type,
    Functions: functionsText(found.functions),
    "Made from": sourceOf(found),
    Tools: Object.entries(found.build?.tools ?? {})
      .map((pair) => pair.join(" "))
      .join(", "),
    "Build job": found.build?.job && jobLink(found.build.job),
    Part: found.part,
    "File's SHA-256": found.file && h("code", {}, found.file),
  }),
];

/** The output of an image's build job. It changes to the new job when the image is built again. */
function buildLog(scope) {
  const holder = h("div");
  const nextChild = scope.childScopes();
  let log;

  function say(text) {
    nextChild();
    log = null;
    update(holder, text && card("Build log", note(text)));
  }

  async function show(build) {
    if (!build) return say(null);
    if (!build.job) return say(build.state === "not-built" ? "It has not been built yet." : "No build job is known.");
    const job = await scope.get(`jobs/${build.job}`).catch((error) => {
      if (!(error instanceof Refusal && error.status === 404)) throw error;
    });
    if (!job) return say(`The record of job ${build.job} is no longer kept.`);
    if (!mayRead(job)) return say(`Only those in the namespace ${job.namespace} can read it.`);
    if (log?.id !== job.id) {
      log = { id: job.id, ...output(nextChild(), job, "Build log") };
      holder.replaceChildren(log.card);
    }
    log.onJobChange(job);
  }
  return { holder, show };
}
