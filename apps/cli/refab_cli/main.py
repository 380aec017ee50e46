"""The `refab` command."""

import io
import os
import sys
from typing import Annotated, TextIO

import typer

from refab_cli.commands import (
    accounts,
    backup,
    cluster,
    demo,
    deploy,
    devices,
    events,
    fetching,
    images,
    jobs,
    namespaces,
    nodes,
    observers,
    overview,
    policy,
    pools,
    serving,
    simulate,
    submitting,
    usage,
    workflows,
)
from refab_cli.output import notice
from refab_common.errors import RefabError

app = typer.Typer(
    rich_markup_mode=None,  # Importing Rich would double the time that help takes.
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for group in (cluster, overview, demo, submitting, jobs, usage, fetching, devices, policy, serving, simulate):
    app.add_typer(group.app)
app.add_typer(deploy.app)
app.add_typer(workflows.rescuing)
app.add_typer(backup.app)
app.add_typer(accounts.app)
app.add_typer(accounts.users, name="users")
app.add_typer(accounts.tokens, name="tokens")
app.add_typer(workflows.app, name="workflows")
app.add_typer(nodes.app, name="nodes")
app.add_typer(observers.app, name="observers")
app.add_typer(pools.app, name="pools")
app.add_typer(namespaces.app, name="namespaces")
app.add_typer(images.app, name="images", help="Add, list, inspect and remove FPGA images.", no_args_is_help=True)
app.add_typer(events.app, name="events", help="Follow, export and replay events.", no_args_is_help=True)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"refab {version('refab')}")
        raise typer.Exit


@app.callback()
def refab(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """A batch scheduler that reprograms FPGAs to fit the work.

    Start with `refab up --detach`, then `refab run -- echo hi`.
    """


def _buffered(stream: TextIO) -> TextIO:
    """Under PYTHONUNBUFFERED, a write that Ctrl-Z cuts short would lose its rest."""
    if not isinstance(getattr(stream, "buffer", None), io.FileIO):
        return stream
    return open(stream.fileno(), "w", buffering=1, encoding=stream.encoding, errors=stream.errors, closefd=False)


def main() -> None:
    sys.stdout, sys.stderr = _buffered(sys.stdout), _buffered(sys.stderr)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            app(prog_name="refab")
        finally:
            if sys.stdout:
                sys.stdout.flush()
    except RefabError as error:
        notice(f"error: {error}")
        sys.exit(error.exit_status)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes once more as it exits.
        if not isinstance(error, BrokenPipeError):
            notice(f"error: {error}")
        sys.exit(1)
