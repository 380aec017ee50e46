"""Jobs that do nothing, so that all their time is the scheduler's."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from statistics import median

from benchmarks.cluster import TRUE, Cluster, local_cluster
from benchmarks.measuring import Options, in_turns, timed
from benchmarks.peers.runners import DASK, HYPERQUEUE, PARSL, SPAWN_LOOP, Peer, Runner, start_peers
from benchmarks.report import Figure, Target

JOBS = 2000
PROBES_PER_REPEAT = 10
RIVALS = (PARSL, DASK, HYPERQUEUE)


def array(options: Options) -> Iterator[Figure]:
    """2,000 /bin/true as one array, on 2 and on 16 slots."""
    for slots in (2, 16):
        peers = [SPAWN_LOOP, *(RIVALS if options.peers else ())]
        rates = _compare(slots, peers, options.repeats, lambda run: JOBS / _after_a_pause(run, JOBS))
        ours = Figure(f"array on {slots} slots", rates["Refab"], "jobs/s")
        for peer in RIVALS:
            if peer.name in rates:
                yield ours.beside(peer.name, rates[peer.name])
        rivals = [rates.get(peer.name, []) for peer in RIVALS]
        fastest = max(rivals, key=median) if all(rivals) else []
        yield ours.beside("the fastest of the three", fastest, Target(1, at_least=True))
        yield ours.beside(f"{SPAWN_LOOP.name} (an aim)", rates.get(SPAWN_LOOP.name, []), Target(0.5, at_least=True))


def latency(options: Options) -> Iterator[Figure]:
    """One job on an idle cluster, from the client's call to the result."""
    probes = options.repeats * PROBES_PER_REPEAT
    times = _compare(2, [PARSL] if options.peers else [], probes, lambda run: 1000 * _after_a_pause(run, 1))
    yield Figure("one job", times["Refab"], "ms", PARSL.name, times.get(PARSL.name, []), Target(5, at_least=False))


def submits(options: Options) -> Iterator[Figure]:
    """2,000 different commands, one call at a time, on 2 slots."""
    with local_cluster(cpus=2) as cluster:
        cluster.run(2)
        accepted, finished = zip(*(_submit_one_by_one(cluster) for _ in range(options.repeats)), strict=True)
    yield Figure("separate submits, accepted", accepted, "jobs/s")
    yield Figure("separate submits, finished", finished, "jobs/s")


def _submit_one_by_one(cluster: Cluster) -> tuple[float, float]:
    start = time.perf_counter()
    ids = [cluster.client.submit([*TRUE, str(number)]).id for number in range(JOBS)]
    accepted = time.perf_counter()
    cluster.await_success(JOBS, *ids)
    return JOBS / (accepted - start), JOBS / (time.perf_counter() - start)


def _compare(slots: int, peers: list[Peer], rounds: int, sample: Callable[[Runner], float]) -> dict[str, list[float]]:
    with ExitStack() as stack:
        runners = start_peers(stack, peers, slots)
        cluster = stack.enter_context(local_cluster(cpus=slots))
        runners["Refab"] = lambda count: timed(partial(cluster.run, count))
        for run in runners.values():
            run(10 * slots)
        return in_turns(rounds, {name: partial(sample, run) for name, run in runners.items()})


def _after_a_pause(run: Runner, count: int) -> float:
    # At random, so that no run falls in step with somebody's polling.
    time.sleep(random.uniform(0.1, 0.2))
    return run(count)
