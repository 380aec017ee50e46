"""The control and usage streams as one sequence of CloudEvents, each event once."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Container
from contextlib import AsyncExitStack, suppress
from datetime import UTC, datetime
from typing import Any, Protocol

from nats.aio.msg import Msg
from nats.js import JetStreamContext, api
from pydantic import Field
from pydantic_core import from_json, to_json

from refab_common.bus.connection import BUS_ERRORS
from refab_common.bus.streams import CONTROL_STREAM, USAGE_STREAM, open_session
from refab_common.bus.wire import Span, type_in
from refab_common.compat import cancellably
from refab_common.contracts import events
from refab_common.contracts.api.replies import Wait
from refab_common.contracts.base import Model
from refab_common.contracts.catalogue import event_types
from refab_common.contracts.jobs import Job
from refab_common.errors import BadInput, RefabError, Refused, Unreachable
from refab_common.subjects import EVENTS, USAGE
from refab_common.system.retry import leaves
from refab_gateway.auth.callers import Caller
from refab_gateway.auth.privacy import FOR_OPERATORS, outline_of_event
from refab_gateway.backend import Backend
from refab_gateway.events.event_text import tell
from refab_gateway.events.job_filter import Story
from refab_gateway.events.node_filter import Place
from refab_gateway.events.wait_breakdown import WaitSplitter, wait_ends
from refab_gateway.http.inputs import QueryTime
from refab_gateway.http.io import Write
from refab_gateway.queries.jobs import get_job, is_workflow_or_node

FETCHED_MESSAGES = 64
QUIET_SECONDS = 5.0
STALLED_READER_SECONDS = 600.0
SPLITTING_SECONDS = 10.0
SKEW_SECONDS = 60.0
"""How far the bus's clock may be from a service's."""

_FOR_REPLAY = (events.StepRecorded.type, events.StateRecorded.type)
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)

log = logging.getLogger(__name__)


class EventQuery(Model):
    job: str | None = None
    node: str | None = Field(default=None, pattern="^[^/]+$")
    device: str | None = Field(default=None, pattern="^[^/]+/[^/]+$")
    """NODE/DEVICE."""
    type: frozenset[str] = frozenset()
    since: QueryTime | None = Field(default=None, ge=0, le=2**33)
    until: QueryTime | None = Field(default=None, ge=0, le=2**33)
    follow: bool = False
    notices: bool = False
    """Adds a line `{"notice": TEXT}` for each message that is skipped, and if some are withheld."""
    told: bool = False
    """Adds `text` to each event: what it means, in a few words."""


async def send_events(backend: Backend, caller: Caller, query: EventQuery, write: Write) -> None:
    if unknown := query.type - event_types().keys():
        raise BadInput(f"{min(unknown)!r} is not a type of event; use one of: {', '.join(sorted(event_types()))}")
    name, since, in_full = None, query.since, caller.is_operator
    if query.job:  # A story can be told only from its start.
        since = None
        with suppress(Unreachable):  # Events matter most when the scheduler is in trouble.
            job = await get_job(backend, query.job, retry_timeout=0)
            name, since = job.name, _shortly_before(job)
            # The story of a workflow has its jobs, and these may be in other namespaces.
            in_full |= job.owner == caller.name if is_workflow_or_node(job) else caller.may_read(job)
    output = _Output(query, write, name, in_full, () if caller.is_operator else FOR_OPERATORS)
    if not (caller.is_operator or query.follow):
        output.notice("only an operator's export has every job's details, and the records that a replay needs")
    await _read(backend, since, query.until, output, follow=query.follow)


async def break_down_wait(backend: Backend, caller: Caller, id: str) -> Wait:
    caller.check_may_read(job := await get_job(backend, id))
    if job.counts is not None:
        raise Refused(f"job {id} is an array; ask about one of its jobs")
    if (end := wait_ends(job)) is None and job.state in ("pending", "held"):
        raise Refused(f"job {id} has not started yet; `refab why {id}` says what it waits for")
    splitting = _Splitting(splitter := WaitSplitter(job))
    try:
        async with asyncio.timeout(SPLITTING_SECONDS):
            await _read(backend, _shortly_before(job), end and end + SKEW_SECONDS, splitting, usage=False)
    except TimeoutError:
        raise RefabError(f"too much happened while job {id} waited; see `refab events story {id}`") from None
    if (wait := splitter.split()) is None:
        raise Refused(f"the bus no longer has the events of job {id}")
    return wait


def _shortly_before(job: Job) -> float | None:
    return max(0, job.submitted_at - SKEW_SECONDS) or None


class _Sink(Protocol):
    is_full: bool

    def add(self, message: Msg) -> None: ...

    async def flush(self, always: bool = False) -> None: ...


async def _read(
    backend: Backend, since: float | None, until: float | None, sink: _Sink, follow: bool = False, usage: bool = True
) -> None:
    if not backend.bus.is_connected:
        raise Unreachable("the bus (NATS) does not answer; check `refab status` and its log")
    streams = [(CONTROL_STREAM, EVENTS), (USAGE_STREAM, USAGE)][: 1 + usage]
    try:
        async with open_session(backend.runtime, "gateway events") as session, AsyncExitStack() as opened:
            feeds = [_Feed(session.jetstream, stream, f"{prefix}.>", since) for stream, prefix in streams]
            for feed in feeds:
                await feed.open()
                opened.push_async_callback(feed.close)
            await _send_stored(feeds, sink, until or math.inf)
            if follow and (until or math.inf) > time.time():
                await sink.flush(always=True)
                async with asyncio.TaskGroup() as tasks:
                    senders = [tasks.create_task(cancellably(_send_new(feed, sink))) for feed in feeds]
                    if until:
                        await asyncio.sleep(until - time.time())
                        for sender in senders:
                            sender.cancel()
    except Exception as error:
        if all(isinstance(leaf, BUS_ERRORS) for leaf in leaves(error)):
            raise Unreachable("the events were cut off, because the bus (NATS) went away; ask again") from error
        raise


class _Feed:
    """One stream, read no faster than the client takes it."""

    def __init__(self, jetstream: JetStreamContext, stream: str, subject: str, since: float | None) -> None:
        self._jetstream, self._stream, self._subject, self._since = jetstream, stream, subject, since
        self._applied: dict[str, int] = {}
        self._delivered = self._pending = 0
        self.fetched: deque[Msg] = deque()
        self.stored = 0
        """How many of the messages that were there at the start are still to be fetched."""

    async def open(self) -> None:
        config = api.ConsumerConfig(
            ack_policy=api.AckPolicy.NONE, inactive_threshold=STALLED_READER_SECONDS, mem_storage=True
        )
        if self._since:
            config.deliver_policy = api.DeliverPolicy.BY_START_TIME
            config.opt_start_time = datetime.fromtimestamp(self._since, UTC)
        self._subscription = await self._jetstream.pull_subscribe(self._subject, stream=self._stream, config=config)
        info = await self._subscription.consumer_info()
        self._consumer, self.stored = info.name, info.num_pending or 0
        self._pending = self.stored

    async def close(self) -> None:
        with suppress(*BUS_ERRORS):
            await asyncio.wait_for(self._jetstream.delete_consumer(self._stream, self._consumer), 1)

    async def fetch(self) -> None:
        try:
            # Asking for more than there is would wait out the timeout.
            messages = await self._subscription.fetch(min(self._pending, FETCHED_MESSAGES) or 1, QUIET_SECONDS)
        except TimeoutError:
            info = await self._subscription.consumer_info()
            self._pending = info.num_pending or 0
            if not self._pending and info.delivered and info.delivered.consumer_seq == self._delivered:
                self.stored = 0  # The rest has expired.
            elif not self._pending and self.stored:
                raise ConnectionError("the last messages were lost on the way") from None
            return
        for message in messages:
            self._delivered += 1
            if message.metadata.sequence.consumer != self._delivered:
                raise ConnectionError("a message was lost on the way")
            self._pending = message.metadata.num_pending
            self.stored = min(max(0, self.stored - 1), self._pending)
            span = Span.read(message.headers)
            if span is None or not span.is_on(message.subject) or self._is_new(span):  # The output reports a bad one.
                self.fetched.append(message)

    def _is_new(self, span: Span) -> bool:
        # A reader that starts in the middle has to trust the first message that it sees of each source.
        if not span.follows(self._applied.get(span.source, span.first - 1 if self._since else 0)):
            return False
        self._applied[span.source] = span.last
        return True


class _Splitting:
    def __init__(self, splitter: WaitSplitter) -> None:
        self._splitter, self.is_full = splitter, False

    def add(self, message: Msg) -> None:
        with suppress(*_MALFORMED):
            for event in _events_in(message):
                self._splitter.add(event)
        self.is_full = self._splitter.is_complete

    async def flush(self, always: bool = False) -> None:
        pass


class _Output:
    is_full = False

    def __init__(
        self, query: EventQuery, write: Write, job_name: str | None, in_full: bool, hidden_types: Container[str]
    ) -> None:
        self._query, self._write, self._in_full, self._hidden_types = query, write, in_full, hidden_types
        self._filters: list[Story | Place] = [Story(query.job, job_name)] if query.job else []
        self._filters += [Place(*where.split("/")) for where in (query.node, query.device) if where]
        self._lines: list[bytes] = []
        self._written_at = time.monotonic()

    def add(self, message: Msg) -> None:
        kind, types = type_in(message.subject), self._query.type
        is_wanted = (not types or kind in types) and message.metadata.timestamp.timestamp() >= (self._query.since or 0)
        if kind in self._hidden_types or not (kind not in _FOR_REPLAY if self._filters else is_wanted):
            return
        try:
            kept = _events_in(message)
            if self._filters:  # Each must see every event.
                kept = [
                    event for event in kept if sum(one.includes(event) for one in self._filters) == len(self._filters)
                ]
            if not self._in_full:
                kept = list(map(outline_of_event, kept))
            if self._query.told:
                kept = [event | {"text": tell(event)} for event in kept]
        except _MALFORMED:
            where = f"message {message.metadata.sequence.stream} of {message.metadata.stream}"
            log.warning(notice := f"skipped {where}, which is not a batch of {kind} events")
            self.notice(notice)
            return
        if is_wanted:
            self._lines += map(to_json, kept)

    def notice(self, text: str) -> None:
        if self._query.notices:
            self._lines.append(to_json({"notice": text}))

    async def flush(self, always: bool = False) -> None:
        """With nothing to say for a while, a blank line tells the client that the gateway is still there."""
        if self._lines or always or time.monotonic() - self._written_at >= QUIET_SECONDS:
            lines, self._lines, self._written_at = self._lines, [], time.monotonic()
            await self._write(b"\n".join(lines) + b"\n")


def _events_in(message: Msg) -> list[dict[str, Any]]:
    """Raises unless each has what readers rely on. The data is not checked: an export is how bad data is found."""
    span, batch = Span.read(message.headers), from_json(message.data)
    if span is None or not span.is_on(message.subject) or not isinstance(batch, list):
        raise ValueError
    for number, event in enumerate(batch, span.first):
        datetime.fromisoformat(event["time"])
        found = event["id"], event["source"], event["type"], type(event["data"])
        if "error" in event or found != (f"{span.source}/{number}", span.source, type_in(message.subject), dict):
            raise ValueError
    return batch


async def _send_stored(feeds: list[_Feed], output: _Sink, until: float) -> None:
    while True:
        for feed in feeds:
            while feed.stored and not feed.fetched:
                await output.flush()
                await feed.fetch()
        queues = [feed.fetched for feed in feeds if feed.fetched]
        first = min(queues, key=lambda queue: queue[0].metadata.timestamp, default=None)
        if not first or output.is_full or first[0].metadata.timestamp.timestamp() > until:
            await output.flush()
            return
        output.add(first.popleft())


async def _send_new(feed: _Feed, output: _Sink) -> None:
    while True:
        await feed.fetch()
        while feed.fetched:
            output.add(feed.fetched.popleft())
        await output.flush()
