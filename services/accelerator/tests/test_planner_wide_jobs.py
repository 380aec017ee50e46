"""Gangs and jobs with many CPUs that need functions: they neither starve nor keep regions from others in vain."""

import random

import pytest

from refab_common.contracts.jobs import JobSpec
from refab_scheduler.domain.settings import SchedulerSettings
from refab_simulator.cluster import MemoryCluster
from refab_simulator.machine import Behaviour
from support.fixtures import fpga

GZIP, FFT = {"gzip": 1}, {"fft": 1}


def equip(cluster, nodes=1, regions=2):
    for name in ("gzip", "fft", "sha"):
        cluster.add_image(name, {name: 4})
    for at in range(nodes):
        cluster.add_node(f"n{at}", cpus=8, gpus=["T4"], devices=[fpga(regions=regions, load_time=2)])


def stream(cluster, seconds, gap, until=lambda: False):
    for at in range(seconds // gap):
        if not until():
            cluster.submit(runtime=20 + at * 7 % 20, time_limit=60, functions=GZIP)
            cluster.advance(gap)


@pytest.mark.parametrize("asked", [{"functions": {"fft": 4}}, {"functions": {"fft": 1, "sha": 1}, "cpus": 4}])
def test_a_gang_that_could_never_be_held_gets_nothing(cluster, asked):
    equip(cluster)
    cluster.add_node("plain", cpus=8)
    gang = cluster.submit(gang=3, **asked)
    cluster.advance(1000)
    other = cluster.submit(functions=GZIP)
    cluster.advance(2)
    assert (cluster.running(), [load.image for load in cluster.loads]) == ([other], ["gzip"])
    assert cluster.why(gang).code == "no-device"
    assert "needs room for 3 members with " in cluster.why(gang).message
    assert "but the nodes hold 2" in cluster.why(gang).message


def test_a_gang_gets_no_load_until_all_of_it_can_be_served(cluster):
    equip(cluster)
    cluster.submit(functions=GZIP)
    gang = cluster.submit(gang=2, functions={"fft": 4})
    other = cluster.submit(functions={"sha": 1})
    cluster.advance(2)
    assert (other in cluster.running(), cluster.why(gang).code) == (True, "regions-busy")


@pytest.mark.parametrize("flow", ["rebuild", "place-first"])
def test_a_gang_gets_the_images_with_most_instances_if_it_needs_them(flow):
    cluster = MemoryCluster(scheduler=SchedulerSettings(flow=flow))
    cluster.add_image("few", {"fft": 1, "other": 9})
    cluster.add_image("many", {"fft": 4})
    cluster.add_node("n1", cpus=8, devices=[fpga(regions=2, loaded="few")])
    cluster.submit(gang=8, functions=FFT)
    cluster.advance(5)
    assert (len(cluster.running()), len(cluster.loads)) == (8, 2)


@pytest.mark.parametrize(
    ("nodes", "regions", "gap", "asked"),
    [
        (1, 2, 6, {"gang": 6, "functions": FFT}),
        (4, 1, 4, {"gang": 4, "functions": {"fft": 4}}),
        (4, 1, 4, {"gang": 4, "device_type": "emu"}),
        (1, 2, 6, {"cpus": 8, "functions": FFT}),
        (1, 2, 6, {"cpus": 8, "functions": {"fft": 1, "sha": 1}}),
        (1, 2, 6, {"gang": 2, "cpus": 4, "functions": FFT}),
    ],
)
def test_a_stream_of_small_jobs_does_not_starve_a_large_one(cluster, nodes, regions, gap, asked):
    equip(cluster, nodes, regions)
    stream(cluster, 48, gap)
    large, before = cluster.submit(**asked), len(cluster.loads)
    stream(cluster, 120, gap, until=lambda: cluster.job(large).state == "running")
    assert cluster.job(large).state == "running"
    assert len(cluster.loads) - before <= nodes * regions + 1


@pytest.mark.parametrize("seed", range(4))
def test_random_large_jobs_start_while_a_random_stream_lasts(cluster, seed):
    """A fault simulation's arrivals end, so it cannot tell a job that starves from one that waits."""
    pick = random.Random(seed).choice
    nodes, regions = pick([(1, 2), (2, 1), (2, 2), (3, 1)])
    equip(cluster, nodes, regions)
    cluster.submit(gang=nodes * regions + 1, functions={"sha": 4})
    small = [{"functions": GZIP}, *(pick([{}, {"functions": {"sha": 2}}, {"device_type": "emu"}]) for _ in range(2))]
    large = [
        {"cpus": 8, "functions": FFT},
        {"cpus": 8, "functions": FFT, "gang": nodes},
        {"functions": FFT, "gang": 4 * nodes * regions - 1},
        {"functions": {"sha": 3}, "gang": nodes * regions},
        {"device_type": "emu", "gang": nodes * regions},
    ]
    jobs = []
    for turn in range(100):
        cluster.submit(runtime=pick([5, 15, 30]), time_limit=pick([None, 60]), **pick(small))
        if turn in (5, 6):
            jobs.append(cluster.submit(runtime=5, **pick(large)))
        cluster.advance(8)
        if [cluster.job(job).state for job in jobs] == ["succeeded"] * 2:
            return
    pytest.fail(f"a job starves: {[cluster.why(job).message for job in jobs]}")


def test_two_gangs_that_each_find_half_of_their_functions_both_run(cluster):
    equip(cluster, nodes=0)
    for name in ("fft", "sha"):
        cluster.add_node(name, devices=[fpga(loaded=name)])
    gangs = [cluster.submit(gang=2, runtime=5, functions={name: 4}) for name in ("fft", "sha")]
    cluster.advance(60)
    assert [cluster.job(gang).state for gang in gangs] == ["succeeded"] * 2


def test_a_gang_preempts_for_all_of_its_regions(cluster):
    equip(cluster, nodes=2, regions=1)
    cluster.submit(array="1-2", functions={"gzip": 4})
    cluster.advance(50)
    gang = cluster.submit(gang=2, priority=9, functions={"fft": 4})
    cluster.advance(120)
    assert cluster.job(gang).state == "running"


@pytest.mark.parametrize(("priority", "state"), [(0, "pending"), (1, "running")])
def test_only_a_higher_priority_takes_the_image_of_a_job_that_waits_for_cpus(cluster, priority, state):
    equip(cluster, regions=1)
    cluster.submit()
    cluster.submit(cpus=8, functions=FFT)
    cluster.advance(60)
    small = cluster.submit(functions=GZIP, priority=priority)
    cluster.advance(2)
    assert cluster.job(small).state == state


@pytest.mark.parametrize(
    ("taken", "asked", "code", "needs", "free"),
    [
        ({"cpus": 8}, {}, "cpus-busy", "1 CPU", "0 CPUs"),
        ({"cpus": 4}, {"gang": 6}, "cpus-busy", "6 CPUs", "4 CPUs"),
        ({"gpus": 0.5}, {"gpus": 1}, "gpus-busy", "1 GPU", "0.5 GPUs"),
        ({"memory_bytes": 3 << 30}, {"memory_bytes": 2 << 30}, "memory-busy", "2 GiB of memory", "1 GiB"),
    ],
)
def test_why_names_what_a_node_with_an_idle_region_lacks(cluster, taken, asked, code, needs, free):
    equip(cluster, nodes=0)
    cluster.add_node("n1", cpus=8, memory="4G", gpus=["T4"], devices=[fpga(regions=2)])
    cluster.submit(**taken)
    why = cluster.why(cluster.submit(functions=FFT, **asked))
    assert (why.code, why.message) == (code, f"needs {needs} on n1, which has an idle region for it but {free} free")


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"functions": {"gzip": 4}}, None),
        ({"functions": GZIP, "gang": 4}, None),
        ({"functions": {"gzip": 5}}, "needs 5 x gzip, but the most that one node can be programmed with is 4"),
        ({"functions": GZIP | FFT}, "1 x gzip, but the most that one node can be programmed with is 1"),
        ({"functions": GZIP, "gang": 5}, "needs room for 5 members with 1 x gzip each, but the nodes hold 4"),
        ({"device_type": "emu", "gang": 2}, "2 whole regions, but the nodes have 1 of that type"),
    ],
)
def test_a_job_that_asks_for_too_many_instances_is_told_both_numbers(cluster, asked, words):
    equip(cluster, regions=1)
    submitted = cluster.submit_spec(JobSpec(command=("x",), folder="/", **asked), Behaviour())
    assert [words in warning for warning in submitted.warnings] == [True] * bool(words)
    if words and "functions" in asked:
        assert words in cluster.why(submitted.id).message


def test_a_function_that_no_image_offers_is_warned_of(cluster):
    equip(cluster)
    (warning,) = cluster.submit_spec(JobSpec(command=("x",), folder="/", functions={"gizp": 1}), Behaviour()).warnings
    assert "needs 1 x gizp, but the most that one node can be programmed with is 0" in warning
