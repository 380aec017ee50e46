"""The text of a file that a person wrote, whatever their editor saved it as."""

import gzip
import io
import json
import zlib
from pathlib import Path

from refab_common.errors import BadInput
from refab_common.units import MIB, format_size

LARGEST_FILE = 16 * MIB
LARGEST_WORKFLOW = 256 * MIB


def error_at(path: Path, line: int, message: str) -> BadInput:
    return BadInput(f"{path}:{line}: {message}")


def read_source(path: Path, largest: int = LARGEST_FILE) -> str:
    """Unzipped, decoded from UTF-8, UTF-16 or UTF-32, without a BOM, and with every line ending in a plain newline."""
    return _decoded(path, _unzipped(path, largest))


def read_utf8(path: Path, largest: int) -> bytes:
    """The same as bytes. A large file that needs no change is not copied."""
    data = _unzipped(path, largest)
    return data if data.isascii() and b"\r" not in data and b"\0" not in data else _decoded(path, data).encode()


def _unzipped(path: Path, largest: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(largest + 1)
        if data.startswith(b"\x1f\x8b") and len(data) <= largest:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(largest + 1)
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise BadInput(f"{path}: is gzipped, but damaged or cut short; copy it again") from None
    except FileNotFoundError:
        raise BadInput(f"{path}: no such file; check the path") from None
    except IsADirectoryError:
        raise BadInput(f"{path}: is a folder; give the path of a file") from None
    except OSError as error:
        raise BadInput(f"{path}: cannot be read ({error.strerror}); check the path and its permissions") from None
    if len(data) > largest:
        raise BadInput(f"{path}: is over {format_size(largest)}; check that it is the right file")
    return data


def _decoded(path: Path, data: bytes) -> str:
    encoding = json.detect_encoding(data)  # YAML tells encodings apart by the same rule as JSON.
    readable = _with_plain_newlines(data.decode(encoding, errors="replace"))
    if "\0" in readable:
        raise error_at(path, line_of(readable, readable.index("\0")), "this is binary data; give a text file")
    try:
        data.decode(encoding)
    except UnicodeDecodeError:
        line = line_of(readable, readable.index("\ufffd"))
        raise error_at(path, line, "this is not UTF-8 text; save the file as UTF-8") from None
    return readable


def line_of(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _with_plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
