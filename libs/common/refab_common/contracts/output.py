"""The messages that carry jobs' standard output and error from a worker to the monitor."""

from collections.abc import Iterable
from typing import Self

from refab_common.contracts.base import Model
from refab_common.contracts.jobs import Stream


class Piece(Model):
    """Describes `size` bytes of one stream of one attempt, starting at `offset`."""

    job: str
    attempt: int
    stream: Stream
    offset: int
    size: int
    after_gap: bool = False
    """The worker has nothing before `offset`, so whatever the monitor lacks of the earlier bytes is lost."""


class Gap(Model):
    """A range of a stream whose bytes are lost or deleted."""

    start: int
    end: int
    cause: str


class Shipment(Model):
    """One message of output. On the bus it is this model as one line of JSON, followed by the bytes of each piece."""

    pieces: tuple[Piece, ...]
    confirm_to: str
    """The subject on which the monitor answers with `Synced`."""

    def pack(self, contents: Iterable[bytes | memoryview]) -> bytes:
        return b"".join([self.model_dump_json().encode(), b"\n", *contents])

    @classmethod
    def unpack(cls, message: bytes) -> tuple[Self, list[bytes]]:
        end = message.index(b"\n")
        shipment = cls.model_validate_json(message[:end])
        contents = []
        start = end + 1
        for piece in shipment.pieces:
            contents.append(message[start : start + piece.size])
            start += piece.size
        return shipment, contents


class Synced(Model):
    """The monitor's answer to a shipment: for each piece, how much of its stream is now safely on disk."""

    lengths: tuple[int, ...]
