// The card that puts the failed jobs of an array into groups of those that failed alike.

import { h, update } from "../../dom.js";
import { now, number, plural } from "../../format.js";
import { sum } from "../../lists.js";
import { card, jobLink, link, note } from "../../widgets.js";

const MOST_GROUPS = 5;
const MOST_JOBS = 8;
/** Grouping reads the stderr of every failed job, so an unchanged array waits this many times as long as that took. */
const PAUSE_FACTOR = 30;

/** Gives the card, which is hidden while no job has failed, and `onJobChange`, as `output` does. */
export function failureGroups(scope, job) {
  const body = h("div", { class: "stack failures" });
  const element = card("Failures", body, link(`jobs/${job.id}`, { state: "failed" }, "List the failed jobs"));
  let read = null;

  function onJobChange(found) {
    job = found;
    element.hidden = !job.counts.failed;
    if (element.hidden || !body.firstChild) {
      read = null;
      update(body, note("Reading the failures…"));
    }
  }

  onJobChange(job);
  scope.repeat(async () => {
    const { failed } = job.counts;
    if (!failed || (failed === read?.failed && now() < read.validUntil)) return;
    const start = now();
    const why = await scope.get(`jobs/${job.id}/why`);
    read = { failed, validUntil: now() + PAUSE_FACTOR * (now() - start) };
    update(body, describe(why));
  }, 2000);
  return { card: element, onJobChange };
}

const jobsIn = (groups) => sum(groups.map((group) => group.count));

function describe({ failures, has_more_failures }) {
  const rest = failures.slice(MOST_GROUPS);
  const summary = `${plural(rest.length, "smaller group")} with ${plural(jobsIn(rest), "job")}`;
  return [
    has_more_failures && note(`Only the first ${plural(jobsIn(failures), "failure")} are grouped.`),
    failures.slice(0, MOST_GROUPS).map(entry),
    rest.length > 0 && h("details", {}, h("summary", {}, summary), h("div", { class: "stack" }, rest.map(entry))),
    failures.some((group) => group.count > 1 && group.last_line) &&
      note("A group shows the last line of stderr of its first job. The others may differ in numbers and paths."),
  ];
}

function entry({ count, jobs, message, last_line, no_line_reason }) {
  const shown = jobs.slice(0, MOST_JOBS);
  return h(
    "div",
    { class: "failure-group", "data-key": jobs[0] },
    h("p", {}, h("b", {}, plural(count, "job")), ": ", h("span", { class: "problem" }, message)),
    last_line ? h("pre", {}, last_line) : no_line_reason && h("p", { class: "note sentence" }, `${no_line_reason}.`),
    h(
      "div",
      { class: "row note" },
      shown.map(jobLink),
      count > shown.length && `and ${number(count - shown.length)} more`,
    ),
  );
}
