// The buttons that hold, release, cancel, change and rescue a job, an array or a workflow, and their dialogs.

import { actionButton } from "../../actions.js";
import { isOperator, mayChange, me } from "../../api.js";
import { h } from "../../dom.js";
import { duration, plural, size } from "../../format.js";
import { dialogButton, field, openDialog } from "../../forms/dialog.js";
import { parseDuration, parseInteger, parseNumber, parseSize } from "../../forms/values.js";
import { note } from "../../widgets.js";
import { hasJobIn, isFinished, isWorkflow, UNFINISHED_STATES } from "./properties.js";

/** The changes that need no dialog, with the states in which they apply. */
const ACTIONS = {
  Hold: { states: ["pending"], doing: "Holding", done: "Held" },
  Release: { states: ["held"], doing: "Releasing", done: "Released" },
  Cancel: { states: UNFINISHED_STATES, doing: "Cancelling", done: "Cancelled" },
};
const RESCUABLE_STATES = ["failed", "cancelled"];
/** Typed in place of a value, this removes it. It cannot be a reservation's name, as a word such as "none" could. */
const REMOVE = "-";
/** The options that the dialogs offer, by their field in the job's spec. */
const OPTIONS = {
  name: { label: "Name", parse: String, whileRunning: true },
  time_limit: { label: "Time limit", parse: parseDuration, show: duration, whileRunning: true, isRemovable: true },
  cpus: { label: "CPUs", parse: parseNumber },
  memory_bytes: { label: "Memory", parse: parseSize, show: size },
  gpus: { label: "GPUs", parse: parseNumber },
  gpu_memory_bytes: { label: "GPU memory", parse: parseSize, show: size, isRemovable: true },
  priority: { label: "Priority", parse: parseInteger },
  retries: { label: "Retries", parse: parseInteger },
  reservation: { label: "Reservation", parse: String, isRemovable: true },
};

const nameOf = (job) => `${isWorkflow(job) ? "workflow" : "job"} ${job.id}`;

export function jobButtons(scope, job) {
  if (!mayChange(job)) return null;
  const { id, counts, reason } = job;
  const actionButtons = Object.entries(ACTIONS).map(([action, { states, doing, done }]) =>
    actionButton(action, {
      applies: hasJobIn(job, ...states) || (action === "Release" && reason?.code === "suspended"),
      question: action === "Cancel" && `Cancel ${id} for good?`,
      doing: `${doing} job ${id}`,
      done: ({ jobs }) => (counts ? `${done} ${plural(jobs, "job")} of ${id}` : `${done} job ${id}`),
      work: () => scope.post(`jobs/${id}/${action.toLowerCase()}`),
    }),
  );
  return h("div", { class: "row buttons" }, actionButtons, dialogButtons(scope, job));
}

function dialogButtons(scope, job) {
  if (!isOperator() && !me.user.namespaces.includes(job.namespace)) return [];
  const hasOwnUnixUser = isOperator() || isWorkflow(job) || (job.unix_user ?? null) === (me.user.unix_user ?? null);
  const canRescue = isWorkflow(job) ? RESCUABLE_STATES.includes(job.state) : hasJobIn(job, ...RESCUABLE_STATES);
  return [
    dialogButton("Change…", { applies: !isFinished(job), open: () => askToChange(scope, job) }),
    // A workflow does not follow a job that is rescued by itself, so its parts are rescued from its own page.
    (!job.workflow || isWorkflow(job)) &&
      hasOwnUnixUser &&
      dialogButton("Rescue…", { applies: canRescue, open: () => askToRescue(scope, job) }),
  ];
}

function askToChange(scope, job) {
  const onlyRuns = hasJobIn(job, "running") && !hasJobIn(job, "pending", "held") && !isWorkflow(job);
  openDialog(scope, {
    title: `Change ${nameOf(job)}`,
    content: [
      hasJobIn(job, "running") && note("A job that is running can get only a new time limit or name."),
      optionFields(job, (option) => option.whileRunning || !onlyRuns),
    ],
    submitLabel: "Change",
    actionOf(values, key) {
      const changes = changesOf(values);
      if (!changes) throw new Error("fill in at least one field");
      return {
        doing: `Changing ${nameOf(job)}`,
        done: ({ jobs }) => (job.counts ? `Changed ${plural(jobs, "job")} of ${job.id}` : `Changed job ${job.id}`),
        work: () => scope.post(`jobs/${job.id}/update`, { changes, key }),
      };
    },
    reportOf,
  });
}

function askToRescue(scope, job) {
  const explanation = isWorkflow(job)
    ? "The nodes that failed or never ran run again. To have the workflow's file read again, use refab rescue."
    : `${job.counts ? "The jobs that failed or were cancelled run" : "The job runs"} again under the same id.`;
  openDialog(scope, {
    title: `Rescue ${nameOf(job)}`,
    content: [note(explanation), optionFields(job, () => true)],
    submitLabel: "Rescue",
    actionOf(values, key) {
      const changes = changesOf(values);
      return {
        doing: `Rescuing ${nameOf(job)}`,
        done: ({ jobs }) => `Rescued ${nameOf(job)}, with ${plural(jobs, "job")} to run`,
        work: () => scope.post(`${isWorkflow(job) ? "workflows" : "jobs"}/${job.id}/rescue`, { changes, key }),
      };
    },
    reportOf,
  });
}

/** The fields start empty, because the jobs of an array or a workflow can have different values. */
function optionFields(job, isOffered) {
  const isPart = job.id.includes(".");
  const offered = Object.entries(OPTIONS).filter(([name, option]) => isOffered(option) && !(isPart && name === "name"));
  const present = (name, { show = String }) => {
    if (name === "name") return job.name;
    if (isWorkflow(job)) return null;
    return (job.spec[name] ?? null) === null ? "none" : show(job.spec[name]);
  };
  const fieldOf = ([name, option]) =>
    field(option.label, name, { placeholder: present(name, option), class: name === "name" && "long" });
  const removable = offered.filter(([, option]) => option.isRemovable).map(([, { label }]) => label);
  const anyRemovable = new Intl.ListFormat("en-GB", { type: "disjunction" }).format(removable);
  return [
    h("div", { class: "fields" }, offered.map(fieldOf)),
    note(`An option stays as it is if its field is empty. Type “${REMOVE}” under ${anyRemovable} to remove it.`),
  ];
}

/** Gives null if no field is filled in. */
function changesOf(values) {
  const given = Object.entries(values).filter(([, text]) => text);
  const valueOf = ({ parse, isRemovable }, text) => (isRemovable && text === REMOVE ? null : parse(text));
  return given.length ? Object.fromEntries(given.map(([name, text]) => [name, valueOf(OPTIONS[name], text)])) : null;
}

/** The dialog stays open if some jobs did not get every change, or if there is a warning. */
function reportOf({ groups = [], warnings = [] }, values) {
  const suitsRunningJobs = Object.keys(changesOf(values) ?? {}).every((name) => OPTIONS[name].whileRunning);
  const complete = ["changed", "unsubmitted", suitsRunningJobs && "running-changed"];
  if (groups.every(({ result }) => complete.includes(result)) && !warnings.length) return null;
  return [
    groups.map(({ jobs, ids, message }) =>
      h("p", {}, h("b", {}, plural(jobs, "job"), ids && ` (${ids})`), `: ${message}`),
    ),
    warnings.map((warning) => h("p", { class: "problem sentence" }, warning)),
  ];
}
