"""The commands that show what became of jobs: `refab why` and `refab logs`."""

import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

import refab
from refab_cli.output import format_time, notice, print_fields, print_json, say
from refab_cli.parameters import JobId, JobIds, JsonFlag, flag, option
from refab_common.errors import RefabError, Refused
from refab_common.units import format_duration, plural

if TYPE_CHECKING:
    from refab.replies import LogPiece, WaitPart
    from refab_common.contracts.jobs.failures import FailureGroup
    from refab_common.contracts.requests.scheduler import Explanation

SHOWN_GROUPS = 10
SHOWN_ITEMS = 12
"""How many ids, ranges of indexes or names are shown for one group of failures."""

_STATE_HELP = "Print only the jobs in this state, such as failed. Repeat it, or use commas, for several."

app = typer.Typer()


@app.command()
def why(id: JobId, json: JsonFlag = False) -> None:
    """Say why a job waits, is held or failed, and what it has waited for.

    The failed jobs of an array or a workflow are grouped by their cause and their last line of standard error.
    """
    client = refab.Client()
    explanation = client.why(id)
    waited = None
    try:
        with suppress(Refused):  # It has not started, is an array, or its events are gone.
            waited = client.waited(id)
    except RefabError as error:
        notice(f"warning: {error}")
    if json:
        print_json(explanation.model_dump(mode="json") | {"waited": waited})
        return
    say(f"{explanation.id} {explanation.state}: {explanation.message}")
    groups = explanation.failures
    is_one_job = [group.jobs for group in groups] == [(explanation.id,)]
    details = {
        "Last line": groups[0].last_line if is_one_job else None,
        "Ruled out": [f"{plural(count, 'node')}: {reason}" for reason, count in explanation.nodes.items()],
        "Nearest miss": explanation.nearest_miss,
        **{f"Pool {name}": note.message.splitlines() for name, note in explanation.pools.items()},
        "Waits behind": explanation.ahead and f"job {explanation.ahead}",
        "Queued before it": f"{plural(explanation.jobs_ahead, 'job')} of its kind" if explanation.jobs_ahead else None,
        "Expected start": _format_expected_start(explanation.expected_start),
        "Smallest change": explanation.change,
        "Waited": waited and [format_duration(waited.seconds), *map(_wait_part, waited.parts)],
    }
    print_fields(details, indent="  ")
    if groups and not is_one_job:
        _print_failures(explanation)
    if explanation.advice and explanation.advice != explanation.change:
        say(explanation.advice)


def _wait_part(part: "WaitPart") -> str:
    """Formats one stretch of the time that a job waited, with what it was waiting for."""
    return f"{format_duration(part.seconds):>8}  {part.cause:10}  {part.detail}"


def _format_expected_start(start: float | None) -> str | None:
    if start is None:
        return None
    left = start - time.time()
    return f"{format_time(start)}, " + (f"in {format_duration(left)}" if left >= 1 else "any moment now")


def _print_failures(explanation: "Explanation") -> None:
    groups = explanation.failures
    for group in groups[:SHOWN_GROUPS]:
        say()
        print_fields({f"{group.count} failed:": group.message})
        fields = {
            "Last line": group.last_line or f"(none: {group.no_line_reason})",
            "Nodes": _abridged(group.workflow_nodes),
            **_members_of(group, explanation.id),
        }
        print_fields(fields, indent="  ")
    say()
    if rest := groups[SHOWN_GROUPS:]:
        jobs = plural(sum(group.count for group in rest), "more job")
        say(f"{jobs} failed in {plural(len(rest), 'other way')}; `refab why {explanation.id} --json` lists them all")
    if explanation.has_more_failures:
        everything = f"refab jobs {explanation.id} --state failed"
        say(f"only the first {sum(group.count for group in groups)} failures are grouped; `{everything}` lists all")


def _members_of(group: "FailureGroup", id: str) -> dict[str, str]:
    """Names an array's jobs by ranges of their indexes, and other jobs by their ids."""
    from refab_common.indexes import Indexes

    if group.workflow_nodes or not all(job.startswith(f"{id}.") for job in group.jobs):
        return {"Jobs": _abridged(group.jobs)}
    indexes = [int(job.partition(".")[2]) for job in group.jobs]
    return {"Indexes": _abridged(str(Indexes.of((index, index) for index in indexes)).split(","), ",")}


def _abridged(items: Sequence[str], separator: str = " ") -> str:
    return separator.join(items[:SHOWN_ITEMS]) + (" ... (--json lists all)" if items[SHOWN_ITEMS:] else "")


@app.command()
def logs(
    ids: JobIds,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends or is held.")] = False,
    stderr: Annotated[bool, flag("--stderr", "Print standard error in place of standard output.")] = False,
    tail: Annotated[int | None, option("N", "Print only the last N lines of each job.", min=0)] = None,
    attempt: Annotated[int | None, option("N", "Print only this attempt. The first is 1.", min=1)] = None,
    state: Annotated[list[str] | None, typer.Option("--state", metavar="STATE", help=_STATE_HELP)] = None,
    label: Annotated[bool, flag("--label", "Begin each line with its job and attempt.")] = False,
    json: JsonFlag = False,
) -> None:
    """Print jobs' output, byte for byte.

    Several jobs are printed one after another.
    """
    client = refab.Client()
    stream = "stderr" if stderr else "stdout"
    if json and (label or len(ids) > 1):
        _print_attempts_as_json(client.log_pieces(ids, stderr, follow, tail=tail, attempt=attempt, state=state), stream)
        return
    chunks = client.stream_logs(ids, stderr, follow, tail=tail, attempt=attempt, state=state, label=label)
    if json:
        _print_as_json(chunks, ids[0], stream)
        return
    for chunk in chunks:
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()


def _print_as_json(chunks: Iterable[bytes], id: str, stream: str) -> None:
    kept = bytearray()
    loss = None
    try:
        for chunk in chunks:
            kept += chunk
    except refab.OutputLost as error:
        loss = error
    print_json({"id": id, "stream": stream, "text": kept.decode(errors="replace"), "missing": loss and str(loss)})
    if loss:
        raise loss


def _print_attempts_as_json(pieces: "Iterable[LogPiece]", stream: str) -> None:
    """Prints a list with an entry for each attempt that has output."""
    by_attempt: defaultdict[tuple[str, int], list[LogPiece]] = defaultdict(list)
    for piece in pieces:
        if piece.data or piece.missing or piece.cause:
            by_attempt[piece.job, piece.attempt].append(piece)
    entries = []
    for (job, attempt), its_pieces in by_attempt.items():
        text = b"".join(piece.data for piece in its_pieces).decode(errors="replace")
        loss = refab.OutputLost.among(its_pieces)
        entries.append({"id": job, "attempt": attempt, "stream": stream, "text": text, "missing": loss and str(loss)})
    print_json(entries)
    if loss := refab.OutputLost.among(piece for its_pieces in by_attempt.values() for piece in its_pieces):
        raise loss
