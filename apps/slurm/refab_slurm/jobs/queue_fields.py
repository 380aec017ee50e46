"""The columns that `squeue` can show."""

import time

from refab_common.units import MIB
from refab_slurm.formats.columns import Field
from refab_slurm.formats.values import format_memory, format_moment, format_short_duration
from refab_slurm.jobs.job import SlurmJob
from refab_slurm.jobs.states import STATE_CODES
from refab_slurm.jobs.step import SlurmStep
from refab_slurm.site import CLUSTER_NAME

NULL = "(null)"


def format_resources(resources: dict[str, object]) -> str:
    return ",".join(f"{name}={amount}" for name, amount in resources.items())


def _nodes_or_reason(job: SlurmJob) -> str:
    shows_reason = job.state in ("PENDING", "FAILED", "TIMEOUT", "OUT_OF_MEMORY", "DEADLINE")
    return f"({job.reason})" if shows_reason else job.node_list


def _seconds_pending(job: SlurmJob) -> int:
    return int((job.start_time or (job.submit_time if job.has_ended else time.time())) - job.submit_time)


def _user_id(job: SlurmJob) -> object:
    return "N/A" if job.user_id is None else job.user_id


QUEUE_FIELDS: list[Field[SlurmJob]] = [
    Field("a", "account", "ACCOUNT", lambda job: job.account),
    Field("A", "jobid", "JOBID", lambda job: job.raw_id),
    Field("b", "tres-per-node gres", "TRES_PER_NODE", lambda job: job.gres or "N/A"),
    Field("B", "batchhost", "EXEC_HOST", lambda job: job.attempt.get("node", "n/a")),
    Field("c", "mincpus", "MIN_CPUS", lambda job: job.cpus_per_node),
    Field("C", "numcpus", "CPUS", lambda job: job.cpus),
    Field("d", "mintmpdisk", "MIN_TMP_DISK", lambda job: (job.spec["disk_bytes"] or 0) // MIB),
    Field("D", "numnodes", "NODES", lambda job: job.node_count),
    Field("e", "endtime", "END_TIME", lambda job: format_moment(job.expected_end, "NONE" if job.attempt else "N/A")),
    Field("E", "dependency", "DEPENDENCY", lambda job: job.dependency or NULL),
    Field("f", "feature", "FEATURES", lambda job: job.features or NULL),
    Field("F", "arrayjobid", "ARRAY_JOB_ID", lambda job: job.number),
    Field("g", "groupname", "GROUP", lambda job: job.json["namespace"]),
    Field("h", "oversubscribe", "OVER_SUBSCRIBE", lambda job: "NO" if job.spec.get("exclusive") else "OK"),
    Field("i", "jobarrayid", "JOBID", lambda job: job.id),
    Field("j", "name", "NAME", lambda job: job.name),
    Field("k", "comment", "COMMENT", lambda job: job.comment or NULL),
    Field("K", "arraytaskid", "ARRAY_TASK_ID", lambda job: job.index_text or "N/A"),
    Field("l", "timelimit", "TIME_LIMIT", lambda job: format_short_duration(job.time_limit), is_cut=False),
    Field("L", "timeleft", "TIME_LEFT", lambda job: format_short_duration(job.time_left), is_cut=False),
    Field("m", "minmemory", "MIN_MEMORY", lambda job: format_memory(job.memory_per_node)),
    Field("M", "timeused", "TIME", lambda job: format_short_duration(job.elapsed), is_cut=False),
    Field("n", "reqnodes", "REQ_NODES", lambda job: job.selected_hosts("=")),
    Field("N", "nodelist", "NODELIST", lambda job: job.node_list),
    Field("o", "command", "COMMAND", lambda job: job.command),
    Field("p", "priority", "PRIORITY", lambda job: job.priority),
    Field("P", "partition", "PARTITION", lambda job: job.partition),
    Field("q", "qos", "QOS", lambda job: job.qos),
    Field("Q", "prioritylong", "PRIORITY", lambda job: job.priority),
    Field("r", "reason", "REASON", lambda job: job.reason),
    Field("R", "reasonlist", "NODELIST(REASON)", _nodes_or_reason),
    Field("S", "starttime", "START_TIME", lambda job: format_moment(job.shown_start, "N/A")),
    Field("t", "statecompact", "ST", lambda job: STATE_CODES[job.state]),
    Field("T", "state", "STATE", lambda job: job.state),
    Field("u", "username", "USER", lambda job: job.user),
    Field("U", "userid", "UID", _user_id),
    Field("v", "reservation", "RESERVATION", lambda job: job.reservation or NULL),
    Field("V", "submittime", "SUBMIT_TIME", lambda job: format_moment(job.submit_time, "N/A")),
    Field("w", "wckey", "WCKEY", lambda _: NULL),
    Field("W", "licenses", "LICENSES", lambda _: NULL),
    Field("x", "excnodes", "EXC_NODES", lambda job: job.selected_hosts("!=")),
    Field("y", "nice", "NICE", lambda job: -job.priority),
    Field("Y", "schednodes", "SCHEDNODES", lambda _: NULL),
    Field("Z", "workdir", "WORK_DIR", lambda job: job.spec["folder"]),
    Field("", "cluster", "CLUSTER", lambda _: CLUSTER_NAME),
    Field("", "cpus-per-task", "CPUS_PER_TASK", lambda job: job.cpus_per_task),
    Field("", "exit_code", "EXIT_CODE", lambda job: job.exit_status[0] << 8 | job.exit_status[1]),
    Field("", "numtasks", "TASKS", lambda job: job.task_count),
    Field("", "pendingtime", "PENDING_TIME", _seconds_pending),
    Field("", "requeue", "REQUEUE", lambda job: int(job.spec["rerun"])),
    Field("", "restartcnt", "RESTART_COUNT", lambda job: job.restarts),
    Field("", "stderr", "STDERR", lambda job: job.stream_path("stderr")),
    Field("", "stdin", "STDIN", lambda job: job.stream_path("stdin")),
    Field("", "stdout", "STDOUT", lambda job: job.stream_path("stdout")),
    Field("", "system_comment", "SYSTEM_COMMENT", lambda job: job.message or NULL),
    # Refab turns every request for GPUs into one for each node, which `tres-per-node` shows.
    Field("", "tres-per-job", "TRES_PER_JOB", lambda _: "N/A"),
    Field("", "tres-per-task", "TRES_PER_TASK", lambda _: "N/A"),
    Field("", "tres-alloc tres", "TRES_ALLOC", lambda job: format_resources(job.resources())),
]

STEP_FIELDS: list[Field[SlurmStep]] = [
    Field("A", "numtasks", "TASKS", lambda step: step.task_count),
    Field("i", "stepid", "STEPID", lambda step: step.id),
    Field("j", "stepname", "NAME", lambda step: step.name),
    Field("l", "timelimit", "TIME_LIMIT", lambda step: format_short_duration(step.time_limit), is_cut=False),
    Field("M", "timeused", "TIME", lambda step: format_short_duration(step.elapsed), is_cut=False),
    Field("N", "nodes", "NODELIST", lambda step: step.node_list),
    Field("P", "partition", "PARTITION", lambda step: step.job.partition),
    Field("S", "starttime", "START_TIME", lambda step: format_moment(step.start_time, "N/A")),
    Field("u", "username", "USER", lambda step: step.job.user),
    Field("U", "userid", "UID", lambda step: _user_id(step.job)),
    Field("", "jobid", "JOB_ID", lambda step: step.job.raw_id),
    Field("", "numcpus", "NUM_CPUS", lambda step: step.cpus),
    Field("", "stepstate", "STATE", lambda step: step.state),
]
"""The columns of `squeue --steps`."""
