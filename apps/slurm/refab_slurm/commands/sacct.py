"""`sacct`, which reports on jobs, including those that have ended."""

import os
import re
import time
from collections.abc import Iterator

from refab_common.errors import BadInput
from refab_jobfiles.sbatch.moments import parse_past_moment
from refab_slurm.formats.reports import choose_fields, print_report
from refab_slurm.gateway import Gateway
from refab_slurm.jobs.accounting_fields import ACCOUNTING_FIELDS, Record
from refab_slurm.jobs.job import SlurmJob
from refab_slurm.jobs.selection import JobId, JobSelection, parse_job_ids
from refab_slurm.jobs.states import STATE_CODES, parse_states
from refab_slurm.options import CommandLine, OptionParser

HELP = """
Usage: sacct [OPTIONS]
  -j, --jobs=IDS            only these jobs, such as 42,43_7,44.batch
  -S, --starttime=TIME      only jobs that had not ended by then; the default is midnight
  -E, --endtime=TIME        only jobs that were submitted by then
  -s, --state=STATES        only jobs that were in these states between those times
  -u, --user=USERS, -a      the jobs of these users, or of all; the default is your own
      --name=NAMES          only jobs with these names; likewise -A, -r, -q and -N
  -X, --allocations         leave out the lines of the batch steps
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
    unit = options.get("units", "").upper() or None
    if unit and not re.fullmatch("[KMGTP]", unit):
        raise BadInput("Invalid unit type; use K, M, G, T or P")
    fields = choose_fields(_field_names(line), ACCOUNTING_FIELDS)
    ids = parse_job_ids(value for name, value in line.in_order if name == "jobs")
    jobs = _find(line, ids)
    if {"name", "clusters", "allocations"} <= options.keys() and [one.name for one in fields] == ["JobIDRaw", "State"]:
        jobs += _rows_for_whole_arrays(jobs)
    print_report(fields, list(_records(jobs, ids, "allocations" not in options, unit)), options)
    return 0


def _rows_for_whole_arrays(jobs: list[SlurmJob]) -> list[SlurmJob]:
    """Snakemake's poll needs a row whose JobIDRaw is the array's id, and would wait forever without one.

    In Slurm, the array's last job has that id. In Refab no job has it, so this row stands for the whole array. It has
    the state of a job that has not ended, or else of one that did not complete.
    """
    arrays: dict[int, list[SlurmJob]] = {}
    for job in jobs:
        arrays.setdefault(job.number, []).append(job)
    rows = []
    for number, members in arrays.items():
        if all(job.raw_id != number for job in members):
            shown = min(members, key=lambda job: (job.has_ended, job.state == "COMPLETED"))
            rows.append(SlurmJob(shown.json | {"slurm_id": number}, shown.site))
    return rows


def _field_names(line: CommandLine) -> list[str]:
    presets = [BRIEF_FORMAT] * ("brief" in line.options) + [LONG_FORMAT] * ("long" in line.options)
    chosen = [name for preset in presets for name in preset.split(",")] + line.items_of("format")
    return chosen or (os.environ.get("SACCT_FORMAT") or USUAL_FORMAT).split(",")


def _time_window(options: dict[str, str], has_ids: bool) -> tuple[float, float]:
    """Slurm's defaults are surprising: with --state and no times, it selects the jobs that are in that state now."""
    now = time.time()
    start = 0 if has_ids else now if "state" in options else parse_past_moment("today")
    if "starttime" in options:
        start = parse_past_moment(options["starttime"])
    end = start if "state" in options and "starttime" in options and not has_ids else float("inf")
    if "endtime" in options:
        end = parse_past_moment(options["endtime"]) + 1  # Slurm counts in whole seconds.
    if start > end:
        raise BadInput("Start time requested is after end time.")
    return start, end


def _find(line: CommandLine, ids: list[JobId]) -> list[SlurmJob]:
    options = line.options
    start, end = _time_window(options, bool(ids))
    states = parse_states(line.items_of("state"))
    gateway = Gateway()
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
    for count in range(1, len(attempts) + (not job.attempt)):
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


def _records(jobs: list[SlurmJob], ids: list[JobId], has_steps: bool, unit: str | None) -> Iterator[Record]:
    """An id such as `42.batch` selects only that step."""
    steps: dict[str, set[str]] = {}
    for id in ids:
        steps.setdefault(id.job, set()).add(id.step)
    for job in jobs:
        names = (job.id, str(job.raw_id), str(job.number))
        wanted = {step for name in names for step in steps.get(name, ())} or {""}
        if "" in wanted:
            yield Record(job, False, unit)
        if has_steps and job.start_time and wanted & {"", "batch"}:
            yield Record(job, True, unit)
