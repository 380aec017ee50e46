"""Answers the gateway's requests to read from and type into the terminals of interactive jobs."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from refab_common.contracts.requests.worker import ReadTerminal, TerminalChunk, WriteTerminal
from refab_common.errors import BadInput, Unreachable
from refab_common.units import KIB
from refab_worker.domain.allocations import WorkerAllocation
from refab_worker.execution.launcher_pool import LauncherPool
from refab_worker.output.spool import Spool

CHUNK_BYTES = 256 * KIB
TYPING_TIMEOUT = 2.0
MAX_ROWS_OR_COLUMNS = 10_000

Until = Callable[[Callable[[], object], float], Awaitable[object]]
"""Waits until a condition holds, for at most some seconds."""


@dataclass
class Terminals:
    """The access to interactive jobs' terminals. Output comes from the spool, and keys go to the launcher.

    A *runner* is the launcher that serves one allocation, and its `journal` knows which job is running.
    """

    allocations: Mapping[str, WorkerAllocation]
    launchers: LauncherPool
    spool: Spool
    until: Until

    def _attempt(self, job: str) -> int | None:
        """The number of the job's attempt on this node, or None if it has none here any more."""
        assigned = (one for record in self.allocations.values() for one in record.jobs.values())
        return next((one.attempt for one in assigned if one.job == job), None)

    async def read(self, query: ReadTerminal) -> TerminalChunk:
        attempt = self._attempt(query.job)
        if attempt is None:
            return TerminalChunk(data=b"", offset=query.offset, ended=True)

        def output(max_bytes: int) -> tuple[int, bytes]:
            return self.spool.stdout(query.job, attempt, query.offset, max_bytes)

        await self.until(lambda: output(1) != (query.offset, b"") or self._attempt(query.job) is None, query.patience)
        offset, data = output(CHUNK_BYTES)
        return TerminalChunk(data=data, offset=offset, ended=self._attempt(query.job) is None)

    async def write(self, query: WriteTerminal) -> None:
        """Keys for a job that has ended are dropped, since the user cannot have known that it had ended."""
        if query.size and not all(1 <= side <= MAX_ROWS_OR_COLUMNS for side in query.size):
            raise BadInput(f"a terminal has 1 to {MAX_ROWS_OR_COLUMNS} rows and columns, not {query.size}")

        def need_not_wait() -> bool:
            runner = self.launchers.runner_of(query.job)
            return not (query.data and runner.terminal_is_full) if runner else self._attempt(query.job) is None

        await self.until(need_not_wait, TYPING_TIMEOUT)
        if not need_not_wait():
            raise Unreachable(f"job {query.job} is not reading its terminal; send the keys again")
        if (runner := self.launchers.runner_of(query.job)) and (job := runner.journal.current):
            runner.connection.order("type", job.ticket, query.offset, query.data.hex(), query.size)
