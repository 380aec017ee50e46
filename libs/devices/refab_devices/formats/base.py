"""Defines what the reader of an image format provides.

Each format is a module here, listed in `refab_devices.images`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO

from pydantic import Field

from refab_common.contracts.base import Model
from refab_common.contracts.resources import FunctionCounts
from refab_common.errors import BadInput


class Contents(Model):
    """What a format's reader finds. Formats leave out what they do not record."""

    format: str
    uuid: str | None = None
    """The UUID as the file has it, which can be all zeros."""
    part: str | None = None
    """The vendor's name of the chip."""
    functions: FunctionCounts = Field(default_factory=dict)
    type: str | None = None
    """The type of device that it fits."""
    interface_uuid: str | None = None
    """The interface of the shell that it was built for, as 32 lower-case hex digits."""
    platform: str | None = None
    """The vendor's name of the shell, which is the fixed part of a card's design."""
    agfi: str | None = None
    """The id by which AWS loads it."""
    design: str | None = None
    """The name of the design."""
    partial: bool = False
    """Whether it reprograms only a part of the chip."""
    slots: tuple[int, ...] = ()
    """The slots that it has a partial bitstream for, if it has one for each."""


@dataclass(frozen=True, slots=True)
class Format:
    """An image format: the bytes that its files start with, their usual suffixes, and its reader."""

    magic: bytes
    suffixes: tuple[str, ...]
    read: Callable[[BinaryIO, int], Contents]
    """Takes the open file and its size. It raises BadInput with the cause if the file is damaged."""


def read_exactly(file: BinaryIO, count: int) -> bytes:
    data = file.read(count)
    if len(data) < count:
        raise BadInput(f"it is truncated: {file.tell()} bytes, which end inside its header")
    return data
