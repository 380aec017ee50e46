"""The control plane alone, with thousands of stand-ins for workers."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import product

from benchmarks.bus import Bus
from benchmarks.cluster import TRUE, Cluster
from benchmarks.fleet import stand_in_cluster
from benchmarks.measuring import FAILURES, BenchmarkFailed, Options, in_turns, note, wait_until
from benchmarks.peers import kube
from benchmarks.report import Figure, Target
from refab_common.contracts.events import AllocationGranted
from refab_common.subjects import LIVE

SHAPES = list(product((1, 2, 3, 4), (1, 2, 4, 8, 16)))
"""CPUs and GiB."""
JOBS_PER_SHAPE = 100

SLOTS_PER_WORKER = 2
ENDLESS_ARRAY = 10_000_000
WARM_UP_SECONDS, WINDOW_SECONDS = 5, 15


def placement(options: Options) -> Iterator[Figure]:
    """2,000 jobs of 20 shapes on 1,000 and 10,000 stand-in nodes, up to `allocation-granted`."""
    contenders: dict[str, Callable[[], float]] = {
        f"{size:,}": partial(_placement_rate, size) for size in (1000, 10_000)
    }
    if options.peers:
        contenders["kube"] = _kube_rate
    rates = in_turns(options.repeats, contenders)
    peer_rates = [rate for rate in rates.get("kube", []) if rate]
    small, large = (
        Figure(f"placement on {size} stand-in nodes", rates[size], "jobs/s") for size in ("1,000", "10,000")
    )
    yield small.beside("kube-scheduler", peer_rates, Target(10, at_least=True))
    yield large.beside("1,000 nodes", small.samples, Target(1 / 3, at_least=True))


def _kube_rate() -> float:
    """0 if it cannot be installed or run."""
    try:
        return kube.placement_rate(1000, sorted(SHAPES * JOBS_PER_SHAPE))
    except FAILURES as error:
        note(f"  kube-scheduler is not measured: {error}")
        return 0


def _placement_rate(nodes: int) -> float:
    with stand_in_cluster(nodes, cpus=64, takes_jobs=False) as (cluster, _):
        # As on a cluster that has run before, the first placement's one-time costs are behind it.
        place(cluster, [(1, 3)], 2)
        time.sleep(1)
        return len(SHAPES) * JOBS_PER_SHAPE / place(cluster, SHAPES, JOBS_PER_SHAPE)


def place(cluster: Cluster, shapes: list[tuple[int, int]], jobs_per_shape: int) -> float:
    """Seconds from the first submit until the bus has carried a grant for every job."""
    granted: set[str] = set()
    with closing(Bus(cluster.bus)) as bus:

        def all_are_granted() -> bool:
            for _, data in bus.exchange(timeout=1):
                granted.update(held["id"] for event in json.loads(data) for held in event["data"]["allocations"])
            return len(granted) >= len(shapes) * jobs_per_shape

        bus.subscribe(f"{LIVE}.{AllocationGranted.type}.>")
        bus.flush()
        time.sleep(0.1)
        start = time.perf_counter()
        for cpus, gib in shapes:
            cluster.client.submit(TRUE, cpus=cpus, memory=f"{gib}G", array=range(jobs_per_shape))
        wait_until(all_are_granted, "the grants", interval=0)
        return time.perf_counter() - start


def dispatcher(options: Options) -> Iterator[Figure]:
    """Jobs a second with 10 and with 5,000 stand-in workers, which start no process."""
    runs = in_turns(options.repeats, {f"{count:,}": partial(_dispatch_rates, count) for count in (10, 5000)})
    few, many = (Figure(f"{size} stand-ins (no processes)", [run[0] for run in runs[size]], "jobs/s") for size in runs)
    yield few
    yield many.beside("10 stand-ins", few.samples, Target(0.5, at_least=True))
    # Work done ahead, such as filling the workers' queues, shows only here.
    whole_few, whole_many = ([run[1] for run in runs[size]] for size in runs)
    yield Figure("5,000 stand-ins, with the warm-up", whole_many, "jobs/s", "10 stand-ins", whole_few)


def _dispatch_rates(workers: int) -> tuple[float, float]:
    """The rate after a warm-up, and the rate since the submit."""
    with stand_in_cluster(workers, SLOTS_PER_WORKER, takes_jobs=True) as (cluster, stand_ins):
        parts = {"stand-ins": stand_ins} | {name: cluster.part(name) for name in ("scheduler", "inventory", "nats")}
        submitted, array = time.perf_counter(), cluster.submit(ENDLESS_ARRAY)
        time.sleep(WARM_UP_SECONDS)
        wait_until(lambda: cluster.succeeded_so_far(array) >= workers * SLOTS_PER_WORKER, "as many jobs as slots")
        before, start = cluster.succeeded_so_far(array), time.perf_counter()
        for part in parts.values():
            part.cpu_percent()
        time.sleep(WINDOW_SECONDS)
        after, end = cluster.succeeded_so_far(array), time.perf_counter()
        shares = ", ".join(f"{name} {part.cpu_percent():.0f}%" for name, part in parts.items())
        note(f"  {workers:,} stand-ins: warm after {start - submitted:.1f} s; then, of a core: {shares}")
        if after == ENDLESS_ARRAY:
            raise BenchmarkFailed("the array ran out before the window ended; make it larger")
        return (after - before) / (end - start), after / (end - submitted)
