// Questions about a job as the API describes it. An array, a workflow and a workflow's node have that form too.

export const UNFINISHED_STATES = ["pending", "running", "held"];

export const isFinished = (job) => !UNFINISHED_STATES.includes(job.state);
export const isWorkflow = (job) => job.id === job.workflow;
/** Workflow 42 has nodes such as 42.7. The real jobs of its nodes have other numbers. */
export const isWorkflowOrNode = (job) => job.id.split(".")[0] === job.workflow;
export const attemptCount = (job) => job.earlier_attempts + job.attempts.length;

/** Whether the job is in one of the states. For an array or a workflow, whether any of its jobs is. */
export const hasJobIn = (job, ...states) =>
  states.some((state) => (job.counts ? job.counts[state] > 0 : job.state === state));

/** The job that has the attempts and the output. For a workflow's node it is the latest, or none for an array. */
export const realJobId = (job) => (isWorkflowOrNode(job) ? job.current_job : job.id);

/** Changes with each new attempt, also when a workflow's node goes on to its next job. */
export const attemptKey = (job) => `${realJobId(job)} ${attemptCount(job)}`;
