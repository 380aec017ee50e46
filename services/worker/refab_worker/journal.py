"""Reads a launcher's journal, and proves a launcher gone."""

import fcntl
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from refab_common.contracts.events import JobUsageSampled


@dataclass
class Current:
    """The job that the journal has an intent for, and no exit."""

    ticket: int
    job: str
    attempt: int
    pid: int | None = None
    at: float = 0


@dataclass
class News:
    started: list[Any] = field(default_factory=list)
    exited: list[Any] = field(default_factory=list)
    returned: list[int] = field(default_factory=list)
    samples: list[JobUsageSampled] = field(default_factory=list)
    ended: bool = False
    has_output: bool = False


class Journal:
    def __init__(self, path: Path, node: str) -> None:
        self._node = node
        self._file = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        self._offset = 0
        self.current: Current | None = None
        self.has_had_a_job = False

    def read(self) -> News:
        """The whole lines written since the last call."""
        news = News()
        data = os.pread(self._file, os.fstat(self._file).st_size - self._offset, self._offset)
        lines = data[: data.rfind(b"\n") + 1]
        self._offset += len(lines)
        for kind, *values in _parse(lines):
            job = self.current
            if kind == "intent":
                self.current, self.has_had_a_job = Current(*values), True
            elif kind == "started" and job:
                _, job.at, job.pid = values
                news.started.append(values[:2])
            elif kind == "usage" and job:
                _, at, memory, peak = values
                news.samples.append(self._sample(job, at, memory, peak, final=False))
            elif kind == "exited" and job:
                _, at, *_, peak, stdout_bytes, stderr_bytes = values
                news.exited.append(values)
                news.has_output |= bool(stdout_bytes or stderr_bytes)
                if peak is not None:
                    news.samples.append(self._sample(job, at, 0, peak, final=True))
                self.current = None
            elif kind == "returned":
                news.returned += values[0]
            news.has_output |= kind == "output"
            news.ended |= kind == "ended"
        return news

    def _sample(self, job: Current, at: float, memory: int, peak: int, final: bool) -> JobUsageSampled:
        return JobUsageSampled(
            job=job.job,
            attempt=job.attempt,
            node=self._node,
            at=at,
            memory_bytes=memory,
            peak_memory_bytes=peak,
            final=final,
        )

    def take_over(self) -> bool:
        """True if no launcher holds the journal. None will from now on, since a launcher takes only an empty one."""
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        os.write(self._file, b"\n")
        fcntl.flock(self._file, fcntl.LOCK_UN)
        return True

    def close(self) -> None:
        os.close(self._file)


def _parse(lines: bytes) -> list[list[Any]]:
    try:
        entries: list[list[Any]] = json.loads(b"[%b]" % lines[:-1].replace(b"\n", b","))
    except ValueError:
        # A full disk or a power cut left a line unfinished.
        whole = lines.splitlines()
        entries = [entry for line in whole for entry in _parse(line + b"\n")] if len(whole) > 1 else []
    return entries
