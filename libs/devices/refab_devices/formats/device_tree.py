"""Reads flattened device trees, the format in which an xclbin describes the shell that it was built for.

An *xclbin* is AMD's image file, and a *shell* is the fixed part of a card's design.
"""

import struct
from collections.abc import Iterator

from refab_common.errors import BadInput

_HEADER = struct.Struct(">I4xII")  # magic, offset of the nodes, offset of the property names
_MAGIC = 0xD00DFEED
_BEGIN_NODE, _END_NODE, _PROPERTY, _NOTHING, _END = 1, 2, 3, 4, 9
_MOST_LEVELS = 64
_LONGEST_NAME = 256


def read_properties(tree: bytes) -> Iterator[tuple[tuple[bytes, ...], bytes, bytes]]:
    """Yields each property's path of nodes below the root, its name and its value."""
    try:
        magic, position, names = _HEADER.unpack_from(tree)
        if magic != _MAGIC:
            raise ValueError("wrong magic number")
        path: list[bytes] = []
        while (token := struct.unpack_from(">I", tree, position)[0]) != _END:
            position += 4
            if token == _BEGIN_NODE and len(path) < _MOST_LEVELS:
                path.append(_name_at(tree, position))
                position += len(path[-1]) + 1
            elif token == _END_NODE:
                path.pop()
            elif token == _PROPERTY:
                size, name_offset = struct.unpack_from(">II", tree, position)
                position += 8
                yield tuple(path[1:]), _name_at(tree, names + name_offset), tree[position : position + size]
                position += size
            elif token != _NOTHING:
                raise ValueError("unexpected token")
            position += -position % 4
    except (struct.error, ValueError, IndexError):
        raise BadInput("the device tree that describes its shell is broken") from None


def _name_at(tree: bytes, start: int) -> bytes:
    return tree[start : tree.index(b"\0", start, start + _LONGEST_NAME)]
