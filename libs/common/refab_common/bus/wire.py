"""Encodes events as CloudEvents for the bus, decodes them, and numbers them so that readers can keep them in order.

A *source* is one incarnation of a service or a worker, such as `scheduler/3fa85f64`. It numbers its events from 1
without a gap, and an event's id is `SOURCE/NUMBER`.

An *incarnation* lasts as long as the source's database. An event's *target* is the node whose worker it is addressed
to, or else `EVERYONE`.
"""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any, Generic, NamedTuple, Self, TypeVar

from pydantic import TypeAdapter

from refab_common.contracts.base import Event, Message, Model, WorkerEvent, rfc3339
from refab_common.storage.outbox import Packet
from refab_common.subjects import EVENTS, EVERYONE, SPAN_HEADER, token

_SPAN = re.compile(r"([\w.:+/-]{1,200})" + r" (\d{1,18})" * 4, re.ASCII)
"""It is strict because a source becomes a key in a database, and is quoted in the JSON of other events."""
_STEPS_SUFFIX = "-steps"

PACKED_BYTES = 256 * 1024
"""Consecutive events share a message up to this size."""
MAX_EVENT_BYTES = 1000 * 1000
"""Leaves room for subject and headers in the bus's default limit of 1 MiB."""

Data = TypeVar("Data", bound=Event)


def source_of(event_id: str) -> tuple[str, int]:
    """Splits an event's id into its source and its number."""
    source, _, number = event_id.rpartition("/")
    return source, int(number)


def name_of(source: str) -> str:
    """Returns the name of the service or worker in a source, which is `NAME/INCARNATION`."""
    return source.partition("/")[0]


def source_of_steps(source: str) -> str:
    """Returns the source of a service's step records. They are numbered apart from its other events."""
    return source + _STEPS_SUFFIX


def source_of_events(source: str) -> str:
    """The reverse of `source_of_steps`. Any other source is returned as it is."""
    return source.removesuffix(_STEPS_SUFFIX)


class Span(NamedTuple):
    """The header of a message, which says that it holds the events `first` to `last` of its source."""

    source: str
    first: int
    last: int
    previous: int
    """The last number that the source had sent to the same worker."""
    confirmed: int
    """Every number up to this one was stored before this message was sent."""

    @classmethod
    def read(cls, headers: dict[str, str] | None) -> Self | None:
        match = _SPAN.fullmatch((headers or {}).get(SPAN_HEADER, ""))
        return cls(match[1], int(match[2]), int(match[3]), int(match[4]), int(match[5])) if match else None

    @property
    def id(self) -> str:
        return f"{self.source}/{self.last}"

    def is_on(self, subject: str) -> bool:
        """Says whether the subject names this source. The bus vouches for a subject, but a header can say anything."""
        return subject.split(".")[3:4] == [token(name_of(self.source))]

    def follows(self, applied: int, *, as_target: bool = False) -> bool:
        """Says whether a reader that has applied the source's events up to `applied` should take this message.

        A source sends several messages before it waits for confirmations, so one can be stored although an earlier one
        failed. Readers skip it, and the source sends both again. Events that are confirmed and yet missing have expired
        from the stream, so readers do not wait for them.

        `as_target` is for a worker, which gets only the events that are addressed to it.
        """
        before = self.previous if as_target else self.first - 1
        return applied < self.first and before <= max(applied, self.confirmed)


class Numbering:
    """The counter of one source's events. It gives them their numbers, and packs them into messages."""

    def __init__(self, source: str, last: int = 0, prefix: str = EVENTS) -> None:
        self.source = source
        self.last = last
        self._prefix = prefix
        self.last_to: dict[str, int] = {}
        """For each worker, the number of the last event that was addressed to it."""
        self._changed_targets: dict[str, int] = {}

    def take_targets(self) -> dict[str, int]:
        """Returns the part of `last_to` that has changed since the last call."""
        changed, self._changed_targets = self._changed_targets, {}
        return changed

    def pack(self, now: float, events: Iterable[tuple[Event, str]]) -> list[Packet]:
        """Takes each event with the id of its cause. If one is too large, this raises before any number is used."""
        groups: list[tuple[str, str, int, list[bytes]]] = []  # The type, the target, the first number and the events.
        number = self.last
        size = 0
        source = self.source
        time = rfc3339(now)
        for event, cause in events:
            number += 1
            head = f'{{"specversion":"1.0","id":"{source}/{number}","source":"{source}","type":"{event.type}"'
            head += f',"time":"{time}","cause":"{cause}"' if cause else f',"time":"{time}"'
            encoded = b'%b,"data":%b}' % (head.encode(), event.__pydantic_serializer__.to_json(event))
            if len(encoded) > MAX_EVENT_BYTES:
                raise ValueError(f"a {event.type} of {len(encoded)} bytes does not fit in a message")
            target = event.node if isinstance(event, WorkerEvent) else EVERYONE
            size += len(encoded)
            if not groups or groups[-1][:2] != (event.type, target) or size > PACKED_BYTES:
                groups.append((event.type, target, number, []))
                size = len(encoded)
            groups[-1][3].append(encoded)

        packets = []
        sender = token(name_of(source))
        for kind, target, first, parts in groups:
            self.last = first + len(parts) - 1
            subject = f"{self._prefix}.{kind}.{sender}.{token(target)}"
            packets.append(Packet(subject, first, self.last, self.last_to.get(target, 0), b"[%b]" % b",".join(parts)))
            if target != EVERYONE:
                self.last_to[target] = self._changed_targets[target] = self.last
        return packets


class Envelope(Model, Generic[Data]):
    """The parts of a CloudEvent that a core needs."""

    id: str
    data: Data


@cache
def _batch_decoder(kind: str) -> TypeAdapter[list[Envelope[Event]]]:
    return TypeAdapter(list[Envelope[Message.registry[kind]]])  # type: ignore[valid-type]


@cache
def _event_decoder(kind: str) -> Any:
    return TypeAdapter(Envelope[Message.registry[kind]]).validator  # type: ignore[valid-type]


def read_event(kind: str, cloud_event: bytes) -> Event:
    """Decodes the data of one CloudEvent of that type."""
    event: Event = _event_decoder(kind).validate_json(cloud_event, extra="ignore").data
    return event


def speaks_for_itself(source: str, event: Event) -> bool:
    """Returns False for a worker's event about another node. A worker is believed only about its own."""
    if not source.startswith("worker:"):
        return True
    fields = event.__dict__
    # An event names its node in one of three ways: by a RegionId, by the name, or by a whole Node.
    node = fields["region"].node if "region" in fields else fields.get("node")
    return node is None or source.startswith(f"worker:{node if isinstance(node, str) else node.name}/")


def type_in(subject: str) -> str:
    """Returns the event type that a subject names."""
    return subject.split(".", 3)[2]


def unpack(kind: str, data: bytes) -> list[Envelope[Event]]:
    """Decodes a message, which is a batch of CloudEvents of that type."""
    return _batch_decoder(kind).validate_json(data, extra="ignore")
