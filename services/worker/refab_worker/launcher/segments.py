"""The launcher's side of the spool, which it keeps bounded even while no worker runs.

A stream is a row of files `JOB-ATTEMPT.STREAM.OFFSET`, and its last one gets the suffix `.done` when the job has ended.
Bytes that found no room are a gap between two files, so their count is never lost.
"""

import json
import os
import time
from contextlib import suppress
from functools import cache
from itertools import islice

LIMITS = ".limits"
"""The suffix of the file beside the spool in which the worker leaves the spool's size and patience."""

BLOCK_BYTES, LARGEST_SEGMENT = 4096, 4 << 20
RESERVE_BYTES = 32 << 20
"""Journals and the worker's database share the disk."""

PAUSE_SECONDS, WITNESSES = 0.005, 1000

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


class Room:
    """Whether the spool takes more. It is measured once for each segment's worth of writing."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        try:
            with open(f"{folder}{LIMITS}") as file:
                self._limit, self._patience = json.load(file)
        except (OSError, ValueError):  # The disk was full when the worker started.
            self._limit, self._patience = 16 * LARGEST_SEGMENT, 0
        self.segment_bytes = min(max(self._limit // 16, BLOCK_BYTES), LARGEST_SEGMENT)
        self._credit, self._measure_at = 0, 0.0
        self._full_since: float | None = None
        self._witnesses: list[str] = []

    def is_free(self) -> bool:
        if self._credit <= 0 and (began := time.monotonic()) >= self._measure_at:
            if self._has_space():
                self._credit = self.segment_bytes
            else:
                self.refuse()
                self._measure_at = time.monotonic() + max(PAUSE_SECONDS, 10 * (time.monotonic() - began))
        return self._credit > 0

    def is_worth_waiting_for(self) -> bool:
        return self._full_since is None or time.monotonic() < self._full_since + self._patience

    def take(self, size: int) -> None:
        if self._credit > 0:
            self._full_since = None
        self._credit -= size

    def refuse(self) -> None:
        self._credit, self._full_since = 0, self._full_since or time.monotonic()

    def _has_space(self) -> bool:
        """A file that is being written does not count, since no waiting would free it."""
        held, names = 0, set()
        for files in list_segments(self._folder).values():
            for _, name in files if files[-1][1].endswith(".done") else files[:-1]:
                with suppress(FileNotFoundError):
                    size = os.stat(f"{self._folder}/{name}").st_size
                    held += max(size, BLOCK_BYTES)
                    names.update([name] if size else [])
        if not names.issuperset(self._witnesses):
            self._full_since = None  # It drains, even if other launchers have taken the room.
        self._witnesses = list(islice(names, WITNESSES))
        disk = os.statvfs(self._folder)
        return not held or (held < self._limit and disk.f_bavail * disk.f_frsize > RESERVE_BYTES)


room_in = cache(Room)


class SpooledStream:
    def __init__(self, path: str) -> None:
        self._path, self._room = path, room_in(os.path.dirname(path))
        self._file: int | None = None
        self._start = self._end = 0
        """Of the file that is being written."""
        self._length = 0
        self._unwritten = b""
        """The stream's last bytes, if the disk refused them."""

    def is_ready(self) -> bool:
        """False while the job should wait for room."""
        if self._unwritten and self._room.is_free():
            self.write(b"")
        return (not self._unwritten and self._room.is_free()) or not self._room.is_worth_waiting_for()

    def write(self, data: bytes) -> None:
        self._length += len(data)
        data, self._unwritten = self._unwritten + data, b""
        if not (self._room.is_free() or self._room.is_worth_waiting_for()):
            return
        try:
            while data:
                written = os.write(self._file_at(self._length - len(data)), data)
                self._room.take(max(written, BLOCK_BYTES if self._end == self._start else 0))
                self._end, data = self._end + written, data[written:]
        except OSError:
            self._room.refuse()
            self._unwritten = data if self._room.is_worth_waiting_for() else b""
            with suppress(OSError):  # So that the worker may delete the file before it.
                self._begin(self._end)

    def _file_at(self, offset: int) -> int:
        if self._file is None or offset > self._end or self._end - self._start >= self._room.segment_bytes:
            return self._begin(offset)
        return self._file

    def _begin(self, offset: int) -> int:
        file = os.open(f"{self._path}.{offset}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        if self._file is not None:
            os.close(self._file)
        self._file, self._start, self._end = file, offset, offset
        return file

    def close(self) -> None:
        while self._unwritten:  # They are dropped once the spool's patience is over.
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
