"""Whether memory stays flat while jobs of many kinds pass through."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from statistics import median

import psutil

from benchmarks.cluster import TRUE, Cluster, local_cluster
from benchmarks.measuring import BenchmarkFailed, Options, note
from benchmarks.report import Figure, Target
from refab import Workflow
from refab_ops.local_cluster.cluster import processes

ROUNDS, WARM_ROUNDS, COMPARED_ROUNDS = 100, 50, 10
"""Tables that have a bound, such as that of submissions' keys, are full after the warm-up."""

QUIET, TALKING, FAILING, SINGLES, NODES, FLOWS = 1680, 40, 30, 150, 25, 4
JOBS_PER_ROUND = QUIET + TALKING + FAILING + SINGLES + NODES * FLOWS
ROUND_TIMEOUT = 900
FLAT = Target(1.05, at_least=False)


def soak(options: Options) -> Iterator[Figure]:
    """200,000 jobs of many kinds: each process's memory at the end, beside that after the warm-up."""
    with local_cluster(cpus=4) as cluster:
        samples, began = [], time.monotonic()
        for number in range(1, ROUNDS + 1):
            run_round(cluster, number)
            samples.append(memory := _memory_mb(cluster))
            shown = ", ".join(f"{name} {size:.1f}" for name, size in memory.items())
            note(f"{number * JOBS_PER_ROUND:,} jobs in {time.monotonic() - began:.0f} s; MB: {shown}")
    warm, last = samples[WARM_ROUNDS - COMPARED_ROUNDS : WARM_ROUNDS], samples[-COMPARED_ROUNDS:]
    for name in samples[-1]:
        before, after = ([sample.get(name, 0.0) for sample in some] for some in (warm, last))
        target = FLAT if name != "nats" and median(before) else None  # The bus indexes the events that it keeps.
        yield Figure(f"soak, {name}", after, "MB", "after the warm-up", before, target)


def run_round(cluster: Cluster, number: int) -> None:
    client = cluster.client
    talking = client.submit(["/bin/echo", f"round {number}"], array=range(TALKING)).id
    failing = client.submit(["/bin/false"], array=range(FAILING)).id
    ids = [talking, failing, cluster.submit(QUIET)]
    for serial in range(number * SINGLES, (number + 1) * SINGLES):
        unlike = {"memory": 64 + serial % 37, "time": 3600 + serial, "env": {"SERIAL": str(serial)}}
        ids.append(client.submit(TRUE, name=f"single-{serial}", **unlike).id)  # type: ignore[arg-type]
    ids += [client.submit_workflow(_fan(f"flow-{number}-{at}")).id for at in range(FLOWS)]
    _expect(cluster, ids, succeeded=JOBS_PER_ROUND - FAILING, failed=FAILING)
    client.rescue(f"{failing}.0")
    _expect(cluster, [failing], succeeded=0, failed=FAILING)
    if (output := client.logs(f"{talking}.1")) != f"round {number}\n".encode():
        raise BenchmarkFailed(f"a job's output is {output!r}")


def _fan(name: str) -> Workflow:
    flow = Workflow(name)
    first = flow.add(f"{name}-first", TRUE)
    middle = [flow.add(f"{name}-{at}", TRUE, parents=first) for at in range(NODES - 2)]
    flow.add(f"{name}-last", TRUE, parents=middle)
    return flow


def _expect(cluster: Cluster, ids: list[str], **wanted: int) -> None:
    jobs = cluster.client.wait(*ids, timeout=ROUND_TIMEOUT).jobs
    if Counter[str](dict(jobs.items())) != Counter(wanted):
        raise BenchmarkFailed(f"the jobs should be {wanted}, but they are {jobs}")


def _memory_mb(cluster: Cluster) -> dict[str, float]:
    """What is resident and not a mapped file, which is the part that a leak adds to."""
    sizes, names = {}, dict[int | None, list[str]]()
    for part in processes(cluster.home):
        names.setdefault(part.pid, []).append(part.name)
    for pid, sharing in names.items():
        with suppress(psutil.NoSuchProcess):
            memory = psutil.Process(pid).memory_info()
            sizes["+".join(sharing)] = (memory.rss - memory.shared) / 1e6
    return sizes
