"""What Refab costs when it has nothing to do."""

import sys
import time
from collections.abc import Iterator
from functools import partial

from benchmarks.cluster import REFAB, Cluster, local_cluster
from benchmarks.measuring import Options, in_turns, run_ms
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

    commands = {"help": partial(run_ms, REFAB, "--help"), "bare": partial(run_ms, sys.executable, "-c", "pass")}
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
