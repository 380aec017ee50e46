"""Quotas and policies hold at admission, and again at scheduling."""

import pytest

from refab_common.contracts.requests.scheduler import ListJobs, RemoveNamespace
from refab_common.errors import NotFound, Refused
from refab_common.units import MIB
from support.fixtures import cluster_with, fpga


@pytest.fixture
def cluster(cluster):
    cluster.add_node("n1", cpus=8, gpus=4, labels={"zone": "a"})
    return cluster


@pytest.mark.parametrize(
    ("rules", "spec", "error"),
    [
        ({"tolerations": ["spot"]}, {"tolerate": "gpu=old:1h"}, "jobs in the namespace lab may not tolerate gpu"),
        ({"max_priority": 3}, {"priority": 4}, "allows priorities up to 3, not 4"),
        ({"max_cpus": 2}, {"cpus": 1, "gang": 3}, "needs 3 CPUs, and the namespace lab has a quota of 2 CPUs"),
        ({"max_gpus": 0}, {"gpus": 0.5}, "needs 0.5 GPUs, and the namespace lab has a quota of 0 GPUs"),
    ],
)
def test_what_can_never_be_allowed_is_refused_at_once(cluster, rules, spec, error):
    cluster.set_namespace("lab", **rules)
    with pytest.raises(Refused, match=error):
        cluster.submit(namespace="lab", **spec)
    assert cluster.submit(namespace="lab", tolerate="spot") == "1"


def test_a_namespace_must_exist_and_goes_only_when_its_jobs_have(cluster):
    with pytest.raises(NotFound, match="no namespace 'lab'"):
        cluster.submit(namespace="lab")
    cluster.set_namespace("lab")
    job = cluster.submit(namespace="lab")
    with pytest.raises(Refused, match="unfinished jobs"):
        cluster.ask(RemoveNamespace(name="lab"))
    cluster.finish(job)
    cluster.ask(RemoveNamespace(name="lab"))
    cluster.submit()
    assert [(one.id, one.namespace) for one in cluster.views.page(ListJobs(namespace="lab")).jobs] == [(job, "lab")]


@pytest.mark.parametrize(
    ("quota", "words"),
    [
        ({"max_jobs": 2}, "2 jobs of its quota of 2 jobs"),
        ({"max_cpus": 2.5}, "2 CPUs of its quota of 2.5 CPUs"),
        ({"max_gpus": 1}, "1 GPU of its quota of 1 GPU"),
        ({"max_memory_bytes": 300 * MIB}, "256 MiB of memory of its quota of 300 MiB of memory"),
    ],
)
def test_a_quota_counts_all_users_of_the_namespace_and_no_others(cluster, quota, words):
    cluster.set_namespace("lab", **quota)
    first = cluster.submit(namespace="lab", gpus=0.5, owner="ann")
    array = cluster.submit(namespace="lab", gpus=0.5, array="1-5")
    outsider = cluster.submit()
    cluster.restart("scheduler")
    assert cluster.running() == [first, f"{array}.1", outsider]
    assert cluster.why(f"{array}.2").message == f"the namespace lab is using {words}"
    cluster.finish(first)
    assert cluster.job(array).counts["running"] == 2


def test_a_changed_quota_reaches_an_array_that_is_under_way(cluster):
    cluster.set_namespace("lab", max_jobs=1)
    cluster.submit(namespace="lab", array="1-100", runtime=1)
    for quota in (6, 2, 0):
        cluster.set_namespace("lab", max_jobs=quota)
        cluster.advance(1.5)
        assert len(cluster.running()) == quota


def test_small_jobs_do_not_keep_a_large_one_from_the_quota(cluster):
    cluster.set_namespace("lab", max_cpus=4)
    for at in range(200):
        cluster.later(at, lambda: cluster.submit(namespace="lab", runtime=3.7))
    cluster.advance(20)
    large = cluster.submit(namespace="lab", cpus=4)
    cluster.advance(20)
    assert cluster.running() == [large]


def test_a_large_job_keeps_the_quota_while_it_waits_for_its_node():
    cluster = cluster_with(disable=["preemption"])
    cluster.add_node("n1", cpus=8, labels={"zone": "a"})
    cluster.add_node("side", cpus=2)
    cluster.set_namespace("lab", max_cpus=8)
    for at in range(100):
        cluster.later(at, lambda: cluster.submit(runtime=9.3, require="zone=a"))
        cluster.later(3 * at, lambda: cluster.submit(namespace="lab", runtime=6.1, require="!zone"))
    cluster.advance(20)
    large = cluster.submit(namespace="lab", cpus=8, priority=1, runtime=1)
    cluster.advance(30)
    assert cluster.job(large).state == "succeeded"


def test_a_job_that_no_image_serves_says_so_and_keeps_no_quota(cluster):
    cluster.set_namespace("lab", max_cpus=4)
    cluster.submit(namespace="lab")
    hopeless, small = cluster.submit(namespace="lab", cpus=4, functions={"X": 1}), cluster.submit(namespace="lab")
    assert (cluster.why(hopeless).code, small in cluster.running()) == ("no-image", True)


def test_a_job_waits_for_a_zone_that_its_namespace_may_use_and_says_so(cluster):
    cluster.set_namespace("lab", require="zone!=a")
    job = cluster.submit(namespace="lab")
    why = cluster.why(job)
    assert (why.code, why.nodes, why.nearest_miss) == ("namespace-policy", {"namespace-policy": 1}, "n1 fails zone!=a")
    cluster.add_node("n2", labels={"zone": "b"})
    assert cluster.node_of(job) == "n2"


def test_a_toleration_that_is_forbidden_later_no_longer_counts(cluster):
    cluster.change_node("n1", taint=["spot:no-execute"])
    cluster.set_namespace("lab")
    job = cluster.submit(namespace="lab", tolerate="spot")
    assert cluster.running() == [job]
    cluster.set_namespace("lab", tolerations=[])
    cluster.advance(0)
    assert (cluster.running(), cluster.why(job).code) == ([], "tainted")


@pytest.mark.parametrize(("rules", "loaded"), [({"require": "zone=c"}, ["c"]), ({"max_jobs": 0}, [])])
def test_images_are_loaded_only_where_and_when_the_namespace_lets_the_job_run(cluster, rules, loaded):
    cluster.add_image("a", {"A": 1})
    cluster.add_node("b", labels={"zone": "b"}, devices=[fpga(loaded="a" if loaded else None)])
    cluster.add_node("c", labels={"zone": "c"}, devices=[fpga()])
    cluster.set_namespace("lab", **rules)
    job = cluster.submit(namespace="lab", functions={"A": 1})
    cluster.advance(5)
    assert [load.region.node for load in cluster.loads] == loaded
    cluster.set_namespace("lab")
    cluster.advance(5)
    assert cluster.running() == [job]
