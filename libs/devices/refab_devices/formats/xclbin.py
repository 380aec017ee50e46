"""Reads AMD/Xilinx `.xclbin` files, and their AWS variant, which holds an id in place of the bitstream.

An image is built for one *shell*, also called a platform: the fixed part of a card's design. Its *kernels* are its
functions, and their *compute units* are the instances. XRT is the Xilinx Runtime, which loads these files.
"""

import re
import struct
from collections import Counter
from typing import BinaryIO
from uuid import UUID
from xml.parsers import expat

from refab_common.errors import BadInput
from refab_common.units import MIB, format_size
from refab_devices.formats.agfi import AGFI, parse_agfi
from refab_devices.formats.base import Contents, Format
from refab_devices.formats.device_tree import read_properties

_HEADER = struct.Struct("<304xQ24x16s64s16s16xI4x")  # length, interface, platform, UUID, number of sections
_SECTION = struct.Struct("<I20xQQ")  # kind, offset, size
_LAYOUT_HEADER = struct.Struct("<I4x")  # number of entries
_LAYOUT_ENTRY = struct.Struct("<I12x64s")  # type, name
_BITSTREAM, _METADATA, _IP_LAYOUT, _PARTITION_METADATA = 0, 2, 8, 20
_COMPUTE_UNIT = 1
_MOST_SECTIONS = 0x10000
_LARGEST_DESCRIPTION = 8 * MIB


class _Sections:
    """The checked table of sections, whose contents are read only on demand."""

    def __init__(self, file: BinaryIO, count: int, length: int) -> None:
        table_end = _HEADER.size + count * _SECTION.size
        if not 0 < count <= _MOST_SECTIONS or table_end > length:
            raise BadInput(f"its header claims {count} sections in {length} bytes")
        self._file = file
        self._offsets_and_sizes: dict[int, tuple[int, int]] = {}
        for kind, offset, size in _SECTION.iter_unpack(file.read(count * _SECTION.size)):
            if size:
                if not table_end <= offset <= length - size:
                    raise BadInput(f"a section of {size} bytes at offset {offset} does not lie within its data")
                self._offsets_and_sizes.setdefault(kind, (offset, size))

    def read(self, kind: int) -> bytes:
        """Returns a section, or nothing if the file has none of this kind."""
        data = self.start_of(kind, _LARGEST_DESCRIPTION + 1)
        if len(data) > _LARGEST_DESCRIPTION:
            raise BadInput(f"a section that describes it is over {format_size(_LARGEST_DESCRIPTION)}")
        return data

    def start_of(self, kind: int, limit: int) -> bytes:
        offset, size = self._offsets_and_sizes.get(kind, (0, 0))
        self._file.seek(offset)
        return self._file.read(min(size, limit))


class _Metadata:
    """The facts in the embedded XML. No tree is built and no entity expanded, so the cost is bounded by its size."""

    def __init__(self, xml: bytes) -> None:
        self.part: str | None = None
        self.platform: list[str] = []
        self.kernels: list[str] = []
        """A kernel's name for each of its instances."""
        self._open_elements: list[tuple[str, str]] = [("", "")]
        parser = expat.ParserCreate()
        parser.StartDoctypeDeclHandler = self._refuse_doctype
        parser.StartElementHandler = self._enter
        parser.EndElementHandler = lambda _: self._open_elements.pop()
        try:
            if xml:
                parser.Parse(xml.rstrip(b"\0").decode(errors="replace"), True)
        except expat.ExpatError as error:
            raise BadInput(f"its XML metadata is broken ({error})") from None

    def _refuse_doctype(self, *_: object) -> None:
        raise BadInput("its XML metadata has a DOCTYPE, which the vendor's tools never write")

    def _enter(self, tag: str, attributes: dict[str, str]) -> None:
        parent, parent_name = self._open_elements[-1]
        if len(self._open_elements) > 100:
            raise BadInput("its XML metadata is nested too deeply")
        self._open_elements.append((tag, attributes.get("name", "")))
        self.part = self.part or attributes.get("fpgaDevice") or None
        if tag == "platform":
            self.platform = [attributes.get(key, "") for key in ("vendor", "boardid", "name")]
        elif (parent, tag) == ("platform", "version"):
            self.platform += [attributes.get(key, "") for key in ("major", "minor")]
        elif (parent, tag) == ("kernel", "instance"):
            self.kernels.append(parent_name)


def _read(file: BinaryIO, size: int) -> Contents:
    if size < _HEADER.size:
        raise BadInput(f"it is truncated: {size} bytes, where the header alone takes {_HEADER.size}")
    length, interface, platform, uuid, count = _HEADER.unpack(file.read(_HEADER.size))
    if size < length:  # A longer file is fine: some tools leave bytes after the end.
        raise BadInput(f"it is truncated: {size} bytes of {length}")
    # The last section of some real files ends after the stated length, so the size of the file is the limit.
    sections = _Sections(file, count, size)
    metadata = _Metadata(sections.read(_METADATA))
    layout = sections.read(_IP_LAYOUT)
    bitstream = sections.start_of(_BITSTREAM, 64)
    agfi = parse_agfi(bitstream) if bitstream.startswith(AGFI.magic) else None
    shell = _device_type(_text(platform), metadata.platform)
    return Contents(
        format="awsxclbin" if agfi else "xclbin",
        uuid=str(UUID(bytes=uuid)),
        part=metadata.part,
        functions=Counter(_kernels(layout) if layout else metadata.kernels),
        type=_aws_type(f"{shell} {metadata.part}") if agfi else shell,
        interface_uuid=None if agfi else _interface_uuid(sections.read(_PARTITION_METADATA), interface),
        platform=_text(platform) or None,
        agfi=agfi,
    )


def _kernels(layout: bytes) -> list[str]:
    """Returns a kernel's name once for each of its compute units."""
    count = int.from_bytes(layout[:4], "little")
    end = _LAYOUT_HEADER.size + count * _LAYOUT_ENTRY.size
    if end > len(layout):
        raise BadInput(f"its IP_LAYOUT section claims {count} entries in {len(layout)} bytes")
    entries = _LAYOUT_ENTRY.iter_unpack(layout[_LAYOUT_HEADER.size : end])
    return [_text(name).partition(":")[0] for kind, name in entries if kind == _COMPUTE_UNIT]


def _interface_uuid(partition: bytes, in_header: bytes) -> str | None:
    """Prefers the UUID in the partition's device tree, which XRT checks. The header has a copy only from 2023.1 on."""
    for path, name, value in read_properties(partition) if partition else ():
        if path[:1] == (b"interfaces",) and name == b"interface_uuid":
            return normal_interface_uuid(_text(value))
    return normal_interface_uuid(in_header.hex())


def normal_interface_uuid(text: str) -> str | None:
    """Returns 32 lower-case hex digits. Zeros and any other text give None, which matches no card."""
    digits = text.replace("-", "").lower()
    return digits if re.fullmatch("[0-9a-f]{32}", digits) and int(digits, 16) else None


def _aws_type(description: str) -> str | None:
    """Returns the FPGA's generation. That alone decides what fits, since each image brings its own shell version."""
    return "aws-f2" if "vu47p" in description else "aws-f1" if "vu9p" in description else None


def shell_type(platform: str) -> str:
    """Returns a platform's name with underscores, where older tools write colons and dots."""
    return re.sub("[:.]", "_", platform)


def _device_type(stated: str, described: list[str]) -> str | None:
    """Returns the platform's name as XRT spells it. The XML completes the header's copy, which can be cut short."""
    short, full = (shell_type(name) for name in (stated, "_".join(filter(None, described))))
    return (full if full.startswith(short) else short) or None


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="replace")


XCLBIN = Format(magic=b"xclbin2\0", suffixes=(".xclbin", ".awsxclbin"), read=_read)
