"""What it costs to look up one job's events when many other jobs ran while it waited."""

import time
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.cluster import TRUE, Cluster, local_cluster
from benchmarks.measuring import BenchmarkFailed, Options, in_turns, timed
from benchmarks.report import Figure, Target
from refab_gateway.events.index.indexer import INTERVAL_SECONDS

SMALL, LARGE = 150, 1500
CALLS_PER_REPEAT = 5


def story(options: Options) -> Iterator[Figure]:
    """`events story` and the wait breakdown of a job that was held while 150 and 1,500 other jobs ran."""
    with local_cluster(cpus=2) as quiet, local_cluster(cpus=2) as busy:
        jobs = {"small": (quiet, _run_after_others(quiet, SMALL)), "large": (busy, _run_after_others(busy, LARGE))}
        time.sleep(2 * INTERVAL_SECONDS)  # Events that the gateway has yet to index are read one by one.
        for name, read in (("a job's story", _read_story), ("a job's wait breakdown", _read_wait)):
            readers = {size: partial(_milliseconds, partial(read, *job)) for size, job in jobs.items()}
            samples = in_turns(options.repeats * CALLS_PER_REPEAT, readers)
            figure = Figure(f"{name} after {LARGE:,} other jobs", samples["large"], "ms")
            yield figure.beside(f"after {SMALL}", samples["small"], Target(2, at_least=False))


def _run_after_others(cluster: Cluster, other_jobs: int) -> str:
    client = cluster.client
    id = client.submit(TRUE, hold=True).id
    # They are submitted one at a time, so that their events are spread over many messages.
    cluster.await_success(other_jobs, *(client.submit(TRUE).id for _ in range(other_jobs)))
    client.release(id)
    cluster.await_success(1, id)
    return id


def _read_story(cluster: Cluster, id: str) -> None:
    if not {"job-submitted", "job-finished"} <= {event["type"] for event in cluster.client.story(id)}:
        raise BenchmarkFailed("the story is incomplete")


def _read_wait(cluster: Cluster, id: str) -> None:
    if cluster.client.waited(id).parts[0].cause != "held":
        raise BenchmarkFailed("the breakdown does not say that the job was held")


def _milliseconds(work: Callable[[], None]) -> float:
    return 1000 * timed(work)
