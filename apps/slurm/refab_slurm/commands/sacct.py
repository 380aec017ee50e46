"""`sacct`, which reports on jobs, including those that have ended."""

import os
import re
import sys
import time
from collections.abc import Iterator

from refab_common.errors import BadInput, RefabError
from refab_jobfiles.sbatch.moments import parse_past_moment
from refab_slurm.formats.reports import ReportField, choose_fields, print_report
from refab_slurm.gateway import Gateway
from refab_slurm.jobs.accounting_fields import ACCOUNTING_FIELDS, Record
from refab_slurm.jobs.job import SlurmJob
from refab_slurm.jobs.selection import JobId, JobSelection, parse_job_ids
from refab_slurm.jobs.states import STATE_CODES, parse_states
from refab_slurm.jobs.step import Reports, fetch_reports, group_labels, steps_of, wanted_labels
from refab_slurm.options import CommandLine, OptionParser

HELP = """
Usage: sacct [OPTIONS]
  -j, --jobs=IDS            only these jobs, such as 42,43_7,44.0,44.batch
  -S, --starttime=TIME      only jobs that had not ended by then; the default is midnight
  -E, --endtime=TIME        only jobs that were submitted by then
  -s, --state=STATES        only jobs that were in these states between those times
  -u, --user=USERS, -a      the jobs of these users, or of all; the default is your own
      --name=NAMES          only jobs with these names; likewise -A, -r, -q and -N
  -X, --allocations         leave out the lines of the steps
  -D, --duplicates          also list the earlier runs of requeued jobs
  -o, --format=FIELDS       choose columns, such as JobID,State%20; -e lists them
  -b, --brief, -l, --long   show few columns, or many
  -P, --parsable2           separate the columns by |; -p also ends each line with one
  -n, --noheader            leave out the header
      --units=K|M|G|T|P     show sizes in this unit
"""
PARSER = OptionParser(
    """a|allusers A|account|accounts= X|allocations L|allclusters array b|brief M|clusters|cluster= delimiter=
    D|duplicates E|endtime= o|format|fields= e|helpformat|help-fields j|jobs= local l|long name= noconvert
    N|nodelist= n|noheader p|parsable P|parsable2 r|partition= q|qos= S|starttime= s|state= u|user|uid= units=
    v|verbose h|help""",
    HELP,
)
USUAL_FORMAT = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
BRIEF_FORMAT = "JobID,State,ExitCode"
LONG_FORMAT = (
    "JobID,JobIDRaw,JobName,Partition,MaxVMSize,MaxRSS,NTasks,AllocCPUS,Elapsed,State,ExitCode,ReqMem,ReqTRES,AllocTRES"
)
MOST_RUNS = 1000
"""How many runs of one job `--duplicates` lists."""


def run(arguments: list[str]) -> int:
    line = PARSER.parse(arguments)
    options = line.options
    if "helpformat" in options:
        print("\n".join(sorted(field.name for field in ACCOUNTING_FIELDS)))
        return 0
    if line.words:
        raise BadInput(f"Unknown arguments: {' '.join(line.words)}")
    if not re.fullmatch("[KMGTP]?", options.get("units", "").upper()):
        raise BadInput("Invalid unit type; use K, M, G, T or P")
    fields = choose_fields(_field_names(line), ACCOUNTING_FIELDS)
    ids = parse_job_ids(value for name, value in line.in_order if name == "jobs")
    if _is_snakemakes_poll(options, fields):
        fields[0] = fields[0]._replace(value=lambda row: row.job.id)
        options["array"] = ""
    gateway = Gateway()
    jobs = _find(gateway, line, ids)
    needs_steps = "allocations" not in options or any(one.name == "DerivedExitCode" for one in fields)
    reports = _fetch_steps(gateway, jobs) if needs_steps else {}
    print_report(fields, list(_records(jobs, ids, reports, options)), options)
    return 0


def _is_snakemakes_poll(options: dict[str, str], fields: list[ReportField[Record]]) -> bool:
    """Snakemake asks for JobIDRaw, but looks for a job of an array under an id like `42_7`, so it is given those.

    Failing that, it takes the state of all the array's jobs from the row `42`. Slurm gives that id to the last job.
    """
    names = [field.name for field in fields]
    return {"name", "clusters", "allocations"} <= options.keys() and names == ["JobIDRaw", "State"]


def _field_names(line: CommandLine) -> list[str]:
    presets = [preset for option, preset in (("brief", BRIEF_FORMAT), ("long", LONG_FORMAT)) if option in line.options]
    chosen = [name for preset in presets for name in preset.split(",")] + line.items_of("format")
    return chosen or (os.environ.get("SACCT_FORMAT") or USUAL_FORMAT).split(",")


def _time_window(options: dict[str, str], has_ids: bool) -> tuple[float, float]:
    """Slurm's defaults are surprising: with --state and no times, it selects the jobs that are in that state now."""
    if "starttime" in options:
        start = parse_past_moment(options["starttime"])
    elif has_ids:
        start = 0
    else:
        start = time.time() if "state" in options else parse_past_moment("today")
    end = start if "state" in options and "starttime" in options and not has_ids else float("inf")
    if "endtime" in options:
        end = parse_past_moment(options["endtime"]) + 1  # Slurm counts in whole seconds.
    if start > end:
        raise BadInput("Start time requested is after end time.")
    return start, end


def _find(gateway: Gateway, line: CommandLine, ids: list[JobId]) -> list[SlurmJob]:
    options = line.options
    start, end = _time_window(options, bool(ids))
    states = parse_states(line.items_of("state"))
    selection = JobSelection(gateway, line)
    if "allusers" in options:
        selection.users = set()
    elif not (selection.users or ids or gateway.user["role"] == "operator"):
        selection.users = {gateway.user["name"]}
    selection.active_since = start
    selection.max_attempts = MOST_RUNS if "duplicates" in options else 1
    jobs = selection.find([id.job for id in ids], fold="array" not in options)
    runs = [run for job in jobs for run in (*_earlier_runs(job), job)] if "duplicates" in options else jobs
    # With an id and no times, Slurm goes by the job's present state.
    if ids and states and "starttime" not in options:
        return [job for job in runs if job.state in states]
    return [job for job in runs if _was_in_state(job, states or frozenset(STATE_CODES), start, end)]


def _earlier_runs(job: SlurmJob) -> Iterator[SlurmJob]:
    attempts = job.json["attempts"]
    earlier = len(attempts) - 1 if job.attempt else len(attempts)
    for count in range(1, earlier + 1):
        run = SlurmJob(job.json | {"attempts": attempts[:count], "state": "cancelled", "reason": None}, job.site)
        run.state = "REQUEUED"
        yield run


def _was_in_state(job: SlurmJob, states: frozenset[str], start: float, end: float) -> bool:
    """Whether the job was in one of the states at some moment between the two times."""
    never = float("inf")
    periods = [("PENDING", job.submit_time, job.start_time or (job.submit_time if job.has_ended else never))]
    if job.start_time:
        periods.append(("RUNNING", job.start_time, job.end_time or never))
    if job.has_ended and job.end_time:
        periods.append((job.state, job.end_time, job.end_time))
    elif job.state != "PENDING":  # The gateway does not say when a job was suspended, or cancelled while it waited.
        periods.append((job.state, job.submit_time, never))
    return any(state in states and first <= end and last >= start for state, first, last in periods)


def _fetch_steps(gateway: Gateway, jobs: list[SlurmJob]) -> Reports:
    """Tools poll the states of their jobs with `sacct`, which must go on working while the monitor is away."""
    try:
        return fetch_reports(gateway, jobs)
    except RefabError as error:
        print(f"sacct: warning: the steps of srun are left out: {error}", file=sys.stderr)
        return {}


def _records(jobs: list[SlurmJob], ids: list[JobId], reports: Reports, options: dict[str, str]) -> Iterator[Record]:
    """An id such as `42.0` or `42.batch` selects only that step."""
    labels = group_labels(ids)
    unit = options.get("units", "").upper() or None
    for job in jobs:
        wanted = wanted_labels(job, labels)
        steps = steps_of(job, reports)
        if "" in wanted:
            derived = max((step.exit_status[0] for step in steps if step.label != "batch"), default=0)
            yield Record(job, None, unit, derived)
        if "allocations" not in options:
            yield from (Record(job, step, unit) for step in steps if wanted & {"", step.label})
