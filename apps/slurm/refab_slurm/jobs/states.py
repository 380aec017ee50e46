"""Slurm's names for the states of jobs, and for the reasons why jobs wait."""

from collections.abc import Iterable

from refab_common.errors import BadInput

STATE_CODES = {
    "BOOT_FAIL": "BF",
    "CANCELLED": "CA",
    "COMPLETED": "CD",
    "COMPLETING": "CG",
    "CONFIGURING": "CF",
    "DEADLINE": "DL",
    "FAILED": "F",
    "NODE_FAIL": "NF",
    "OUT_OF_MEMORY": "OOM",
    "PENDING": "PD",
    "PREEMPTED": "PR",
    "REQUEUED": "RQ",
    "REQUEUE_FED": "RF",
    "REQUEUE_HOLD": "RH",
    "RESIZING": "RS",
    "RESV_DEL_HOLD": "RD",
    "REVOKED": "RV",
    "RUNNING": "R",
    "SIGNALING": "SI",
    "SPECIAL_EXIT": "SE",
    "STAGE_OUT": "SO",
    "STOPPED": "ST",
    "SUSPENDED": "S",
    "TIMEOUT": "TO",
}
"""All of Slurm's states with their short codes. Commands accept them all, though Refab's jobs have only some."""

ACTIVE_STATES = frozenset({"PENDING", "RUNNING", "SUSPENDED", "COMPLETING"})
ENDED_IN_REFAB = ("succeeded", "failed", "cancelled")

_USUAL_STATES = {
    "pending": "PENDING",
    "held": "PENDING",
    "running": "RUNNING",
    "succeeded": "COMPLETED",
    "failed": "FAILED",
    "cancelled": "CANCELLED",
}
_STATES_BY_REASON = {
    ("running", "cancelling"): "COMPLETING",
    ("running", "suspended"): "SUSPENDED",
    ("failed", "time-limit"): "TIMEOUT",
    ("failed", "idle"): "TIMEOUT",
    ("failed", "memory-limit"): "OUT_OF_MEMORY",
    ("failed", "gpu-idle"): "TIMEOUT",
    ("failed", "gpu-memory-limit"): "OUT_OF_MEMORY",
    ("failed", "lost"): "NODE_FAIL",
    ("failed", "interrupted"): "NODE_FAIL",
    ("failed", "evicted"): "PREEMPTED",
    ("failed", "preempted"): "PREEMPTED",
    ("cancelled", "start-by-passed"): "DEADLINE",
}

_REASONS = {
    "held-by-user": "JobHeldUser",
    "dependency": "Dependency",
    "singleton": "Dependency",
    "dependency-failed": "DependencyNeverSatisfied",
    "begin-time": "BeginTime",
    "start-by-passed": "DeadLine",
    "array-throttle": "JobArrayTaskLimit",
    "reserved": "Priority",
    "in-order": "Priority",
    "queued": "Priority",
    "starting": "None",
    "quota": "AssocGrpJobsLimit",
    "too-large": "PartitionConfig",
    "labels": "BadConstraints",
    "no-gpu-model": "BadConstraints",
    "gpus-too-small": "BadConstraints",
    "gpus-used-outside": "Resources",
    "node-not-ready": "ReqNodeNotAvail",
    "tainted": "ReqNodeNotAvail",
    "advance-reservation": "ReqNodeNotAvail",
    "reservation-not-started": "Reservation",
    "exit-code": "NonZeroExitCode",
    "signal": "JobLaunchFailure",
    "cannot-start": "JobLaunchFailure",
    "missing-folder": "JobLaunchFailure",
    "lost": "NodeDown",
    "interrupted": "NodeDown",
    "time-limit": "TimeLimit",
    "memory-limit": "OutOfMemory",
    "gpu-memory-limit": "OutOfMemory",
}


def slurm_state(state: str, reason_code: str) -> str:
    return _STATES_BY_REASON.get((state, reason_code), _USUAL_STATES[state])


def slurm_reason(state: str, reason_code: str) -> str:
    if state == "held" and reason_code != "held-by-user":
        return "JobHeldAdmin"
    return _REASONS.get(reason_code, "Resources" if state == "pending" else "None")


def refab_states(states: Iterable[str]) -> list[str]:
    """Returns Refab's states in which a job can have one of these states of Slurm's."""
    pairs = [*_USUAL_STATES.items(), *((state, name) for (state, _), name in _STATES_BY_REASON.items())]
    wanted = set(states)
    return sorted({state for state, name in pairs if name in wanted})


def parse_states(words: Iterable[str]) -> frozenset[str]:
    """Reads names or codes in any letter case, or `all`."""
    names = {code: name for name, code in STATE_CODES.items()} | {name: name for name in STATE_CODES}
    states: set[str] = set()
    for word in words:
        if word.upper() not in (*names, "ALL"):
            raise BadInput(f"Invalid job state specified: {word}; valid job states include {','.join(STATE_CODES)}")
        states.update(STATE_CODES if word.upper() == "ALL" else [names[word.upper()]])
    return frozenset(states)
