"""Writes and reads export files, which have one CloudEvent on each line.

Each line ends with a `seal`: a CRC-32 of all lines up to it, then `+` if more lines follow or `.` if it is the last. So
a reader notices a file that was edited or cut off, and can name the line. The first line also has the `format`.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any
from zlib import crc32

from pydantic_core import from_json, to_json

from refab_common.storage.formats import EXPORT_FORMAT, check_export
from refab_common.text_files.source import error_at, read_utf8
from refab_common.units import GIB

LARGEST_EXPORT = 2 * GIB
MORE, LAST = "+", "."
_SEAL_BYTES = len(',"seal":"12345678+"}')
_HEAD = re.compile(rb'\{"specversion":"1.0","id":"([^"\\]+/[0-9]{1,18})","source":"[^"]+","type":"([a-z-]+)"')
"""Matches the start of a line as Refab writes it, which gives the id and type without parsing the JSON."""
_REQUIRED_KEYS = {"id": str, "source": str, "type": str, "time": str, "data": dict}
"""The keys that every event has, and their types."""

CloudEvent = dict[str, Any]


class ExportLine:
    """One event of an export. Its JSON is parsed only on demand, since a replay can compare most lines as bytes."""

    __slots__ = ("_event", "id", "number", "serial", "source", "text", "type")

    def __init__(self, number: int, text: bytes, id: str, type: str, event: CloudEvent | None = None) -> None:
        self.number = number
        self.text = text
        self.id = id
        self.type = type
        self._event = event
        self.source, _, serial = id.rpartition("/")
        self.serial = int(serial)
        """The event's number at its source, whereas `number` is that of the line."""

    @property
    def event(self) -> CloudEvent:
        """The parsed event, without its seal and the export's format."""
        if self._event is None:
            self._event = from_json(self.text[:-_SEAL_BYTES] + b"}")
            self._event.pop("format", None)
        return self._event

    @property
    def seconds(self) -> float:
        """The event's time, in seconds since 1970."""
        return datetime.fromisoformat(self.event["time"]).timestamp()

    def has_data(self, data: bytes) -> bool:
        """Says whether the event's `data` is exactly these bytes. The same JSON with other spacing does not count."""
        return self.text.endswith(b',"data":' + data, 0, -_SEAL_BYTES)


def sealed(events: Iterable[CloudEvent]) -> Iterator[bytes]:
    """Yields the lines of an export. Each is held back until the next event shows whether it is the last."""
    checksum = 0
    before = b""
    for event in events:
        if before:
            yield before + f'{MORE}"}}\n'.encode()
        body = to_json(event if before else event | {"format": EXPORT_FORMAT})[:-1]
        checksum = crc32(body, checksum)
        before = b'%b,"seal":"%08x' % (body, checksum)
    if before:
        yield before + f'{LAST}"}}\n'.encode()


def read_lines(path: Path, *, whole: bool = True) -> Iterator[ExportLine]:
    """Yields a file's events, and raises BadInput on reaching a damaged line. If `whole` is set, seals are required."""
    yield from _checked(path, read_utf8(path, LARGEST_EXPORT).split(b"\n"), whole, can_stop=True)


def check_seals(path: Path, texts: Sequence[str]) -> None:
    """Raises BadInput if an export that was already read as text is damaged. An export without seals passes."""
    if texts and '"seal"' in texts[0]:
        for _ in _checked(path, (text.encode() for text in texts), whole=False, can_stop=False):
            pass


def _checked(path: Path, texts: Iterable[bytes], whole: bool, can_stop: bool) -> Iterator[ExportLine]:
    """Yields the lines while checking their seals. `can_stop` says whether an error may suggest `--until`."""
    checksum = 0
    last_number = 0
    ended = False
    is_sealed = whole
    for number, text in enumerate(texts, 1):
        if number == 1:
            check_export(path, text)
        following = crc32(text[:-_SEAL_BYTES], checksum)
        # The usual line is intact and is not the last, so it needs no parsing.
        if not ended and text.endswith(b'%08x+"}' % following) and (head := _HEAD.match(text)):
            checksum = following
            last_number = number
            is_sealed = True
            yield ExportLine(number, text, head[1].decode(), head[2].decode())
            continue
        if not text.strip():
            continue
        if ended:
            raise error_at(path, number, "the export ended on the line before; give one export, as it was written")
        event = _parse(path, number, text)
        seal = event.pop("seal", None)
        if not last_number and seal is None and whole:
            advice = "replay needs all events, so export without --job, --node, --device, --type and --json"
            raise error_at(path, number, f"this event has no seal: {advice}")
        if is_sealed or seal is not None:
            is_sealed = True
            claimed = str(seal)[:8]
            # A tool may have written the same JSON with other spacing.
            checksum = following if f"{following:08x}" == claimed else crc32(to_json(event)[:-1], checksum)
            if f"{checksum:08x}" != claimed:
                raise error_at(path, number, "this line was edited, or lines before it were removed; export again")
            ended = str(seal).endswith(LAST)
        last_number = number
        event.pop("format", None)
        yield ExportLine(number, text, event["id"], event["type"], event)
    if not last_number:
        raise error_at(path, 1, "there are no events; `refab events export` writes them")
    if is_sealed and not ended:
        advice = f"export again, or stop at --until {last_number}" if can_stop else "export again"
        raise error_at(path, last_number, f"the file is cut off after this line; {advice}")


def _parse(path: Path, number: int, text: bytes) -> CloudEvent:
    try:
        event: CloudEvent = from_json(text)
    except ValueError as error:
        problem = "is cut off" if "EOF" in str(error) else "is not JSON"
        raise error_at(path, number, f"this line {problem}; export again") from None
    if not (
        isinstance(event, dict)
        and all(type(event.get(key)) is kind for key, kind in _REQUIRED_KEYS.items())
        and event["id"].rpartition("/")[2].isdecimal()
    ):
        raise error_at(path, number, "this is not one of Refab's events; `refab events export` writes one on each line")
    return event
