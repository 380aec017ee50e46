"""Clients that wait on a real cluster: they cause no request while others work, and all get their answers."""

import asyncio
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import pytest

from refab import Workflow
from refab_common.bus.connection import connect
from refab_common.bus.rpc import ask
from refab_common.contracts.requests.scheduler import AwaitJob, GetJob
from refab_common.subjects import REQUESTS
from refab_ops.local_cluster.home import HomePaths
from refab_ops.local_cluster.identity import bus_settings
from support.cluster import LocalCluster

LONG_WAITS = ("await-jobs", "await-job", "await-workflows", "list-members", "read-output")


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("home"), "nodes: [{name: local, cpus: 4}]") as cluster:
        yield cluster


class RequestLog:
    """The requests on the bus that may wait for long, by type."""

    def __init__(self, bus):
        self.bus = bus
        self.requests = []

    async def note(self, message):
        kind = message.subject.rpartition(".")[2]
        if kind in LONG_WAITS and json.loads(message.data)["patience"] > 5:
            self.requests.append((kind, message.data.decode()))

    def counts(self, *ids):
        return Counter(kind for kind, body in self.requests if any(f'"{id}"' in body for id in ids))

    async def await_counts(self, expected, *ids):
        async with asyncio.timeout(30):
            while self.counts(*ids) != expected:
                await asyncio.sleep(0.01)


@asynccontextmanager
async def logging_requests(local):
    async with await connect(bus_settings(HomePaths(local.home)), "test") as bus:
        log = RequestLog(bus)
        await bus.subscribe(f"{REQUESTS}.>", cb=log.note)
        await bus.flush()
        yield log


def test_waits_and_followers_send_nothing_while_other_jobs_run_and_outlast_the_scheduler(local):
    client = local.client
    held = client.submit(["true"], hold=True).id
    job = client.submit("echo job", after=[held]).id
    (flow := Workflow()).add("too-large", ["true"], cpus=64)
    workflow = client.submit_workflow(flow).id
    # The wait for the workflow asks the scheduler first, which says that it has no such job.
    expected = {"await-jobs": 2, "await-workflows": 1, "await-job": 1, "read-output": 1}

    async def steps(threads):
        async with logging_requests(local) as log:
            waits = [threads.submit(client.wait, id, timeout=120) for id in (job, workflow)]
            output = threads.submit(lambda: b"".join(client.stream_logs(job, follow=True)))
            await log.await_counts(expected, job, workflow)

            for _ in range(5):
                await asyncio.to_thread(lambda: client.wait(client.submit("echo other").id))
            await log.bus.flush()
            assert log.counts(job, workflow) == expected

            await asyncio.to_thread(local.kill, "scheduler")
            async with asyncio.timeout(30):  # The first requests would time out only after 50 s.
                while log.counts(job)["await-job"] < 2:
                    await asyncio.sleep(0.01)
            return waits, output

    with ThreadPoolExecutor() as threads:
        try:
            waits, output = asyncio.run(steps(threads))
        finally:
            client.release(held)
            client.cancel(workflow)

        assert (waits[0].result(30).jobs["succeeded"], waits[1].result(30).jobs["cancelled"]) == (1, 1)
        assert output.result(30) == b"job\n"


@pytest.mark.parametrize(
    ("command", "options", "state"),
    [
        ("echo done", {}, "succeeded"),
        ("exit 3", {"retries": 2}, "failed"),
        ("true", {"array": "4"}, "succeeded"),
        ("true", {}, "cancelled"),
    ],
)
def test_a_wait_gives_the_same_finished_job_as_the_archive(local, command, options, state):
    held = local.client.submit(["true"], hold=True).id
    job = local.client.submit(command, after=[held], **options).id

    async def steps():
        async with logging_requests(local) as log:
            waiting = asyncio.create_task(ask(log.bus, AwaitJob(job=job, patience=50)))
            await log.await_counts({"await-job": 1}, job)
            await asyncio.to_thread(
                *(local.client.cancel, job) if state == "cancelled" else (local.client.release, held)
            )
            return await asyncio.wait_for(waiting, 30), await ask(log.bus, GetJob(job=job))

    awaited, archived = asyncio.run(steps())

    assert (awaited.state, awaited) == (state, archived)


def test_a_follower_goes_from_one_attempt_to_the_next_without_waiting_for_a_timeout(local, tmp_path):
    script = f"echo try; test -e {tmp_path}/tried || {{ touch {tmp_path}/tried; exit 1; }}; echo again; sleep 600"
    held = local.client.submit(["true"], hold=True).id
    job = local.client.submit(script, retries=1, after=[held]).id

    def read_until_second_attempt():
        text = b""
        for data in local.client.stream_logs(job, follow=True):
            if (text := text + data).endswith(b"again\n"):
                break
        return text

    async def steps():
        async with logging_requests(local) as log:
            reading = asyncio.create_task(asyncio.to_thread(read_until_second_attempt))
            await log.await_counts({"await-job": 1, "read-output": 1}, job)
            try:
                local.client.release(held)
                return await asyncio.wait_for(reading, 30)
            finally:
                local.client.cancel(job)

    assert asyncio.run(steps()) == b"try\ntry\nagain\n"
