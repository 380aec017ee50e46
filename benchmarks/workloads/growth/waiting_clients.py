"""What idle clients that wait for their own jobs cost the jobs of other users."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle

import psutil

from benchmarks.children import CHECKOUT, child
from benchmarks.cluster import TRUE, Cluster, local_cluster
from benchmarks.measuring import BenchmarkFailed, Options, in_turns, timed, wait_until
from benchmarks.report import Figure, Target
from refab import Client, Workflow
from refab_gateway.http.connections import raise_open_file_limit

SMALL, LARGE = 200, 2000
JOBS = 100
WORKFLOWS = 20


def waiters(options: Options) -> Iterator[Figure]:
    """One job after another, while 200 and 2,000 clients of another user wait or follow logs and events."""
    with local_cluster(cpus=2) as cluster:
        client = cluster.client
        client.add_user("waiter", unix_user="nobody")
        token = client.create_token("waiter").token
        with Client(client.url, token) as waiter:
            array, workflows = _submit_blocked_work(waiter)
        _job_ms(cluster)

        def beside(count: int) -> float:
            with _waiting_clients(cluster, token, count, array, workflows):
                return _job_ms(cluster)

        turns = {"0": partial(_job_ms, cluster)} | {str(count): partial(beside, count) for count in (SMALL, LARGE)}
        times = in_turns(options.repeats, turns)
    for count in (SMALL, LARGE):
        figure = Figure(f"a job beside {count:,} waiting clients", times[str(count)], "ms")
        yield figure.beside("beside none", times["0"], Target(1.5, at_least=False))


def _submit_blocked_work(client: Client) -> tuple[str, list[str]]:
    """Submits an array that waits for a held job, and some workflows whose only job fits on no node."""
    held = client.submit(TRUE, hold=True).id
    flow = Workflow()
    flow.add("too-large", TRUE, cpus=64)
    array = client.submit(TRUE, array=range(LARGE), after=[held]).id
    return array, [client.submit_workflow(flow).id for _ in range(WORKFLOWS)]


def _job_ms(cluster: Cluster) -> float:
    return 1000 * sum(timed(partial(cluster.run, 1)) for _ in range(JOBS)) / JOBS


@contextmanager
def _waiting_clients(cluster: Cluster, token: str, count: int, array: str, workflows: list[str]) -> Iterator[None]:
    """Holds the clients in another process for the block, which begins once the cluster has taken their requests."""
    command = [sys.executable, "-m", __name__, str(count), array, *workflows]
    env = os.environ | {"REFAB_URL": cluster.client.url, "REFAB_TOKEN": token}
    gateway = cluster.part("gateway")
    with child(command, cwd=CHECKOUT, env=env) as clients:
        wait_until(lambda: gateway.num_fds() > count or clients.poll() is not None, "the clients to connect")
        _await_calm(gateway)
        yield
        if clients.poll() is not None:
            raise BenchmarkFailed("a client has stopped waiting")
    wait_until(lambda: gateway.num_fds() < SMALL, "the clients to be gone")
    _await_calm(gateway)


def _await_calm(gateway: psutil.Process) -> None:
    """Waits for a pause in the gateway's work, but not for long: work that goes on is what is to be measured."""
    for _ in range(40):
        if gateway.cpu_percent(interval=0.5) < 10:
            return


def _wait_in_threads(count: int, array: str, workflows: list[str]) -> None:
    """A quarter each of the clients wait for a job, wait for a workflow, follow a log, and follow a job's events."""
    raise_open_file_limit()
    client = Client()
    workflow_ids = cycle(workflows)
    kinds: list[Callable[[str], object]] = [
        client.wait,
        lambda job: client.wait(next(workflow_ids)),
        lambda job: deque(client.stream_logs(job, follow=True), 0),
        lambda job: deque(client.events(job=job, follow=True), 0),
    ]
    has_returned = threading.Event()

    def wait(index: int) -> None:
        try:
            kinds[index % len(kinds)](f"{array}.{index}")
        finally:
            has_returned.set()

    for index in range(count):
        threading.Thread(target=wait, args=[index], daemon=True).start()
    has_returned.wait()


if __name__ == "__main__":
    _wait_in_threads(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
