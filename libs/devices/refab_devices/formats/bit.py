"""Reads the header of Xilinx `.bit` files."""

import re
from dataclasses import dataclass
from typing import BinaryIO

from refab_common.errors import BadInput
from refab_devices.formats.base import Contents, Format, read_exactly

_MAGIC = bytes.fromhex("00090ff00ff00ff00ff0000001")
_PACKAGE = r"[il]?(?:bg|c[lps]|f[bfghlt]|hc|pq|r[bfs]|s[bf]|tq|vq)[a-z]*\d+"
_PART = re.compile(rf"(?:x[acq])?(\d?[a-z]+\d+[a-z]*?)(?:{_PACKAGE})?(?:[-/_].*)?")


@dataclass(frozen=True, slots=True)
class Header:
    """The text fields at the start of a `.bit` file, and the length of the configuration data after them."""

    design: str
    part: str
    date: str
    time: str
    payload_bytes: int


def read_header(file: BinaryIO) -> Header:
    """Reads the header, and leaves the file at the start of the configuration data."""
    read_exactly(file, len(_MAGIC))
    fields: dict[bytes, str] = {}
    while (key := read_exactly(file, 1)) != b"e":
        if key not in b"abcd" or key in fields:
            raise BadInput(f"its header has the unexpected field {key!r}")
        text = read_exactly(file, int.from_bytes(read_exactly(file, 2), "big"))
        fields[key] = text.partition(b"\0")[0].decode(errors="replace")
    design, part, date, time = (fields.get(key, "") for key in (b"a", b"b", b"c", b"d"))
    return Header(design, part, date, time, int.from_bytes(read_exactly(file, 4), "big"))


def chip_of(part: str) -> str | None:
    """Reduces a part's name to what JTAG can see, so without package, speed grade and the variants of one Zynq die."""
    match = _PART.fullmatch(part.lower())
    if not match:
        return None
    chip = re.sub(r"^(zu\d+)(?:cg|eg|ev)$", r"\1", match[1])
    return "xc" + re.sub(r"^(7a\d+)(?:ti?)?$", r"\1t", chip)  # openFPGALoader drops the t of some Artix chips.


def _read(file: BinaryIO, size: int) -> Contents:
    header = read_header(file)
    if not header.payload_bytes:
        raise BadInput("it has no configuration data")
    if size < (length := file.tell() + header.payload_bytes):
        raise BadInput(f"it is truncated: {size} bytes of {length}")
    design, *settings = header.design.split(";")
    return Contents(
        format="bit",
        part=header.part or None,
        type=chip_of(header.part),
        design=design or None,
        partial="PARTIAL=TRUE" in settings,
    )


BIT = Format(magic=_MAGIC, suffixes=(".bit",), read=_read)
