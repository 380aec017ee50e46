"""`refab why` names the true blocker, and a change that it suggests really starts the job."""

import pytest

from refab_common.contracts.requests.inventory import RemoveNode
from refab_common.units import MIB
from support.fixtures import fpga

GIB = 1024 * MIB


@pytest.fixture
def cluster(cluster):
    """Free: on small, 1 CPU and 3G; on big, 3 CPUs, 2G, 1 GPU and 1 x A."""
    cluster.add_image("a", {"A": 3})
    cluster.add_node("small", cpus=2, memory="4G", labels={"zone": "a"})
    cluster.add_node("big", cpus=8, memory="16G", gpus=["T4"] * 2, labels={"zone": "b"}, devices=[fpga(loaded="a")])
    cluster.add_node("old", cpus=1, taints=["old"], labels={"zone": "c"})
    cluster.submit(memory_bytes=GIB, time_limit=600)
    cluster.submit(cpus=5, memory_bytes=14 * GIB, gpus=1, functions={"A": 2}, time_limit=3600)
    return cluster


CASES = {
    "too-large": ({"cpus": 64}, {"tainted": 1, "too-large": 2}, "big has 8 CPUs", "--cpus 3", {"cpus": 3}),
    "cpus-busy": (
        {"cpus": 4},
        {"tainted": 1, "too-large": 1, "cpus-busy": 1},
        "big has 3 CPUs free",
        "--cpus 3",
        {"cpus": 3},
    ),
    "memory-busy": (
        {"memory_bytes": 4 * GIB},
        {"tainted": 1, "memory-busy": 2},
        "small has 3 GiB free",
        "--memory 3G",
        {"memory_bytes": 3 * GIB},
    ),
    "gpus-busy": (
        {"gpus": 2, "cpus": 6},
        {"tainted": 1, "too-large": 1, "gpus-busy": 1},
        "big has 1 GPU free",
        "--gpus 1 --cpus 3",
        {"gpus": 1, "cpus": 3},
    ),
    "no-gpu-model": (
        {"gpus": 1, "gpu_model": "H100"},
        {"tainted": 1, "too-large": 1, "no-gpu-model": 1},
        None,
        "--reset gpu-model",
        {"gpu_model": None},
    ),
    "function-busy": (
        {"functions": {"A": 2}},
        {"tainted": 1, "function-not-loaded": 1, "function-busy": 1},
        "big has 1 x A free",
        "--function A:1",
        {"functions": {"A": 1}},
    ),
    "labels": (
        {"require": ["zone=a", "ssd"]},
        {"labels": 3},
        "small fails only ssd",
        "--require zone=a",
        {"require": "zone=a"},
    ),
    "tainted": (
        {"require": "zone=c"},
        {"labels": 2, "tainted": 1},
        "old has old:no-schedule",
        "--tolerate old",
        {"tolerate": "old"},
    ),
}


@pytest.mark.parametrize("code", CASES)
def test_the_blocker_the_nearest_miss_and_a_change_that_works(cluster, code):
    spec, nodes, miss, words, change = CASES[code]
    job = cluster.submit(**spec)
    stored = cluster.parts["scheduler"].core.snapshot()
    why = cluster.why(job)
    assert (why.code, why.nodes, why.nearest_miss, why.change) == (code, nodes, miss, f"refab update {job} {words}")
    assert cluster.parts["scheduler"].core.snapshot() == stored

    cluster.change("cancel", job)
    assert cluster.submit(**spec | change) in cluster.running()


def test_no_change_is_offered_if_none_would_do(cluster):
    cluster.submit(cpus=3, require="zone=b")
    assert cluster.why(cluster.submit(gpus=2)).change is None


def test_the_expected_start_comes_true_and_is_given_only_where_it_is_known(cluster):
    soon, late = cluster.submit(cpus=2, require="zone=a"), cluster.submit(cpus=8)
    behind = cluster.submit(cpus=7)
    assert [cluster.why(job).expected_start for job in (soon, late, behind)] == [600, 3600, None]
    assert cluster.why(behind).ahead == late
    cluster.advance(3600)
    assert [cluster.job(job).attempts[0].started_at for job in (soon, late)] == [600, 3600]
    assert cluster.why(behind).expected_start is None  # The job in its way has no limit.


def test_a_reservation_is_named_with_the_limit_that_would_get_past_it(cluster):
    wide = cluster.submit(cpus=8)
    why = cluster.why(job := cluster.submit(cpus=2))
    assert why.message == f"big is reserved for job {wide}, which is to start within 1h"
    assert (why.ahead, why.change) == (wide, f"refab update {job} --time 1h")
    assert cluster.submit(cpus=2, time_limit=3600) in cluster.running()


def test_a_change_is_tried_as_a_new_job_at_the_end_of_the_line(cluster):
    first, _ = cluster.submit(cpus=4), cluster.submit(cpus=8)
    assert cluster.why(first).change == f"refab update {first} --cpus 3 --time 1h"


def test_a_job_that_is_not_due_is_told_so_and_promised_no_start(cluster):
    cluster.submit(runtime=500)
    cluster.advance(500)
    why = cluster.why(job := cluster.submit(cpus=8))
    assert (why.expected_start, why.advice.partition(",")[0]) == (
        None,
        "it has not waited long enough for a reservation",
    )
    cluster.advance(251)
    assert cluster.why(job).expected_start == 3600


def test_a_job_deep_in_its_queue_says_how_many_are_ahead(cluster):
    first, second = cluster.submit(cpus=8, array="1-10"), cluster.submit(cpus=8, array="1-1000000")
    why = cluster.why(f"{second}.500")
    assert (why.jobs_ahead, why.ahead, why.expected_start) == (509, f"{first}.1", None)


def test_an_array_that_runs_in_part_says_why_the_rest_waits(cluster):
    why = cluster.why(cluster.submit(array="1-9%2", cpus=0.1))
    assert why.message == "2 running and 7 pending; the next: its array runs at most 2 jobs at once (%2)"

    cluster.set_namespace("lab", max_jobs=1)
    why = cluster.why(cluster.submit(array="1-9", namespace="lab"))
    assert (why.code, why.nodes) == ("running", {"tainted": 1, "quota": 2})
    assert why.message == "1 running and 8 pending; the next: the namespace lab is using 1 job of its quota of 1 job"

    assert cluster.why(cluster.submit(array="1-2", cpus=0.1)).message == "it is running"


def test_a_job_that_will_preempt_is_told_so_though_it_is_not_due(cluster):
    cluster.submit(runtime=500)
    cluster.advance(500)
    why = cluster.why(job := cluster.submit(cpus=8, priority=1))
    assert (why.expected_start, why.advice.partition(",")[0]) == (540, "jobs of a lower priority will be ended for it")
    cluster.advance(40)
    assert job in cluster.running()


def test_the_advice_for_a_cordoned_node_names_its_other_taints_too(cluster):
    cluster.change_node("old", taint=["cordoned"])
    why = cluster.why(job := cluster.submit(require="zone=c"))
    assert why.advice.endswith("an operator has run `refab nodes uncordon old` and `refab nodes untaint old old`")
    cluster.change_node("old", untaint=["cordoned", "old"])
    assert job in cluster.running()


def test_a_job_that_a_drain_has_held_is_told_how_to_go_on(cluster):
    job = cluster.submit(require="zone=a", rerun=False)
    cluster.change_node("small", taint=["draining:no-execute"])
    cluster.advance(100)
    why = cluster.why(job)
    assert (why.state, why.advice) == ("held", f"check what it has done so far; `refab release {job}` runs it again")


def test_nodes_that_have_left_the_cluster_are_not_counted(cluster):
    cluster.ask(RemoveNode(node="old"))  # The inventory does the same when a pilot ends.
    job = cluster.submit(require="nolabel")
    assert cluster.why(job).nodes == {"labels": 2}
    for node in ("small", "big"):
        cluster.ask(RemoveNode(node=node))
    cluster.settle()
    assert (cluster.why(job).nodes, cluster.why(job).message) == ({}, "the cluster has no nodes")


@pytest.mark.parametrize("needs", [{"functions": {"A": 1}}, {"device_type": "emu"}])
def test_the_advice_for_a_drained_card_is_to_resume_it(cluster, needs):
    cluster.change_regions("drain", "big/fpga0")
    assert cluster.why(cluster.submit(**needs)).advice.endswith("has run `refab devices resume big/fpga0/0`")


@pytest.mark.parametrize(
    ("options", "outcome", "words"),
    [
        ({"time_limit": 90}, "time-limit", "--time 3m"),
        ({"disk_bytes": 750 * MIB}, "over-disk", "--disk 1500M"),
        ({"memory_bytes": GIB, "on_memory_overuse": "kill"}, "memory-limit", "--memory 2G"),
    ],
)
def test_a_job_that_failed_at_a_limit_is_given_the_command_that_rescues_it(cluster, options, outcome, words):
    job = cluster.submit(**options)
    cluster.finish(job, 137, outcome)
    assert cluster.why(job).advice.startswith(f"`refab rescue {job} {words}` runs it again")


def test_it_does_not_advise_to_uncordon_a_node_that_is_too_small(cluster):
    cluster.change_node("old", taint=["cordoned"])
    why = cluster.why(cluster.submit(require="zone=c", cpus=2))
    assert (
        why.advice
        == "removing the taints would not be enough: needs 2 CPUs, but the largest node that it may use has 1 CPU"
    )
