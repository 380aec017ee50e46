"""The options that `submit` and `run` share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import typer

Command = TypeVar("Command", bound=Callable[..., None])


def _option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


@dataclass
class JobOptions:
    cpus: Annotated[str | None, _option("N", "CPUs for each job; fractions work.  [default: 1]")] = None
    memory: Annotated[str | None, _option("SIZE", "512M, 2G, or auto: from past runs.  [default: 128M]")] = None
    on_memory_overuse: Annotated[
        str | None, _option("POLICY", "warn, suspend, hold, kill, or retry with more.  [default: warn]")
    ] = None
    on_cpu_overuse: Annotated[str | None, _option("POLICY", "warn, throttle or suspend.  [default: warn]")] = None
    cpu_burst: Annotated[str | None, _option("DURATION", "CPU use is free for this long.  [default: 10s]")] = None
    gpus: Annotated[str | None, _option("N", "Whole GPUs, or a fraction of one.")] = None
    gpu_model: Annotated[str | None, _option("TEXT", "A part of the GPU model's name, such as A100.")] = None
    function: Annotated[list[str] | None, _option("NAME[:COUNT]", "An FPGA function. Repeatable.")] = None
    image: Annotated[str | None, _option("NAME_OR_FILE", "A whole FPGA region with this image, or your file.")] = None
    device_type: Annotated[str | None, _option("TYPE", "A whole FPGA region of this type, as it is.")] = None
    array: Annotated[
        str | None, _option("RANGE", "One job for each index: 1-100, 1,3,7 or 0-99:5. %4 at the end runs 4 at once.")
    ] = None
    after: Annotated[
        list[str] | None,
        _option("[failed:|any:]ID", "Start only once this job has succeeded, or so ended. Repeatable."),
    ] = None
    gang: Annotated[int | None, _option("N", "N jobs that start together or not at all.")] = None
    require: Annotated[
        list[str] | None, _option("SELECTOR", "Only nodes like avx512, !spot, zone=a,b or glibc>=2.28. Repeatable.")
    ] = None
    prefer: Annotated[list[str] | None, _option("SELECTOR", "Such nodes first, if they have room. Repeatable.")] = None
    tolerate: Annotated[
        list[str] | None, _option("KEY[=VALUE][:DURATION]", "Bear a node's taint, for good or so long. Repeatable.")
    ] = None
    attach: Annotated[
        list[str] | None, _option("NAME[:COUNT]", "Things, such as volumes, to balance over nodes. Repeatable.")
    ] = None
    spread: Annotated[bool, typer.Option("--spread", help="Prefer the nodes with the fewest jobs like it.")] = False
    namespace: Annotated[
        str | None, _option("NAME", "Whose quota it uses.  [default: REFAB_NAMESPACE, or else default]")
    ] = None
    time: Annotated[str | None, _option("DURATION", "The limit of each attempt, such as 90s or 1h30m.")] = None
    estimate: Annotated[str | None, _option("DURATION", "How long it should run. It is no limit.")] = None
    retries: Annotated[int | None, _option("N", "Further attempts after a failure.")] = None
    priority: Annotated[int | None, _option("N", "Higher goes first.  [default: 0]")] = None
    name: Annotated[str | None, _option("TEXT", "What lists call the job.")] = None
    env: Annotated[list[str] | None, _option("NAME=VALUE", "Set a variable. Repeatable.")] = None
    export: Annotated[str | None, _option("all|none", "Pass on your environment.  [default: all]")] = None
    stdin: Annotated[str | None, _option("FILE", "Read its standard input from this file.")] = None
    stdout: Annotated[str | None, _option("FILE", "Copy its output to a file, such as out/{job}.txt.")] = None
    stderr: Annotated[str | None, _option("FILE", "Likewise. It may be the same file.")] = None
    append: Annotated[bool | None, typer.Option("--append", help="Keep what those files hold already.")] = None
    retry_output: Annotated[
        str | None, _option("append|replace", "What a retry does with earlier output.  [default: append]")
    ] = None
    delete_logs_on_success: Annotated[
        bool | None, typer.Option("--delete-logs-on-success", help="Keep Refab's copy only if the job fails.")
    ] = None
    no_rerun: Annotated[
        bool, typer.Option("--no-rerun", help="Hold the job if its node is lost, and do not run it again.")
    ] = False
    sandbox: Annotated[bool | None, typer.Option("--sandbox", help="Run in a private folder on the node.")] = None
    disk: Annotated[str | None, _option("SIZE", "Room for the sandbox.")] = None
    input: Annotated[
        list[str] | None, _option("PATH[::NAME]", "Copy a file or folder into the sandbox. Repeatable.")
    ] = None
    output: Annotated[
        list[str] | None, _option("NAME[::PATH]", "A file or folder that it must make, to bring back. Repeatable.")
    ] = None
    new_files: Annotated[str | None, _option("top|all", "Also bring back what else it makes in the sandbox.")] = None
    no_deliver: Annotated[bool, typer.Option("--no-deliver", help="Leave its outputs for `refab fetch`.")] = False
    checkpoint: Annotated[list[str] | None, _option("NAME", "What its next attempt starts with. Repeatable.")] = None
    checkpoint_signal: Annotated[str | None, _option("SIGNAL", "Asks it for a checkpoint.  [default: TERM]")] = None
    checkpoint_exit_code: Annotated[int | None, _option("N", "It exits with this to be started again.")] = None
    credential: Annotated[
        list[str] | None, _option("VARIABLE=FILE", "Give it a private copy that follows the file. Repeatable.")
    ] = None
    local: Annotated[bool | None, typer.Option("--local", help="Run a light job on the submit side, at once.")] = None
    conda: Annotated[str | None, _option("ENV", "Activate this environment on the node.")] = None
    container: Annotated[str | None, _option("IMAGE", "Run in a container, such as docker://alpine.")] = None


def with_job_options(command: Command) -> Command:
    """Shows Typer the fields of JobOptions in place of the command's `**options`."""
    *own, _ = inspect.signature(command).parameters.values()
    merged = [*inspect.signature(JobOptions).parameters.values(), *own]
    signature = inspect.Signature([parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in merged])
    command.__signature__ = signature  # type: ignore[attr-defined]
    return command
