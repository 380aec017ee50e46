"""Reads a date and a time of day in any of the forms that Slurm's commands take."""

import re
from contextlib import suppress
from datetime import datetime, timedelta

from refab_common.errors import BadInput

_SECONDS_IN = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 604800}
_NAMED_TIMES = {"midnight": "00:00", "elevenses": "11:00", "noon": "12:00", "fika": "15:00", "teatime": "16:00"}


def parse_past_moment(text: str) -> float:
    """Reads a local time as `sacct -S` does, where a time without a date is today's."""
    return _parse_moment(text, is_future=False)


def parse_future_moment(text: str) -> float:
    """Reads a local time as `sbatch --begin` does, where a time without a day, or without a year, is the next one."""
    return _parse_moment(text, is_future=True)


def _parse_moment(text: str, is_future: bool) -> float:
    now = datetime.now()
    word = _NAMED_TIMES.get(text.lower(), text.lower())
    if relative := re.fullmatch(r"now(?:([+-][0-9]{1,9}) *([a-z]*))?", word):
        for unit, seconds in _SECONDS_IN.items():
            if unit.startswith(relative[2] or ""):
                return now.timestamp() + int(relative[1] or 0) * seconds
    with suppress(ValueError, OverflowError):
        clock = re.search(r"(?:^|[t -])([0-9]{1,2}):([0-9]{2})(?::([0-9]{2}))? *([ap]m)?$", word)
        if not clock:
            return _parse_date(word, now, is_future).timestamp()
        day = _parse_date(word[: clock.start()] or "today", now, is_future)
        hour = int(clock[1]) % 12 + 12 * (clock[4] == "pm") if clock[4] else int(clock[1])
        moment = day.replace(hour=hour, minute=int(clock[2]), second=int(clock[3] or 0))
        if is_future and not clock.start() and moment < now:
            moment += timedelta(days=1)
        return moment.timestamp()
    example = "now+1hour" if is_future else "now-2days"
    raise BadInput(f"Invalid time specification: {text}; write it like 2027-01-05T14:00, 14:00 or {example}")


def _parse_date(text: str, now: datetime, is_future: bool) -> datetime:
    """Reads `today`, `tomorrow`, `YYYY-MM-DD`, or `MM/DD[/YY]` with slashes, dots or nothing between the numbers."""
    today = datetime(now.year, now.month, now.day)
    if text in ("today", "tomorrow"):
        return today + timedelta(days=text == "tomorrow")
    if match := re.fullmatch(r"([0-9]{1,2})[/.]?([0-9]{2})(?:[/.]?([0-9]{2}))?", text):
        date = datetime(2000 + int(match[3]) if match[3] else now.year, int(match[1]), int(match[2]))
        return date.replace(year=now.year + 1) if is_future and not match[3] and date < today else date
    year, month, day = map(int, text.split("-"))
    return datetime(year, month, day)
