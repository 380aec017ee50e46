"""Connects the output files to the bus: it stores what workers send, answers reads, and deletes old output."""

import asyncio
import logging
import re
import threading
import time
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import cast

import nats.errors
from nats.aio.msg import Msg
from nats.js.errors import NotFoundError

from refab_common.bus.rpc import ask
from refab_common.bus.streams import CONTROL_STREAM, OUTPUT_STREAM, Session
from refab_common.bus.wire import unpack
from refab_common.contracts.events import OutputDiscarded
from refab_common.contracts.output import Gap, Piece, Shipment, Synced
from refab_common.contracts.requests.monitor import LastLines, OutputChunk, ReadLastLines, ReadOutput
from refab_common.contracts.requests.scheduler import FindExpiredJobs
from refab_common.errors import RefabError
from refab_common.runtime.waiters import Waiters
from refab_common.subjects import EVENTS, OUTPUT
from refab_common.system.retention import Retention
from refab_monitor.last_lines import read_last_line
from refab_monitor.output import OutputFiles, StreamFiles, decompressed
from refab_monitor.output_cleanup import OutputCleaner

RETRY_SECONDS = 2.0
LONGEST_CLEANUP_PAUSE = 600.0
IDS_PER_QUERY = 5000
SHIPMENTS_AT_ONCE = 8

_CLEANUP_LOCK = threading.Lock()

log = logging.getLogger(__name__)


class OutputManager:
    """The monitor's handling of job output.

    `store`, `discard` and `clean_up` are tasks that run for as long as the monitor is connected to the bus. All work on
    files is done in threads. A read that waits for output is woken only when a piece of its own stream is stored.

    A *shipment* is one message from a worker, with pieces of the output of several attempts. A *session* is one
    connection to the bus.
    """

    def __init__(self, folder: Path, rules: Retention, grace: float, waiters: Waiters) -> None:
        """Output that a job's options discard stays for `grace` seconds, and until that long after it was last read."""
        self._files = OutputFiles(folder, rules.rotate_at)
        self._rules = rules
        self._cleaner = OutputCleaner(self._files, rules)
        self._waiters = waiters
        self._grace = grace
        self._cleanup_wanted = asyncio.Event()
        self._read_at: dict[Path, float] = {}
        """When each submission's folder was last read."""
        self._waiting_reads = Counter[Path]()
        """How many reads are waiting for output in each submission's folder."""

    async def read(self, query: ReadOutput) -> OutputChunk:
        path = self._files.path(query.job, query.attempt, query.stream)
        if query.patience:
            await self._wait_for_output(path, query)
        self._read_at[path.parent] = time.monotonic()
        found, length = await asyncio.to_thread(self._files.read, path, query.offset, query.size)
        if isinstance(found, Gap):
            return OutputChunk(data=b"", gap=found, length=length, path=str(path))
        return OutputChunk(data=found, length=length, path=str(path))

    async def read_last_lines(self, query: ReadLastLines) -> LastLines:
        lines = await asyncio.to_thread(lambda: tuple(read_last_line(self._files, end) for end in query.ends))
        return LastLines(lines=lines)

    async def _wait_for_output(self, path: Path, query: ReadOutput) -> None:
        def has_output() -> bool:
            return StreamFiles(path).length > query.offset

        if has_output():
            return
        self._waiting_reads[path.parent] += 1
        try:
            await self._waiters.wait([(query.job, query.attempt, query.stream)], has_output, query.patience)
        finally:
            self._waiting_reads[path.parent] -= 1
            if not self._waiting_reads[path.parent]:
                del self._waiting_reads[path.parent]

    async def store(self, session: Session) -> None:
        """Takes the workers' shipments of output from the bus, stores them, and confirms each to its worker."""
        # After a crash of the bus, a consumer can be ahead of its stream, and would then skip new messages. So it is
        # made anew, except on a clustered bus: with a server down, the election for a new consumer takes longer than
        # the request may, and each retry would delete it again.
        if not session.is_clustered:
            with suppress(NotFoundError):
                await session.jetstream.delete_consumer(OUTPUT_STREAM, "monitor")
        subscription = await session.jetstream.pull_subscribe(f"{OUTPUT}.>", durable="monitor", stream=OUTPUT_STREAM)
        while True:
            with suppress(nats.errors.TimeoutError, TimeoutError):
                messages = await subscription.fetch(SHIPMENTS_AT_ONCE, timeout=10)
                for message in messages:
                    await message.ack()  # The worker sends it again until it is confirmed, so the bus need not.
                await self._store_shipments(session, messages)

    async def _store_shipments(self, session: Session, messages: list[Msg]) -> None:
        shipments: list[Shipment] = []
        pieces: list[tuple[Piece, bytes]] = []
        for message in messages:
            try:
                shipment, contents = Shipment.unpack(message.data)
            except ValueError as error:
                log.error("a malformed shipment of output was skipped: %s", error)
                continue
            shipments.append(shipment)
            pieces += zip(shipment.pieces, contents, strict=True)
        try:
            lengths = iter(await asyncio.to_thread(self._files.store, pieces))
        except (ValueError, OSError) as error:
            log.error("job output was not stored, and stays with its worker: %s", error)
            return
        for shipment in shipments:
            synced = Synced(lengths=tuple(islice(lengths, len(shipment.pieces))))
            if re.fullmatch(r"(refab\.replies|_INBOX)(\.[\w:~+-]+)+", shipment.confirm_to, re.ASCII):
                await session.client.publish(shipment.confirm_to, synced.model_dump_json().encode())
        if self._files.rotated or self._cleaner.is_over_limit:
            self._cleanup_wanted.set()
        self._waiters.note_change((piece.job, piece.attempt, piece.stream) for piece, _ in pieces)

    async def discard(self, session: Session) -> None:
        """Deletes the output that `output-discarded` events name.

        A deletion can be repeated and done in any order, so a plain consumer is enough. It does not need the
        `Reader` that gives a core each event once and in order.
        """
        # This consumer can be ahead of its stream too. Only then is it made anew, since a new one reads all events
        # again.
        if not session.is_clustered:
            with suppress(NotFoundError):
                delivered = (await session.jetstream.consumer_info(CONTROL_STREAM, "discards")).delivered
                stream = (await session.jetstream.stream_info(CONTROL_STREAM)).state
                if delivered and delivered.stream_seq > stream.last_seq:
                    await session.jetstream.delete_consumer(CONTROL_STREAM, "discards")
        subject = f"{EVENTS}.{OutputDiscarded.type}.>"
        subscription = await session.jetstream.pull_subscribe(subject, durable="discards", stream=CONTROL_STREAM)
        await asyncio.sleep(self._grace)  # Users who read while the monitor or the bus was down get time to come back.
        while True:
            with suppress(nats.errors.TimeoutError, TimeoutError):
                if not (messages := await subscription.fetch(200, timeout=30)):
                    continue
                age = time.time() - messages[-1].metadata.timestamp.timestamp()
                await asyncio.sleep(min(self._grace, self._grace - age))
                for message in messages:
                    await (message.ack() if await self._discard(message) else message.nak(RETRY_SECONDS))

    async def _discard(self, message: Msg) -> bool:
        """Returns False if it must be tried again, because the output is being read or could not be deleted."""
        is_done = True
        try:
            for envelope in unpack(OutputDiscarded.type, message.data):
                event = cast(OutputDiscarded, envelope.data)
                for stream, length in event.lengths.items():
                    path = self._files.path(event.job, event.attempt, stream)
                    if self._is_being_read(path.parent):
                        is_done = False
                    else:
                        await asyncio.to_thread(self._files.discard, path, length, event.reason.message)
        except (ValueError, OSError) as error:
            log.error("output was not discarded: %s", error)
            return isinstance(error, ValueError)
        return is_done

    def _is_being_read(self, folder: Path) -> bool:
        if folder in self._waiting_reads:
            return True
        return folder in self._read_at and time.monotonic() < self._read_at[folder] + self._grace

    async def clean_up(self, session: Session) -> None:
        """Applies the retention rules: to all jobs from time to time, and to one job when its output is rotated."""
        due = 0.0
        while True:
            self._cleanup_wanted.clear()
            began = time.monotonic()
            covers_all_jobs = began >= due or self._cleaner.is_over_limit
            try:
                emptied = await asyncio.to_thread(self._clean, covers_all_jobs)
                await self._forget_expired(session, emptied)
            except (OSError, RefabError) as error:
                log.warning("old output stays until the next sweep: %s", error)
            self._read_at = {folder: at for folder, at in self._read_at.items() if self._is_being_read(folder)}
            if not self._read_at:
                decompressed.cache_clear()
            took = time.monotonic() - began
            if covers_all_jobs:
                due = time.monotonic() + self._rules.sweep_seconds(LONGEST_CLEANUP_PAUSE) + 10 * took
            await asyncio.sleep(max(0.05, took))  # This leaves at least half of the time for storing output.
            if not self._files.rotated:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._cleanup_wanted.wait(), max(0, due - time.monotonic()))

    def _clean(self, covers_all_jobs: bool) -> list[int]:
        """Runs one cleanup at a time, since its thread can outlast the connection to the bus and meet the next one."""
        with _CLEANUP_LOCK:
            if covers_all_jobs:
                return self._cleaner.clean_all(time.time())
            self._cleaner.clean_rotated(time.time())
            return []

    async def _forget_expired(self, session: Session, submissions: list[int]) -> None:
        """Deletes the folders of submissions that have no output left, if the scheduler has forgotten them too."""
        for start in range(0, len(submissions), IDS_PER_QUERY):
            query = FindExpiredJobs(submissions=tuple(submissions[start : start + IDS_PER_QUERY]))
            expired = await ask(session.client, query, retry_timeout=0)
            await asyncio.to_thread(self._cleaner.forget, expired.submissions)
