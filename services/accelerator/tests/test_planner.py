"""Which image goes where, and when."""

import pytest

from refab_accelerator.domain.settings import AcceleratorSettings
from refab_common.contracts import events
from refab_simulator.cluster import MemoryCluster
from support.fixtures import fpga

A, B, C = {"A": 1}, {"B": 1}, {"C": 1}


def loads(cluster):
    return [(load.region.device, load.image) for load in cluster.loads]


def add_images(cluster, count=1):
    for name in "ABC":
        cluster.add_image(name.lower(), {name: count})


def test_one_image_is_chosen_for_all_that_waits(cluster):
    add_images(cluster, 4)
    cluster.add_image("both", {"A": 2, "B": 2})
    jobs = [cluster.submit(functions=functions) for functions in (C, A, A, B, B)]
    cluster.add_node("n1", devices=[fpga()])
    cluster.advance(1)
    assert (loads(cluster), sorted(cluster.running())) == ([("fpga0", "both")], jobs[1:])


def test_a_higher_priority_gets_the_only_region(cluster):
    add_images(cluster, 4)
    cluster.submit(array="1-4", functions=A)
    urgent = cluster.submit(functions=B, priority=1)
    cluster.add_node("n1", devices=[fpga()])
    cluster.advance(1)
    assert cluster.running() == [urgent]


def test_a_function_that_is_not_loaded_goes_before_one_that_is_only_busy(cluster):
    add_images(cluster, 4)
    cluster.add_node("n1", cpus=16, devices=[fpga("busy", loaded="a"), fpga("freed", loaded="c")])
    cluster.submit(runtime=5, functions=C)
    cluster.submit(array="1-6", functions=A)
    cluster.submit(functions=B)
    cluster.advance(8)
    assert loads(cluster) == [("freed", "b")]


@pytest.mark.parametrize("devices", [("both", "a"), ("a", "both")])
def test_a_job_leaves_the_region_with_more_functions_to_later_jobs(cluster, devices):
    add_images(cluster)
    cluster.add_image("both", A | B)
    cluster.add_node("n1", devices=[fpga(name, loaded=name) for name in devices])
    cluster.submit(functions=A)
    (granted,) = cluster.published(events.AllocationGranted)
    assert [instance.device for instance in granted.allocations[0].instances] == ["a"]


def test_the_image_that_is_missed_least_is_replaced(cluster):
    add_images(cluster)
    cluster.add_node("n1", devices=[fpga("liked", loaded="a"), fpga("forgotten", loaded="b")])
    for functions in (B, *[A] * 5, C):
        cluster.submit(runtime=1, functions=functions)
        cluster.advance(2)
    assert loads(cluster) == [("forgotten", "c")]


def test_the_region_that_was_measured_to_load_faster_is_used(cluster):
    add_images(cluster)
    cluster.add_node("n1", devices=[fpga("slow", load_time=30), fpga("quick", load_time=2)])
    for device in ("slow", "quick"):
        cluster.change_regions("program", f"n1/{device}", "a")
    cluster.advance(3600)
    job = cluster.submit(functions=B)
    assert cluster.why(job).message == "b is being loaded on n1/quick/0, and should be ready at 01:00:02 UTC"


def test_jobs_with_like_ends_share_a_region_so_that_the_other_comes_free(cluster):
    add_images(cluster, 2)
    cluster.add_node("n1", devices=[fpga(loaded="a", regions=2)])
    for seconds in (1000, 10, 10):
        cluster.submit(runtime=seconds, estimate=seconds, functions=A)
    cluster.advance(20)
    cluster.submit(runtime=10, estimate=10, functions=A, owner="ann")
    cluster.submit(functions=B)
    cluster.advance(0)
    assert ([run.start for run in cluster.executions[3:]], len(cluster.loads)) == ([20, 20], 1)


def test_two_streams_on_one_region_do_not_thrash(cluster):
    add_images(cluster)
    cluster.add_node("n1", devices=[fpga(load_time=10)])
    streams = [cluster.submit(array="1-1000", runtime=1, functions=functions) for functions in (A, B)]
    cluster.advance(600)
    assert min(cluster.job(stream).counts["succeeded"] for stream in streams) > 200
    assert len(cluster.loads) <= 10


def test_a_drain_is_explained_and_is_called_off_with_its_job(cluster):
    add_images(cluster, 2)
    cluster.add_node("n1", devices=[fpga(load_time=2)])
    cluster.submit(functions=A)
    cluster.advance(100)
    rare = cluster.submit(functions=B)
    cluster.advance(19)
    assert cluster.why(rare).code == "regions-busy"
    cluster.advance(1)
    assert cluster.why(rare).message == "n1/fpga0/0 is being drained of 1 job; b is then loaded, which takes about 2s"

    barred = cluster.submit(functions=A)
    assert barred not in cluster.running()
    cluster.change("cancel", rare)
    assert barred in cluster.running()


def test_a_drain_is_not_cancelled_by_its_own_effect(cluster):
    """Draining `busy` takes A from the first job, so the second is promised the C that the first was waiting for."""
    cluster.add_image("a", {"A": 2})
    cluster.add_image("c", {"C": 2})
    cluster.add_node("n1", cpus=4, devices=[fpga("busy", loaded="a"), fpga("slow", load_time=100)])
    for functions in (A, A | C, {"C": 2}):
        cluster.submit(runtime=200, functions=functions)
        cluster.advance(1)
    # Messages are delivered in a fixed number of rounds, so that an endless exchange fails and does not hang.
    cluster.eager = False
    cluster.advance(70, settle=False)
    for _ in range(20):
        for part in cluster.parts:
            cluster.deliver(part)
    assert [event.region.device for event in cluster.published(events.RegionLockRequested)] == ["slow", "busy"]
    assert not cluster.published(events.RegionUnlockRequested)

    cluster.eager = True
    cluster.advance(1000)
    assert len(cluster.executions) == 3


def test_the_region_whose_jobs_should_end_first_is_drained(cluster):
    add_images(cluster, 3)
    cluster.add_node("n1", devices=[fpga("long", loaded="a"), fpga("short", loaded="b")])
    cluster.submit(functions=A, estimate=1000)
    cluster.submit(array="1-3", functions=B, estimate=100)
    rare = cluster.submit(functions=C)
    cluster.advance(10)
    assert cluster.why(rare).message.startswith("n1/short/0 is being drained of 3 jobs")


@pytest.mark.parametrize("ahead", [True, False])
def test_an_idle_region_is_loaded_ahead_for_a_function_in_demand(ahead):
    cluster = MemoryCluster(accelerator=AcceleratorSettings(load_ahead=ahead))
    add_images(cluster)
    cluster.add_node("n1", devices=[fpga(loaded="a"), fpga("spare", load_time=5)])
    for _ in range(60):
        cluster.submit(runtime=1, functions=A)
        cluster.advance(2)
    cluster.submit(functions=A)
    cluster.advance(10)
    cluster.submit(functions=A)
    assert len(cluster.running()) == 1 + ahead


@pytest.mark.parametrize(
    ("first", "asked", "chosen"),
    [
        ({}, {}, "n1"),
        ({"taints": ["cordoned"]}, {}, "n2"),
        ({"taints": ["spot:prefer-no-schedule"]}, {}, "n1"),
        ({"taints": ["spot"]}, {"tolerate": "spot"}, "n1"),
        ({"taints": ["spot:no-execute"]}, {"tolerate": "spot:10m"}, "n2"),
        ({"labels": {"zone": "a"}}, {"require": "zone!=a"}, "n2"),
    ],
)
def test_an_image_is_loaded_only_where_its_job_may_run(cluster, first, asked, chosen):
    add_images(cluster)
    cluster.add_node("n1", devices=[fpga()], **first)
    cluster.add_node("n2", devices=[fpga()])
    cluster.submit(functions=A, **asked)
    assert [event.region.node for event in cluster.published(events.ReprogramRequested)] == [chosen]
