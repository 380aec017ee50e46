"""The entry point of the `refab` command.

It registers the commands, and turns errors into messages and exit statuses.
"""

import io
import os
import sys
from typing import Annotated, TextIO

import typer

from refab_cli.commands import (
    accounts,
    cluster,
    devices,
    events,
    images,
    jobs,
    namespaces,
    nodes,
    observers,
    pools,
    simulate,
    submitting,
    usage,
    workflows,
)
from refab_cli.commands.operations import backup, deploy, serving
from refab_cli.groups import SectionedGroup
from refab_cli.output import notice
from refab_common.errors import RefabError

app = typer.Typer(
    cls=SectionedGroup,
    rich_markup_mode=None,  # Importing Rich would double the time that help takes.
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
# An app without a name adds its commands at the top level. One with a name, such as `nodes`, is a group.
_TOP_LEVEL = (accounts, backup, cluster, deploy, jobs, serving, simulate, submitting, usage)
_GROUPS = (devices, events, images, namespaces, nodes, observers, pools, workflows)
for module in (*_TOP_LEVEL, *_GROUPS):
    app.add_typer(module.app)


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
    """Returns a buffered stream.

    Under PYTHONUNBUFFERED, a write that Ctrl-Z interrupts would lose its remaining bytes.
    """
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
