"""The commands that submit jobs: `submit` and `run`."""

from functools import partial
from typing import Annotated, Any

import typer

from refab_cli.job_file_detection import starts_with_file
from refab_cli.job_flags import GivenOptions, JobCommand
from refab_cli.output import notice, print_result
from refab_cli.parameters import JsonFlag, WaitFlag, argument, convert_without_pydantic, flag, option
from refab_common.errors import BadInput
from refab_common.job_options.value_types import is_auto

app = typer.Typer()


class _SubmitCommand(JobCommand):
    """Notes how many words follow `--`. That tells a command from a file, and the parser drops it."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["after_dashes"] = len(args) - args.index("--") - 1 if "--" in args else None
        for parameter in self.get_params(ctx):
            if kind := {"words": list[str], "var": list[str], "help": bool}.get(parameter.name or ""):
                convert_without_pydantic(parameter, kind)
        return super().parse_args(ctx, args)


@app.command(cls=_SubmitCommand)
def submit(
    context: typer.Context,
    words: Annotated[list[str], argument("FILE | -- COMMAND")],
    var: Annotated[list[str] | None, option("NAME=VALUE", "Set a variable or macro of the file. Repeatable.")] = None,
    hold: Annotated[bool, flag("--hold", "Keep it held until it is released.")] = False,
    wait: WaitFlag = False,
    dry_run: Annotated[bool, flag("--dry-run", "List the jobs and submit nothing.")] = False,
    json: JsonFlag = False,
) -> None:
    """Submit a command or a file, and print its id.

    The file is a YAML job or workflow, an HTCondor submit file or DAG, or a script and its arguments.
    A script may have #SBATCH lines.
    The job runs in this folder. Options override what a file says.
    """
    from refab_cli.plain_scripts import as_script
    from refab_cli.plain_submission import is_plain, submit_plain

    options: GivenOptions = context.meta["job_options"]
    after_dashes = context.meta["after_dashes"]
    if after_dashes != len(words) and (script := as_script(words, options)):
        words, options = script
        is_file = False
    else:
        is_file = starts_with_file(words, after_dashes)
    if var and not is_file:
        raise BadInput("--var sets a variable of a job file; for a command's environment, use --env")
    if is_plain(options) and not (is_file or dry_run or wait):
        reply = submit_plain(options, words, hold)
        print_result(json, reply, reply["id"])
        return

    from refab_cli.following import check_succeeded, wait_with_bar
    from refab_cli.submission import JobFile, describe_job, submit_job

    has_auto_memory = is_auto(options.get("memory"))
    file = JobFile(words, options, var, hold) if is_file else None
    if dry_run:
        from refab_cli.dry_run import print_dry_run

        described = file.read(every_node=True) if file else None
        if described.auto_memory if described else has_auto_memory:
            notice("auto memory is worked out when the job is submitted; this lists what it gets without past runs")
        print_dry_run(described or describe_job(options, words, hold=hold), options.get("namespace"), json)
        return
    if file:
        client, submitted = file.submit()
    else:
        client, submitted = submit_job(describe_job(options, words, hold=hold), has_auto_memory)
    print_result(json, submitted, submitted.id)
    if wait:
        progress = wait_with_bar(client, [submitted.id])
        if file and client.job(submitted.id, all_attempts=False).workflow:  # Its jobs were submitted meanwhile.
            for warning in client.workflow(submitted.id).warnings:
                if warning not in submitted.warnings:
                    notice(f"warning: {warning}")
        check_succeeded(client, [submitted.id], progress)


@app.command(cls=JobCommand, context_settings={"allow_interspersed_args": False})
def run(
    context: typer.Context,
    words: Annotated[list[str], argument("-- COMMAND")],
    pty: Annotated[bool, flag("--pty", "Run it on a terminal, and pass on what you type.")] = False,
    idle_timeout: Annotated[
        str | None, option("DURATION", "With --pty, end it after this much silence.  [default: 30m]")
    ] = None,
) -> None:
    """Run a command as a job, and stream its output.

    The exit status is the job's. Ctrl-C cancels the job, or with --pty goes to it once it runs.
    """
    from refab_cli.following import copy_output, follow_job
    from refab_cli.submission import describe_job, submit_job
    from refab_cli.terminal import describe_terminal, relay_terminal

    if idle_timeout and not pty:
        raise BadInput("--idle-timeout is for a job on a terminal; add --pty, or limit the job with --time")
    terminal = describe_terminal(idle_timeout) if pty else None
    options: GivenOptions = context.meta["job_options"]
    task = describe_job(options, words, terminal=terminal)
    client, submitted = submit_job(task, is_auto(options.get("memory")))
    copy = partial(copy_output, may_be_suspended="suspend" in (task.spec.on_memory_overuse, task.spec.on_cpu_overuse))
    raise typer.Exit(follow_job(client, submitted.id, relay_terminal if pty else copy))
