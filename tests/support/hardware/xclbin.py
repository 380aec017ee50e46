"""Synthetic xclbin files."""

import struct
from uuid import UUID

BITSTREAM, METADATA, IP_LAYOUT, PARTITION_METADATA = 0, 2, 8, 20
IMAGE_UUID = "12345678-9abc-def0-1234-56789abcdef0"
PART = "virtexuplus:xcu250:figd2104:-2L:e"
PLATFORM = "xilinx_u250_gen3x16_xdma_4_1_202210_1"
# What a real Alveo U55C and its images say.
U55C_SHELL = "xilinx_u55c_gen3x16_xdma_base_3"
U55C_PLATFORM = "xilinx_u55c_gen3x16_xdma_3_202210_1"
U55C_INTERFACE = "b7ac1abe1e3e1cb686d5a81232452676"


def build_xclbin(
    units: list[str],
    *,
    uuid: str = IMAGE_UUID,
    part: str = PART,
    platform: str = PLATFORM,
    bitstream: bytes | None = b"\xaa\x99\x55\x66" * 16,
    with_layout: bool = True,
    xml: bytes | None = None,
    partition: bytes | None = None,
    header_interface: str = "0" * 32,
) -> bytes:
    """An image with these `kernel:instance` units. A bitstream of `agfi-` and 17 digits makes it an AWS image."""
    sections = {METADATA: _metadata(units, part) if xml is None else xml}
    if with_layout:
        entries = [(1, unit) for unit in units] + [(4, "ddr4_0"), (7, "arm_kernel:arm_kernel_1")]
        sections[IP_LAYOUT] = struct.pack("<i4x", len(entries)) + b"".join(
            struct.pack("<I12x64s", kind, name.encode()) for kind, name in entries
        )
    if partition is not None:
        sections[PARTITION_METADATA] = partition
    if bitstream is not None:
        sections[BITSTREAM] = bitstream
    table, offset = b"", 456 + 40 * len(sections)
    for kind, data in sections.items():
        table += struct.pack("<I20xQQ", kind, offset, len(data))
        offset += len(data)
    header = bytearray(456)
    struct.pack_into("<8si", header, 0, b"xclbin2", -1)
    struct.pack_into("<Q", header, 304, offset)
    struct.pack_into("16s", header, 336, bytes.fromhex(header_interface))
    struct.pack_into("<64s16s", header, 352, platform.encode(), UUID(uuid).bytes)
    struct.pack_into("<I", header, 448, len(sections))
    return bytes(header) + table + b"".join(sections.values())


def build_u55c_xclbin(units: list[str], *, uuid: str = IMAGE_UUID, interface: str = U55C_INTERFACE) -> bytes:
    return build_xclbin(units, uuid=uuid, platform=U55C_PLATFORM, partition=build_partition(interface))


def build_partition(interface: str) -> bytes:
    """A device tree with `/interfaces/@0/interface_uuid`, after a property of that name in another node."""

    def padded(text: str) -> bytes:
        return text.encode() + bytes(4 - len(text) % 4)

    def node(name: str, content: bytes) -> bytes:
        return struct.pack(">I", 1) + padded(name) + content + struct.pack(">I", 2)

    def uuid_property(value: str) -> bytes:
        return struct.pack(">III", 3, len(value) + 1, 0) + padded(value)

    children = node("other", uuid_property("1" * 32)) + node("interfaces", node("@0", uuid_property(interface)))
    nodes, names = node("", children) + struct.pack(">I", 9), b"interface_uuid\0"
    start, end = 56, 56 + len(nodes)
    header = struct.pack(">10I16x", 0xD00DFEED, end + len(names), start, end, 40, 17, 16, 0, len(names), len(nodes))
    return header + nodes + names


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
