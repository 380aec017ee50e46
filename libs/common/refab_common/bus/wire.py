"""Events on the bus: their subjects, their CloudEvents form, and the numbering that keeps them in order."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any, Generic, NamedTuple, Self, TypeVar

from pydantic import TypeAdapter

from refab_common.contracts.base import Event, Message, Model, WorkerEvent, rfc3339
from refab_common.storage.outbox import Packet
from refab_common.subjects import EVENTS, EVERYONE, SPAN_HEADER, token

_SPAN = re.compile(r"([\w.:+/-]{1,200})" + r" (\d{1,18})" * 4, re.ASCII)
"""A source becomes a key in a database, and a part of other events' JSON."""

PACKED_BYTES = 256 * 1024
MAX_EVENT_BYTES = 1000 * 1000
"""Leaves room for subject and headers in the bus's default limit of 1 MiB."""

Data = TypeVar("Data", bound=Event)


def source_of(event_id: str) -> tuple[str, int]:
    source, _, number = event_id.rpartition("/")
    return source, int(number)


def name_of(source: str) -> str:
    """A source is `NAME/INCARNATION`."""
    return source.partition("/")[0]


class Span(NamedTuple):
    """A message's header: which of its source's events it holds."""

    source: str
    first: int
    last: int
    previous: int
    """The last number that the source had sent to the same worker."""
    confirmed: int
    """Every number up to this one was stored before this message was sent."""

    @classmethod
    def read(cls, headers: dict[str, str] | None) -> Self | None:
        if not (match := _SPAN.fullmatch((headers or {}).get(SPAN_HEADER, ""))):
            return None
        source, first, last, previous, confirmed = match.groups()
        return cls(source, int(first), int(last), int(previous), int(confirmed))

    @property
    def id(self) -> str:
        return f"{self.source}/{self.last}"

    def is_on(self, subject: str) -> bool:
        """The bus vouches for the sender in a subject. A header can say anything."""
        return subject.split(".")[3:4] == [token(name_of(self.source))]

    def follows(self, applied: int, *, as_target: bool = False) -> bool:
        """Whether a reader that has applied the source's events up to `applied` takes this message.

        Publishes are pipelined, so one can be stored after an earlier one failed. It is void, and its source sends
        both again. Numbers that are confirmed and yet missing have expired, and are not waited for.
        """
        before = self.previous if as_target else self.first - 1
        return applied < self.first and before <= max(applied, self.confirmed)


class Numbering:
    """Gives a source's events their numbers, and packs them."""

    def __init__(self, source: str, last: int = 0, prefix: str = EVENTS) -> None:
        self.source, self.last, self._prefix = source, last, prefix
        self.last_to: dict[str, int] = {}
        self._moved: dict[str, int] = {}

    def take_targets(self) -> dict[str, int]:
        """The part of `last_to` that has changed since the last call."""
        moved, self._moved = self._moved, {}
        return moved

    def pack(self, now: float, events: Iterable[tuple[Event, str]]) -> list[Packet]:
        """If an event is too large this raises, and no number has been used."""
        groups: list[tuple[str, str, int, list[bytes]]] = []
        number, size, source, time = self.last, 0, self.source, rfc3339(now)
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

        packets, sender = [], token(name_of(source))
        for kind, target, first, parts in groups:
            self.last = first + len(parts) - 1
            subject = f"{self._prefix}.{kind}.{sender}.{token(target)}"
            packets.append(Packet(subject, first, self.last, self.last_to.get(target, 0), b"[%b]" % b",".join(parts)))
            if target != EVERYONE:
                self.last_to[target] = self._moved[target] = self.last
        return packets


class Envelope(Model, Generic[Data]):
    """The parts of a CloudEvent that a core needs."""

    id: str
    data: Data


@cache
def _batch_of(kind: str) -> TypeAdapter[Any]:
    return TypeAdapter(list[Envelope[Message.registry[kind]]])  # type: ignore[valid-type]


@cache
def _one_of(kind: str) -> Any:
    return TypeAdapter(Envelope[Message.registry[kind]]).validator  # type: ignore[valid-type]


def read_event(kind: str, cloud_event: bytes) -> Event:
    event: Event = _one_of(kind).validate_json(cloud_event, extra="ignore").data
    return event


def speaks_for_itself(source: str, event: Event) -> bool:
    """A worker is believed only about its own node."""
    if not source.startswith("worker:"):
        return True
    fields = event.__dict__
    node = fields["region"].node if "region" in fields else fields.get("node")
    return node is None or source.startswith(f"worker:{node if isinstance(node, str) else node.name}/")


def type_in(subject: str) -> str:
    return subject.split(".", 3)[2]


def unpack(kind: str, data: bytes) -> list[Envelope[Event]]:
    envelopes: list[Envelope[Event]] = _batch_of(kind).validate_json(data, extra="ignore")
    return envelopes
