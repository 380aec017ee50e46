"""Puts the step records, which have a stream of their own, in their places among the other events.

A *step record* is the event `step-recorded`, from which a replay can run one step of a service again. Services publish
them in batches, about a second after the steps. A replay needs each record after the step's inputs and events, and
before the next event of the same service.
"""

import asyncio
import heapq
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime

from nats.aio.msg import Msg
from pydantic_core import to_json

from refab_common.bus.wire import Span, source_of, source_of_events
from refab_common.contracts.requests.runtime import PublishStepRecords
from refab_common.errors import RefabError
from refab_common.subjects import SPAN_HEADER
from refab_gateway.backend import Backend
from refab_gateway.events.messages import CLOCK_SKEW_SECONDS, MALFORMED, events_in, stored_at
from refab_gateway.queries.cluster import SERVICES, all_nodes, ask_each

READ_AHEAD_BYTES = 8 * 1024 * 1024
"""How much of the step records is read before the events that they belong to."""
ANSWER_TIMEOUT = 2.0


async def request_step_records(backend: Backend) -> None:
    """Has every service and worker publish the step records that it is still collecting.

    One that does not answer is left out, because exports matter most when something is broken.
    """

    async def request_of(name: str) -> None:
        with suppress(RefabError):
            await backend.ask(PublishStepRecords(), service=name, retry_timeout=0)

    async def request_of_workers() -> None:
        with suppress(RefabError):
            nodes = (await all_nodes(backend, retry_timeout=0)).nodes
            await ask_each([f"worker:{node.name}" for node in nodes if node.state == "ready"], request_of)

    with suppress(TimeoutError):
        async with asyncio.timeout(ANSWER_TIMEOUT):
            await asyncio.gather(*map(request_of, SERVICES), request_of_workers())


@dataclass
class _Record:
    message: Msg
    """A message that holds only this record."""
    due_at: float
    """The time of the step. The record is not placed before an event that the bus stored earlier than that."""
    last_event: int
    """The number of its service's last event at the end of the step."""
    awaited: list[tuple[str, int]]
    """The source and number of each event that must come before the record, and has not yet been seen."""


class StepRecordMerger:
    """The step records that were read ahead and await their place. One reading of the streams owns it.

    The reader gives it messages of step records while it `has_room`, and calls `records_before` with every other
    message.
    """

    def __init__(self) -> None:
        self._waiting: defaultdict[str, deque[_Record]] = defaultdict(deque)
        """The records of each service, by the source of its events."""
        self._not_due: list[tuple[float, str]] = []
        """A heap of the sources in `_waiting`, by the time of their first record."""
        self._due: dict[str, None] = {}
        """The other sources in `_waiting`. It is a dict because a set would make the order vary."""
        self._last_numbers: dict[str, int] = {}
        """For each source, of events or of records, the last number that was seen."""
        self._bytes = 0

    @property
    def has_room(self) -> bool:
        return self._bytes < READ_AHEAD_BYTES

    def add(self, message: Msg) -> bool:
        """Takes a message of step records, or returns False if it is malformed."""
        try:
            records = list(self._split(message))
        except MALFORMED:
            return False
        for source, record in records:
            if source not in self._waiting:
                heapq.heappush(self._not_due, (record.due_at, source))
            self._waiting[source].append(record)
            self._bytes += len(record.message.data)
        return True

    def _split(self, message: Msg) -> Iterator[tuple[str, _Record]]:
        """Yields the message's new records. A message that was sent again may overlap an earlier one."""
        for event in events_in(message):
            source, number = source_of(event["id"])
            if number <= self._last_numbers.get(source, 0):
                continue
            data = event["data"]
            service = source_of_events(source)
            last_event = int(data["last_event"])
            awaited = dict(source_of(name) for name in data["inputs"] if isinstance(name, str))
            awaited[service] = last_event
            due_at = min(datetime.fromisoformat(data["at"] or event["time"]).timestamp(), stored_at(message))
            headers = {SPAN_HEADER: f"{source} {number} {number} 0 {number - 1}"}
            alone = replace(message, data=to_json([event]), headers=headers)
            self._last_numbers[source] = number
            yield service, _Record(alone, due_at, last_event, list(awaited.items()))

    def records_before(self, message: Msg) -> Iterator[Msg]:
        """Yields the records that belong before this message of other events, and then counts the message as seen."""
        yield from self.ready_records(stored_at(message))
        if (span := Span.read(message.headers)) and span.is_on(message.subject or ""):
            queue = self._waiting.get(span.source)
            while queue and queue[0].last_event < span.first:
                yield self._take(queue)
            self._last_numbers[span.source] = span.last

    def ready_records(self, now: float) -> Iterator[Msg]:
        """Yields the records of the steps up to that time whose inputs and events have been seen."""
        while self._not_due and self._not_due[0][0] <= now:
            self._due[heapq.heappop(self._not_due)[1]] = None
        for source in list(self._due):
            queue = self._waiting[source]
            while queue and queue[0].due_at <= now and self._has_waited_enough(queue[0], now):
                yield self._take(queue)
            if not queue:
                del self._due[source], self._waiting[source]
            elif queue[0].due_at > now:
                del self._due[source]
                heapq.heappush(self._not_due, (queue[0].due_at, source))

    def remaining_records(self) -> Iterator[Msg]:
        """Yields all records that are left, because no other event will come."""
        for queue in self._waiting.values():
            while queue:
                yield self._take(queue)

    def _has_waited_enough(self, record: _Record, now: float) -> bool:
        awaited = record.awaited
        while awaited and self._last_numbers.get(awaited[-1][0], 0) >= awaited[-1][1]:
            awaited.pop()
        # An event that has not come by then is lost, has expired, or lies before the start of the export.
        return not awaited or now > stored_at(record.message) + CLOCK_SKEW_SECONDS

    def _take(self, queue: deque[_Record]) -> Msg:
        message = queue.popleft().message
        self._bytes -= len(message.data)
        return message
