"""Reads and writes times, durations, sizes and lists of hosts as Slurm does."""

import math
import os
import re
import time
from collections.abc import Iterable
from datetime import datetime
from itertools import groupby

from refab_common.units import MIB


def seconds_since_1970(text: str | None) -> float | None:
    """Reads a time in one of the gateway's replies."""
    return datetime.fromisoformat(text).timestamp() if text else None


def format_moment(seconds: float | None, if_none: str) -> str:
    """Writes a local time. SLURM_TIME_FORMAT may give another pattern for `strftime`."""
    pattern = os.environ.get("SLURM_TIME_FORMAT", "")
    pattern = pattern if "%" in pattern else "%Y-%m-%dT%H:%M:%S"
    return if_none if seconds is None else time.strftime(pattern, time.localtime(seconds))


def format_duration(seconds: float | None) -> str:
    """Writes `[D-]HH:MM:SS`, as `sacct` and `scontrol` do."""
    if seconds is None:
        return "UNLIMITED"
    minutes, second = divmod(int(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    return f"{f'{days}-' if days else ''}{hour:02}:{minute:02}:{second:02}"


def format_short_duration(seconds: float | None) -> str:
    """Writes `M:SS`, `H:MM:SS` or `D-HH:MM:SS`, as `squeue` does."""
    return format_duration(seconds).removeprefix("00:").removeprefix("0")


def format_cpu_time(seconds: float) -> str:
    """Writes `MM:SS.mmm` for less than an hour, as `sacct` does for measured CPU time."""
    if not 0 < seconds < 3600:
        return format_duration(seconds)
    return f"{format_duration(seconds)[3:]}.{int(seconds % 1 * 1000):03}"


def format_memory(size: int, unit: str | None = None) -> str:
    """Writes bytes in the given unit, or else in the largest one from M up that gives a whole number."""
    if unit:
        return f"{size / 1024 ** ('KMGTP'.index(unit) + 1):.2f}".removesuffix(".00") + unit
    number = math.ceil(size / MIB)
    units = "MGTP"
    while number and number % 1024 == 0 and len(units) > 1:
        number //= 1024
        units = units[1:]
    return f"{number}{units[0]}"


def natural_order(text: str) -> list[tuple[str, int]]:
    """A key that sorts `n2` before `n10`."""
    return [(words, int(digits or -1)) for words, digits in re.findall(r"([^0-9]*)([0-9]{0,30})", text)]


def compress_hosts(names: Iterable[str]) -> str:
    """Writes hosts in their given order, with runs as ranges. For example, n1, n2, n3 and m become `n[1-3],m`."""
    parts = []
    for prefix, run in groupby(names, lambda name: name.rstrip("0123456789")):
        numbers = [name[len(prefix) :] for name in run]
        if len(numbers) == 1 or "" in numbers:
            parts += [prefix + number for number in numbers]
            continue
        ranges: list[list[str]] = []
        for number in numbers:
            if ranges and number == f"{int(ranges[-1][-1]) + 1:0{len(ranges[-1][0])}}":
                ranges[-1][1:] = [number]
            else:
                ranges.append([number])
        parts.append(f"{prefix}[{','.join('-'.join(ends) for ends in ranges)}]")
    return ",".join(parts)
