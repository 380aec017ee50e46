"""The benchmarks' stand-ins must keep up with the workers' protocol, and their SQL with the scheduler's tables."""

from pathlib import Path

import pytest
from sqlalchemy import create_engine

from refab_scheduler.adapters import archive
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


def test_the_rows_that_the_benchmarks_copy_fit_the_schedulers_tables():
    from benchmarks.workloads import browsing
    from benchmarks.workloads.growth import records

    with create_engine("sqlite://").connect() as connection:
        archive.metadata.create_all(connection)
        connection.exec_driver_sql("CREATE TABLE IF NOT EXISTS records (kind, body)")
        for statement in (*browsing._COPIES.split(";")[:-1], *records._COPIES):
            assert connection.exec_driver_sql(f"EXPLAIN {statement}", {"count": 2}).all()
