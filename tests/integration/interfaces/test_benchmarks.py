"""The benchmarks' stand-ins must keep up with the workers' protocol."""

from pathlib import Path

import pytest

from support.waiting import wait_until

pytestmark = pytest.mark.heavy


@pytest.fixture(autouse=True)
def _importable_benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3])


def test_stand_ins_finish_every_job_and_give_their_allocations_back():
    from benchmarks.fleet import stand_in_cluster

    with stand_in_cluster(5, cpus=2, takes_jobs=True) as (cluster, _):
        client = cluster.client
        array = cluster.submit(300)

        assert client.wait(array, timeout=60).jobs["succeeded"] == 300
        nodes = [attempt.node for job in client.jobs(array) for attempt in job.attempts]
        assert len(nodes) == 300
        assert set(nodes) == {f"stand-in-{number}" for number in range(5)}
        wait_until(lambda: not any(node.cpus.used for node in client.nodes()), "every allocation to be released")


def test_placement_ends_with_a_grant_for_every_job():
    from benchmarks.fleet import stand_in_cluster
    from benchmarks.workloads.scale import place

    with stand_in_cluster(5, cpus=64, takes_jobs=False) as (cluster, _):
        place(cluster, shapes=[(1, 1), (2, 4)], jobs_per_shape=30)

        assert sum(node.cpus.used for node in cluster.client.nodes()) == 90
