"""Adds the client's methods that read what jobs have written to stdout and stderr."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import get_args

from refab.connection import CALL_RETRY_TIMEOUT, WATCH_RETRY_TIMEOUT, Connection, checked_id, with_query
from refab.replies import LogPiece
from refab_common.contracts.api.output_labels import OutputLabeller
from refab_common.contracts.jobs import State
from refab_common.errors import BadInput, RefabError
from refab_common.job_options.value_types import JobOrId, job_ids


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


class OutputCalls(Connection):
    """The part of `Client` that reads jobs' output.

    In each method, `id` is one id or a list of them, and `state` keeps only the jobs in that state or those states.
    """

    def logs(
        self,
        id: JobOrId | Iterable[JobOrId],
        stderr: bool = False,
        *,
        tail: int | None = None,
        attempt: int | None = None,
        state: str | Iterable[str] | None = None,
        label: bool = False,
    ) -> bytes:
        """Returns the output of all attempts in order, or of one. `tail` keeps only the last lines of each job.

        With `label`, each line begins with its job and attempt, as in `[42.7 attempt 1] `.
        """
        return b"".join(self.stream_logs(id, stderr, tail=tail, attempt=attempt, state=state, label=label))

    def stream_logs(
        self,
        id: JobOrId | Iterable[JobOrId],
        stderr: bool = False,
        follow: bool = False,
        *,
        tail: int | None = None,
        attempt: int | None = None,
        state: str | Iterable[str] | None = None,
        label: bool = False,
    ) -> Iterator[bytes]:
        """Yields the output, and with `follow` goes on until the job has ended or is held.

        If some bytes are missing, it raises OutputLost after it has yielded the rest.
        """
        labeller = OutputLabeller()
        gaps = []
        for piece in self.log_pieces(id, stderr, follow, tail=tail, attempt=attempt, state=state):
            if piece.data:
                yield labeller.label(piece.job, piece.attempt, piece.data) if label else piece.data
            if piece.missing or piece.cause:
                gaps.append(piece)
        if newline := labeller.finish():
            yield newline
        if loss := OutputLost.among(gaps):
            raise loss

    def log_pieces(
        self,
        id: JobOrId | Iterable[JobOrId],
        stderr: bool = False,
        follow: bool = False,
        cursor: str | None = None,
        *,
        tail: int | None = None,
        attempt: int | None = None,
        state: str | Iterable[str] | None = None,
    ) -> Iterator[LogPiece]:
        """Yields the output in pieces that name their job, attempt and file.

        Pass a piece's `cursor` to go on after it. Of several ids, the cursor applies to the first.
        """
        ids = dict.fromkeys(map(checked_id, job_ids(id)))
        filters = {"tail": tail, "attempt": attempt, "state": _checked_states(state)}
        # Each id has its own request, because a broken stream can be resumed only if its id is known.
        for one in ids:
            yield from self._pieces_of(one, "stderr" if stderr else "stdout", follow, cursor, filters)
            cursor = None

    def _pieces_of(
        self, id: str, stream: str, follow: bool, cursor: str | None, filters: Mapping[str, object]
    ) -> Iterator[LogPiece]:
        def path() -> str:
            return with_query(f"/jobs/{id}/logs", stream=stream, follow=follow, pieces=True, cursor=cursor, **filters)

        for line in self._resumable_lines(path, WATCH_RETRY_TIMEOUT if follow else CALL_RETRY_TIMEOUT):
            piece = LogPiece.model_validate_json(line)
            cursor = piece.cursor
            yield piece


def _checked_states(given: str | Iterable[str] | None) -> list[str]:
    words = [given] if isinstance(given, str) else given or ()
    states = [state.strip().lower() for word in words for state in word.split(",")]
    for state in states:
        if state not in get_args(State):
            raise BadInput(f"{state!r} is not a state; use {', '.join(get_args(State))}")
    return states
