"""Synthetic xclbin files."""

import struct
from uuid import UUID

BITSTREAM, METADATA, IP_LAYOUT = 0, 2, 8
IMAGE_UUID = "12345678-9abc-def0-1234-56789abcdef0"
PART = "virtexuplus:xcu250:figd2104:-2L:e"
PLATFORM = "xilinx_u250_gen3x16_xdma_4_1_202210_1"


def build_xclbin(
    units: list[str],
    *,
    uuid: str = IMAGE_UUID,
    part: str = PART,
    platform: str = PLATFORM,
    bitstream: bytes | None = b"\xaa\x99\x55\x66" * 16,
    with_layout: bool = True,
    xml: bytes | None = None,
) -> bytes:
    """An image with these `kernel:instance` units. A bitstream of `agfi-` and 17 digits makes it an AWS image."""
    sections = {METADATA: _metadata(units, part) if xml is None else xml}
    if with_layout:
        entries = [(1, unit) for unit in units] + [(4, "ddr4_0"), (7, "arm_kernel:arm_kernel_1")]
        sections[IP_LAYOUT] = struct.pack("<i4x", len(entries)) + b"".join(
            struct.pack("<I12x64s", kind, name.encode()) for kind, name in entries
        )
    if bitstream is not None:
        sections[BITSTREAM] = bitstream
    table, offset = b"", 456 + 40 * len(sections)
    for kind, data in sections.items():
        table += struct.pack("<I20xQQ", kind, offset, len(data))
        offset += len(data)
    header = bytearray(456)
    struct.pack_into("<8si", header, 0, b"xclbin2", -1)
    struct.pack_into("<Q", header, 304, offset)
    struct.pack_into("<64s16s", header, 352, platform.encode(), UUID(uuid).bytes)
    struct.pack_into("<I", header, 448, len(sections))
    return bytes(header) + table + b"".join(sections.values())


def _metadata(units: list[str], part: str) -> bytes:
    instances: dict[str, str] = {}
    for unit in units:
        kernel, _, instance = unit.partition(":")
        instances[kernel] = instances.get(kernel, "") + f'<instance name="{instance}"/>'
    kernels = "".join(f'<kernel name="{name}">{inner}</kernel>' for name, inner in instances.items())
    return (
        '<?xml version="1.0" encoding="UTF-8"?><project><platform><device/>'
        f'<device fpgaDevice="{part}"><core>{kernels}</core></device></platform></project>'
    ).encode()
