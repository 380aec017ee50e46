"""What one job costs while 2,000 and while 20,000 jobs wait, each of which has a shape of its own."""

import gc
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.cluster import Cluster, local_cluster
from benchmarks.measuring import TIMEOUT, Options, wait_until
from benchmarks.report import Figure, Target
from refab_common.units import GIB, MIB
from refab_simulator.cluster import MemoryCluster

SMALL, LARGE = 2000, 20_000
TARGET = Target(2, at_least=False)
JOBS = 100
"""How many jobs are submitted, or ended, for one sample."""

Samples = defaultdict[str, defaultdict[int, list[float]]]
"""Milliseconds for each job, by the name of the figure and by the number of waiting jobs."""


def _figures(samples: Samples) -> Iterator[Figure]:
    for name, by_size in samples.items():
        yield Figure(f"{LARGE:,} shapes, {name}", by_size[LARGE], "ms").beside(f"{SMALL:,}", by_size[SMALL], TARGET)


def shapes(options: Options) -> Iterator[Figure]:
    """The scheduler's CPU time for a job among 2,000 and 20,000 that differ in memory, with and without a quota."""
    samples: Samples = defaultdict(lambda: defaultdict(list))
    with local_cluster(cpus=1) as cluster:
        backlog = Backlog(cluster)
        for size in (SMALL, LARGE):
            for name, max_jobs in (("--max-jobs 1", 1), ("no quota", None)):
                cluster.client.set_namespace("lab", max_jobs=max_jobs)
                backlog.fill(size)
                for _ in range(options.repeats):
                    samples[f"{name}, to submit a job"][size].append(backlog.cpu_milliseconds(backlog.submit))
                    samples[f"{name}, to end a job"][size].append(backlog.cpu_milliseconds(backlog.end_first))
        cluster.client.set_namespace("lab", max_jobs=0)
        backlog.end_first()
    yield from _figures(samples)


class Backlog:
    """Jobs on a local cluster with one CPU. The first runs until it is cancelled, and the others wait."""

    def __init__(self, cluster: Cluster) -> None:
        self._client = cluster.client
        self._scheduler = cluster.part("scheduler")
        self._jobs: deque[str] = deque()
        self._sizes = iter(range(64 * MIB, GIB, 4096))

    def _submit(self, memory: int) -> str:
        return self._client.submit(["sleep", "600"], memory=f"{memory}B", namespace="lab", export="none").id

    def fill(self, size: int) -> None:
        sizes = [next(self._sizes) for _ in range(size - len(self._jobs))]
        with ThreadPoolExecutor(8) as threads:
            self._jobs.extend(sorted(threads.map(self._submit, sizes), key=int))

    def submit(self) -> None:
        self._jobs.append(self._submit(next(self._sizes)))

    def end_first(self) -> None:
        job = self._jobs.popleft()
        wait_until(lambda: self._client.job(job).state == "running", f"job {job} to start", interval=0.02)
        self._client.cancel(job)
        self._client.wait(job, timeout=TIMEOUT)

    def cpu_milliseconds(self, action: Callable[[], None]) -> float:
        before = sum(self._scheduler.cpu_times()[:2])
        for _ in range(JOBS):
            action()
        return 1000 * (sum(self._scheduler.cpu_times()[:2]) - before) / JOBS


def _scrambled(number: int) -> int:
    """A different value for each number below 30,011, in no order."""
    return number * 7919 % 30_011


KINDS: dict[str, tuple[dict[str, Any], Callable[[int], dict[str, Any]]]] = {
    "CPUs under --max-cpus": ({"max_cpus": 5}, lambda n: {"cpus": 1 + n % 3000 / 1000, "priority": -(n // 3000)}),
    "memory that fills the node": ({}, lambda n: {"memory_bytes": GIB + _scrambled(n) * MIB // 4}),
    "time limits and selectors": ({}, lambda n: {"time_limit": 3600 + _scrambled(n), "require": f"rack!={n}"}),
    "users": ({"max_jobs": 4}, lambda n: {"owner": f"user{n}"}),
}
"""For each kind of backlog, its namespace's quota and the options of its nth job."""


def shape_kinds(options: Options) -> Iterator[Figure]:
    """The CPU time of the decisions for one job among 2,000 and 20,000 that differ in other ways, in a simulation."""
    samples: Samples = defaultdict(lambda: defaultdict(list))
    for name, (quota, job_options) in KINDS.items():
        cluster = MemoryCluster(checked=False)
        cluster.add_node("n1", cpus=8, memory="16G")
        cluster.set_namespace("lab", **quota)
        jobs = (cluster.submit(namespace="lab", **job_options(number)) for number in range(30_011))
        for size, added in ((SMALL, SMALL), (LARGE, LARGE - SMALL)):
            for _ in range(added):
                next(jobs)
            for _ in range(min(options.repeats, 10)):
                gc.collect()
                before = time.process_time()
                for _ in range(JOBS):  # These 20 simulated seconds include one ranking of all 20,000 jobs.
                    next(jobs)
                    cluster.advance(20 / JOBS)
                    cluster.finish(cluster.running()[0])
                samples[f"{name}, simulated"][size].append(1000 * (time.process_time() - before) / JOBS)
    yield from _figures(samples)
