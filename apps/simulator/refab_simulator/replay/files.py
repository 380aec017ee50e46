"""The export file. Each line's `seal` is a checksum of all lines up to it, and says whether more follow."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

from pydantic_core import from_json, to_json

from refab_common.units import GIB
from refab_jobfiles.source import error_at, read_source

LARGEST_EXPORT = 2 * GIB
MORE, LAST = "+", "."
_SEAL_BYTES = len(',"seal":"12345678+"}')
_SHAPE = {"id": str, "source": str, "type": str, "time": str, "data": dict}

CloudEvent = dict[str, Any]


class Line(NamedTuple):
    number: int
    event: CloudEvent
    text: bytes


def sealed(events: Iterable[CloudEvent]) -> Iterator[bytes]:
    checksum, before = 0, b""
    for event in events:
        if before:
            yield before + f'{MORE}"}}\n'.encode()
        body = to_json(event)[:-1]
        checksum = crc32(body, checksum)
        before = b'%b,"seal":"%08x' % (body, checksum)
    if before:
        yield before + f'{LAST}"}}\n'.encode()


def read_lines(path: Path, *, whole: bool = True) -> Iterator[Line]:
    """A fault is raised only when its line is reached. Unless `whole`, the file need not be sealed."""
    checksum, last, ended, is_sealed = 0, 0, False, whole
    for number, text in enumerate(read_source(path, LARGEST_EXPORT).encode().split(b"\n"), 1):
        if not text.strip():
            continue
        if ended:
            raise error_at(path, number, "the export ended on the line before; give one export, as it was written")
        event = _parse(path, number, text)
        seal = event.pop("seal", None)
        if not last and seal is None and whole:
            advice = "replay needs all events, so export without --job, --node, --device, --type and --json"
            raise error_at(path, number, f"this event has no seal: {advice}")
        if is_sealed := is_sealed or seal is not None:
            before, claimed = checksum, str(seal)[:8]
            # A tool may have written the same JSON with other spacing.
            if f"{(checksum := crc32(text[:-_SEAL_BYTES], before)):08x}" != claimed:
                checksum = crc32(to_json(event)[:-1], before)
            if f"{checksum:08x}" != claimed:
                raise error_at(path, number, "this line was edited, or lines before it were removed; export again")
            ended = str(seal).endswith(LAST)
        last = number
        yield Line(number, event, text)
    if not last:
        raise error_at(path, 1, "there are no events; `refab events export` writes them")
    if is_sealed and not ended:
        raise error_at(path, last, f"the file is cut off after this line; export again, or stop at --until {last}")


def _parse(path: Path, number: int, text: bytes) -> CloudEvent:
    try:
        event: CloudEvent = from_json(text)
    except ValueError as error:
        problem = "is cut off" if "EOF" in str(error) else "is not JSON"
        raise error_at(path, number, f"this line {problem}; export again") from None
    if not (
        isinstance(event, dict)
        and all(type(event.get(key)) is kind for key, kind in _SHAPE.items())
        and event["id"].rpartition("/")[2].isdecimal()
    ):
        raise error_at(path, number, "this is not one of Refab's events; `refab events export` writes one on each line")
    return event
