"""Answers for jobs on a terminal. The launcher holds the terminal, and the spool what it has shown."""

from collections.abc import Awaitable, Callable

from refab_common.contracts.requests.worker import ReadTerminal, TerminalChunk, WriteTerminal
from refab_common.errors import BadInput, Unreachable
from refab_common.units import KIB
from refab_worker.domain.core import WorkerCore
from refab_worker.execution.launcher_pool import LauncherPool
from refab_worker.output.spool import Spool

CHUNK_BYTES = 256 * KIB
TYPING_PATIENCE = 2.0
LARGEST_SIDE = 10_000

Until = Callable[[Callable[[], object], float], Awaitable[None]]


class Terminals:
    def __init__(self, core: WorkerCore, shifts: LauncherPool, spool: Spool, until: Until) -> None:
        self._core, self._shifts, self._spool, self._until = core, shifts, spool, until

    def _attempt(self, job: str) -> int | None:
        handed = (handed for shift in self._core.allocations.values() for handed in shift.jobs.values())
        return next((one.attempt for one in handed if one.job == job), None)

    async def read(self, query: ReadTerminal) -> TerminalChunk:
        attempt = self._attempt(query.job)

        def shown(most: int) -> tuple[int, bytes]:
            return (
                (query.offset, b"") if attempt is None else self._spool.stdout(query.job, attempt, query.offset, most)
            )

        await self._until(lambda: shown(1) != (query.offset, b"") or self._attempt(query.job) is None, query.patience)
        offset, data = shown(CHUNK_BYTES)
        return TerminalChunk(data=data, offset=offset, ended=self._attempt(query.job) is None)

    async def write(self, query: WriteTerminal) -> None:
        """Keys for a job that has ended are dropped, since nobody can help typing them."""
        if query.size and not all(1 <= side <= LARGEST_SIDE for side in query.size):
            raise BadInput(f"a terminal has 1 to {LARGEST_SIDE} rows and columns, not {query.size}")

        def need_not_wait() -> bool:
            shift = self._shifts.running(query.job)
            return not (query.data and shift.clogged) if shift else self._attempt(query.job) is None

        await self._until(need_not_wait, TYPING_PATIENCE)
        if not need_not_wait():
            raise Unreachable(f"job {query.job} is not reading its terminal; send the keys again")
        if (shift := self._shifts.running(query.job)) and (job := shift.journal.current):
            shift.link.order("type", job.ticket, query.offset, query.data.hex(), query.size)
