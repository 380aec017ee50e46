"""The commands of `scontrol` that change jobs and nodes."""

import math
import re
import sys

from refab.connection import path_segment
from refab_common.errors import BadInput, Forbidden, NotFound, Refused, TooFast
from refab_common.slurm.lists import expand_hosts
from refab_common.units import parse_size
from refab_jobfiles.sbatch.moments import parse_future_moment
from refab_jobfiles.sbatch.values import parse_count, parse_integer, parse_time_limit
from refab_slurm.gateway import Gateway, Json
from refab_slurm.jobs.selection import JobSelection, parse_job_ids
from refab_slurm.jobs.states import ACTIVE_STATES, ENDED_IN_REFAB
from refab_slurm.nodes import CORDONED, DRAINING

JOB_ACTIONS = ("hold", "uhold", "release", "requeue", "requeuehold")
_JOB_KEYS = (
    "TimeLimit, JobName, Nice, Priority, StartTime, Reservation, NumCPUs, MinCPUsNode, MinMemoryNode and MinMemoryCPU"
)


def change_jobs(action: str, words: list[str]) -> int:
    """`words` are lists of ids, or `JobName=NAME` for the user's own jobs of that name."""
    if not words:
        raise BadInput(f"too few arguments for keyword:{action}")
    gateway = Gateway()
    ids = []
    for word in words:
        key, _, value = word.partition("=") if "=" in word else ("", "", word)
        if key.lower() in ("name", "jobname"):
            selection = JobSelection(gateway, states=ACTIVE_STATES)
            selection.users = {gateway.user["name"]}
            selection.names = {value}
            ids += [job.id for job in selection.find(fold=False)]
        elif key.lower() in ("", "job", "jobid"):
            ids += _whole_jobs(value)
        else:
            raise BadInput(f"{word} is not supported; give ids, or JobName=NAME")
    status = 0
    for id in ids:
        try:
            _change_job(gateway, "hold" if action == "uhold" else action, id)
        except Refused as refusal:
            status = _report(refusal, id)
    return status


def _whole_jobs(text: str) -> list[str]:
    ids = parse_job_ids([text])
    if not ids or any(id.step for id in ids):
        raise BadInput(f"Invalid job id {text}; write it like 42, or 42_7 for a job of an array")
    return [id.job for id in ids]


def _report(refusal: Refused, id: str) -> int:
    print(f"{'Invalid job id specified' if isinstance(refusal, NotFound) else refusal} for job {id}", file=sys.stderr)
    return 1


def _change_job(gateway: Gateway, action: str, id: str) -> None:
    try:
        if action == "requeuehold":
            gateway.change(f"/jobs/{id}/hold", {"stop": True})
        else:
            gateway.change(f"/jobs/{id}/{action}", {})
    except (Forbidden, NotFound, TooFast):
        raise
    except Refused:
        # Refab refuses what would change no job. Slurm accepts some of that, and has its own words for the rest.
        state = gateway.get(f"/jobs/{id}")["state"]
        if action == "requeue" and state in ("failed", "cancelled"):
            gateway.post(f"/jobs/{id}/rescue", {})
        elif state in ENDED_IN_REFAB:
            raise Refused("Job has already finished") from None
        elif action == "requeue" and state != "running":
            raise Refused("Job is pending execution") from None
        elif action == "hold" and state == "running":
            print(f"scontrol: job {id} is running, and goes on; `scontrol requeuehold` stops it", file=sys.stderr)
        elif action == "requeue":
            raise


def update(words: list[str]) -> int:
    if len(words) > 1 and words[0].lower() in ("job", "jobid", "node", "nodename"):
        words = [f"{words[0]}={words[1]}", *words[2:]]  # Slurm also takes `update job 42 ...`.
    settings = {}
    for word in words:
        if not (match := re.fullmatch(r"(\w+)([+-]?)=(.*)", word, re.DOTALL)):
            raise BadInput(f"Invalid input: {word}; write it like KEY=VALUE")
        settings[match[1].lower()] = match[2] + match[3]
    if hosts := settings.pop("nodename", None) or settings.pop("node", None):
        return _update_nodes(hosts, settings)
    if ids := settings.pop("jobid", None) or settings.pop("job", None):
        return _update_jobs(_whole_jobs(ids), settings)
    raise BadInput("No valid entity in update command; begin it with JobId=ID or NodeName=HOSTS")


def _update_jobs(ids: list[str], settings: dict[str, str]) -> int:
    if not settings:
        raise BadInput("No changes specified")
    gateway = Gateway()
    status = 0
    for id in ids:
        try:
            job = gateway.get(f"/jobs/{id}")
            changes: Json = {}
            # The memory for each CPU comes last, so that it counts the CPUs that the same command sets.
            for key in sorted(settings, key=lambda key: key == "minmemorycpu"):
                field, value = _job_change(key, settings[key], job["spec"] | changes)
                changes[field] = value
            if job["state"] in ENDED_IN_REFAB:
                raise Refused("Job has already finished")
            reply = gateway.change(f"/jobs/{id}/update", {"changes": changes})
        except Refused as refusal:
            status = _report(refusal, id)
            continue
        for warning in reply["warnings"]:
            print(f"scontrol: warning: {warning}", file=sys.stderr)
        for group in reply["groups"]:
            is_partial = group["result"] == "running-changed" and changes.keys() - {"time_limit", "name"}
            if is_partial or group["result"] == "running-unchanged":
                status = _report(Refused(f"Job is no longer pending execution ({group['message']})"), id)
    return status


def _job_change(key: str, value: str, spec: Json) -> tuple[str, object]:
    """Returns the field of the spec that one of Slurm's settings changes, and its new value."""
    if key == "timelimit":
        return "time_limit", _new_time_limit(value, spec["time_limit"])
    if key in ("name", "jobname"):
        return "name", value
    if key in ("nice", "priority"):
        return "priority", -parse_integer(value) if key == "nice" else parse_integer(value)
    if key == "minmemorynode":
        return "memory_bytes", parse_size(value)
    if key == "minmemorycpu":
        return "memory_bytes", parse_size(value) * math.ceil(spec["cpus"])
    if key in ("starttime", "eligibletime"):
        return "begin", parse_future_moment(value)
    if key in ("reservation", "reservationname"):
        return "reservation", value or None
    if key == "mincpusnode" or (key == "numcpus" and not spec["gang"]):
        return "cpus", parse_count(value)
    raise BadInput(f"Update of this parameter is not supported: {key}={value}; Refab can change {_JOB_KEYS}")


def _new_time_limit(text: str, limit: float | None) -> float | None:
    """A sign before the time, as in `+30`, makes it a change of the present limit."""
    if text == "-1" or not text.startswith(("+", "-")):
        return parse_time_limit(text)
    if limit is None:
        raise BadInput("the job has no time limit to add to or take from; give a whole limit")
    change = parse_time_limit(text[1:]) or 0
    return limit + change if text.startswith("+") else limit - change


def _update_nodes(hosts: str, settings: dict[str, str]) -> int:
    state = settings.pop("state", "").upper()
    # The reason becomes the value of a taint, which cannot have these characters.
    reason = re.sub(r"[\s,=:]+", "_", settings.pop("reason", ""))[:128]
    changes: dict[str, Json] = {
        "DRAIN": {"taint": [{"key": CORDONED, "value": reason}]},
        "DOWN": {"taint": [{"key": DRAINING, "value": reason, "effect": "no-execute"}]},
        **{name: {"untaint": [CORDONED, DRAINING]} for name in ("RESUME", "UNDRAIN", "IDLE")},
    }
    if settings or state not in changes:
        raise BadInput("Refab can change only a node's State, to DRAIN, DOWN or RESUME; `refab nodes` can do more")
    gateway = Gateway()
    for host in expand_hosts(hosts):
        gateway.post(f"/nodes/{path_segment(host)}", changes[state])
    return 0
