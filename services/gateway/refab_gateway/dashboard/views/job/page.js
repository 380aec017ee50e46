// The page of one job: its status, request, memory, events and output.

import { mayRead } from "../../api.js";
import { h, update } from "../../dom.js";
import {
  countsText, dateAndTime, duration, elapsed, functionsText, peakAndGpuPeakOf, plural, quoted, size,
} from "../../format.js";
import { card, fields, jobLink, legend, link, note, pager, pageTitle, subject, table } from "../../widgets.js";
import { arrayJobs } from "../jobs.js";
import { jobButtons } from "./changes.js";
import { failureGroups } from "./failure_groups.js";
import { gpuCharts } from "./gpu_charts.js";
import { memoryChart } from "./memory_chart.js";
import { output } from "./output.js";
import { attemptCount, attemptKey, isWorkflow, isWorkflowOrNode, realJobId } from "./properties.js";
import { story } from "./story.js";

const ATTEMPTS_PER_PAGE = 10;

const noAttempt = (job) =>
  note(isWorkflowOrNode(job) && job.spec.array ? "Each job of its array has its own." : "It has not run yet.");

export function job(scope, query, id) {
  const title = h("div", { class: "row" });
  const statusHolder = h("div");
  const requestHolder = h("div");
  const memory = h("div");
  const body = h("div", { class: "stack" });
  const gpus = gpuCharts();
  const path = `jobs/${id}`;
  const waitOf = waitReader(scope);
  /** The cards that load their own data. Each is told of every new description of the job. */
  let followers;

  function layOut(found) {
    body.append(h("div", { class: "columns even" }, card("Status", statusHolder), card("Request", requestHolder)));
    if (found.counts) {
      const failures = failureGroups(scope, found);
      body.append(failures.card, card("Jobs", arrayJobs(scope, query, id)));
      return [failures];
    }
    const events = story(scope, path);
    const log = mayRead(found) ? output(scope, found) : null;
    body.append(
      h("div", { class: "columns even" }, card("Memory", memory, legend("used", "requested")), events.card),
      gpus.cards,
      log?.card ?? card("Output", note(`Only those in the namespace ${found.namespace} can read it.`)),
    );
    return log ? [events, log] : [events];
  }

  scope.repeat(async () => {
    const [found, why, older] = await Promise.all([
      scope.get(path, { max_attempts: ATTEMPTS_PER_PAGE }),
      scope.get(`${path}/why`, { failures: false }),
      query.attempts && scope.get(`${path}/attempts`, { after: query.attempts - 1, limit: ATTEMPTS_PER_PAGE }),
      scope.identified(),
    ]);
    followers ??= layOut(found);
    update(title, subject(found.name, found.state, jobButtons(scope, found)));
    update(requestHolder, request(found));
    update(statusHolder, status(found, why, waitOf(found), older ? older.attempts : found.attempts));
    for (const follower of followers) follower.onJobChange(found);
    if (found.counts) return;
    const attempt = found.attempts.at(-1);
    // A workflow's node may have gone on to its next job meanwhile, which would not have this attempt.
    const series = attempt && (await scope.get(`jobs/${realJobId(found)}/usage`, { attempt: attempt.number }));
    update(memory, attempt ? memoryChart(memory, found, attempt, series) : noAttempt(found));
    gpus.show(attempt, series?.points);
  });
  return [pageTitle(`Job ${id}`, title), body];
}

/**
 * Gives a function that returns why a job's last attempt waited, once that has been read in the background.
 * The gateway needs the job's events for it, which may have expired, so a failure is ignored.
 */
function waitReader(scope) {
  const waits = new Map();
  return (found) => {
    const key = attemptKey(found);
    if (found.attempts.at(-1)?.started_at && mayRead(found) && !waits.has(key)) {
      waits.set(key, null);
      scope.get(`jobs/${found.id}/waited`).then(
        (wait) => waits.set(key, wait),
        () => {},
      );
    }
    return waits.get(key);
  };
}

const withCode = (text) => text.split("`").map((part, at) => (at % 2 ? h("code", {}, part) : part));

function status(found, why, waited, attempts) {
  const lines = (texts) => (texts.length ? texts.map((text) => h("div", {}, text)) : null);
  return [
    h("p", { class: "verdict" }, why.message),
    why.advice && why.advice !== why.change ? note(withCode(why.advice)) : null,
    fields({
      Jobs: found.counts && why.message !== countsText(found.counts) ? countsText(found.counts) : null,
      "Ruled out": lines(Object.entries(why.nodes).map(([reason, count]) => `${plural(count, "node")}: ${reason}`)),
      "Nearest miss": why.nearest_miss,
      ...Object.fromEntries(Object.entries(why.pools ?? {}).map(([name, pool]) => [`Pool ${name}`, pool.message])),
      "Waits behind": why.ahead && jobLink(why.ahead),
      "Queued before it": why.jobs_ahead ? plural(why.jobs_ahead, "job") : null,
      "Expected start": why.expected_start && dateAndTime(why.expected_start),
      "Smallest change": why.change && withCode(why.change),
      Waited: waited && lines(waited.parts.map((part) => `${duration(part.seconds)}: ${part.detail}`)),
      Warnings: lines([...(found.spec.admission_notes ?? []), ...(found.warnings ?? [])]),
    }),
    attempts.length > 0 &&
      table(attempts, (attempt) => attempt.number, {
        Attempt: (attempt) => attempt.number,
        Node: (attempt) => attempt.node,
        "Time|number": elapsed,
        Outcome: (attempt) => attempt.outcome,
        "Exit|number": (attempt) => attempt.exit_code,
        "Peak|number": peakAndGpuPeakOf,
      }),
    attemptLinks(found, attempts),
  ];
}

/** Links to the other pages of attempts. The address's `attempts` is the number of the first one to show. */
function attemptLinks(found, shown) {
  const total = attemptCount(found);
  if (shown.length === total) return null;
  const first = shown[0]?.number ?? total + 1;
  const next = first + shown.length;
  const page = (attempts, text) => link(`jobs/${found.id}`, { attempts }, text);
  return pager(
    first > 1 && page(1, "First"),
    first > 1 && page(Math.max(1, first - ATTEMPTS_PER_PAGE), "Earlier"),
    next <= total && page(next, "Later"),
    next <= total && page(null, `Latest of ${total} attempts`),
  );
}

function request(found) {
  const { id, spec, owner, namespace, submitted_at, workflow } = found;
  const region = spec.image
    ? `a region with ${spec.image.name}`
    : spec.device_type && `a region of type ${spec.device_type}`;
  const needs = [
    plural(spec.cpus, "CPU"),
    size(spec.memory_bytes),
    spec.gpus && plural(spec.gpus, "GPU"),
    spec.gpu_memory_bytes && `${size(spec.gpu_memory_bytes)} of GPU memory`,
    functionsText(spec.functions),
    region,
  ];
  const program = {
    ...(mayRead(found) && {
      Command: h("code", { class: "command", tabindex: 0 }, quoted(spec.command)),
      Folder: spec.folder,
    }),
    Needs: needs.filter(Boolean).join(", "),
  };
  return fields({
    ...(isWorkflow(found) ? {} : program),
    Requires: spec.require.join(" "),
    Array: spec.array && (isWorkflowOrNode(found) ? spec.array : [jobLink(id.split(".")[0]), ` (${spec.array})`]),
    Workflow: workflow && link(`workflows/${workflow}`, {}, workflow),
    "Time limit": spec.time_limit && duration(spec.time_limit),
    Priority: spec.priority || null,
    User: `${owner}, in ${namespace}`,
    Submitted: dateAndTime(submitted_at),
  });
}
