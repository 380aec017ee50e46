"""Reads the streams of output and of events, and remembers where to resume one that breaks."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar, get_args

from refab.connection import CALL_RETRY_TIMEOUT, WATCH_RETRY_TIMEOUT, checked_id, with_query
from refab.operations.jobs import Moment, States, seconds_since_1970
from refab.replies import LogPiece
from refab_common.contracts.api.output_labels import OutputLabeller
from refab_common.contracts.jobs import State
from refab_common.errors import BadInput, RefabError
from refab_common.job_options.value_types import JobOrId, job_ids

Item = TypeVar("Item")


class OutputLost(RefabError):
    """Part of a job's output is missing from what the cluster has stored."""

    code = "output-lost"

    @classmethod
    def of(cls, losses: Counter[tuple[str, int, str | None]]) -> "OutputLost":
        """Makes the error from counts of missing bytes, by job, attempt and the reason why they are gone for good.

        Without a reason, the bytes may still arrive. A count of 0 means all of the job's output.
        """
        may_yet_arrive = "not here, but may yet arrive if the job's node comes back or the monitor's disk gets room"
        lines = []
        for (job, attempt, cause), count in losses.items():
            size = f"{'' if cause else 'the last '}{count} {'byte' if count == 1 else 'bytes'}"
            part = f"{size} of job {job}, attempt {attempt}: {cause or may_yet_arrive}"
            lines.append(part if count else f"all of job {job}: {cause}")
        if len(lines) > 3:
            total = f", {losses.total()} bytes in all" if all(losses.values()) else ""
            lines[3:] = [f"and {len(lines) - 3} more{total}"]
        return cls("output is missing: " + "; ".join(lines))

    @classmethod
    def among(cls, pieces: Iterable[LogPiece]) -> "OutputLost | None":
        """Makes the error for the pieces that report missing bytes, or returns None if none does."""
        losses: Counter[tuple[str, int, str | None]] = Counter()
        for piece in pieces:
            if piece.missing or piece.cause:
                losses[piece.job, piece.attempt, piece.cause] += piece.missing
        return cls.of(losses) if losses else None


class StreamReader(Generic[Item]):
    """The position of one reader in a JSON Lines stream. A client requests `path()`, and passes each line to `read`."""

    def __init__(self, follow: bool, only_until_first_line: bool = False) -> None:
        self.retry_timeout = WATCH_RETRY_TIMEOUT if follow else CALL_RETRY_TIMEOUT
        self.only_until_first_line = only_until_first_line

    def path(self) -> str:
        """Returns the path of the part of the stream that has not been read."""
        raise NotImplementedError

    def read(self, line: bytes) -> Item | None:
        """Returns what the line holds, or None if it has nothing new for the caller."""
        raise NotImplementedError


class EventReader(StreamReader[dict[str, Any]]):
    """A reader of the stream of events, which yields each event once even if the stream is resumed."""

    def __init__(
        self,
        *,
        job: JobOrId | None,
        node: str | None,
        device: str | None,
        types: Iterable[str],
        since: Moment | None,
        until: Moment | None,
        follow: bool,
        on_skip: Callable[[str], None],
    ) -> None:
        super().__init__(follow, only_until_first_line=not follow)
        self._query = {
            "job": job and checked_id(job),
            "type": [types] if isinstance(types, str) else list(types),
            "node": node,
            "device": device,
            "since": seconds_since_1970(since),
            "until": seconds_since_1970(until),
            "follow": follow,
        }
        self._on_skip = on_skip
        self._last_numbers: dict[tuple[str, bool], int] = {}

    def path(self) -> str:
        return with_query("/events", **self._query, notices=True)

    def read(self, line: bytes) -> dict[str, Any] | None:
        event: dict[str, Any] = json.loads(line)
        if "id" not in event:
            self._on_skip(event["notice"])
            return None
        # A broken stream is resumed by time, which repeats some events, so each source's last number is kept.
        # Usage samples are numbered separately from their source's other events.
        series = (event["source"], event["type"] == "job-usage-sampled")
        number = int(event["id"].rpartition("/")[2])
        if number <= self._last_numbers.get(series, 0):
            return None
        self._last_numbers[series] = number
        self._query["since"] = event["time"]
        return event


class LogReader(StreamReader[LogPiece]):
    def __init__(self, id: str, follow: bool, cursor: str | None, filters: Mapping[str, object]) -> None:
        super().__init__(follow)
        self._path = f"/jobs/{id}/logs"
        self._query = {**filters, "follow": follow, "cursor": cursor}

    def path(self) -> str:
        return with_query(self._path, **self._query, pieces=True)

    def read(self, line: bytes) -> LogPiece:
        piece = LogPiece.model_validate_json(line)
        self._query["cursor"] = piece.cursor
        return piece


def log_readers(
    id: JobOrId | Iterable[JobOrId],
    stderr: bool,
    follow: bool,
    cursor: str | None,
    *,
    tail: int | None,
    attempt: int | None,
    state: States | None,
) -> Iterator[LogReader]:
    """Each id has its own reader, because a broken stream can be resumed only if its id is known."""
    ids = dict.fromkeys(map(checked_id, job_ids(id)))
    stream = "stderr" if stderr else "stdout"
    filters = {"stream": stream, "tail": tail, "attempt": attempt, "state": _checked_states(state)}
    for one in ids:
        yield LogReader(one, follow, cursor, filters)
        cursor = None


class OutputAssembler:
    """Turns the pieces of jobs' output into the bytes that `stream_logs` yields."""

    def __init__(self, label: bool) -> None:
        self._label = label
        self._labeller = OutputLabeller()
        self._gaps: list[LogPiece] = []

    def add(self, piece: LogPiece) -> Iterator[bytes]:
        if piece.data:
            yield self._labeller.label(piece.job, piece.attempt, piece.data) if self._label else piece.data
        if piece.missing or piece.cause:
            self._gaps.append(piece)

    def finish(self) -> Iterator[bytes]:
        """Ends the last labelled line, and then raises OutputLost if some bytes were missing."""
        if newline := self._labeller.finish():
            yield newline
        if loss := OutputLost.among(self._gaps):
            raise loss


def _checked_states(given: str | Iterable[str] | None) -> list[str]:
    words = [given] if isinstance(given, str) else given or ()
    states = [state.strip().lower() for word in words for state in word.split(",")]
    for state in states:
        if state not in get_args(State):
            raise BadInput(f"{state!r} is not a state; use {', '.join(get_args(State))}")
    return states
