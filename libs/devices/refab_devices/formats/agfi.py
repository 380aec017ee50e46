"""Reads a file that holds only the id of an AWS image (an AGFI). A design made without Vitis leaves nothing else."""

import re
from typing import BinaryIO

from refab_common.errors import BadInput
from refab_devices.formats.base import Contents, Format


def parse_agfi(data: bytes) -> str:
    if match := re.fullmatch(rb"(agfi-[0-9a-f]{17})[\s\0]*", data):
        return match[1].decode()
    raise BadInput(f"{data.decode(errors='replace')!r} is not an AWS image id")


def _read(file: BinaryIO, size: int) -> Contents:
    return Contents(format="agfi", agfi=parse_agfi(file.read(64)))


AGFI = Format(magic=b"agfi-", suffixes=(".agfi",), read=_read)
