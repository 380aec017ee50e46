"""Job output on its way from a worker to the monitor."""

from collections.abc import Iterable
from typing import Self

from refab_common.contracts.base import Model
from refab_common.contracts.jobs import Stream


class Piece(Model):
    job: str
    attempt: int
    stream: Stream
    offset: int
    size: int
    after_gap: bool = False
    """The worker has nothing before `offset`: what the monitor lacks of that is lost."""


class Gap(Model):
    """Bytes of a stream that are gone for good."""

    start: int
    end: int
    cause: str


class Shipment(Model):
    """On the bus: this as one line of JSON, then the pieces' bytes one after another."""

    pieces: tuple[Piece, ...]
    confirm_to: str

    def pack(self, contents: Iterable[bytes | memoryview]) -> bytes:
        return b"".join([self.model_dump_json().encode(), b"\n", *contents])

    @classmethod
    def unpack(cls, message: bytes) -> tuple[Self, list[bytes]]:
        end = message.index(b"\n")
        shipment, contents, start = cls.model_validate_json(message[:end]), [], end + 1
        for piece in shipment.pieces:
            contents.append(message[start : start + piece.size])
            start += piece.size
        return shipment, contents


class Synced(Model):
    """For each piece, how much of its stream is now safe on the monitor's disk."""

    lengths: tuple[int, ...]
