"""The commands that back a cluster up and restore it."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from refab_cli.output import format_time, notice, print_json, say
from refab_cli.parameters import JsonFlag, argument, flag
from refab_common.errors import BadInput

_REVOCATIONS_ARE_UNKNOWN = (
    "warning: this restore cannot know what was revoked since the backup. Tokens that were revoked and hosts that were "
    "removed since then are valid again, removed users are back, and lowered roles are as they were. Hosts that joined "
    "since then cannot be revoked until they enrol again, and the audit log may lack that time. Check "
    "`refab tokens list`, `refab users`, `refab nodes` and `refab observers list`"
)

app = typer.Typer()


@app.command()
def backup(
    file: Annotated[Path, argument("FILE", "Write this file, or standard output for -.")],
    force: Annotated[bool, flag("--force", "Replace the file if it exists.")] = False,
    without: Annotated[
        list[str] | None,
        typer.Option(metavar="SERVICE", help="Leave out a lost database, so that it starts afresh after a restore."),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Write all of a cluster's state to one file. The cluster may be running."""
    from refab_common.storage.marks import contents_of
    from refab_ops.backup.files import back_up_to
    from refab_ops.backup.installation import Installation

    installation = Installation.from_environment()
    is_piped = str(file) == "-"
    if is_piped and (json or sys.stdout.isatty()):
        raise BadInput("with -, the backup goes to standard output; redirect that, and leave out --json")
    if installation.home and os.environ.get("REFAB_URL"):
        notice(f"warning: REFAB_URL plays no part in a backup, which is of the cluster in {installation}")
    manifest = back_up_to(file, installation, force, without or ())
    if manifest.without:
        lacking = "; ".join(dict.fromkeys(map(contents_of, manifest.without)))
        notice(f"warning: this backup leaves out the {', '.join(manifest.without)}. Restoring it discards {lacking}")
    if json:
        print_json({"file": str(file.absolute()), "bytes": file.stat().st_size} | manifest.model_dump(mode="json"))
    else:
        where = "standard output" if is_piped else file
        (notice if is_piped else say)(f"Backed up {installation} to {where}. It holds secrets, so keep it private.")


@app.command()
def restore(
    file: Annotated[Path, argument("FILE", "Read this file, or standard input for -.")],
    force: Annotated[bool, flag("--force", "Replace the state that is there.")] = False,
    next_id: Annotated[
        int | None,
        typer.Option(min=1, max=10**17, metavar="N", help="Begin new job ids here. No job may have had this id."),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Bring back the state in a backup. The cluster's services must be stopped."""
    from refab_ops.backup.files import restore_from
    from refab_ops.backup.installation import Installation

    installation = Installation.from_environment()
    restored = restore_from(file, installation, force, next_id)
    if json:
        print_json(restored)
    else:
        start = "Start it with `refab up`" if installation.home else "Its services can now be started"
        say(f"Restored {installation} as of {format_time(restored.taken_at)}. {start}.")
        say(f"New job ids begin at {restored.next_id}.")
        say("Unfinished jobs are held, unless a worker still runs them. `refab jobs --state held` lists them.")
        if restored.revocations.is_complete:
            say("The audit log is kept, and what was revoked, removed or lowered since the backup stays so.")
        for line in restored.revocations.kept:
            say(f"  {line}")
    if restored.replaces_first_token:
        notice("warning: the first operator's token is the backup's again, and the one that this home had is not valid")
    if not restored.revocations.is_complete:
        notice(_REVOCATIONS_ARE_UNKNOWN)
