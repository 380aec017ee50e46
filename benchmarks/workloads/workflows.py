"""What a workflow costs: to accept a large one, and to go from one node to the next."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.cluster import TRUE, Cluster, local_cluster
from benchmarks.measuring import BenchmarkFailed, Options, in_turns, timed
from benchmarks.report import Figure, Target
from refab import Workflow

SMALL, LARGE = 10_000, 100_000
LAYER = 100
CHAIN = 50
PROBES = 10


def dags(options: Options) -> Iterator[Figure]:
    """Accepting DAGMan files of 10,000 and 100,000 nodes, from reading the file to the id."""
    with TemporaryDirectory(prefix="refab-bench-") as folder:
        files = {size: _write_dag(Path(folder), size) for size in (SMALL, LARGE)}
        times = in_turns(options.repeats, {str(size): partial(_accept, file, size) for size, file in files.items()})
    target = Target(12, at_least=False)
    yield Figure(f"accepting {LARGE:,} nodes", times[str(LARGE)], "s", f"{SMALL:,} nodes", times[str(SMALL)], target)


def _write_dag(folder: Path, size: int) -> Path:
    """In layers, where each node has variables of its own and two parents."""
    (submit := folder / "node.sub").write_text("executable = /bin/true\narguments = $(number)\nqueue\n")
    with (path := folder / f"{size}.dag").open("w") as dag:
        for number in range(size):
            dag.write(f'JOB n{number} {submit}\nVARS n{number} number="{number}"\n')
            if number > LAYER:
                dag.write(f"PARENT n{number - LAYER} n{number - LAYER - 1} CHILD n{number}\n")
    return path


def _accept(file: Path, size: int) -> float:
    with local_cluster(cpus=2) as cluster:
        cluster.await_success(1, cluster.client.submit_workflow(_chain(1)).id)
        start = time.perf_counter()
        submitted = cluster.client.submit_workflow(file, hold=True)
        seconds = time.perf_counter() - start
    if submitted.jobs != size:
        raise BenchmarkFailed(f"{submitted.jobs} of {size} nodes were accepted")
    return seconds


def chain(options: Options) -> Iterator[Figure]:
    """A chain of 50 /bin/true, by the step, beside one job from the call to its result."""
    with local_cluster(cpus=2) as cluster:
        _step_ms(cluster)
        rounds = in_turns(options.repeats, {"step": partial(_step_ms, cluster), "job": partial(_job_ms, cluster)})
    steps, jobs = ([sample for samples in rounds[name] for sample in samples] for name in ("step", "job"))
    yield Figure("a chain's step", steps, "ms", "one job", jobs, Target(2, at_least=False))


def _chain(length: int) -> Workflow:
    flow = Workflow()
    for number in range(length):
        flow.add(str(number), TRUE, parents=[str(number - 1)] if number else [])
    return flow


def _step_ms(cluster: Cluster) -> list[float]:
    flow = _chain(CHAIN)
    return [1000 * timed(lambda: cluster.await_success(CHAIN, cluster.client.submit_workflow(flow).id)) / CHAIN]


def _job_ms(cluster: Cluster) -> list[float]:
    samples = []
    for _ in range(PROBES):
        time.sleep(0.1)
        samples.append(1000 * timed(partial(cluster.run, 1)))
    return samples
