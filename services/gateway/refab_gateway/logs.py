"""A job's output: its attempts in order, byte for byte, and for an array its jobs in order."""

import asyncio
import time
from collections.abc import AsyncIterator

from pydantic import Field

from refab.replies import LogPiece
from refab_common.contracts.base import Model
from refab_common.contracts.jobs import Attempt, Job, Stream, job_id, parse_job_id
from refab_common.contracts.requests import AwaitJobs, GetJob, ListJobs, OutputChunk, ReadOutput
from refab_common.errors import RefabError
from refab_gateway.backend import Backend
from refab_gateway.exchange import Write

POLL_SECONDS = 1.0
LATE_OUTPUT_SECONDS = 10.0


class LogQuery(Model):
    stream: Stream = "stdout"
    follow: bool = False
    pieces: bool = False
    """JSON Lines of LogPiece, which can be resumed and can say what is missing, in place of the bare bytes."""
    cursor: str | None = Field(default=None, pattern=r"^[0-9.]{1,29}:[1-9][0-9]{0,8}:[0-9]{1,18}$")
    """Job, attempt and offset."""


async def send_logs(backend: Backend, id: str, query: LogQuery, write: Write) -> None:
    sender = _Sender(backend, query, write)
    first, attempt, offset = (query.cursor or ":1:0").split(":")
    async for job in _jobs_from(backend, id, first, query.follow):
        await sender.send(job, *((int(attempt), int(offset)) if job.id == first else (1, 0)))


async def _jobs_from(backend: Backend, id: str, first: str, follow: bool) -> AsyncIterator[Job]:
    whole = await backend.ask(GetJob(job=id))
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

    async def send(self, job: Job, attempt: int, offset: int) -> None:
        self._job, self._attempt, self._offset = job.id, attempt, offset
        await self._send_ended(job)
        if self._query.follow and not _has_settled(job):
            job = await self._follow()
        if job.attempts and job.attempts[-1].number == self._attempt:
            await self._send_present()

    async def _follow(self) -> Job:
        settling = asyncio.create_task(self._until_settled())
        try:
            while True:
                # The attempt may not have begun: the monitor waits for its first bytes all the same.
                reading = asyncio.create_task(self._read(POLL_SECONDS))
                try:
                    await asyncio.wait([reading, settling], return_when=asyncio.FIRST_COMPLETED)
                    if reading.done():
                        await self._emit(reading.result())
                finally:
                    reading.cancel()
                await self._send_ended(job := await self._backend.ask(GetJob(job=self._job)))
                if _has_settled(job):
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
            if attempt.number > self._attempt:
                self._attempt, self._offset = attempt.number, 0
            if attempt.number == self._attempt and attempt.outcome:
                await self._send_whole(attempt)
                self._attempt, self._offset = attempt.number + 1, 0

    async def _send_whole(self, attempt: Attempt) -> None:
        length = attempt.stdout_bytes if self._query.stream == "stdout" else attempt.stderr_bytes
        if length is None:
            await self._send_present()
            return
        heard = time.monotonic()
        while self._offset < length:
            await self._emit(chunk := await self._read(min(POLL_SECONDS, self._late_seconds)))
            if chunk.data:
                heard = time.monotonic()
            elif time.monotonic() - heard >= self._late_seconds:
                self._late_seconds = 0  # The rest of an array has had as long to arrive.
                await self._report_missing(length - self._offset)
                return
            elif chunk.length > self._offset:  # The monitor had these bytes once, so it did not wait for them.
                self._late_seconds = 0

    async def _send_present(self) -> None:
        """Up to the length at the start, since a running job can write for ever."""
        end = (chunk := await self._read(0)).length
        await self._emit(chunk)
        while chunk.data and self._offset < end:
            await self._emit(chunk := await self._read(0))
        if self._offset < end:
            await self._report_missing(end - self._offset)

    async def _read(self, patience: float) -> OutputChunk:
        return await self._backend.ask(
            ReadOutput(
                job=self._job, attempt=self._attempt, stream=self._query.stream, offset=self._offset, patience=patience
            )
        )

    async def _emit(self, chunk: OutputChunk) -> None:
        self._offset += len(chunk.data)
        if not self._query.pieces:
            await self._write(chunk.data)
        elif chunk.data:
            cursor = f"{self._job}:{self._attempt}:{self._offset}"
            await self._write_piece(
                LogPiece(job=self._job, attempt=self._attempt, data=chunk.data, path=chunk.path, cursor=cursor)
            )
        else:
            await self._write(b"\n")

    async def _report_missing(self, count: int) -> None:
        if not self._query.pieces:
            raise RefabError(f"the last {count} bytes of job {self._job}, attempt {self._attempt} are missing")
        cursor = f"{self._job}:{self._attempt + 1}:0"
        await self._write_piece(LogPiece(job=self._job, attempt=self._attempt, missing=count, cursor=cursor))

    async def _write_piece(self, piece: LogPiece) -> None:
        await self._write(piece.model_dump_json().encode() + b"\n")


def _has_settled(job: Job) -> bool:
    return job.state not in ("pending", "running")
