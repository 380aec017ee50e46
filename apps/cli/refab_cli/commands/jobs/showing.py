"""The commands that list and show jobs, wait for them, and fetch their results."""

import shlex
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import refab
from refab_cli.commands.jobs.usage import describe_peak, gpu_fields
from refab_cli.commands.jobs.workflows import show_workflow
from refab_cli.output import (
    describe_gpu_request,
    escaped,
    format_counts,
    format_fpga,
    format_functions,
    format_optional_size,
    format_peak,
    format_time,
    notice,
    print_fields,
    print_json,
    print_report,
    print_result,
    print_table,
    say,
    shortened,
    with_gpu_peaks,
)
from refab_cli.parameters import JobId, JobIds, JsonFlag, argument, flag, option
from refab_common.errors import Unreachable
from refab_common.escaped_bytes import escape_bytes
from refab_common.units import format_duration, format_size, parse_duration, plural

if TYPE_CHECKING:
    from refab_common.contracts.jobs import Attempt, Job

_STATE_HELP = "List only pending, running, held, succeeded, failed or cancelled jobs. It takes several."


app = typer.Typer()


@app.command()
def wait(
    ids: JobIds,
    timeout: Annotated[str | None, option("DURATION", "Give up after this long.")] = None,
    json: JsonFlag = False,
) -> None:
    """Wait until jobs have ended or are held.

    The exit status is 0 only if all succeeded.
    """
    from refab_cli.following import check_succeeded, wait_with_bar

    seconds = None if timeout is None else parse_duration(timeout)
    client = refab.Client()
    progress = wait_with_bar(client, ids, seconds)
    if json:
        print_json(progress)
    check_succeeded(client, ids, progress)
    if not json:
        say(format_counts(progress.jobs))


@app.command()
def jobs(
    id: Annotated[str | None, argument("ID", "List only this job, or this array's jobs.")] = None,
    state: Annotated[list[str] | None, typer.Option("--state", metavar="STATE", help=_STATE_HELP)] = None,
    user: Annotated[str | None, option("NAME", "List only this user's jobs.")] = None,
    namespace: Annotated[str | None, option("NAME", "List only the jobs of this namespace.")] = None,
    name: Annotated[str | None, option("TEXT", "List only jobs of this name.")] = None,
    since: Annotated[
        str | None, option("TIME", "List only jobs submitted since this time, or this long ago, such as 2h.")
    ] = None,
    active_since: Annotated[
        str | None, option("TIME", "Leave out the jobs that had ended before this time, or this long ago.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """List jobs, finished ones too."""
    fold = not (json or id)  # A folded list has one row for each array, and not one for each of its jobs.
    client = refab.Client()
    found = client.jobs(
        id,
        state=state or None,
        user=user,
        namespace=namespace,
        name=name,
        since=since,
        active_since=active_since,
        fold=fold,
        all_attempts=json,
    )
    print_report(json, found, _print_jobs, if_empty="No jobs.")
    if name and not (id or state or json):
        _mention_workflows(client, escape_bytes(name), user, namespace)


def _mention_workflows(client: "refab.Client", name: str, user: str | None, namespace: str | None) -> None:
    """People use this list to see what `refab cancel --name` would cancel, and that includes workflows."""
    with suppress(Unreachable):  # Jobs can be listed while the workflow service is down.
        for one in client.workflows():
            is_selected = one.name == name and user in (None, one.owner) and namespace in (None, one.namespace)
            if is_selected and one.ended_at is None:
                notice(f"The unfinished workflow {one.id} has that name; `refab jobs {one.id}` lists its jobs.")


def _print_jobs(found: "list[Job]") -> None:
    columns = ["ID", "NAME", "STATE", "TIME", "PEAK", "DETAIL"]
    attempts = (job.attempts[-1] if job.attempts and job.peak_memory_bytes is not None else None for job in found)
    print_table(*with_gpu_peaks(columns, map(_row, found), attempts), wrap=["DETAIL"])


@app.command()
def show(id: JobId, json: JsonFlag = False) -> None:
    """Show one job and its attempts, or a workflow and its nodes."""
    client = refab.Client()
    job = client.job(id)
    if job.workflow == job.id:
        show_workflow(client, job, json)
    else:
        print_report(json, job, _print_job)


def _print_job(job: "Job") -> None:
    spec = job.spec
    gpus = describe_gpu_request(spec)
    fpga = format_fpga(spec, spec.image.name if spec.image else spec.image_path)
    members = f"{spec.array or spec.indexes}: {format_counts(job.counts)}" if job.counts and spec.indexes else None
    fields = {
        "Job": job.id,
        "Name": job.name,
        "Workflow": job.workflow,
        "Owner": job.owner,
        "Namespace": job.namespace,
        "State": job.state,
        "Reason": job.reason and job.reason.message,
        "Gang" if spec.gang else "Array": members,
        "Nodes": f"{spec.gang}, for {spec.tasks.count} tasks" if spec.tasks and spec.spans_nodes else None,
        "After": " ".join(spec.after),
        "Begin": spec.begin and format_time(spec.begin),
        "Start by": spec.start_by and format_time(spec.start_by),
        "Comment": spec.comment,
        "Singleton": "yes" if spec.singleton else None,
        "Exit code": job.exit_code,
        "Peak memory": describe_peak(job.attempts[-1]) if job.peak_memory_bytes else None,
        **(gpu_fields(job.attempts[-1]) if job.attempts else {}),
        "Admission": list(spec.admission_notes),
        "Warning": list(job.warnings),
        "Submitted": format_time(job.submitted_at),
        "Command": shlex.join(spec.command),
        "Folder": spec.folder,
        "Sandbox": (format_optional_size(spec.disk_bytes) or "yes") if spec.has_sandbox else None,
        "Inputs": shlex.join(map(str, spec.inputs)),
        "Outputs": shlex.join(map(str, spec.outputs)),
        "Checkpoint": shlex.join(spec.checkpoint_files),
        "Credentials": " ".join(spec.credentials),
        "Conda": spec.conda,
        "Container": spec.container,
        "Local": "yes" if spec.local else None,
        "Stdin": spec.stdin,
        "Stdout": spec.stdout,
        "Stderr": spec.stderr,
        "Needs": ", ".join(filter(None, [plural(spec.cpus, "CPU"), format_size(spec.memory_bytes), gpus, fpga])),
        "Exclusive": "yes" if spec.exclusive else None,
        "Requires": " ".join(spec.require),
        "Prefers": " ".join(spec.prefer),
        "Tolerates": " ".join(spec.tolerate),
        "Attaches": format_functions(spec.attach),
        "Spread": "yes" if spec.spread else None,
        "Time limit": spec.time_limit and format_duration(spec.time_limit),
        "Warning signal": spec.signal,
        "Estimate": spec.estimate and format_duration(spec.estimate),
        "Terminal": spec.terminal and f"ends after {format_duration(spec.terminal.idle_timeout)} of silence",
        "Retries": spec.retries or None,
        "Priority": spec.priority or None,
        "Rerun": None if spec.rerun else "no",
    }
    print_fields(fields)
    if job.attempts:
        say()
        columns = ["ATTEMPT", "NODE", "STARTED", "TIME", "OUTCOME", "EXIT", "PEAK"]
        print_table(*with_gpu_peaks(columns, map(_attempt_row, job.attempts), job.attempts), wrap=["NODE"])
        if evictions := [f"Attempt {one.number}: {escaped(one.reason.message)}" for one in job.attempts if one.reason]:
            say("\n" + "\n".join(evictions))


def _row(job: "Job") -> tuple[object, ...]:
    """Returns a row of `refab jobs`. A job with `counts` stands for a whole array, gang or workflow."""
    last = job.attempts[-1] if job.attempts else None
    detail = format_counts(job.counts) if job.counts else job.reason.message if job.reason else None
    id = f"{job.id}[{job.spec.indexes}]" if job.counts and len(job.spec.indexes or "") < 12 else job.id
    peak = format_peak(last) if last and job.peak_memory_bytes is not None else None
    return id, shortened(job.name, 16), job.state, _elapsed(last), peak, detail or (last and f"on {_nodes(last)}")


def _nodes(attempt: "Attempt") -> str:
    return ", ".join(attempt.nodes) or attempt.node


def _attempt_row(attempt: "Attempt") -> tuple[object, ...]:
    timing = format_time(attempt.started_at), _elapsed(attempt)
    return attempt.number, _nodes(attempt), *timing, attempt.outcome, attempt.exit_code, format_peak(attempt)


def _elapsed(attempt: "Attempt | None") -> str | None:
    if attempt is None or attempt.started_at is None:
        return None
    return format_duration(max(0, (attempt.ended_at or time.time()) - attempt.started_at))


@app.command()
def fetch(
    id: JobId,
    to: Annotated[Path, option("FOLDER", "Write them in this folder, which must exist.")] = Path(),
    checkpoint: Annotated[bool, flag("--checkpoint", "Copy its last checkpoint in place of its outputs.")] = False,
    json: JsonFlag = False,
) -> None:
    """Copy a job's stored outputs to this machine."""
    paths = refab.Client().fetch(id, to, checkpoint)
    print_result(json, paths, "\n".join(escaped(str(to / path)) for path in paths))
