"""Submitting jobs: `submit` and `run`."""

import os
import shlex
import sys
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer
from typer.core import TyperCommand

from refab_cli.output import JsonFlag, format_fpga, notice, print_json, print_table, say, to_json
from refab_common.errors import BadInput

if TYPE_CHECKING:
    from refab import Client, JobSpec, Terminal
    from refab_common.contracts.requests import Submitted
    from refab_jobfiles.job import JobFile

LISTED_JOBS = 1000

Cpus = Annotated[str | None, typer.Option(metavar="N", help="CPUs for each job; fractions work.  [default: 1]")]
Memory = Annotated[str | None, typer.Option(metavar="SIZE", help="Such as 512M or 2G.  [default: 128M]")]
Gpus = Annotated[str | None, typer.Option(metavar="N", help="Whole GPUs, or a fraction of one.")]
Function = Annotated[list[str] | None, typer.Option(metavar="NAME[:COUNT]", help="An FPGA function. Repeatable.")]
GpuModel = Annotated[str | None, typer.Option(metavar="TEXT", help="A part of the GPU model's name, such as A100.")]
Image = Annotated[
    str | None, typer.Option(metavar="NAME_OR_FILE", help="A whole FPGA region with this image, or your own file.")
]
DeviceType = Annotated[
    str | None, typer.Option(metavar="TYPE", help="A whole FPGA region of this type. Without --image, as it is.")
]
Estimate = Annotated[str | None, typer.Option(metavar="DURATION", help="How long it should run. It is no limit.")]
Array = Annotated[str | None, typer.Option(metavar="RANGE", help="One job for each index: 1-100, 1,3,7 or 0-99:5.")]
Time = Annotated[str | None, typer.Option(metavar="DURATION", help="The limit of each attempt, such as 90s or 1h30m.")]
Retries = Annotated[int | None, typer.Option(metavar="N", help="Further attempts after a failure.")]
Priority = Annotated[int | None, typer.Option(metavar="N", help="Higher goes first.  [default: 0]")]
Name = Annotated[str | None, typer.Option(metavar="TEXT", help="What lists call the job.")]
Env = Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Set a variable. Repeatable.")]
Export = Annotated[str | None, typer.Option(metavar="all|none", help="Pass on your environment.  [default: all]")]
NoRerun = Annotated[bool, typer.Option("--no-rerun", help="Hold the job if its node is lost, and do not run it again.")]

_SPEC_OPTIONS = (
    "cpus",
    "memory",
    "gpus",
    "gpu_model",
    "device_type",
    "array",
    "time",
    "estimate",
    "retries",
    "priority",
    "name",
)

app = typer.Typer()


class _Job(NamedTuple):
    spec: "JobSpec"
    image: str | None
    variables: dict[str, str]
    export: str


class _CountsWordsAfterDashes(TyperCommand):
    """The parser drops `--`, which is what tells a command from a file."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["after_dashes"] = len(args) - args.index("--") - 1 if "--" in args else None
        return super().parse_args(ctx, args)


@app.command(cls=_CountsWordsAfterDashes)
def submit(
    context: typer.Context,
    words: Annotated[list[str], typer.Argument(metavar="FILE | -- COMMAND", hidden=True)],
    cpus: Cpus = None,
    memory: Memory = None,
    gpus: Gpus = None,
    gpu_model: GpuModel = None,
    function: Function = None,
    image: Image = None,
    device_type: DeviceType = None,
    array: Array = None,
    time: Time = None,
    estimate: Estimate = None,
    retries: Retries = None,
    priority: Priority = None,
    name: Name = None,
    env: Env = None,
    export: Export = None,
    no_rerun: NoRerun = False,
    hold: Annotated[bool, typer.Option("--hold", help="Keep it held until `refab release`.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Then wait, as `refab wait` does.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the jobs and submit nothing.")] = False,
    json: JsonFlag = False,
) -> None:
    """Submit a command or a YAML job file, and print its id.

    The job runs in this folder. Options override what a file says.
    """
    from refab_cli.watching import check_succeeded

    after_dashes = context.meta["after_dashes"]
    if after_dashes is not None and after_dashes < len(words):
        raise BadInput(f"{words[0]!r} comes before --, but is not an option; give either a file or -- and a command")
    file = _read_job_file(Path(words[0])) if after_dashes is None and len(words) == 1 else None
    job = _describe(context.params, None if file else words, file)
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
def run(
    context: typer.Context,
    words: Annotated[list[str], typer.Argument(metavar="-- COMMAND", hidden=True)],
    cpus: Cpus = None,
    memory: Memory = None,
    gpus: Gpus = None,
    gpu_model: GpuModel = None,
    function: Function = None,
    image: Image = None,
    device_type: DeviceType = None,
    array: Array = None,
    time: Time = None,
    estimate: Estimate = None,
    retries: Retries = None,
    priority: Priority = None,
    name: Name = None,
    env: Env = None,
    export: Export = None,
    no_rerun: NoRerun = False,
    pty: Annotated[bool, typer.Option("--pty", help="Run it on a terminal, and pass on what you type.")] = False,
    idle_timeout: Annotated[
        str | None, typer.Option(metavar="DURATION", help="With --pty, end it after this much silence.  [default: 30m]")
    ] = None,
) -> None:
    """Run a command as a job, and stream its output.

    The exit status is the job's. Ctrl-C cancels the job, or with --pty goes to it once it runs.
    """
    from refab_cli.terminal import describe_terminal, relay_terminal
    from refab_cli.watching import attend, copy_output

    if idle_timeout and not pty:
        raise BadInput("--idle-timeout is for a job on a terminal; add --pty, or limit the job with --time")
    client, submitted = _submit(
        _describe(context.params, words, None, describe_terminal(idle_timeout) if pty else None)
    )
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
    options: dict[str, Any], command: list[str] | None, file: "JobFile | None", terminal: "Terminal | None" = None
) -> _Job:
    """The options on top of the file."""
    from refab.submission import make_spec

    spec = make_spec(
        file.spec if file else None,
        command=command,
        function=options["function"] or None,
        hold=options.get("hold") or None,
        rerun=False if options["no_rerun"] or terminal else None,
        terminal=terminal,
        **{name: options[name] for name in _SPEC_OPTIONS},
    )
    variables = dict(file.env if file else {})
    if terminal and "TERM" in os.environ:  # It describes the terminal, so `--export none` does not hold it back.
        variables["TERM"] = os.environ["TERM"]
    for setting in options["env"] or ():
        name, equals, value = setting.partition("=")
        if not (name and equals):
            raise BadInput(f"--env {setting!r} does not set a variable; write NAME=VALUE")
        variables[name] = value
    export = (options["export"] or (file.export if file else "all")).lower()
    if export not in ("all", "none"):
        raise BadInput(f"--export is all or none, not {export!r}")
    image = file.image if file and options["image"] is None else options["image"]
    return _Job(spec, image, variables, export)


def _submit(job: _Job) -> "tuple[Client, Submitted]":
    from refab import Client, Unreachable
    from refab.submission import choose_image

    try:
        client = Client()
    except Unreachable:
        choose_image(job.spec, job.image)  # A bad file is bad input, whether or not a cluster is running.
        raise
    submitted = client.submit_spec(job.spec, image=job.image, env=job.variables, export=job.export)
    for warning in submitted.warnings:
        notice(f"warning: {warning}")
    return client, submitted


def _list_jobs(job: _Job, json: bool) -> None:
    from refab.submission import choose_image
    from refab_common.indexes import Indexes
    from refab_common.units import format_size

    spec = job.spec
    image, _ = choose_image(spec, job.image)
    name = spec.name or os.path.basename(spec.command[0])
    indexes: Indexes | list[None] = Indexes.parse(spec.array) if spec.array else [None]
    if json:
        fields = spec.model_dump(mode="json") | {"name": name, "image": image}
        # Written one by one, because an array can have more jobs than fit in memory.
        sys.stdout.write('{"jobs":[')
        sys.stdout.writelines("," * bool(at) + to_json(fields | {"index": index}) for at, index in enumerate(indexes))
        say('],"edges":[]}')
        return
    needs = (spec.cpus, format_size(spec.memory_bytes), spec.gpus, format_fpga(spec, job.image) or None)
    print_table(
        ["NAME", "INDEX", "CPUS", "MEMORY", "GPUS", "FPGA", "COMMAND"],
        [(name, index, *needs, shlex.join(spec.command)) for index in islice(indexes, LISTED_JOBS)],
        wrap=["NAME", "FPGA", "COMMAND"],
    )
    if len(indexes) > LISTED_JOBS:
        say(f"and {len(indexes) - LISTED_JOBS} more, which --json lists")
