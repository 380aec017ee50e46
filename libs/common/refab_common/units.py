"""Parses and formats sizes, durations and times in the way that people write them."""

import math
import re
import time
from datetime import UTC, date, datetime, timedelta

from refab_common.errors import BadInput

KIB, MIB, GIB, TIB = 1024, 1024**2, 1024**3, 1024**4

_NUMBER = r"[0-9]{1,18}(?:\.[0-9]*)?|\.[0-9]+"
_SIZE = re.compile(rf"({_NUMBER})\s*(?:([kmgt])(?:i?b|i)?|(b))?")
_BYTES = {"b": 1, "k": KIB, "m": MIB, "g": GIB, "t": TIB}
_NUMBER_WITH_TIME_UNIT = re.compile(rf"({_NUMBER})\s*(ms|s|m|h|d)\s*")
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_CLOCK = re.compile(r"(?:([0-9]{1,6})-)?([0-9]{1,6}):([0-5]?[0-9]):([0-5]?[0-9])")
_TIME_OF_DAY = re.compile(r"([0-9]{1,2}):([0-9]{2})(?::([0-9]{2}))?")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
LATEST_TIME = datetime(9000, 1, 1, tzinfo=UTC).timestamp()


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


def parse_time(value: str | float | datetime | timedelta, now: float | None = None) -> float:
    """Returns the seconds since 1970 for `2027-01-05T14:00:00Z`, `2027-01-05 14:00`, `14:00`, `+90s` or `now`.

    A time without a zone is in this machine's zone, and `14:00` is the next time that the clock shows 14:00. So call
    this on the user's machine, once, and send the result. A Python number is taken for seconds since 1970.
    """
    now = time.time() if now is None else now
    text = str(value).strip().upper()
    seconds: float | None
    try:
        if isinstance(value, int | float) and not isinstance(value, bool):
            seconds = float(value)
        elif isinstance(value, timedelta):
            seconds = now + value.total_seconds()
        elif isinstance(value, datetime):
            seconds = value.timestamp()
        elif text == "NOW":
            seconds = now
        elif text.startswith("+"):
            seconds = now + parse_duration(text[1:])
        elif clock := _TIME_OF_DAY.fullmatch(text):
            today = date.fromtimestamp(now)
            hour, minute, second = (int(part or 0) for part in clock.groups())
            first = datetime(today.year, today.month, today.day, hour, minute, second)
            later = (one for days in range(3) for one in _occurrences(first + timedelta(days)) if one >= now)
            seconds = next(later)
        elif _DATE.match(text):
            moment = datetime.fromisoformat(text)
            occurrences = [moment.timestamp()] if moment.tzinfo else _occurrences(moment)
            seconds = occurrences[0] if occurrences else None
        else:
            raise ValueError(text)
    except (ValueError, OverflowError, BadInput):
        raise BadInput(f"{value!r} is not a time; write it like 14:00, +90s or 2027-01-05T14:00:00Z") from None
    if seconds is None:
        raise BadInput(f"{value!r} does not exist in your time zone, where the clocks go forward then; choose another")
    if not 0 <= seconds < LATEST_TIME:
        raise BadInput(f"{value!r} is too far from now; give a time between the years 1970 and 9000")
    return round(seconds, 6)


def _occurrences(local: datetime) -> list[float]:
    """When the local clock shows this time. Daylight saving makes a clock skip some times, and show others twice."""
    candidates = {local.replace(fold=fold).timestamp() for fold in (0, 1)}
    return sorted(one for one in candidates if datetime.fromtimestamp(one) == local)


def format_time(seconds: float) -> str:
    """Writes a time in UTC to the second, in a form that `parse_time` reads. A core's messages use it."""
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def format_size(size: int) -> str:
    for unit, scale in (("TiB", TIB), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size >= scale:
            return f"{round(size / scale, 2 if scale > MIB else 1):g} {unit}"
    return f"{size} B"


def size_argument(size: int) -> str:
    """Writes a size exactly and as one word, such as `16G`, so that it can follow a flag in a command."""
    for unit, scale in (("T", TIB), ("G", GIB), ("M", MIB), ("K", KIB)):
        if size and size % scale == 0:
            return f"{size // scale}{unit}"
    return f"{size}B"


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
