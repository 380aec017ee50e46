// The page that searches for jobs, and the table of an array's jobs.

import { h, update } from "../dom.js";
import { countsText, dateAndTime, elapsed, peakAndGpuPeakOf, STATES } from "../format.js";
import { badge, filters, input, jobLink, link, note, pager, stateChoice, table } from "../widgets.js";

const JOBS_PER_PAGE = 50;
const ID = /^\d{1,18}(\.\d{1,10})?$/;

const loading = () => note("Reading the jobs…");

export function jobs(scope, query) {
  const list = h("div", { class: "card" });
  const nextChild = scope.childScopes();
  const controls = [
    input("Search", "text", { placeholder: "A part of a name, or an id", maxlength: 256 }),
    stateChoice(STATES),
    input("User", "user"),
    input("Namespace", "namespace"),
  ];
  const form = filters(query, controls, ({ before, text, state, user, namespace }) => {
    const child = nextChild();
    update(list, loading());
    const wanted = { text, state, user, namespace };
    child.repeat(async () => {
      const page = await child.get("search", { ...wanted, before, limit: JOBS_PER_PAGE, max_attempts: 1 });
      update(
        list,
        ID.test(text) && note("Open job ", jobLink(text), "."),
        jobTable(page.jobs),
        pager(
          before && link("jobs", wanted, "Newest"),
          page.next && link("jobs", { ...wanted, before: page.next }, "Older"),
        ),
      );
    }, 2000);
  });
  return [h("h1", {}, "Jobs"), form, list];
}

/** The jobs of an array, in their order. */
export function arrayJobs(scope, query, id) {
  const list = h("div");
  const nextChild = scope.childScopes();
  const start = input("After index", "index", { inputmode: "numeric", maxlength: 9 });
  const form = filters(query, [stateChoice(STATES), start], ({ state, index, after }) => {
    const child = nextChild();
    update(list, loading());
    child.repeat(async () => {
      const wanted = { job: id, state, after: after ?? (index && `${id}.${index}`) };
      const page = await child.get("jobs", { ...wanted, limit: JOBS_PER_PAGE, max_attempts: 1, compact: true });
      update(
        list,
        jobTable(page.jobs),
        pager(
          (after || index) && link(`jobs/${id}`, { state }, "First"),
          page.next && link(`jobs/${id}`, { state, after: page.next }, "Next"),
        ),
      );
    }, 2000);
  });
  return [form, list];
}

const detail = (job) =>
  job.counts
    ? countsText(job.counts)
    : (job.reason?.message ?? (job.attempts.length ? `on ${job.attempts.at(-1).node}` : ""));

const jobTable = (found) =>
  table(
    found,
    (job) => job.id,
    {
      "Id|id": (job) => jobLink(job.id),
      "Name|name": (job) => job.name,
      State: (job) => badge(job.state),
      User: (job) => job.owner,
      "Submitted|time": (job) => dateAndTime(job.submitted_at),
      "Time|number": (job) => elapsed(job.attempts.at(-1)),
      "Peak|number": (job) => (job.peak_memory_bytes === null ? "" : peakAndGpuPeakOf(job.attempts.at(-1))),
      "Detail|wide": detail,
    },
    "No jobs match.",
  );
