"""Moves the files of Python calls between the file store and this node. It treats them only as bytes.

A call is not a staged job, so that the scheduler can prefetch many short calls and their files can be shared.
"""

import asyncio
import hashlib
import logging
import os
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from contextlib import AsyncExitStack
from io import BytesIO
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from refab_common.contracts.events import Batch
from refab_common.contracts.files import Entry
from refab_common.contracts.jobs import Outcome, Run, parse_job_id
from refab_common.contracts.jobs.python_call import LARGEST_RESULT, MOST_FILES_OF_A_CALL, CallFile, ResultLocation
from refab_common.errors import BadInput, RefabError, StorageLimitReached
from refab_common.units import KIB, MIB, format_size
from refab_worker.domain.notices import Exit, LauncherReported
from refab_worker.file_transfer import FileTransfer

RESULTS_FOLDER = "call-results"
LARGEST_RESULT_IN_JOURNAL = KIB
LARGEST_COMBINED_RESULT = 256 * KIB
COMBINED_FILE_BYTES = 4 * MIB
"""Small results are stored together in files of about this size, because each stored file costs a sync to disk."""

StartTask = Callable[[Coroutine[Any, Any, Any]], object]
Results = dict[int, bytes | None]
"""Results of calls by ticket, with None for one that is in a file of its own."""

log = logging.getLogger(__name__)


class FetchedCalls(NamedTuple):
    """Calls that need the same files, and those files' paths on this node by name."""

    runs: tuple[Run, ...]
    files: dict[str, str]
    problem: str | None = None


class Upload(NamedTuple):
    """A result that is on its way to the file store. `task` returns the digest of the file that holds it."""

    task: asyncio.Task[str]
    offset: int
    size: int


class CallInputs:
    """The files of one runner's calls. It fetches them, and keeps them in the node's cache until the calls end."""

    def __init__(self, transfer: FileTransfer, start_task: StartTask) -> None:
        self._transfer = transfer
        self._start_task = start_task
        self._listing: tuple[str, list[tuple[CallFile, Entry]]] = ("", [])
        """The digest and the entries of the listing that was read last."""
        self._borrowed: list[tuple[set[int], AsyncExitStack]] = []
        """For each batch, the tickets that have not ended, and what returns its files to the cache."""

    async def fetch(self, batch: Batch) -> list[FetchedCalls]:
        assert batch.program.call
        borrowed = AsyncExitStack()
        try:
            if self._listing[0] != (digest := batch.program.call.files):
                entries = await self._transfer.entries(digest)
                self._listing = (digest, [(CallFile.parse(entry.path), entry) for entry in entries])
            fetched = []
            for needed, runs in groupby(batch.runs, self._files_of):
                paths = {
                    name: str(await borrowed.enter_async_context(self._transfer.borrow(entry.digest or "", entry.size)))
                    for name, entry in needed.items()
                }
                fetched.append(FetchedCalls(tuple(runs), paths))
            return fetched
        except (RefabError, ValueError) as error:
            return [FetchedCalls(batch.runs, {}, f"its function and arguments cannot be fetched: {error!s:.300}")]
        finally:
            self._borrowed.append(({run.ticket for run in batch.runs}, borrowed))

    def _files_of(self, run: Run) -> dict[str, Entry]:
        index = parse_job_id(run.job)[1] or 0
        needed = {file.name: entry for file, entry in self._listing[1] if file.first <= index <= file.last}
        if (
            "setup" not in needed
            or len(needed) > MOST_FILES_OF_A_CALL
            or not all(one.digest for one in needed.values())
        ):
            raise BadInput(f"the listing does not describe a call with the index {index}")
        return needed

    def release(self, ended_tickets: Iterable[int] | None = None) -> None:
        """Without tickets, it releases the files of every call."""
        if not self._borrowed:
            return
        ended = None if ended_tickets is None else set(ended_tickets)
        for tickets, borrowed in self._borrowed:
            tickets -= tickets if ended is None else ended
            if not tickets:
                self._start_task(borrowed.aclose())
        self._borrowed = [one for one in self._borrowed if one[0]]


class CombinedUploads:
    """The uploads of small results. Those that runners report in one turn of the event loop are stored in one file.

    Their reports then also share a commit in each service. Only the jobs of one shape share a file, since those have
    one owner and one namespace.
    """

    def __init__(self, transfer: FileTransfer) -> None:
        self._transfer = transfer
        self._unsent: dict[str, tuple[bytearray, asyncio.Task[str]]] = {}
        """By shape, a file's content so far, and the task that uploads it in the event loop's next turn."""

    def add(self, shape: str, job: str, content: bytes) -> Upload:
        if shape not in self._unsent or len(self._unsent[shape][0]) >= COMBINED_FILE_BYTES:
            # With a random start, the file is always new to the store, and so is kept for the full retention.
            combined = bytearray(os.urandom(16))
            self._unsent[shape] = (combined, asyncio.create_task(self._upload(shape, job, combined)))
        combined, upload = self._unsent[shape]
        offset = len(combined)
        combined += content
        return Upload(upload, offset, len(content))

    async def _upload(self, shape: str, job: str, combined: bytearray) -> str:
        self._unsent.pop(shape, None)
        digest = hashlib.sha256(combined).hexdigest()
        await self._transfer.store_file(job, digest, BytesIO(combined))
        return digest


class CallResults:
    """The queue of one runner's reports. Each goes on to the core once the results of its calls are in the file store.

    So no job ends before its result is durable. The results stay in the runner's journal or folder until the core
    forgets the runner, which lets a restarted worker store them again.
    """

    def __init__(
        self,
        folder: Path,
        transfer: FileTransfer,
        uploads: CombinedUploads,
        start_task: StartTask,
        report: Callable[[LauncherReported], None],
    ) -> None:
        self.folder = folder
        self.shape = str(folder)
        """The shape of the runner's jobs. Until that is known, the folder stands in for it, so no file is shared."""
        self._transfer = transfer
        self._uploads = uploads
        self._start_task = start_task
        self._report = report
        self._waiting: deque[tuple[LauncherReported, Results]] = deque()
        self._large_upload_lock = asyncio.Lock()
        self._job = ""
        """The first job with a result. A runner's jobs share their owner and namespace, so it stands for them all."""

    def report(self, report: LauncherReported, results: Results | None = None, job: str = "") -> None:
        self._job = self._job or job
        if not (self._waiting or results):
            self._report(report)
            return
        self._waiting.append((report, results or {}))
        if len(self._waiting) == 1:
            self._start_task(self._store_and_report())

    async def _store_and_report(self) -> None:
        while self._waiting:
            # The reports that have arrived during one upload share the next.
            together = list(self._waiting)
            locations, errors = await self._store(dict(one for _, results in together for one in results.items()))
            for report, tickets in together:
                exits = tuple(_with_error(one, errors.get(one.ticket)) for one in report.exited)
                results = {ticket: locations[ticket] for ticket in tickets if ticket in locations}
                self._waiting.popleft()
                self._report(report.model_copy(update={"exited": exits, "call_results": results}))

    async def _store(self, results: Results) -> tuple[dict[int, str], dict[int, Exception]]:
        """Returns the location of each result that was stored, and for each other one why it was not, by ticket."""
        uploads: dict[int, Upload] = {}
        locations: dict[int, str] = {}
        errors: dict[int, Exception] = {}
        for ticket, content in results.items():
            try:
                uploads[ticket] = self._begin_upload(ticket, content)
            except (RefabError, OSError) as error:
                errors[ticket] = error
        for ticket, (task, offset, size) in uploads.items():
            try:
                locations[ticket] = str(ResultLocation(await task, offset, size))
            except (RefabError, OSError) as error:
                errors[ticket] = error
        if errors:
            log.warning("the results of %d calls were not stored: %s", len(errors), next(iter(errors.values())))
        return locations, errors

    def _begin_upload(self, ticket: int, content: bytes | None) -> Upload:
        if content is None:
            path = self.folder / str(ticket)
            size = path.stat().st_size
            if size > LARGEST_RESULT:
                raise BadInput(f"it has {format_size(size)}, and the limit is {format_size(LARGEST_RESULT)}")
            if size > LARGEST_COMBINED_RESULT:
                return Upload(asyncio.create_task(self._store_large_result(path)), 0, size)
            with path.open("rb", buffering=0) as file:
                content = file.read(size)
        return self._uploads.add(self.shape, self._job, content)

    async def _store_large_result(self, path: Path) -> str:
        async with self._large_upload_lock:
            with path.open("rb") as file:
                digest = (await asyncio.to_thread(hashlib.file_digest, file, "sha256")).hexdigest()
                await self._transfer.store_file(self._job, digest, file)
        return digest


def _with_error(exit: Exit, error: Exception | None) -> Exit:
    if not error:
        return exit
    outcome: Outcome = "storage-limit" if isinstance(error, StorageLimitReached) else "cannot-write"
    return exit._replace(outcome=outcome, detail=f"its result could not be stored ({error!s:.400})")
