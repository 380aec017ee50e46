"""Writes job output into the spool, and keeps the spool within its size limit even while no worker runs.

A stream is a series of *segments*: files called `JOB-ATTEMPT.STREAM.OFFSET`. The last one gets the suffix `.done` when
the job has ended. Bytes that were dropped for lack of room leave a gap between two segments, so their count is known.
"""

import json
import os
import time
from contextlib import suppress
from functools import cache
from itertools import islice

LIMITS_SUFFIX = ".limits"
"""The suffix of the file beside the spool in which the worker leaves the spool's size limit and timeout."""

BLOCK_BYTES, LARGEST_SEGMENT = 4096, 4 << 20
RESERVE_BYTES = 32 << 20
"""The disk space that the spool leaves free, for the journals and the worker's database."""

PAUSE_SECONDS = 0.005
REMEMBERED_FILES = 1000

Segments = dict[str, list[tuple[int, str]]]
"""For each stream, the offsets and names of its files, in order."""


def list_segments(folder: str) -> Segments:
    streams: Segments = {}
    for name in os.listdir(folder):
        stream, _, offset = name.removesuffix(".done").rpartition(".")
        if offset.isdigit() and stream.endswith((".stdout", ".stderr")):
            streams.setdefault(stream, []).append((int(offset), name))
    for files in streams.values():
        files.sort()
    return streams


class SpoolSpace:
    """A launcher's estimate of whether the spool, which all launchers share, has room for more output.

    Measuring the folder is slow, so each measurement that finds room gives a credit of one segment's bytes. If the
    spool stays full and nothing leaves it until the timeout, jobs no longer wait for it and their output is dropped.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        try:
            with open(f"{folder}{LIMITS_SUFFIX}") as file:
                self._limit, self._timeout = json.load(file)
        except (OSError, ValueError):  # The disk was full when the worker started.
            self._limit = 16 * LARGEST_SEGMENT
            self._timeout = 0
        self.segment_bytes = min(max(self._limit // 16, BLOCK_BYTES), LARGEST_SEGMENT)
        self._credit = 0
        self._measure_at = 0.0
        self._full_since: float | None = None
        self._files_last_seen: list[str] = []
        """If one of these files disappears, the worker is still shipping output."""

    def is_free(self) -> bool:
        if self._credit <= 0 and (began := time.monotonic()) >= self._measure_at:
            if self._has_space():
                self._credit = self.segment_bytes
            else:
                self.mark_full()
                self._measure_at = time.monotonic() + max(PAUSE_SECONDS, 10 * (time.monotonic() - began))
        return self._credit > 0

    def is_worth_waiting_for(self) -> bool:
        """False once the spool has been full for longer than the timeout."""
        return self._full_since is None or time.monotonic() < self._full_since + self._timeout

    def take(self, size: int) -> None:
        """Counts bytes that were written against the credit."""
        if self._credit > 0:
            self._full_since = None
        self._credit -= size

    def mark_full(self) -> None:
        self._credit = 0
        self._full_since = self._full_since or time.monotonic()

    def _has_space(self) -> bool:
        """Measures the spool. A file that is being written does not count, since no waiting would free it."""
        used = 0
        names = set()
        for files in list_segments(self._folder).values():
            for _, name in files if files[-1][1].endswith(".done") else files[:-1]:
                with suppress(FileNotFoundError):
                    size = os.stat(f"{self._folder}/{name}").st_size
                    used += max(size, BLOCK_BYTES)
                    if size:
                        names.add(name)
        if not names.issuperset(self._files_last_seen):
            self._full_since = None  # It drains, even if other launchers have taken the room.
        self._files_last_seen = list(islice(names, REMEMBERED_FILES))
        disk = os.statvfs(self._folder)
        return not used or (used < self._limit and disk.f_bavail * disk.f_frsize > RESERVE_BYTES)


space_in = cache(SpoolSpace)
"""Returns the launcher's one `SpoolSpace` for a folder."""


class SpooledStream:
    """The writer of one stream's segments. It starts a new one when the last is full, or after dropped bytes."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._space = space_in(os.path.dirname(path))
        self._file: int | None = None
        self._start = self._end = 0
        """The offsets in the stream at which the open segment starts and ends."""
        self._length = 0
        self._unwritten = b""
        """The stream's last bytes, if the disk refused them."""

    def is_ready(self) -> bool:
        """False while the job should wait for room."""
        if self._unwritten and self._space.is_free():
            self.write(b"")
        return (not self._unwritten and self._space.is_free()) or not self._space.is_worth_waiting_for()

    def write(self, data: bytes) -> None:
        self._length += len(data)
        data = self._unwritten + data
        self._unwritten = b""
        if not (self._space.is_free() or self._space.is_worth_waiting_for()):
            return
        try:
            while data:
                written = os.write(self._file_at(self._length - len(data)), data)
                self._space.take(max(written, BLOCK_BYTES if self._end == self._start else 0))
                self._end += written
                data = data[written:]
        except OSError:
            self._space.mark_full()
            self._unwritten = data if self._space.is_worth_waiting_for() else b""
            with suppress(OSError):  # So that the worker may delete the file before it.
                self._begin(self._end)

    def _file_at(self, offset: int) -> int:
        if self._file is None or offset > self._end or self._end - self._start >= self._space.segment_bytes:
            return self._begin(offset)
        return self._file

    def _begin(self, offset: int) -> int:
        file = os.open(f"{self._path}.{offset}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        if self._file is not None:
            os.close(self._file)
        self._file, self._start, self._end = file, offset, offset
        return file

    def close(self) -> None:
        while self._unwritten:  # They are dropped after the spool's timeout.
            self.write(b"")
            if self._unwritten:
                time.sleep(10 * PAUSE_SECONDS)
        with suppress(OSError):
            if self._end < self._length:
                self._begin(self._length)
        if self._file is not None:
            os.close(self._file)
            with suppress(OSError):
                os.rename(f"{self._path}.{self._start}", f"{self._path}.{self._start}.done")
