"""Jobs that do nothing, so that all their time is the scheduler's."""

import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from statistics import median

from benchmarks.cluster import TRUE, Cluster, local_cluster
from benchmarks.measuring import TIMEOUT, BenchmarkFailed, Options, in_turns, timed, wait_until
from benchmarks.peers.runners import DASK, HUEY, HYPERQUEUE, PARSL, SPAWN_LOOP, TASKVINE, Peer, Runner, start_peers
from benchmarks.report import Figure, Target
from refab_ops.local_cluster.cluster import processes

JOBS = 2000
COMMANDS = 1000
PROBES_PER_REPEAT = 10
MINOR_PARTS = ("supervisor", "inventory", "monitor", "workflow")
RIVALS = (PARSL, DASK, HYPERQUEUE)

Way = Callable[[Cluster, int], None]
"""Gives Refab that many jobs, and returns when they have succeeded."""


def array(options: Options) -> Iterator[Figure]:
    """2,000 /bin/true as one array, on 2 and on 16 slots."""
    for slots in (2, 16):
        peers = [SPAWN_LOOP, *(RIVALS if options.peers else ())]
        rates = _compare(
            slots, peers, {"Refab": Cluster.run}, options.repeats, lambda run: JOBS / _after_a_pause(run, JOBS)
        )
        ours = Figure(f"array on {slots} slots", rates["Refab"], "jobs/s")
        for peer in RIVALS:
            if peer.name in rates:
                yield ours.beside(peer.name, rates[peer.name])
        rivals = [rates.get(peer.name, []) for peer in RIVALS]
        fastest = max(rivals, key=median) if all(rivals) else []
        yield ours.beside("the fastest of the three", fastest, Target(1, at_least=True))
        yield ours.beside(SPAWN_LOOP.name, rates.get(SPAWN_LOOP.name, []), Target(0.6, at_least=True))


def latency(options: Options) -> Iterator[Figure]:
    """One job on an idle cluster, from the call of Client.run to its result."""
    probes = options.repeats * PROBES_PER_REPEAT
    peers = [PARSL, HUEY, TASKVINE] if options.peers else []
    times = _compare(2, peers, {"Refab": _run_each}, probes, lambda run: 1000 * _after_a_pause(run, 1))
    ours = Figure("one job", times["Refab"], "ms")
    yield ours.beside(PARSL.name, times.get(PARSL.name, []), Target(3, at_least=False))
    yield from (ours.beside(peer.name, times[peer.name]) for peer in (HUEY, TASKVINE) if peer.name in times)


def submits(options: Options) -> Iterator[Figure]:
    """1,000 different commands on 2 slots, one call at a time and through Client.submit_many."""
    ways = {"one call at a time": _submit_each, "submit_many": _submit_many}
    peers = [HUEY, TASKVINE] if options.peers else []
    rates = _compare(2, peers, ways, options.repeats, lambda run: COMMANDS / _after_a_pause(run, COMMANDS))
    for way, least_ratio in zip(ways, (0.4, 1), strict=True):
        ours = Figure(f"different commands, {way}", rates[way], "jobs/s")
        yield ours.beside(HUEY.name, rates.get(HUEY.name, []), Target(least_ratio, at_least=True))
        if TASKVINE.name in rates:
            yield ours.beside(TASKVINE.name, rates[TASKVINE.name])


def cpu(options: Options) -> Iterator[Figure]:
    """The CPU time of one job, added up over the client and every process of the cluster, NATS included."""
    ways: dict[str, tuple[Way, int]] = {
        "alone": (_run_each, 200),
        "one call at a time": (_submit_each, COMMANDS),
        "submit_many": (_submit_many, COMMANDS),
        "in an array": (Cluster.run, JOBS),
        "held, so only accepted": (_submit_each_held, COMMANDS),
    }
    with local_cluster(cpus=2) as cluster:
        _run_each(cluster, 10)
        for name, (way, count) in ways.items():
            samples = []
            for _ in range(options.repeats):
                before = _cpu_seconds(cluster)
                way(cluster, count)
                wait_until(lambda: not cluster.client.nodes()[0].cpus.used, "the allocations to be released")
                after = _cpu_seconds(cluster)
                samples.append({part: 1000 * (after[part] - before[part]) / count for part in after})
            yield Figure(f"CPU time of a job, {name}", [sum(sample.values()) for sample in samples], "ms")
            yield from (Figure(f"  {part}", [sample[part] for sample in samples], "ms") for part in samples[0])


def _cpu_seconds(cluster: Cluster) -> defaultdict[str, float]:
    """The CPU time that each part has used so far."""
    names = {part.pid: part.name for part in processes(cluster.home)}
    seconds = defaultdict(float, client=time.process_time())
    for process in cluster.all_processes():
        name = names.get(process.pid, "launchers and jobs")
        # The first four are a process's own user and system time, and those of its ended children, such as the jobs.
        seconds["other services" if name in MINOR_PARTS else name] += sum(process.cpu_times()[:4])
    return seconds


def _run_each(cluster: Cluster, count: int) -> None:
    for _ in range(count):
        if (job := cluster.client.run(TRUE, timeout=TIMEOUT)).state != "succeeded":
            raise BenchmarkFailed(f"job {job.id} is {job.state}")


def _submit_each(cluster: Cluster, count: int) -> None:
    cluster.await_success(count, *(cluster.client.submit([*TRUE, str(number)]).id for number in range(count)))


def _submit_each_held(cluster: Cluster, count: int) -> None:
    for number in range(count):
        cluster.client.submit([*TRUE, str(number)], hold=True)


def _submit_many(cluster: Cluster, count: int) -> None:
    submitted = cluster.client.submit_many([*TRUE, str(number)] for number in range(count))
    cluster.await_success(count, *(one.id for one in submitted))


def _compare(
    slots: int, peers: list[Peer], ways: Mapping[str, Way], rounds: int, sample: Callable[[Runner], float]
) -> dict[str, list[float]]:
    """Samples each peer and each of Refab's `ways` in turns."""
    with ExitStack() as stack:
        runners = start_peers(stack, peers, slots)
        cluster = stack.enter_context(local_cluster(cpus=slots))
        runners |= {name: partial(_time_of, way, cluster) for name, way in ways.items()}
        for run in runners.values():
            run(10 * slots)
        return in_turns(rounds, {name: partial(sample, run) for name, run in runners.items()})


def _time_of(way: Way, cluster: Cluster, count: int) -> float:
    return timed(partial(way, cluster, count))


def _after_a_pause(run: Runner, count: int) -> float:
    # At random, so that no run falls in step with somebody's polling.
    time.sleep(random.uniform(0.1, 0.2))
    return run(count)
