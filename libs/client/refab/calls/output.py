"""Adds the client's methods that read what jobs have written to stdout and stderr."""

from collections.abc import Iterable, Iterator

from refab.connection import Connection
from refab.operations.streams import OutputAssembler, log_readers
from refab.operations.streams import OutputLost as OutputLost
from refab.replies import LogPiece
from refab_common.job_options.value_types import JobOrId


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
        output = OutputAssembler(label)
        for piece in self.log_pieces(id, stderr, follow, tail=tail, attempt=attempt, state=state):
            yield from output.add(piece)
        yield from output.finish()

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
        for reader in log_readers(id, stderr, follow, cursor, tail=tail, attempt=attempt, state=state):
            yield from map(reader.read, self._resumable_lines(reader.path, reader.retry_timeout))
