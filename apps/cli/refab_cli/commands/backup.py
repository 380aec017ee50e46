"""Backing a cluster up, and restoring it."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Annotated, TypeVar

import typer

from refab_cli.output import JsonFlag, format_time, notice, print_json, say
from refab_common.errors import BadInput, RefabError, Refused

Result = TypeVar("Result")

app = typer.Typer()


@app.command()
def backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="With -, it goes to standard output.")],
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    json: JsonFlag = False,
) -> None:
    """Write all of a cluster's state to one file. The cluster may be running."""
    from refab_ops.backup.create import create_backup
    from refab_ops.backup.installation import Installation

    installation, is_piped = Installation.from_environment(), str(file) == "-"
    if is_piped and (json or sys.stdout.isatty()):
        raise BadInput("with -, the backup goes to standard output; redirect that, and leave out --json")
    if installation.home and os.environ.get("REFAB_URL"):
        notice(f"warning: REFAB_URL plays no part in a backup, which is of the cluster in {installation}")
    with _piped_out() if is_piped else _written_whole(file, force) as output:
        manifest = _run(lambda: create_backup(installation, output))
    if json:
        print_json({"file": str(file.absolute()), "bytes": file.stat().st_size} | manifest.model_dump(mode="json"))
    else:
        where = "standard output" if is_piped else file
        (notice if is_piped else say)(f"Backed up {installation} to {where}. It holds secrets, so keep it private.")


@app.command()
def restore(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="With -, it comes from standard input.")],
    force: Annotated[bool, typer.Option("--force", help="Replace the state that is there.")] = False,
    next_id: Annotated[
        int | None,
        typer.Option(min=1, max=10**17, metavar="N", help="The next job id, if you know that no job has had it."),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Bring back the state in a backup. The cluster's services must be stopped."""
    from refab_ops.backup.installation import Installation
    from refab_ops.backup.restore import restore_backup

    installation, label = Installation.from_environment(), "standard input" if str(file) == "-" else str(file)
    with _seekable(file) as source:
        restored = _run(lambda: restore_backup(installation, source, label, force, next_id))
    if json:
        print_json(restored)
    else:
        start = "Start it with `refab up`" if installation.home else "Start its services"
        say(f"Restored {installation} as of {format_time(restored.taken_at)}. {start}.")
        say(f"New job ids begin at {restored.next_id}.")
        say("Unfinished jobs are held, but for those that a worker still runs: see `refab jobs --state held`.")
    notice("warning: tokens revoked and hosts removed since the backup are valid again; revoke and remove them anew")


def _run(work: Callable[[], Result]) -> Result:
    """PostgreSQL's driver is asynchronous, and SQLAlchemy lets plain code use it in this way."""
    import asyncio

    from sqlalchemy.util import greenlet_spawn

    return asyncio.run(greenlet_spawn(work))


@contextmanager
def _piped_out() -> Iterator[IO[bytes]]:
    yield sys.stdout.buffer
    sys.stdout.buffer.flush()


@contextmanager
def _written_whole(path: Path, force: bool) -> Iterator[IO[bytes]]:
    """Only its owner can read the file, and it appears whole or not at all."""
    from refab_common.system.atomic_files import atomic_writer

    if path.exists() and not path.is_file():
        raise BadInput(f"{path} is not a plain file; name one, or use - for standard output")
    if path.exists() and not force:
        raise Refused(f"{path} exists; name another file, or add --force")
    is_open = False
    try:
        with atomic_writer(path) as file:
            is_open = True
            yield file
    except OSError as error:
        if not is_open:
            raise BadInput(f"cannot write in {path.parent}: {error.strerror}") from None
        raise RefabError(f"{path} was not written: {error}") from None


@contextmanager
def _seekable(path: Path) -> Iterator[IO[bytes]]:
    """A backup is read twice: to check it, and to use it."""
    try:
        source = sys.stdin.buffer if str(path) == "-" else path.open("rb")
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    with source:
        if source.seekable():
            yield source
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(source, copy)
            yield copy
