"""The planner follows very many waiting shapes without looking at all of them for each job."""

import pytest

from refab_accelerator.domain import core
from refab_common.units import MIB
from refab_simulator.cluster import MemoryCluster
from support.counting import calls_made_by
from support.fixtures import fpga


@pytest.fixture(autouse=True)
def low_limit(monkeypatch):
    monkeypatch.setattr(core, "MANY_DEMANDS", 20)


def cluster_with_jobs(count):
    """The jobs wait for a function that no image offers."""
    cluster = MemoryCluster(checked=False)
    cluster.add_image("zip", {"gzip": 1})
    cluster.add_node("n1", devices=[fpga(load_time=1)])
    for number in range(count):
        cluster.submit(memory_bytes=100 * MIB + number, functions={"fft": 1})
    return cluster


def test_ten_times_the_shapes_make_little_more_work_for_a_submission():
    def calls(count):
        cluster = cluster_with_jobs(count)
        return calls_made_by(lambda: cluster.submit(functions={"fft": 1}))

    assert calls(300) < 1.2 * calls(30)


def test_an_image_is_still_loaded_for_a_job_that_came_during_a_pause():
    cluster = cluster_with_jobs(100)
    job = cluster.submit(functions={"gzip": 1})
    cluster.advance(1.1)
    assert cluster.running() == [job]
