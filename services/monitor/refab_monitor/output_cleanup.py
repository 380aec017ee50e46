"""Applies the retention rules to job output: it rotates and compresses files, and deletes the oldest."""

import logging
import os
import shutil
import time
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from refab_common.system.retention import BLOCK_BYTES, Cutoff, Retention, Stamp, compress, stamp
from refab_common.units import format_size
from refab_monitor.output import ROTATED, OutputFiles, StreamFiles

COMPRESSING_SECONDS = 0.5
"""The time that one cleanup may spend on compression, so that a flood of output cannot delay deletion."""

REMEMBERED_FILES = 10_000
QUIET_SECONDS = 1800
"""Beyond `REMEMBERED_FILES`, the age of a live file that was not written for this long is its modification time."""

log = logging.getLogger(__name__)


class OutputCleaner:
    """The part that keeps the output folder within the limits on age, size for each job and total size.

    Its methods block, and the `OutputManager` calls them one at a time. A *job* here is the list of the live files of
    that job's streams, and a `Stamp` is a file's modification time and size on disk.

    A stream's *live file* is the one that new output is appended to. A `Cutoff` is the time up to which files are
    deleted, with the rule that demands it.
    """

    def __init__(self, files: OutputFiles, rules: Retention) -> None:
        self._files = files
        self._rules = rules
        self._kept_bytes = 0
        self._first_seen: dict[tuple[Path, int], float] = {}
        """When each live file, named by its path and starting offset, was first seen to hold something."""
        self._dropped: Counter[str] = Counter()
        self._seconds_left = 0.0

    @property
    def is_over_limit(self) -> bool:
        return self._kept_bytes + self._files.grown > self._rules.total_size

    def clean_rotated(self, now: float) -> None:
        """Cleans up only the jobs that have had a file rotated."""
        with self._files.lock:
            rotated = self._files.rotated
            self._files.rotated = set()
        self._seconds_left = COMPRESSING_SECONDS
        for job in _jobs_in({live.parent for live in rotated}, {live.name.partition("-")[0] for live in rotated}):
            self._clean_job(job, now)
        self._report()

    def clean_all(self, now: float) -> list[int]:
        """Cleans up every job, and returns the submissions of which only the `.dropped` links remain."""
        grown = self._files.grown
        folders = list(self._files.folder.glob("[0-9]*/"))
        in_use = set()
        self._seconds_left = COMPRESSING_SECONDS
        times, sizes = array("d"), array("q")
        for job in _jobs_in(folders):
            in_use.add(job[0].parent)
            for at, size in self._clean_job(job, now):
                times.append(at)
                sizes.append(size)
        self._kept_bytes = sum(sizes)
        if self._kept_bytes > self._rules.total_size * 9 // 10:
            cutoff = self._rules.cutoff_of_all(zip(times, sizes, strict=True))
            kept = (one for job in _jobs_in(folders) for live in job for one in self._drop(live, cutoff))
            self._kept_bytes = sum(size for _, size in kept)
        with self._files.lock:
            self._files.grown -= grown
        self._first_seen = {key: at for key, at in self._first_seen.items() if now - at < 2 * self._rules.segment_age}
        self._report()
        return [int(folder.name) for folder in folders if folder not in in_use and folder.name.isdigit()]

    def forget(self, submissions: Iterable[int]) -> None:
        """Deletes the submissions' folders, with the links that say why their output was dropped."""
        for submission in submissions:
            with self._files.lock:
                shutil.rmtree(self._files.folder / str(submission), ignore_errors=True)

    def _clean_job(self, job: list[Path], now: float) -> list[Stamp]:
        """Rotates, compresses and expires one job's files, and returns the stamps of those that stay."""
        stamps = [one for live in job for one in _stamps(self._rotate_and_compress(live, now))]
        cutoff = self._rules.cutoff_of_one(stamps, now)
        if any(at <= cutoff.at for at, _ in stamps):
            return [one for live in job for one in self._drop(live, cutoff)]
        return stamps

    def _rotate_and_compress(self, live: Path, now: float) -> StreamFiles:
        """Rotates the live file if it is old enough, and compresses rotated segments while there is time left."""
        stream = StreamFiles(live)
        try:
            if stream.length - stream.start > BLOCK_BYTES:  # A smaller one would take more disk when rotated.
                key = (live, stream.start)
                written = stamp(live)[0]
                first_seen = self._first_seen.setdefault(key, written)
                if len(self._first_seen) > REMEMBERED_FILES and first_seen == written < now - QUIET_SECONDS:
                    del self._first_seen[key]
                if now - first_seen >= self._rules.segment_age:
                    with self._files.lock:
                        stream = StreamFiles(live)
                        stream.rotate()
            uncompressed = [segment for segment in stream.rotated if "." not in segment.name]
            for segment in uncompressed:
                if self._seconds_left <= 0:
                    with self._files.lock:
                        self._files.rotated.add(live)
                    break
                began = time.monotonic()
                compress(stream.path(segment))
                self._seconds_left -= time.monotonic() - began
        except FileNotFoundError:  # Its job's output has just been discarded.
            return stream
        except OSError as error:  # Expiry must go on, since it is what frees a full disk.
            log.warning("%s stays uncompressed: %s", live, error)
            return StreamFiles(live)
        return StreamFiles(live) if uncompressed else stream

    def _drop(self, live: Path, cutoff: Cutoff) -> list[Stamp]:
        """Deletes the stream's segments up to the cutoff, and returns the stamps of those that stay."""
        with self._files.lock:
            stream = StreamFiles(live)
            ends = [segment.end for segment in stream.segments if stamp(stream.path(segment))[0] <= cutoff.at]
            if ends:
                self._dropped[cutoff.cause] += stream.drop_to(ends[-1], f"expired, being {cutoff.cause}")
            return _stamps(stream)

    def _report(self) -> None:
        for cause, count in self._dropped.items():
            fields = {"dropped_bytes": count, "cause": cause}
            log.info("dropped %s of job output: %s", format_size(count), cause, extra=fields)
        self._dropped.clear()


def _jobs_in(folders: Iterable[Path], only: set[str] | None = None) -> Iterator[list[Path]]:
    """For each job that has output, the live files of its streams."""
    for folder in folders:
        jobs: dict[str, set[str]] = {}
        with suppress(FileNotFoundError, NotADirectoryError):
            for name in os.listdir(folder):
                if (live := name.removesuffix(ROTATED)).endswith((".stdout", ".stderr")):
                    jobs.setdefault(live.partition("-")[0], set()).add(live)
        for job in jobs.keys() & only if only else jobs:
            yield [folder / name for name in sorted(jobs[job])]


def _stamps(stream: StreamFiles) -> list[Stamp]:
    stamps = []
    for segment in stream.segments:
        with suppress(FileNotFoundError):
            stamps.append(stamp(stream.path(segment)))
    return stamps
