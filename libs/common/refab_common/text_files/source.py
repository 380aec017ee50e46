"""Reads the text of a file that a person wrote, whatever encoding and line endings their editor chose."""

import gzip
import io
import json
import os
import re
import stat
import zlib
from pathlib import Path
from typing import BinaryIO

from refab_common.errors import BadInput
from refab_common.limits import check_count, check_size
from refab_common.system.unix_users import opener
from refab_common.units import MIB

LARGEST_FILE = 16 * MIB
LARGEST_WORKFLOW = 256 * MIB
LARGEST_YAML_WORKFLOW = 64 * MIB
MOST_LINES = 20_000_000


def error_at(path: Path, line: int, message: str) -> BadInput:
    return BadInput(f"{path}:{line}: {message}")


def read_source(path: Path, largest: int = LARGEST_FILE, comments: tuple[str, ...] = ()) -> str:
    """Returns the file's text, with plain newlines and without a byte order mark.

    The file may be gzipped, and may be UTF-8, UTF-16 or UTF-32. A line that begins with one of `comments` may be in any
    encoding.
    """
    return _decoded(path, _unzipped(path, largest), comments)


def read_keeping_bytes(path: Path, largest: int = LARGEST_FILE) -> str:
    """Like `read_source`, but bytes that are not UTF-8 are kept, as Slurm and HTCondor keep them in their files."""
    return _decoded(path, _unzipped(path, largest), keep_bytes=True)


def read_utf8(path: Path, largest: int) -> bytes:
    """Like `read_source`, but returns UTF-8 bytes. A large file that needs no change is not copied."""
    data = _unzipped(path, largest)
    return data if data.isascii() and b"\r" not in data and b"\0" not in data else _decoded(path, data).encode()


def _unzipped(path: Path, largest: int) -> bytes:
    try:
        with open(path, "rb", opener=opener) as file:
            data = _read_up_to(path, file, largest)
        if data.startswith(b"\x1f\x8b"):
            data = _gunzip_within_limit(path, data, largest)
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise BadInput(f"{path}: is gzipped, but damaged or cut short; copy it again") from None
    except FileNotFoundError:
        raise BadInput(f"{path}: no such file; check the path") from None
    except IsADirectoryError:
        raise BadInput(f"{path}: is a folder; give the path of a file") from None
    except OSError as error:
        raise BadInput(f"{path}: cannot be read ({error.strerror}); check the path and its permissions") from None
    if len(data) > MOST_LINES:
        lines = max(data.count(b"\n"), data.count(b"\r"))
        check_count(f"lines in {path}", lines, MOST_LINES, "check that it is the right file")
    return data


def _read_up_to(path: Path, file: BinaryIO, largest: int) -> bytes:
    status = os.fstat(file.fileno())
    is_device = stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode)
    if is_device and not (file.isatty() or os.path.samestat(status, os.stat(os.devnull))):
        raise BadInput(f"{path}: is a device; give the path of a file")
    check_size(f"{path}:", status.st_size, largest)
    data = file.read(status.st_size + 1)
    if len(data) > status.st_size:  # A pipe has no size.
        data += file.read(largest)
        check_size(f"{path}:", len(data), largest)
    return data


def _gunzip_within_limit(path: Path, packed: bytes, largest: int) -> bytes:
    """Measures the unpacked size first, so that a small file that unpacks to a huge one takes no memory."""
    with gzip.GzipFile(fileobj=io.BytesIO(packed)) as file:
        while file.read(MIB):
            check_size(f"{path}: unpacked, it", file.tell(), largest)
        size = file.tell()
        file.rewind()
        return file.read(size)


def _decoded(path: Path, data: bytes, comments: tuple[str, ...] = (), keep_bytes: bool = False) -> str:
    encoding = json.detect_encoding(data)  # YAML tells encodings apart by the same rule as JSON.
    keep_bytes = keep_bytes and encoding.startswith("utf-8")
    text = data.decode(encoding, "surrogateescape" if keep_bytes else "replace")
    readable = text if keep_bytes and _is_unix_script(text) else _with_plain_newlines(text)
    if "\0" in readable:
        raise error_at(path, line_of(readable, readable.index("\0")), "this is binary data; give a text file")
    if keep_bytes:
        return readable
    try:
        data.decode(encoding)
    except UnicodeDecodeError:
        for number, line in enumerate(readable.split("\n"), 1):
            if "\ufffd" in line and not line.startswith(comments):
                raise error_at(path, number, "this is not UTF-8 text; save the file as UTF-8") from None
    return readable


def line_of(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _is_unix_script(text: str) -> bool:
    """In such a script, a carriage return is data for a command, as in `tr -d '^M'`, and does not end a line."""
    return text.startswith("#!") and "\r\n" not in text and not re.search("^#.*\r", text, re.MULTILINE)


def _with_plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
