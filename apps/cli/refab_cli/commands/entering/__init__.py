"""The commands that enter a running job: `exec` and `forward`."""

import os
import re
from typing import Annotated

import typer

from refab_cli.parameters import JobId, JsonFlag, argument, flag
from refab_common.errors import BadInput

SHELL = ["/bin/sh", "-c", '[ -x "$SHELL" ] && exec "$SHELL"; exec /bin/sh']
"""A container may lack the shell that the submitter uses."""

app = typer.Typer()


@app.command("exec")
def exec_command(
    id: JobId,
    words: Annotated[list[str] | None, argument("[-- COMMAND]")] = None,
    pty: Annotated[bool, flag("--pty", "Run it on a terminal, and pass on what you type.")] = False,
) -> None:
    """Run a command inside one of your running jobs.

    The command has the job's user, folder, environment and devices, and ends with the job. The exit status is the
    command's. Without a command, this starts your shell, on a terminal if you are at one.
    """
    from refab import Client
    from refab_cli.commands.entering.relay import run_in_job

    on_terminal = pty or (not words and os.isatty(0))
    raise typer.Exit(run_in_job(Client(), id, words or SHELL, on_terminal))


@app.command()
def forward(
    id: JobId,
    ports: Annotated[
        str,
        argument("[LOCAL:]PORT", "Name the job's port. LOCAL is the same number by default, and 0 takes a free one."),
    ],
    json: JsonFlag = False,
) -> None:
    """Reach a port of one of your running jobs from this machine.

    It listens on 127.0.0.1 until the job ends or you press Ctrl-C.
    """
    from refab import Client
    from refab_cli.commands.entering.relay import forward_until_job_ends

    if not (match := re.fullmatch(r"(?:([0-9]{1,5}):)?([0-9]{1,5})", ports)):
        raise BadInput(f"{ports!r} is not a port; write it like 8888, or 9000:8888 to listen on 9000 here")
    forward_until_job_ends(Client(), id, int(match[2]), int(match[1] or match[2]), json)
