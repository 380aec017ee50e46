"""Adds the control stream's messages to the index, in the background and in batches, so that no job waits for it."""

import asyncio
import logging
import sqlite3
from contextlib import suppress
from functools import partial

from nats.js.errors import NotFoundError

from refab_common.bus.streams import CONTROL_STREAM, Session, keep_sessions
from refab_common.bus.wire import Span
from refab_common.settings import RuntimeSettings
from refab_common.system.retry import leaves
from refab_gateway.events.index.keys import keys_of_message
from refab_gateway.events.messages import stored_at
from refab_gateway.events.stream_reader import StreamReader
from refab_gateway.storage.event_index import BLOCK_MESSAGES, EventIndex, Position

INTERVAL_SECONDS = 2.0
"""The pause between batches. A request reads all messages that have come since the last one."""
BATCH_MESSAGES = 5000
RETRY_SECONDS = 5.0

log = logging.getLogger(__name__)


async def keep_index_current(index: EventIndex, runtime: RuntimeSettings) -> None:
    """A fault of the index must not stop the gateway, which then only finds events more slowly."""
    while True:
        try:
            await keep_sessions(runtime, "gateway event index", partial(_follow_stream, index), streams=())
        except Exception as error:
            cause = leaves(error)[0]
            log.warning("cannot keep the index of events in %s: %r", index.path, cause)
            is_damaged = type(cause) is sqlite3.DatabaseError  # Its subclasses are for locks, full disks and so on.
            with suppress(OSError):
                await index.close(remove_file=is_damaged)
            await asyncio.sleep(RETRY_SECONDS)


async def _wait_for_stream(session: Session) -> None:
    """The other services make the stream, because its retention and its replicas are their settings."""
    while True:
        with suppress(NotFoundError):
            await session.jetstream.stream_info(CONTROL_STREAM)
            return
        await asyncio.sleep(INTERVAL_SECONDS)


async def _follow_stream(index: EventIndex, session: Session) -> None:
    await _wait_for_stream(session)
    position = await index.position()
    if position.sequence and not await position.is_on_bus(session):
        await index.clear()
        position = Position()
    reader = StreamReader(session.jetstream, CONTROL_STREAM, since=None)
    reader.resume_after(position.sequence, position.last_numbers)
    await reader.open()
    covered = position.sequence
    while True:
        entries, reached = await _read_batch(reader)
        if reached.sequence:
            if not await index.add(covered, entries, reached):
                raise ConnectionError("another gateway has found that the bus lost messages")
            if reached.sequence // BLOCK_MESSAGES > covered // BLOCK_MESSAGES:
                await index.drop_before((await session.jetstream.stream_info(CONTROL_STREAM)).state.first_seq)
            covered = reached.sequence
        if not reader.is_behind:
            await asyncio.sleep(INTERVAL_SECONDS)


async def _read_batch(reader: StreamReader) -> tuple[list[tuple[str, int]], Position]:
    """Waits a while for a message, and reads what else there is. Returns pairs of a key and a message's sequence."""
    entries: list[tuple[str, int]] = []
    reached = Position()
    count = 0
    while count < BATCH_MESSAGES:
        await reader.fetch()
        count += len(reader.fetched)
        while reader.fetched:
            message = reader.fetched.popleft()
            reached.sequence = message.metadata.sequence.stream
            reached.stored_at = stored_at(message)
            if (span := Span.read(message.headers)) and span.is_on(message.subject):
                reached.last_numbers[span.source] = span.last
            entries += [(key, reached.sequence) for key in keys_of_message(message)]
        if not reader.is_behind:
            break
    return entries, reached
