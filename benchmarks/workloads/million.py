"""What a very long queue costs."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from benchmarks.cluster import Cluster, local_cluster
from benchmarks.measuring import BenchmarkFailed, Options, in_turns, wait_until
from benchmarks.report import Figure, Target

MILLION = 1_000_000
COUNTED_JOBS = 2000
ACCEPTS_PER_REPEAT = 5


def million(options: Options) -> Iterator[Figure]:
    """An array of a million on 2 slots: time to accept it, memory, and the rate of dispatch."""
    with local_cluster(cpus=2) as cluster:
        cluster.run(20)
        accept, dispatch = partial(_accept_ms, cluster), partial(_dispatch_rate, cluster)
        times = in_turns(
            options.repeats * ACCEPTS_PER_REPEAT, {"small": partial(accept, 1000), "large": partial(accept, MILLION)}
        )
        rates = in_turns(
            options.repeats, {"small": partial(dispatch, 2 * COUNTED_JOBS), "large": partial(dispatch, MILLION)}
        )
        _run_a_part(cluster, cluster.submit(MILLION))
        peak, total = _peak_rss_mb(cluster.part("scheduler")), _summed_pss_mb(cluster)
    within_five, nearly_as_fast = Target(5, at_least=False), Target(0.8, at_least=True)
    small_memory = Target(500, at_least=False, on_ratio=False)
    yield Figure("a million, accepted in", times["large"], "ms", "a thousand", times["small"], within_five)
    yield Figure("a million queued, dispatch", rates["large"], "jobs/s", "4,000 queued", rates["small"], nearly_as_fast)
    yield Figure("a million queued, scheduler's peak RSS", [peak], "MB", target=small_memory)
    yield Figure("a million queued, whole cluster's PSS", [total], "MB", target=small_memory)


def _accept_ms(cluster: Cluster, size: int) -> float:
    start = time.perf_counter()
    array = cluster.submit(size)
    seconds = time.perf_counter() - start
    _clear_away(cluster, array, size)
    return 1000 * seconds


def _dispatch_rate(cluster: Cluster, size: int) -> float:
    start = time.perf_counter()
    array = cluster.submit(size)
    rate = _run_a_part(cluster, array) / (time.perf_counter() - start)
    _clear_away(cluster, array, size)
    return rate


def _run_a_part(cluster: Cluster, array: str) -> int:
    wait_until(lambda: cluster.succeeded_so_far(array) >= COUNTED_JOBS, f"{COUNTED_JOBS} jobs to succeed")
    return cluster.succeeded_so_far(array)


def _clear_away(cluster: Cluster, array: str, size: int) -> None:
    cluster.client.cancel(array)
    jobs = cluster.client.wait(array, timeout=60).jobs
    if jobs["succeeded"] + jobs["cancelled"] != size:
        raise BenchmarkFailed(f"{size} jobs should have succeeded or been cancelled, but they are {jobs}")
    time.sleep(0.2)


def _peak_rss_mb(process: psutil.Process) -> float:
    [kib] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(kib) * 1024 / 1e6


def _summed_pss_mb(cluster: Cluster) -> float:
    total = 0
    for process in cluster.all_processes():
        with suppress(psutil.NoSuchProcess):  # Jobs come and go.
            total += process.memory_full_info().pss
    return total / 1e6
