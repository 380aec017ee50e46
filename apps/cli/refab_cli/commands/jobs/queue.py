"""The command that lists the unfinished jobs in the order in which they will start."""

import time
from typing import TYPE_CHECKING, Annotated

import typer

import refab
from refab_cli.output import print_report, print_table, shortened
from refab_cli.parameters import JsonFlag, option
from refab_common.units import format_duration

if TYPE_CHECKING:
    from refab_common.contracts.requests.queue import QueueEntry

LONGEST_INDEXES = 12
LONGEST_NAME = 16

app = typer.Typer()


@app.command()
def queue(
    user: Annotated[str | None, option("NAME", "List only this user's jobs.")] = None,
    namespace: Annotated[str | None, option("NAME", "List only the jobs of this namespace.")] = None,
    name: Annotated[str | None, option("TEXT", "List only jobs of this name.")] = None,
    limit: Annotated[int | None, option("N", "List only the first N rows.", min=1)] = None,
    json: JsonFlag = False,
) -> None:
    """List unfinished jobs in the order in which they will start.

    Running jobs come first. Jobs that wait for a start condition, and held jobs, come last.
    """
    entries = refab.Client().queue(user=user, namespace=namespace, name=name, limit=limit)
    print_report(json, entries, _print_entries, if_empty="No unfinished jobs.")


def _print_entries(entries: "list[QueueEntry]") -> None:
    print_table(["ID", "JOBS", "NAME", "USER", "STATE", "START", "DETAIL"], map(_row, entries), wrap=["DETAIL"])


def _row(entry: "QueueEntry") -> tuple[object, ...]:
    id = f"{entry.id}[{shortened(entry.indexes, LONGEST_INDEXES)}]" if entry.indexes else entry.id
    detail = entry.reason.message if entry.reason else f"on {', '.join(entry.nodes)}"
    return id, entry.jobs, shortened(entry.name, LONGEST_NAME), entry.owner, entry.state, _start(entry), detail


def _start(entry: "QueueEntry") -> str | None:
    if entry.started_at is not None:
        return f"{format_duration(max(0, time.time() - entry.started_at))} ago"
    if entry.expected_start is not None:
        return f"in {format_duration(max(1, entry.expected_start - time.time()))}"
    return None
