"""A pool follows very many waiting shapes without looking at all of them for each job."""

import pytest

from refab_common.units import MIB
from refab_provisioner.domain import core
from refab_simulator.cluster import MemoryCluster
from support.counting import calls_made_by
from support.in_memory.memory_site import MemorySite


@pytest.fixture(autouse=True)
def low_limit(monkeypatch):
    monkeypatch.setattr(core, "MANY_DEMANDS", 20)


def site_with_jobs(count, **options):
    cluster = MemoryCluster(checked=False)
    site = MemorySite(cluster)
    site.add(max_workers=3, cpus=2)
    for number in range(count):
        cluster.submit(memory_bytes=100 * MIB + number, **options)
    return site


@pytest.mark.parametrize("cpus", [1, 64], ids=["jobs that fit the pool", "jobs that do not"])
def test_ten_times_the_shapes_make_little_more_work_for_a_submission(cpus):
    def calls(count):
        cluster = site_with_jobs(count, cpus=cpus).cluster
        return calls_made_by(lambda: cluster.submit(cpus=cpus))

    assert calls(300) < 1.2 * calls(30)


def test_a_pool_still_grows_for_a_job_that_came_during_a_pause():
    site = site_with_jobs(100, cpus=64)
    site.cluster.submit(array="1-6")
    assert not site.submitted
    site.cluster.advance(4)
    assert sum(order.nodes for order in site.orders()) == 3
