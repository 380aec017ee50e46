"""What a job's attempts, the listing of an array, and other people's searches cost at N and at 10 N."""

import json
import random
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import cycle
from statistics import mean

from benchmarks.cluster import TRUE, Cluster, local_cluster, run_refab
from benchmarks.measuring import TIMEOUT, BenchmarkFailed, Options, in_turns, timed
from benchmarks.report import Figure, Target
from refab import Client

AT_MOST_TWICE = Target(2, at_least=False)
JOBS_BESIDE_READER = 40

_NUMBERS = "WITH RECURSIVE numbers(n) AS (SELECT 2 UNION ALL SELECT n + 1 FROM numbers WHERE n < :count)"
_COPIES = (
    f"""{_NUMBERS} INSERT INTO submissions
        SELECT n, owner, namespace, name, submitted_at, ended_at, succeeded, failed, cancelled,
            json_set(body, '$.id', n), first_slurm_id
        FROM numbers, submissions WHERE id = 1""",
    f"{_NUMBERS} INSERT INTO jobs SELECT n, 0, state, body FROM numbers, jobs WHERE submission = 1",
    """UPDATE records SET body = json_set(body, '$.submission', :count, '$.succeeded', :count)
        WHERE kind = 'counters'""",
)


def attempts(options: Options) -> Iterator[Figure]:
    """A job that fails 100 times and one that fails 1,000 times: the cost of running and of fetching an attempt."""
    with local_cluster(cpus=2) as cluster:
        _attempt_costs(cluster, 20)
        turns = {str(count): partial(_attempt_costs, cluster, count) for count in (100, 1000)}
        costs = in_turns(options.repeats, turns)
    for at, what in enumerate(("the scheduler's CPU for an attempt", "fetching an attempt")):
        small, large = ([sample[at] for sample in costs[count]] for count in ("100", "1000"))
        yield Figure(f"{what}, of 1,000", large, "ms").beside("of 100", small, AT_MOST_TWICE)


def _attempt_costs(cluster: Cluster, count: int) -> tuple[float, float]:
    client, scheduler = cluster.client, cluster.part("scheduler")
    before = sum(scheduler.cpu_times()[:2])
    job = client.submit(["/bin/false"], retries=count - 1).id
    client.wait(job, timeout=TIMEOUT)
    cpu = sum(scheduler.cpu_times()[:2]) - before
    return 1000 * cpu / count, _ms_for_each(lambda: client.job(job).attempts, count)


def array_list(options: Options) -> Iterator[Figure]:
    """Listing arrays of 1,000 and 10,000 jobs, whose indexes have a step or are irregular."""
    with local_cluster(cpus=2) as cluster:
        for kind, indexes_of in (("with a step", _stepped), ("irregular", _irregular)):
            turns = {}
            for count in (1000, 10_000):
                array = cluster.client.submit(TRUE, array=indexes_of(count), hold=True).id
                turns[str(count)] = partial(_ms_for_each, partial(cluster.client.jobs, array), count)
            times = in_turns(options.repeats, turns)
            figure = Figure(f"listing a job of an array of 10,000, {kind}", times["10000"], "ms")
            yield figure.beside("of 1,000", times["1000"], AT_MOST_TWICE)


def _stepped(count: int) -> str:
    return f"0-{2 * count - 1}:2"


def _irregular(count: int) -> str:
    return ",".join(map(str, sorted(random.Random(0).sample(range(0, 10**6, 2), count))))


def _ms_for_each(fetch: Callable[[], Sequence[object]], count: int) -> float:
    def fetch_all() -> None:
        if (found := len(fetch())) != count:
            raise BenchmarkFailed(f"{count} items should have been fetched, not {found}")

    return 1000 * timed(fetch_all) / count


def reading(options: Options) -> Iterator[Figure]:
    """One job after another, while a client lists and searches 20,000 and 200,000 finished jobs without a pause."""
    small, large = (_times_beside_reader(count, options.repeats) for count in (20_000, 200_000))
    figure = Figure("a job beside a reader of 200,000 finished jobs", large["reader"], "ms")
    yield figure.beside("of 20,000", small["reader"], AT_MOST_TWICE)
    yield figure.beside("beside no reader", large["none"])


def _times_beside_reader(count: int, repeats: int) -> dict[str, list[float]]:
    with local_cluster(cpus=2) as cluster:
        cluster.run(1)
        run_refab(cluster.home, "down")
        # Running that many jobs would take too long, so the archived rows of a real one are copied.
        with closing(sqlite3.connect(cluster.home / "data/scheduler/state.sqlite")) as database, database:
            for statement in _COPIES:
                database.execute(statement, {"count": count})
        run_refab(cluster.home, "up", "--detach")
        with Client(**json.loads((cluster.home / "client.json").read_text())) as client:
            restarted = Cluster(cluster.home, client)

            def job_ms() -> float:
                return 1000 * mean(timed(partial(restarted.run, 1)) for _ in range(JOBS_BESIDE_READER))

            def job_ms_beside_reader() -> float:
                with _reader(client):
                    return job_ms()

            job_ms()
            return in_turns(repeats, {"none": job_ms, "reader": job_ms_beside_reader})


@contextmanager
def _reader(client: Client) -> Iterator[None]:
    """The first two queries find nothing, so they scan every job. The reader does not parse the replies."""
    stop = threading.Event()

    def read() -> None:
        for path in cycle(("/search?text=nothing", "/jobs?name=nothing", "/jobs")):
            if stop.is_set():
                return
            client._transport.call("GET", path, None, retry_timeout=TIMEOUT)

    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(read)
        try:
            yield
        finally:
            stop.set()
        reader.result()
