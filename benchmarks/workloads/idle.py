"""What Refab costs when it has nothing to do."""

import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.cluster import REFAB, Cluster, local_cluster
from benchmarks.measuring import Options, in_turns, timed
from benchmarks.report import Figure, Target

WINDOW_SECONDS = 10
STARTS_PER_REPEAT = 7


def idle(options: Options) -> Iterator[Figure]:
    """The CPU share of an idle local cluster, and the time that `refab --help` takes."""
    with local_cluster() as cluster:
        cluster.run(1)
        time.sleep(3)
        shares = [_cpu_percent(cluster) for _ in range(options.repeats)]
    yield Figure("idle cluster", shares, "% of a core", target=Target(3, at_least=False, on_ratio=False))

    commands = {"help": partial(_run_ms, REFAB, "--help"), "bare": partial(_run_ms, sys.executable, "-c", "pass")}
    in_turns(1, commands)  # Caches the bytecode.
    times = in_turns(options.repeats * STARTS_PER_REPEAT, commands)
    yield Figure("refab --help", times["help"], "ms", "python -c pass", times["bare"], Target(15, at_least=False))


def _cpu_percent(cluster: Cluster) -> float:
    def used() -> float:
        # With that of children that have ended, a process's time is not lost when it exits.
        return sum(sum(process.cpu_times()[:4]) for process in cluster.all_processes())

    before = used()
    time.sleep(WINDOW_SECONDS)
    return 100 * (used() - before) / WINDOW_SECONDS


def _run_ms(*command: str | Path) -> float:
    # Output is captured because, without a pipe to wait on, a timeout is kept by coarse polling.
    return 1000 * timed(lambda: subprocess.run(command, check=True, capture_output=True, timeout=60))
