"""Decides when the logs of jobs and of services are rotated and deleted, and compresses them.

The supervisor of a local cluster imports this module, so it must not import a third-party library.
"""

import gzip
import math
import os
import shutil
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self

from refab_common.errors import BadInput
from refab_common.system.atomic_files import atomic_writer
from refab_common.units import GIB, MIB, format_duration, format_size, parse_duration, parse_size

BLOCK_BYTES = 4096
DAY = 86400.0

Stamp = tuple[float, int]
"""When a file was last written, and how many bytes of disk it takes."""


class Cutoff(NamedTuple):
    """Files that were last written at this time or earlier must be deleted. `cause` says why, for users."""

    at: float
    cause: str


class Retention(NamedTuple):
    """The limits on the age and size of logs. Each field is a REFAB_LOG_* variable.

    A log is a series of files called *segments*. The newest is rotated when it reaches `segment_size` or `segment_age`.
    Old segments are deleted after `retention`, or when one job's logs pass `job_size` or all logs pass `total_size`.
    """

    segment_size: int = 16 * MIB
    segment_age: float = DAY
    retention: float = 30 * DAY
    job_size: int = 4 * GIB
    total_size: int = 50 * GIB

    @classmethod
    def from_environment(cls) -> Self:
        given: dict[str, Any] = {}
        for field, default in cls._field_defaults.items():
            if text := os.environ.get(variable := f"REFAB_LOG_{field.upper()}"):
                try:
                    given[field] = parse_size(text) if isinstance(default, int) else parse_duration(text)
                except BadInput as error:
                    raise BadInput(f"{variable}: {error}") from None
                if not given[field]:
                    raise BadInput(f"{variable}: must be above 0")
        return cls(**given)

    @property
    def rotate_at(self) -> int:
        """The size at which to rotate. Segments are deleted whole, so they are kept small compared with the limits."""
        return min(self.segment_size, max(BLOCK_BYTES, min(self.job_size, self.total_size) // 4))

    def sweep_seconds(self, longest: float) -> float:
        """Returns how often to look for segments to rotate or delete."""
        return max(0.1, min(self.segment_age / 4, self.retention / 4, longest))

    def cutoff_of_one(self, files: Iterable[Stamp], now: float) -> Cutoff:
        """Returns the cutoff for the files of one job or one service."""
        by_age = Cutoff(now - self.retention, f"older than {format_duration(self.retention)}")
        by_size = Cutoff(_cutoff(files, self.job_size), f"over the limit of {format_size(self.job_size)} for one job")
        return max(by_age, by_size)

    def cutoff_of_all(self, files: Iterable[Stamp]) -> Cutoff:
        """Returns the cutoff for all files. It leaves a tenth free, so the next write needs no new sweep."""
        cause = f"over the limit of {format_size(self.total_size)} for all logs"
        return Cutoff(_cutoff(files, self.total_size * 9 // 10), cause)


def _cutoff(files: Iterable[Stamp], limit: int) -> float:
    """Returns the time of the newest file that does not fit within the limit, counting from the newest."""
    for at, size in sorted(files, reverse=True):
        limit -= size
        if limit < 0:
            return at
    return float("-inf")


def stamp(path: Path) -> Stamp:
    status = path.stat()
    return status.st_mtime, math.ceil(status.st_size / BLOCK_BYTES) * BLOCK_BYTES


def compress(path: Path) -> None:
    """Replaces the file with `PATH.gz`, which keeps its modification time. One of the two is whole at every moment."""
    status = path.stat()
    with atomic_writer(f"{path}.gz", mode=stat.S_IMODE(status.st_mode), temporary_name=".draft") as file:
        with path.open("rb") as plain, gzip.open(file, "wb", compresslevel=1) as packed:
            shutil.copyfileobj(plain, packed, MIB)
        file.flush()
        os.utime(file.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))
    path.unlink()
