"""Reads a launcher's journal, and finds out whether the launcher is still alive.

The *journal* is the file to which a launcher appends one JSON list for each thing that happens. `refab_worker.launcher`
lists the kinds of entry. A *runner* is one launcher process at work for one allocation.
"""

import fcntl
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from refab_common.contracts.events import JobUsageSampled
from refab_common.contracts.usage import Usage
from refab_common.escaped_bytes import show_bytes
from refab_common.units import MIB

TINY_BYTES = 16 * MIB
TINY_JOBS = 200
TINY_SAMPLE_EVERY = 16
"""A job is tiny if it stays below 16 MiB and ends before its first sample. After a runner's first 200 tiny jobs, the
monitor gets the usage of only every 16th. Jobs far into an array are thinned out after the first 16 already, because
the array's earlier jobs have given the monitor its 200, and many runners may share that array."""


@dataclass
class CurrentJob:
    """The job that is starting or running: the journal has announced it (`intent`), but has no `exited` line."""

    ticket: int
    job: str
    attempt: int
    profile: str = ""
    """The name under which the monitor learns the memory use of similar jobs: those of one owner and name."""
    pid: int | None = None
    started_at: float = 0
    children: dict[int, float] = field(default_factory=dict)
    """The pids of the launcher's children, each with a time at which it was seen."""
    sample: JobUsageSampled | None = None
    """Its latest usage sample."""
    has_result: bool = False
    small_result: bytes | None = None


@dataclass
class JournalUpdate:
    """What a journal's new lines say. The first three lists have the fields of `notices.LauncherReported`."""

    started: list[Any] = field(default_factory=list)
    exited: list[Any] = field(default_factory=list)
    suspended: list[Any] = field(default_factory=list)
    returned: list[int] = field(default_factory=list)
    results: dict[int, bytes | None] = field(default_factory=dict)
    """The results of the Python calls in `exited`, by ticket. None stands for one that is in a file of its own."""
    job_with_result: str = ""
    """The id of one of those calls. The worker names this job when it sends the results to the file store."""
    samples: list[JobUsageSampled] = field(default_factory=list)
    ended: bool = False
    has_output: bool = False


class Journal:
    """The worker's reader of one launcher's journal. It keeps its position, and what it has learnt of the current job.

    Only the launcher appends entries, and it holds a lock on the file for as long as it lives and serves the runner.
    """

    def __init__(self, path: Path, node: str) -> None:
        self.path = path
        self._node = node
        self._file = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        self._offset = 0
        self.current: CurrentJob | None = None
        self.has_had_a_job = False
        self.cgroup: str | None = None
        self._tiny_jobs = 0

    def read(self) -> JournalUpdate:
        """Reads the complete lines that have been written since the last call."""
        update = JournalUpdate()
        data = os.pread(self._file, os.fstat(self._file).st_size - self._offset, self._offset)
        lines = data[: data.rfind(b"\n") + 1]
        self._offset += len(lines)
        for kind, *values in _parse(lines):
            job = self.current
            if kind == "intent":
                self.current = CurrentJob(*values)
                self.has_had_a_job = True
            elif kind == "started" and job:
                _, job.started_at, job.pid = values
                update.started.append(values[:2])
            elif kind == "usage" and job:
                job.sample = self._sample(job, *values[1:])
                update.samples.append(job.sample)
            elif kind == "children" and job:
                job.children = dict.fromkeys(values[1], values[0])
            elif kind == "suspended":
                update.suspended.append(values)
            elif kind == "cgroup":
                self.cgroup = values[0]
            elif kind == "result" and job:
                job.has_result = True
                job.small_result = bytes.fromhex(values[1]) if values[1:] else None
            elif kind == "exited" and job:
                _, at, outcome, exit_code, detail, peak, stdout_bytes, stderr_bytes, usage, *_ = values
                values[4] = detail and show_bytes(detail)  # It may quote a name that is not UTF-8.
                update.exited.append(values)
                if job.has_result:
                    update.results[job.ticket] = job.small_result
                    update.job_with_result = job.job
                update.has_output |= bool(stdout_bytes or stderr_bytes)
                if usage and self._is_worth_a_sample(job, peak):
                    # A job that failed early says little about the memory that jobs of its profile need.
                    typical = (outcome, exit_code) == ("exited", 0) or outcome == "memory-limit"
                    profile = job.profile if typical else None
                    update.samples.append(self._sample(job, at, peak, usage, final=True, profile=profile))
                self.current = None
            elif kind == "returned":
                update.returned += values[0]
            update.has_output |= kind == "output"
            update.ended |= kind == "ended"
        return update

    def _is_worth_a_sample(self, job: CurrentJob, peak: int) -> bool:
        if job.sample or peak >= TINY_BYTES:
            return True
        self._tiny_jobs += 1
        is_far_into_an_array = int(job.job.partition(".")[2] or 0) > TINY_JOBS
        always_sampled = TINY_SAMPLE_EVERY if is_far_into_an_array else TINY_JOBS
        return self._tiny_jobs <= always_sampled or self._tiny_jobs % TINY_SAMPLE_EVERY == 0

    def _sample(self, job: CurrentJob, at: float, peak: int, usage: dict[str, Any], **fields: Any) -> JobUsageSampled:
        return JobUsageSampled(
            job=job.job,
            attempt=job.attempt,
            node=self._node,
            at=at,
            memory_bytes=usage["recent"],  # The peak since the previous sample.
            peak_memory_bytes=peak,
            usage=Usage.model_validate(usage),
            age=round(at - job.started_at, 4),
            **fields,
        )

    def take_over(self) -> bool:
        """Returns True if no launcher holds the journal's lock.

        It then appends a newline. A launcher refuses a journal that is not empty, so none can start on this one later.
        """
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
        # One call for all lines is much faster than one for each.
        return list(json.loads(b"[%b]" % lines[:-1].replace(b"\n", b",")))
    except ValueError:
        # A full disk or a power cut left a line unfinished.
        whole = lines.splitlines()
        return [entry for line in whole for entry in _parse(line + b"\n")] if len(whole) > 1 else []
