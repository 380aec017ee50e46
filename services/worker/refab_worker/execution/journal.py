"""Reads a launcher's journal, and proves a launcher gone."""

import fcntl
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from refab_common.contracts.events import JobUsageSampled
from refab_common.contracts.usage import Usage
from refab_common.units import MIB

TINY_BYTES, TINY_JOBS, THINNING = 16 * MIB, 200, 16
"""Once a shift has had so many jobs that were tiny and too short for a sample, the monitor hears of one in so many."""


@dataclass
class Current:
    """The job that the journal has an intent for, and no exit."""

    ticket: int
    job: str
    attempt: int
    profile: str = ""
    pid: int | None = None
    at: float = 0
    children: dict[int, float] = field(default_factory=dict)
    """Those of the launcher, each with a time at which it was one."""
    sample: JobUsageSampled | None = None


@dataclass
class News:
    started: list[Any] = field(default_factory=list)
    exited: list[Any] = field(default_factory=list)
    suspended: list[Any] = field(default_factory=list)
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
        self.cgroup: str | None = None
        self._tiny_jobs = 0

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
                job.sample = self._sample(job, *values[1:])
                news.samples.append(job.sample)
            elif kind == "children" and job:
                job.children = dict.fromkeys(values[1], values[0])
            elif kind == "suspended":
                news.suspended.append(values)
            elif kind == "cgroup":
                self.cgroup = values[0]
            elif kind == "exited" and job:
                _, at, outcome, exit_code, _, peak, stdout_bytes, stderr_bytes, usage, *_ = values
                news.exited.append(values)
                news.has_output |= bool(stdout_bytes or stderr_bytes)
                if usage and self._is_news(job, peak):
                    # A job that failed early says little of what its kind needs.
                    tells = (outcome, exit_code) == ("exited", 0) or outcome == "memory-limit"
                    news.samples.append(self._sample(job, at, peak, usage, True, job.profile if tells else None))
                self.current = None
            elif kind == "returned":
                news.returned += values[0]
            news.has_output |= kind == "output"
            news.ended |= kind == "ended"
        return news

    def _is_news(self, job: Current, peak: int) -> bool:
        if job.sample or peak >= TINY_BYTES:
            return True
        self._tiny_jobs += 1
        return self._tiny_jobs <= TINY_JOBS or not self._tiny_jobs % THINNING

    def _sample(
        self, job: Current, at: float, peak: int, usage: dict[str, Any], final: bool = False, profile: str | None = None
    ) -> JobUsageSampled:
        return JobUsageSampled(
            job=job.job,
            attempt=job.attempt,
            node=self._node,
            at=at,
            memory_bytes=usage["recent"],
            peak_memory_bytes=peak,
            usage=Usage.model_validate(usage),
            age=round(at - job.at, 4),
            final=final,
            profile=profile,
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
