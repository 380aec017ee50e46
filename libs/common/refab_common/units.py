"""Parses and formats sizes and durations in the way that people write them."""

import math
import re

from refab_common.errors import BadInput

KIB, MIB, GIB, TIB = 1024, 1024**2, 1024**3, 1024**4

_NUMBER = r"[0-9]{1,18}(?:\.[0-9]*)?|\.[0-9]+"
_SIZE = re.compile(rf"({_NUMBER})\s*(?:([kmgt])(?:i?b|i)?|(b))?")
_BYTES = {"b": 1, "k": KIB, "m": MIB, "g": GIB, "t": TIB}
_NUMBER_WITH_TIME_UNIT = re.compile(rf"({_NUMBER})\s*(ms|s|m|h|d)\s*")
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_CLOCK = re.compile(r"(?:([0-9]{1,6})-)?([0-9]{1,6}):([0-5]?[0-9]):([0-5]?[0-9])")


def parse_size(value: str | float) -> int:
    """Returns the bytes in `512M`, `2GiB` or `1.5 g`. Units are powers of 1024, and a bare number means MiB."""
    match = _SIZE.fullmatch(str(value).strip().lower())
    if not match:
        raise BadInput(f"{value!r} is not a size; write it like 512M, 2G or 1.5GiB")
    return round(float(match[1]) * _BYTES[match[2] or match[3] or "m"])


def parse_duration(value: str | float) -> float:
    """Returns the seconds in `200ms`, `1h30m`, `01:30:00` or `2-00:00:00`. A bare number means seconds."""
    if isinstance(value, float) and 0 <= value < math.inf:  # A stored float may print with an exponent.
        return value
    text = str(value).strip().lower()
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if clock := _CLOCK.fullmatch(text):
        return float(sum(int(part or 0) * _SECONDS[unit] for part, unit in zip(clock.groups(), "dhms", strict=True)))
    if text and not _NUMBER_WITH_TIME_UNIT.sub("", text):
        return round(sum(float(number) * _SECONDS[unit] for number, unit in _NUMBER_WITH_TIME_UNIT.findall(text)), 6)
    raise BadInput(f"{value!r} is not a duration; write it like 200ms, 90s, 1h30m, 01:30:00 or 2-00:00:00")


def format_size(size: int) -> str:
    for unit, scale in (("TiB", TIB), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size >= scale:
            return f"{round(size / scale, 2 if scale > MIB else 1):g} {unit}"
    return f"{size} B"


def format_duration(seconds: float) -> str:
    if seconds < 1:
        return f"{round(seconds * 1000)}ms"
    if seconds < 60:
        return f"{round(seconds, 1):g}s"
    left = round(seconds)
    parts = []
    for unit in "dhms":
        count, left = divmod(left, int(_SECONDS[unit]))
        if count:
            parts.append(f"{count}{unit}")
    return "".join(parts)


def plural(count: float, noun: str) -> str:
    return f"{count:.10g} {noun}{'' if count == 1 else 's'}"
