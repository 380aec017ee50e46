"""Submitting jobs: `submit` and `run`."""

import os
import shlex
import sys
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer
from typer.core import TyperCommand

from refab_cli.job_options import JobOptions, with_job_options
from refab_cli.output import JsonFlag, format_fpga, notice, print_json, print_table, say, to_json
from refab_common.errors import BadInput

if TYPE_CHECKING:
    from refab import Client, JobSpec, Terminal
    from refab_common.contracts.requests import Submitted
    from refab_jobfiles.job import JobFile

LISTED_JOBS = 1000
_BESIDE_THE_SPEC = ("image", "namespace", "env", "export", "no_rerun", "no_deliver")

app = typer.Typer()


class _Job(NamedTuple):
    spec: "JobSpec"
    image: str | None
    namespace: str
    variables: dict[str, str]
    export: str
    auto_memory: bool = False


class _CountsWordsAfterDashes(TyperCommand):
    """The parser drops `--`, which is what tells a command from a file."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["after_dashes"] = len(args) - args.index("--") - 1 if "--" in args else None
        return super().parse_args(ctx, args)


@app.command(cls=_CountsWordsAfterDashes)
@with_job_options
def submit(
    context: typer.Context,
    words: Annotated[list[str], typer.Argument(metavar="FILE | -- COMMAND", hidden=True)],
    hold: Annotated[bool, typer.Option("--hold", help="Keep it held until `refab release`.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Then wait, as `refab wait` does.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the jobs and submit nothing.")] = False,
    json: JsonFlag = False,
    **options: Any,
) -> None:
    """Submit a command or a YAML job file, and print its id.

    The job runs in this folder. Options override what a file says.
    """
    from refab_cli.watching import check_succeeded

    after_dashes = context.meta["after_dashes"]
    if after_dashes is not None and after_dashes < len(words):
        raise BadInput(f"{words[0]!r} comes before --, but is not an option; give either a file or -- and a command")
    file = _read_job_file(Path(words[0])) if after_dashes is None and len(words) == 1 else None
    job = _describe(JobOptions(**options), None if file else words, file, hold)
    if dry_run:
        _list_jobs(job, json)
        return
    client, submitted = _submit(job)
    if json:
        print_json(submitted)
    else:
        say(submitted.id)
    if wait:
        check_succeeded(client, [submitted.id], client.wait(submitted.id))


@app.command(context_settings={"allow_interspersed_args": False})
@with_job_options
def run(
    words: Annotated[list[str], typer.Argument(metavar="-- COMMAND", hidden=True)],
    pty: Annotated[bool, typer.Option("--pty", help="Run it on a terminal, and pass on what you type.")] = False,
    idle_timeout: Annotated[
        str | None, typer.Option(metavar="DURATION", help="With --pty, end it after this much silence.  [default: 30m]")
    ] = None,
    **options: Any,
) -> None:
    """Run a command as a job, and stream its output.

    The exit status is the job's. Ctrl-C cancels the job, or with --pty goes to it once it runs.
    """
    from refab_cli.terminal import describe_terminal, relay_terminal
    from refab_cli.watching import attend, copy_output

    if idle_timeout and not pty:
        raise BadInput("--idle-timeout is for a job on a terminal; add --pty, or limit the job with --time")
    terminal = describe_terminal(idle_timeout) if pty else None
    client, submitted = _submit(_describe(JobOptions(**options), words, None, terminal=terminal))
    raise typer.Exit(attend(client, submitted.id, relay_terminal if pty else copy_output))


def _read_job_file(path: Path) -> "JobFile":
    from refab.submission import working_folder
    from refab_jobfiles.job import read_job

    folder = Path(working_folder())
    try:
        return read_job(path, folder)
    except BadInput as error:
        if path.suffix.lower() in (".yaml", ".yml"):
            raise
        raise BadInput(f"{error}\nTo run it as a command: refab submit -- {shlex.quote(str(path))}") from None


def _describe(
    options: JobOptions,
    command: list[str] | None,
    file: "JobFile | None",
    hold: bool = False,
    terminal: "Terminal | None" = None,
) -> _Job:
    """The options on top of the file."""
    from refab.submission import choose_namespace, make_spec
    from refab.usage import is_auto

    given = {name: value for name, value in vars(options).items() if name not in _BESIDE_THE_SPEC}
    spec = make_spec(
        file.spec if file else None,
        **given | {"spread": options.spread or None, "memory": None if is_auto(options.memory) else options.memory},
        command=command,
        hold=hold or None,
        deliver=False if options.no_deliver else None,
        rerun=False if options.no_rerun or terminal else None,
        terminal=terminal,
    )
    variables = dict(file.env if file else {})
    if terminal and "TERM" in os.environ:  # It describes the terminal, so `--export none` does not hold it back.
        variables["TERM"] = os.environ["TERM"]
    for setting in options.env or ():
        name, equals, value = setting.partition("=")
        if not (name and equals):
            raise BadInput(f"--env {setting!r} does not set a variable; write NAME=VALUE")
        variables[name] = value
    export = (options.export or (file.export if file else "all")).lower()
    if export not in ("all", "none"):
        raise BadInput(f"--export is all or none, not {export!r}")
    image = file.image if file and options.image is None else options.image
    namespace = file.namespace if file and options.namespace is None else options.namespace
    return _Job(spec, image, choose_namespace(namespace), variables, export, is_auto(options.memory))


def _submit(job: _Job) -> "tuple[Client, Submitted]":
    from refab import Client, Unreachable
    from refab.submission import choose_image

    try:
        client = Client()
    except Unreachable:
        choose_image(job.spec, job.image)  # A bad file is bad input, whether or not a cluster is running.
        raise
    if job.auto_memory:
        job = job._replace(spec=client.with_suggested_memory(job.spec, tell=notice))
    submitted = client.submit_spec(
        job.spec, image=job.image, namespace=job.namespace, env=job.variables, export=job.export
    )
    for warning in submitted.warnings:
        notice(f"warning: {warning}")
    return client, submitted


def _list_jobs(job: _Job, json: bool) -> None:
    from refab.submission import choose_image
    from refab_common.indexes import Indexes
    from refab_common.listings import missing_files
    from refab_common.units import format_size

    if job.auto_memory:
        notice("--memory auto is worked out when the job is submitted; this lists what it gets without past runs")
    spec = job.spec
    image, _ = choose_image(spec, job.image)
    for problem in missing_files(spec):
        notice(f"warning: {problem}")
    name = spec.name or os.path.basename(spec.command[0])
    indexes: Indexes | list[None] = Indexes.parse(spec.indexes) if spec.indexes else [None]
    if json:
        fields = spec.model_dump(mode="json") | {"name": name, "image": image, "namespace": job.namespace}
        # Written one by one, because an array can have more jobs than fit in memory.
        sys.stdout.write('{"jobs":[')
        sys.stdout.writelines("," * bool(at) + to_json(fields | {"index": index}) for at, index in enumerate(indexes))
        say('],"edges":[]}')
        return
    needs = (spec.cpus, format_size(spec.memory_bytes), spec.gpus, format_fpga(spec, job.image) or None)
    print_table(
        ["NAME", "RANK" if spec.gang else "INDEX", "CPUS", "MEMORY", "GPUS", "FPGA", "COMMAND"],
        [(name, index, *needs, shlex.join(spec.command)) for index in islice(indexes, LISTED_JOBS)],
        wrap=["NAME", "FPGA", "COMMAND"],
    )
    if len(indexes) > LISTED_JOBS:
        say(f"and {len(indexes) - LISTED_JOBS} more, which --json lists")
