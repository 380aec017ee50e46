"""`scancel`, which cancels jobs or steps, or sends them a signal."""

import signal
import sys
import time
from contextlib import suppress
from itertools import product

from refab_common.errors import BadInput, Forbidden, NotFound, Refused, TooFast, Unreachable
from refab_slurm.gateway import Gateway, Json
from refab_slurm.jobs.job import SlurmJob
from refab_slurm.jobs.selection import JobId, JobSelection, parse_job_ids
from refab_slurm.jobs.states import ACTIVE_STATES, parse_states, refab_states
from refab_slurm.jobs.step import fetch_reports, steps_of
from refab_slurm.options import OptionParser

HELP = """
Usage: scancel [OPTIONS] [JOB_ID[.STEP]...]
  -u, --user=USER, --me   only the jobs of this user, or your own
  -n, --name=NAME         only jobs with this name; likewise -A, -p, -q, -R and -w
  -t, --state=STATE       only PENDING, RUNNING or SUSPENDED jobs
  -s, --signal=NAME       send this signal to the programs that the script has started, and do not cancel
  -b, --batch             send the signal only to the batch script
  -f, --full              send the signal to the script and to its programs
  -Q, --quiet             do not report jobs that have already ended
  -v, --verbose           report every job
"""
PARSER = OptionParser(
    """A|account= b|batch ctld f|full H|hurry M|clusters|cluster= me n|name|jobname= w|nodelist= p|partition= q|qos=
    Q|quiet R|reservation= s|signal= t|state= u|user= v|verbose""",
    HELP,
)
VARIABLES = {
    "SCANCEL_ACCOUNT": "account",
    "SCANCEL_NAME": "name",
    "SCANCEL_PARTITION": "partition",
    "SCANCEL_STATE": "state",
    "SCANCEL_USER": "user",
}
STEP_WAIT_SECONDS = 3.0
"""For how long the command waits for an unknown step, since `srun` records a step only after it has started."""
_GATEWAY_FILTERS = {"user", "me", "name", "state"}
_OWN_FILTERS = {"account", "nodelist", "partition", "qos", "reservation"}
"""The gateway has no filter for these options, so the command lists the jobs and names each."""


def run(arguments: list[str]) -> int:
    line = PARSER.parse(arguments).with_defaults_from(VARIABLES)
    named = parse_job_ids(line.words)
    steps = [id for id in named if id.step not in ("", "batch")]
    ids = [id.job for id in named if id.step in ("", "batch")]
    action, body = _request(line.options)
    if action == "signal" and any(id.step == "batch" for id in named):
        if not all(id.step for id in named):
            raise BadInput("signal whole jobs and their batch steps with separate commands")
        body["to"] = "main"
    states = parse_states(line.items_of("state")) or ACTIVE_STATES
    if not states <= ACTIVE_STATES:
        raise BadInput("Invalid job state specified; valid job states are PENDING, RUNNING, and SUSPENDED")
    filters = line.options.keys() & (_GATEWAY_FILTERS | _OWN_FILTERS)
    if not (named or filters):
        raise BadInput("No job identification provided")
    # An empty value often comes from a shell variable that is not set, and must not select all jobs.
    if empty := [option for option in filters - {"me"} if not line.items_of(option)]:
        raise BadInput(f"--{empty[0]} needs a value")
    gateway = Gateway()
    selection = JobSelection(gateway, line, states)
    if "name" in filters:
        selection.names = {line.options["name"]}  # Unlike squeue, scancel takes one name, which may have commas.
    if unknown := set(line.items_of("partition")) - {one.name for one in selection.site.partitions()}:
        raise BadInput(f"Invalid partition name {min(unknown)}; `sinfo` lists the partitions")
    if unknown := set(line.items_of("qos")) - set(selection.site.qos_names()):
        raise BadInput(f"Invalid qos specification {min(unknown)}; `sacctmgr list qos` lists them")
    _check_users(gateway, selection.users)
    signal_name = body.get("signal", "SIGKILL")
    status = max((_signal_step(gateway, selection, id, signal_name, line.options) for id in steps), default=0)
    if steps and not ids:
        return status
    if filters & _OWN_FILTERS or ("state" in filters and states & {"SUSPENDED", "COMPLETING"}):
        if not selection.users and gateway.user["role"] != "operator":
            selection.users = {gateway.user["name"]}
        ids = [job.id for job in selection.find(ids, fold=False) if action == "cancel" or job.attempt]
    elif filters:
        state = refab_states(states) if "state" in filters else None
        for id, user, name in product(ids or [""], selection.users or [""], selection.names or [""]):
            wanted = {"job": id, "user": user, "name": name, "state": state}
            with suppress(NotFound):
                gateway.change(f"/jobs/{action}", body | {key: value for key, value in wanted.items() if value})
        return status
    return max([status, *(_change_job(gateway, id, action, body, line.options) for id in ids)])


def _request(options: dict[str, str]) -> tuple[str, Json]:
    """Returns the gateway's action, and the fields that it needs."""
    given = options.get("signal", "KILL").upper()
    names = [one.name for one in signal.Signals if given in (one.name, one.name[3:], str(one.value))]
    if not names:
        raise BadInput(f"Unknown job signal: {options['signal']}")
    if names[0] == "SIGKILL":
        return "cancel", {}
    target = "all" if "full" in options else "main" if "batch" in options else "tasks"
    return "signal", {"signal": names[0], "to": target}


def _change_job(gateway: Gateway, id: str, action: str, body: Json, options: dict[str, str]) -> int:
    """Returns the exit status. As in Slurm, cancelling a job that is unknown or has ended is no error."""
    if "verbose" in options:
        what = f"Signal {body['signal']} to" if body else "Terminating"
        print(f"scancel: {what} job {id}", file=sys.stderr)
    try:
        gateway.change(f"/jobs/{id}/{action}", body)
    except Refused as refusal:
        is_error = isinstance(refusal, Forbidden | TooFast) or (action == "signal" and "quiet" not in options)
        if is_error or "verbose" in options:
            cause = "Invalid job id specified" if isinstance(refusal, NotFound) else refusal
            print(f"scancel: error: Kill job error on job id {id}: {cause}", file=sys.stderr)
        return int(is_error)
    return 0


def _signal_step(gateway: Gateway, selection: JobSelection, id: JobId, name: str, options: dict[str, str]) -> int:
    """Returns the exit status. As in Slurm, cancelling a step means sending SIGKILL to its tasks."""
    jobs = selection.find([id.job], fold=False)
    if any(job.indexes and id.job == str(job.number) for job in jobs):
        advice = f"write {id.job}_{id.step} for a job of the array, or {id.job}_INDEX.{id.step} for one job's step"
        raise BadInput(f"{id.job}.{id.step} names a step, and job {id.job} is an array; {advice}")
    if "verbose" in options:
        print(f"scancel: Signal {name} to step {id.job}.{id.step}", file=sys.stderr)
    if jobs and id.step.isdecimal() and _may_be_running(gateway, jobs[0], id.step):
        gateway.change(f"/jobs/{id.job}/signal", {"signal": name, "step": int(id.step)})
        return 0
    if "quiet" in options:
        return 0
    print(f"scancel: error: Kill job error on job step id {id.job}.{id.step}: it is not running", file=sys.stderr)
    return 1


def _may_be_running(gateway: Gateway, job: SlurmJob, label: str) -> bool:
    deadline = time.monotonic() + STEP_WAIT_SECONDS
    while job.attempt and time.monotonic() < deadline:
        try:
            steps = steps_of(job, fetch_reports(gateway, [job]))
        except Unreachable:  # The monitor is away, and the signal does not need it.
            return True
        if step := next((step for step in steps if step.label == label), None):
            return step.end_time is None
        time.sleep(0.1)
    return False


def _check_users(gateway: Gateway, users: set[str]) -> None:
    """Only an operator can list the users, and anybody else is refused the jobs of other users in any case."""
    if users and gateway.user["role"] == "operator":
        known = {gateway.user["name"], *(user["name"] for user in gateway.get("/users")["users"])}
        for name in sorted(users - known):
            if not gateway.get("/jobs", user=name, limit=1)["jobs"]:  # A user who was removed can still have jobs.
                raise BadInput(f"Invalid user name: {name}")
