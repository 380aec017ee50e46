"""How fast a job's output reaches the monitor's disk, and comes back."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.cluster import Cluster, local_cluster
from benchmarks.measuring import BenchmarkFailed, Options, in_turns, timed
from benchmarks.report import Figure, Target

LINES = 4_000_000
MB = 10**6


def output(options: Options) -> Iterator[Figure]:
    """A job prints 240 MB of numbered lines, beside a plain copy of that file."""
    with local_cluster() as cluster:
        with (source := cluster.home / "lines").open("w") as file:
            file.writelines(f"step {number:08} loss {number * 0.618034 % 1:.32f} done.\n" for number in range(LINES))
            file.flush()
            os.fsync(file.fileno())
        cluster.run(1)
        jobs: list[str] = []
        contenders: dict[str, Callable[[], float]] = {
            "copy": partial(_copy, source),
            "stored": partial(_store, cluster, source, jobs),
            "read": lambda: _read(cluster, source, jobs[-1]),
        }
        size = source.stat().st_size / MB
        rates = {name: [size / one for one in times] for name, times in in_turns(options.repeats, contenders).items()}
    copied = Figure("plain file copy, synced", rates["copy"], "MB/s")
    target = Target(min(50, (copied.value or 0) / 10), at_least=True, on_ratio=False)
    for name, what in (("stored", "output, job to monitor"), ("read", "output, monitor to client")):
        yield Figure(what, rates[name], "MB/s", copied.name, copied.samples, target)


def _copy(source: Path) -> float:
    def copy() -> None:
        with source.open("rb") as reading, target.open("wb") as writing:
            shutil.copyfileobj(reading, writing, 1 << 20)
            writing.flush()
            os.fsync(writing.fileno())

    target = source.with_name("copy")
    seconds = timed(copy)
    target.unlink()
    return seconds


def _store(cluster: Cluster, source: Path, jobs: list[str]) -> float:
    """From the submission until the monitor has the last line."""

    def store() -> None:
        jobs.append(cluster.client.submit(["cat", source]).id)
        cluster.await_success(1, jobs[-1])
        if not cluster.client.logs(jobs[-1], tail=1).startswith(b"step %08d" % (LINES - 1)):
            raise BenchmarkFailed("the output lacks its last line")

    return timed(store)


def _read(cluster: Cluster, source: Path, job: str) -> float:
    chunks: list[bytes] = []
    seconds = timed(lambda: chunks.extend(cluster.client.stream_logs(job)))
    received = hashlib.sha256()
    for chunk in chunks:
        received.update(chunk)
    with source.open("rb") as file:
        if received.digest() != hashlib.file_digest(file, "sha256").digest():
            raise BenchmarkFailed("the output differs from what the job wrote")
    return seconds
