"""Applies the rules of retention to job output."""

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
"""For each sweep, so that a flood of output cannot put expiry off."""

REMEMBERED_FILES, QUIET_SECONDS = 10_000, 1800
"""Beyond so many, one that has been quiet for so long is taken as finished. Its own time then tells its age."""

log = logging.getLogger(__name__)


class Sweeper:
    def __init__(self, files: OutputFiles, rules: Retention) -> None:
        self._files, self._rules = files, rules
        self._kept = 0
        self._begun: dict[tuple[Path, int], float] = {}
        """When each live file, by its offset, was first seen to hold something."""
        self._dropped: Counter[str] = Counter()
        self._seconds_left = 0.0

    @property
    def is_over_limit(self) -> bool:
        return self._kept + self._files.grown > self._rules.total_size

    def sweep_rotated(self, now: float) -> None:
        """Only where a file has been rotated."""
        with self._files.lock:
            rotated, self._files.rotated = self._files.rotated, set()
        self._seconds_left = COMPRESSING_SECONDS
        for job in _jobs_in({live.parent for live in rotated}, {live.name.partition("-")[0] for live in rotated}):
            self._tend(job, now)
        self._report()

    def sweep_all(self, now: float) -> list[int]:
        """Gives the submissions of which only the record of what was dropped remains."""
        grown, folders, in_use = self._files.grown, list(self._files.folder.glob("[0-9]*/")), set()
        self._seconds_left = COMPRESSING_SECONDS
        times, sizes = array("d"), array("q")
        for job in _jobs_in(folders):
            in_use.add(job[0].parent)
            for at, size in self._tend(job, now):
                times.append(at)
                sizes.append(size)
        self._kept = sum(sizes)
        if self._kept > self._rules.total_size * 9 // 10:
            cutoff = self._rules.cutoff_of_all(zip(times, sizes, strict=True))
            self._kept = sum(size for job in _jobs_in(folders) for live in job for _, size in self._drop(live, cutoff))
        with self._files.lock:
            self._files.grown -= grown
        self._begun = {key: at for key, at in self._begun.items() if now - at < 2 * self._rules.segment_age}
        self._report()
        return [int(folder.name) for folder in folders if folder not in in_use and folder.name.isdigit()]

    def forget(self, submissions: Iterable[int]) -> None:
        for submission in submissions:
            with self._files.lock:
                shutil.rmtree(self._files.folder / str(submission), ignore_errors=True)

    def _tend(self, job: list[Path], now: float) -> list[Stamp]:
        """Gives the files that stay."""
        stamps = [one for live in job for one in _stamps(self._pack(live, now))]
        cutoff = self._rules.cutoff_of_one(stamps, now)
        if any(at <= cutoff.at for at, _ in stamps):
            return [one for live in job for one in self._drop(live, cutoff)]
        return stamps

    def _pack(self, live: Path, now: float) -> StreamFiles:
        stream = StreamFiles(live)
        try:
            if stream.length - stream.start > BLOCK_BYTES:  # A smaller one would take more disk when rotated.
                begun = self._begun.setdefault(key := (live, stream.start), written := stamp(live)[0])
                if len(self._begun) > REMEMBERED_FILES and begun == written < now - QUIET_SECONDS:
                    del self._begun[key]
                if now - begun >= self._rules.segment_age:
                    with self._files.lock:
                        (stream := StreamFiles(live)).rotate()
            for segment in (plain := [segment for segment in stream.rotated if "." not in segment.name]):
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
        return StreamFiles(live) if plain else stream

    def _drop(self, live: Path, cutoff: Cutoff) -> list[Stamp]:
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
