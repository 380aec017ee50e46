"""A job's output: its attempts in order, byte for byte, and for an array its jobs in order."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from pydantic import Field
from pydantic_core import to_json

from refab_common.contracts.api.replies import LogPiece
from refab_common.contracts.base import Model
from refab_common.contracts.jobs import Attempt, Job, Stream, job_id, parse_job_id
from refab_common.contracts.requests.monitor import MOST_OUTPUT_BYTES, OutputChunk, ReadOutput
from refab_common.contracts.requests.scheduler import AwaitJobs, GetJob, ListJobs
from refab_common.errors import NotFound, RefabError
from refab_common.units import KIB
from refab_gateway.auth.callers import Caller
from refab_gateway.backend import Backend
from refab_gateway.http.io import Write
from refab_gateway.queries.jobs import get_job, is_workflow_or_node, submissions_of

POLL_SECONDS = 1.0
LATE_OUTPUT_SECONDS = 10.0
TAIL_WINDOW, READ_AHEAD = 256 * KIB, 3
EXPIRED = "expired with the job's record"


class LogQuery(Model):
    stream: Stream = "stdout"
    follow: bool = False
    attempt: int | None = Field(default=None, ge=1, lt=10**9)
    tail: int | None = Field(default=None, ge=0)
    """Begin so many lines before the end of each job's output."""
    pieces: bool = False
    """JSON Lines of LogPiece, which can be resumed and can say what is missing, in place of the bare bytes."""
    cursor: str | None = Field(default=None, pattern=r"^[0-9.]{1,29}:[1-9][0-9]{0,8}:[0-9]{1,18}$")
    """Job, attempt and offset."""


async def send_logs(backend: Backend, caller: Caller, id: str, query: LogQuery, write: Write) -> None:
    def check_attempt(job: Job) -> None:
        if job.id == id and len(job.attempts) < (query.attempt or 0):
            raise NotFound(f"job {id} has no attempt {query.attempt}; it has had {len(job.attempts)}")

    sender = _Sender(backend, query, write)
    first, attempt, offset = (query.cursor or ":1:0").split(":")
    keeping = asyncio.create_task(sender.keep_output())
    try:
        async for job in _jobs_from(backend, id, first, query.follow):
            if isinstance(job, str):
                await sender.report_expired(job)
                continue
            caller.check_may_read(job)  # The jobs of a workflow can be in several namespaces.
            if not (query.follow and job.state in ("pending", "running")):  # Before the reply begins, if it can be.
                check_attempt(job)
            check_attempt(await sender.send(job, (int(attempt), int(offset)) if job.id == first else None))
    finally:
        keeping.cancel()


async def _jobs_from(backend: Backend, id: str, first: str, follow: bool) -> AsyncIterator[Job | str]:
    """A bare id is that of a workflow's job whose record has expired."""
    whole = await get_job(backend, id)
    if is_workflow_or_node(whole):
        async for member in submissions_of(backend, id, first, follow):
            try:
                async for one in _jobs_from(backend, member, first * (first.partition(".")[0] == member), follow):
                    yield one
            except NotFound:
                yield member
        return
    if whole.counts is None:
        yield whole
        return
    after = None
    if first:
        after = job_id(parse_job_id(id)[0], parse_job_id(first)[1] or 0)
        yield await backend.ask(GetJob(job=after))
    while True:
        page = await backend.ask(ListJobs(job=id, after=after, limit=100, tried=not follow))
        for job in page.jobs:
            yield job
        if (after := page.next) is None:
            return


class _Sender:
    def __init__(self, backend: Backend, query: LogQuery, write: Write) -> None:
        self._backend, self._query, self._write = backend, query, write
        self._late_seconds = LATE_OUTPUT_SECONDS
        self._job, self._attempt, self._offset = "", 1, 0

    async def send(self, job: Job, place: tuple[int, int] | None) -> Job:
        """From an attempt and offset, or from where the query begins. Gives the job as it was last seen."""
        replaced = job.attempts[:-1] if job.spec.retry_output == "replace" else ()
        self._job, (self._attempt, self._offset) = job.id, place or (self._query.attempt or len(replaced) + 1, 0)
        if self._query.tail is not None and not place:
            await self._seek_tail(job, self._query.tail)
        await self._send_ended(job)
        if self._query.follow and not self._is_over(job):
            job = await self._follow()
        if job.attempts and job.attempts[-1].number == self._attempt and self._is_wanted(self._attempt):
            await self._send_present()
        return job

    async def keep_output(self) -> None:
        """The monitor discards nothing that is being read, and a slow client can hold up the real reads for ever."""
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if self._job:
                with suppress(RefabError):
                    await self._read(0, 0)

    async def report_expired(self, job: str) -> None:
        if not self._query.pieces:
            raise RefabError(f"the output of job {job} has {EXPIRED}; ask with pieces=true for the rest")
        self._job, self._attempt, self._offset = job, 1, 0
        await self._write_piece(cause=EXPIRED)

    def _is_wanted(self, attempt: int) -> bool:
        return self._query.attempt in (None, attempt)

    def _is_over(self, job: Job) -> bool:
        return job.state not in ("pending", "running") or not self._is_wanted(self._attempt)

    def _length(self, attempt: Attempt) -> int | None:
        return attempt.stdout_bytes if self._query.stream == "stdout" else attempt.stderr_bytes

    async def _seek_tail(self, job: Job, lines: int) -> None:
        """Backwards through the attempts, and no further than into a gap."""
        is_at_end = True
        for attempt in reversed([one for one in job.attempts[self._attempt - 1 :] if self._is_wanted(one.number)]):
            self._attempt = attempt.number
            self._offset = await self._await_length(self._length(attempt) or 0)
            while self._offset and lines:
                end, window = self._offset, b""
                self._offset = start = max(0, end - TAIL_WINDOW)
                gap_start = None
                while self._offset < end:
                    chunk = await self._read(0, end - self._offset)
                    if chunk.data:
                        window, self._offset = window + chunk.data, self._offset + len(chunk.data)
                    else:
                        gap_start = chunk.gap.start if chunk.gap else self._offset
                        window, start = b"", chunk.gap.end if chunk.gap else end
                        self._offset = start
                # The newline that ends the last line begins no other.
                window, is_at_end = window.removesuffix(b"\n") if is_at_end else window, False
                before, *found = window.rsplit(b"\n", min(lines, TAIL_WINDOW))
                lines -= len(found)
                self._offset = start + len(before) + 1 if not lines else start if gap_start is None else gap_start
                lines *= gap_start is None
            if not lines:
                break
        if self._query.pieces:  # So that a follower who is cut off goes on from here.
            await self._write_piece()

    async def _await_length(self, length: int) -> int:
        """How far the monitor has the stream, once it has that much or no more comes."""
        self._offset, heard = (await self._read(0, 0)).length, time.monotonic()
        while self._offset < length and time.monotonic() - heard < self._late_seconds:
            if (there := (await self._read(POLL_SECONDS, 0)).length) > self._offset:
                self._offset, heard = there, time.monotonic()
        if self._offset < length:
            self._late_seconds = 0
        return self._offset

    async def _follow(self) -> Job:
        settling = asyncio.create_task(self._until_settled())
        try:
            while True:
                # The attempt may not have begun: the monitor waits for its first bytes all the same.
                reading = asyncio.create_task(self._read(POLL_SECONDS))
                try:
                    await asyncio.wait([reading, settling], return_when=asyncio.FIRST_COMPLETED)
                    if reading.done():
                        await self._emit(chunk := reading.result())
                        await self._send_up_to(chunk.length)
                finally:
                    reading.cancel()
                await self._send_ended(job := await self._backend.ask(GetJob(job=self._job)))
                if self._is_over(job):
                    return job
                if settling.done():
                    settling.result()
                    settling = asyncio.create_task(self._until_settled())
        finally:
            if not settling.cancel():
                settling.exception()

    async def _until_settled(self) -> None:
        while not (await self._backend.ask(AwaitJobs(jobs=(self._job,), patience=2))).settled:
            pass

    async def _send_ended(self, job: Job) -> None:
        for attempt in job.attempts:
            if attempt.number == self._attempt and attempt.outcome and self._is_wanted(attempt.number):
                await self._send_whole(attempt)
                self._attempt, self._offset = attempt.number + 1, 0

    async def _send_whole(self, attempt: Attempt) -> None:
        if (length := self._length(attempt)) is None:
            await self._send_present()
            return
        heard = time.monotonic()
        while self._offset < length:
            await self._emit(chunk := await self._read(min(POLL_SECONDS, self._late_seconds)))
            await self._send_up_to(chunk.length)
            if chunk.data or chunk.gap:
                heard = time.monotonic()
            elif time.monotonic() - heard >= self._late_seconds:
                self._late_seconds = 0  # The rest of an array has had as long to arrive.
                await self._report_missing(length, None)

    async def _send_present(self) -> None:
        """Up to the length at the start, since a running job can write for ever."""
        await self._emit(chunk := await self._read(0))
        await self._send_up_to(chunk.length)

    async def _send_up_to(self, end: int) -> None:
        """The monitor has come so far. The next chunks are asked for while one is passed on."""
        ahead: dict[int, asyncio.Task[OutputChunk]] = {}
        try:
            while self._offset < end:
                if self._offset not in ahead:  # The chunk before was cut short by a gap.
                    _abandon(ahead)
                for offset in range(self._offset, end, MOST_OUTPUT_BYTES)[:READ_AHEAD]:
                    if offset not in ahead:
                        ahead[offset] = asyncio.create_task(self._read(0, offset=offset))
                await self._emit(chunk := await ahead.pop(self._offset))
                if not (chunk.data or chunk.gap):
                    await self._report_missing(end, "gone from the monitor's disk")
        finally:
            _abandon(ahead)

    async def _read(self, patience: float, size: int = MOST_OUTPUT_BYTES, offset: int | None = None) -> OutputChunk:
        place = {"job": self._job, "attempt": self._attempt, "offset": self._offset if offset is None else offset}
        fields = place | {"stream": self._query.stream, "patience": patience, "size": size}
        return await self._backend.ask(ReadOutput.model_validate(fields))

    async def _emit(self, chunk: OutputChunk) -> None:
        self._offset += len(chunk.data)
        if chunk.gap:
            await self._report_missing(chunk.gap.end, chunk.gap.cause)
        elif not self._query.pieces:
            await self._write(chunk.data)
        elif chunk.data:
            await self._write_piece(data=chunk.data, path=chunk.path)
        else:
            await self._write(b"\n")

    async def _report_missing(self, end: int, cause: str | None) -> None:
        count, self._offset = end - self._offset, end
        if not self._query.pieces:
            what = f"{count} bytes of job {self._job}, attempt {self._attempt} are missing"
            raise RefabError(f"{what}: {cause or 'not here yet'}; ask with pieces=true for the rest")
        await self._write_piece(missing=count, cause=cause)

    async def _write_piece(self, **fields: Any) -> None:
        cursor = f"{self._job}:{self._attempt}:{self._offset}"
        piece = LogPiece(job=self._job, attempt=self._attempt, cursor=cursor, **fields)
        await self._write(to_json(piece) + b"\n")


def _abandon(reads: dict[int, asyncio.Task[OutputChunk]]) -> None:
    while reads:
        if not (read := reads.popitem()[1]).cancel():
            read.exception()
