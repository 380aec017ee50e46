"""Defines `AsyncClient`, which performs the same operations as `Client` on an asyncio event loop."""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import aclosing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

from refab.connection import WATCH_RETRY_TIMEOUT, BaseConnection, Operation, Result
from refab.operations import jobs as job_operations
from refab.operations import submitting
from refab.operations.jobs import Moment, States, checked_ids, deadline_after, filter_fields, seconds_until
from refab.operations.streams import EventReader, Item, OutputAssembler, StreamReader, log_readers
from refab.signature import with_job_keywords
from refab.transport import Authority, Retries
from refab_common.contracts.jobs import Job
from refab_common.contracts.requests.scheduler import Changed, Explanation, Progress, Submitted
from refab_common.errors import BadInput, RefabError, Unreachable
from refab_common.job_options.value_types import JobOrId, Word

if TYPE_CHECKING:
    from refab.aio.transport import AsyncTransport
    from refab.job_keywords import JobKeywords

POLLS_PER_SECOND = 100
"""About how many requests a second the waits beyond `max_wait_connections` send in all."""
MOST_CONCURRENT_CALLS = 64
"""How many calls of `logs` may be under way together, and how many submissions."""

log = logging.getLogger("refab.client")  # One logger serves both clients.


class AsyncClient(BaseConnection["AsyncTransport"]):
    """A connection to one Refab cluster, for the tasks of one event loop. Use it with `async with`.

    Each method takes the same arguments as the method of `Client` with its name, and returns and raises the same.
    Cancelling a call closes its request and leaves the client usable. Only a cancelled `run` also cancels the job.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        ca: str | os.PathLike[str] | None = None,
        *,
        max_wait_connections: int = 500,
    ) -> None:
        """Finds the cluster as `Client` does.

        Up to `max_wait_connections` calls of `wait` each keep a connection open, and any others poll. The default is
        about half of the 1,024 files that a process may usually open.
        """
        if max_wait_connections < 1:
            raise BadInput("max_wait_connections must be at least 1")
        super().__init__(url, token, ca)
        self._wait_connections = asyncio.Semaphore(max_wait_connections)
        self._waits_without_connection = 0
        self._submissions = asyncio.Semaphore(MOST_CONCURRENT_CALLS)
        self._log_reads = asyncio.Semaphore(MOST_CONCURRENT_CALLS)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Closes all connections. Calls that are under way, and all later ones, raise RefabError."""
        await self._transport.close()

    @with_job_keywords
    async def submit(
        self,
        command: str | Iterable[Word],
        *,
        image: Word | None = None,
        namespace: str | None = None,
        env: Mapping[str, str] | None = None,
        export: str = "all",
        key: str | None = None,
        **options: "Unpack[JobKeywords]",
    ) -> Submitted:
        """Submits a job or an array.

        If the call is cancelled, the cluster may have accepted the job already. Repeating the call with the same `key`
        then gives that job, and not a second one.
        """
        async with self._submissions:
            body, image_file = await self._prepare("submit", command, options, image, namespace, env, export, key)
            return await self._perform(submitting.submit(body, image_file))

    @with_job_keywords
    async def run(
        self,
        command: str | Iterable[Word],
        *,
        timeout: str | float | None = None,
        image: Word | None = None,
        namespace: str | None = None,
        env: Mapping[str, str] | None = None,
        export: str = "all",
        key: str | None = None,
        **options: "Unpack[JobKeywords]",
    ) -> Job:
        """Submits a job or an array, and returns it when it has ended or is held, or at the `timeout`.

        Cancelling the call cancels the job.
        """
        deadline = deadline_after(timeout)
        body = None
        id = None
        try:
            async with self._submissions:
                body, image_file = await self._prepare("run", command, options, image, namespace, env, export, key)
                submitted = await self._perform(submitting.submit(body, image_file))
            id = submitted.id
            for warning in submitted.warnings:
                log.warning("job %s: %s", id, warning)
            await self.wait(id, timeout=seconds_until(deadline))
            return await self.job(id)
        except asyncio.CancelledError:
            if body:
                with suppress(RefabError):  # The job may have ended meanwhile.
                    await self.cancel(id or await self._perform(submitting.find_submitted(body)))
            raise

    async def wait(
        self, *ids: JobOrId | Iterable[JobOrId], timeout: str | float | None = None, until_change: bool = False
    ) -> Progress:
        """Returns when every job has ended or is held, or at the timeout with `settled` false."""
        deadline = deadline_after(timeout)
        jobs = checked_ids(ids)
        while not await self._take_wait_connection(deadline):
            retry_timeout = min(seconds_until(deadline), WATCH_RETRY_TIMEOUT)
            progress = await self._perform(job_operations.get_progress(jobs, 0, retry_timeout))
            if progress.settled or until_change or not seconds_until(deadline):
                return progress
        try:
            return await self._perform(job_operations.wait(jobs, deadline, until_change))
        finally:
            self._wait_connections.release()

    async def job(self, id: JobOrId, *, all_attempts: bool = True) -> Job:
        return await self._perform(job_operations.get_job(id, all_attempts))

    async def jobs(
        self,
        id: JobOrId | None = None,
        *,
        state: States | None = None,
        user: str | None = None,
        namespace: str | None = None,
        name: str | None = None,
        since: Moment | None = None,
        active_since: Moment | None = None,
        fold: bool = False,
        all_attempts: bool = True,
    ) -> list[Job]:
        """Returns the jobs that match, in the order of their ids. With `fold`, an array is one entry."""
        operation = job_operations.list_jobs(
            id,
            state=state,
            user=user,
            namespace=namespace,
            name=name,
            since=since,
            active_since=active_since,
            fold=fold,
            all_attempts=all_attempts,
        )
        return await self._perform(operation)

    async def why(self, id: JobOrId, *, failures: bool = True) -> Explanation:
        """Says why a job waits, is held or has failed, and what would change that."""
        return await self._perform(job_operations.explain(id, failures))

    async def cancel(
        self,
        id: JobOrId | None = None,
        *,
        name: str | None = None,
        user: str | None = None,
        namespace: str | None = None,
        state: States | None = None,
    ) -> Changed:
        """Cancels the jobs that have this id, that match the filter, or both."""
        filters = filter_fields(name, user, namespace, state)
        return await self._perform(job_operations.change_jobs(Changed, "cancel", id, filters))

    async def logs(
        self,
        id: JobOrId | Iterable[JobOrId],
        stderr: bool = False,
        *,
        tail: int | None = None,
        attempt: int | None = None,
        state: str | Iterable[str] | None = None,
        label: bool = False,
    ) -> bytes:
        """Returns the output of all attempts in order, or of one. `tail` keeps only the last lines of each job."""
        async with self._log_reads:
            chunks = self.stream_logs(id, stderr, tail=tail, attempt=attempt, state=state, label=label)
            return b"".join([chunk async for chunk in chunks])

    async def stream_logs(
        self,
        id: JobOrId | Iterable[JobOrId],
        stderr: bool = False,
        follow: bool = False,
        *,
        tail: int | None = None,
        attempt: int | None = None,
        state: str | Iterable[str] | None = None,
        label: bool = False,
    ) -> AsyncGenerator[bytes, None]:
        """Yields the output, and with `follow` goes on until the job has ended or is held."""
        output = OutputAssembler(label)
        for reader in log_readers(id, stderr, follow, None, tail=tail, attempt=attempt, state=state):
            async with aclosing(self._read_stream(reader)) as pieces:
                async for piece in pieces:
                    for chunk in output.add(piece):
                        yield chunk
        for chunk in output.finish():
            yield chunk

    def events(
        self,
        *,
        job: JobOrId | None = None,
        node: str | None = None,
        device: str | None = None,
        types: Iterable[str] = (),
        since: Moment | None = None,
        until: Moment | None = None,
        follow: bool = False,
        on_skip: Callable[[str], None] = log.warning,
    ) -> AsyncGenerator[dict[str, Any], None]:
        """Yields the stored events in order as CloudEvents, and with `follow` all later ones."""
        reader = EventReader(
            job=job, node=node, device=device, types=types, since=since, until=until, follow=follow, on_skip=on_skip
        )
        return self._read_stream(reader)

    def _new_transport(self, url: str, advice: str, is_running: bool, authority: Authority) -> "AsyncTransport":
        from refab.aio.transport import AsyncTransport  # aiohttp is slow to import, and `help(refab)` needs none of it.

        return AsyncTransport(url, self.token, advice, is_running, authority)

    async def _prepare(
        self,
        method: str,
        command: str | Iterable[Word],
        options: Mapping[str, Any],
        image: Word | None,
        namespace: str | None,
        env: Mapping[str, str] | None,
        export: str,
        key: str | None,
    ) -> tuple[dict[str, Any], Path | None]:
        """Stores the job's inputs, and returns the body of its submission and its image's file."""
        (spec,) = await self._perform(submitting.make_specs(f"AsyncClient.{method}", [command], options))
        spec = await self._perform(submitting.store_inputs(spec, namespace))
        return submitting.make_submission(spec, image, namespace, env, export, key)

    async def _take_wait_connection(self, deadline: float) -> bool:
        """Returns False if none of the `max_wait_connections` becomes free before it is time for this wait to poll."""
        self._waits_without_connection += 1
        pause = max(1, self._waits_without_connection / POLLS_PER_SECOND)
        try:
            async with asyncio.timeout(min(pause, seconds_until(deadline))):
                return await self._wait_connections.acquire()
        except TimeoutError:
            return False
        finally:
            self._waits_without_connection -= 1

    async def _perform(self, operation: Operation[Result]) -> Result:
        """Sends the operation's requests one after another, and returns its result."""
        try:
            request = next(operation)
            while True:
                try:
                    answer = await self._transport.call(request)
                except RefabError as error:
                    request = operation.throw(error)
                else:
                    request = operation.send(answer)
        except StopIteration as end:
            result: Result = end.value
            return result
        finally:
            operation.close()

    async def _read_stream(self, reader: StreamReader[Item]) -> AsyncGenerator[Item, None]:
        """Yields what the reader finds in its stream, and resumes the stream if it breaks."""
        retries = Retries(self._transport, reader.retry_timeout, reader.only_until_first_line)
        while True:
            try:
                async with aclosing(self._transport.lines(reader.path())) as lines:
                    async for line in lines:
                        if line and (item := reader.read(line)) is not None:
                            yield item
                        retries.note_line(line)
                return
            except Unreachable as error:
                pause = retries.pause_or_raise(error)
            await asyncio.sleep(pause)
