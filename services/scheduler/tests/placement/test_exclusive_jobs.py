"""A job with the option `exclusive` has a whole node."""

import pytest

from refab_common.contracts import events
from refab_common.units import GIB
from support.fixtures import fpga, starts


def test_it_waits_for_an_empty_node_and_then_has_all_of_it(cluster):
    cluster.add_node("n1", cpus=8, memory="16G")
    small = cluster.submit(cpus=0.001)
    whole = cluster.submit(exclusive=True)
    why = cluster.why(whole)
    assert (why.code, why.message) == (
        "no-empty-node",
        "needs a whole node, and every node that suits it runs other jobs",
    )
    cluster.finish(small)
    later = cluster.submit(cpus=0.001)
    cluster.restart("scheduler")
    cluster.advance(5)
    assert (cluster.running(), cluster.why(later).code) == ([whole], "cpus-busy")
    allocation = cluster.published(events.JobsAssigned)[-1].allocation
    assert (allocation.cpus, allocation.memory_bytes) == (8, 16 * GIB)


@pytest.mark.parametrize("many", [{"array": "1-3"}, {"gang": 2}])
def test_each_job_gets_its_own_node_of_at_least_the_size_that_it_names(cluster, many):
    for name, cpus in (("small", 2), ("medium", 4), ("large", 8)):
        cluster.add_node(name, cpus=cpus)
    cluster.submit(exclusive=True, cpus=3, **many)
    assert sorted(map(cluster.node_of, cluster.running())) == ["large", "medium"]


def test_a_stream_of_small_jobs_does_not_starve_it(cluster):
    cluster.add_node("n1", cpus=4)
    for second in range(200):
        cluster.submit(runtime=10, time_limit=11, owner="other")
        if second == 10:
            whole = cluster.submit(exclusive=True, runtime=1)
        cluster.advance(1)
    assert starts(cluster)[whole] < 60


def test_a_quota_counts_the_whole_node(cluster):
    for name, cpus in (("large", 16), ("n1", 4), ("n2", 4), ("n3", 4)):
        cluster.add_node(name, cpus=cpus)
    cluster.set_namespace("lab", max_cpus=9)
    cluster.submit(exclusive=True, array="1-3", namespace="lab")
    cluster.restart("scheduler")
    assert sorted(map(cluster.node_of, cluster.running())) == ["n1", "n2"]
    assert cluster.why("1.3").message == "the namespace lab is using 8 CPUs of its quota of 9 CPUs"
    assert cluster.parts["scheduler"].core.namespaces.views()[1].cpus == 8
    assert cluster.why(cluster.submit(cpus=2, namespace="lab")).code == "quota"
    too_large = cluster.submit(exclusive=True, cpus=5, namespace="lab")
    assert "the nodes that suit it exceed the quota" in cluster.why(too_large).message
    cluster.finish("1.1")
    assert "1.3" in cluster.running()


def test_small_jobs_do_not_keep_the_quota_from_it(cluster):
    cluster.add_node("n1", cpus=4)
    cluster.add_node("n2", cpus=4)
    cluster.set_namespace("lab", max_cpus=4)
    for second in range(200):
        cluster.submit(runtime=10, time_limit=11, namespace="lab", owner="other")
        if second == 10:
            whole = cluster.submit(exclusive=True, runtime=1, namespace="lab")
        cluster.advance(1)
    assert starts(cluster)[whole] < 60


def test_fair_share_counts_the_whole_node(cluster):
    cluster.add_node("n1", cpus=8)
    cluster.submit(exclusive=True, runtime=100, owner="whole")
    cluster.submit(cpus=4, runtime=100, owner="half")
    cluster.advance(200)
    blocker = cluster.submit(cpus=8, owner="third")
    cluster.submit(cpus=8, owner="whole")
    lighter_user = cluster.submit(cpus=8, owner="half")
    cluster.advance(300)
    cluster.finish(blocker)
    cluster.advance(1)
    assert cluster.running() == [lighter_user]


def test_a_high_priority_clears_a_node(cluster):
    cluster.add_node("n1", cpus=4)
    cluster.submit(array="1-2")
    whole = cluster.submit(exclusive=True, priority=1)
    cluster.advance(60)
    assert cluster.running() == [whole]


def test_images_are_loaded_for_only_one_such_job_on_a_node(cluster):
    cluster.add_image("zip", {"gzip": 1})
    cluster.add_node("n1", cpus=4, devices=[fpga("a"), fpga("b")])
    cluster.submit(exclusive=True, functions={"gzip": 1}, array="1-2")
    cluster.advance(60)
    assert (cluster.running(), len(cluster.published(events.ReprogramRequested))) == (["1.1"], 1)


def test_a_pool_asks_for_a_worker_for_each_job(cluster, site):
    site.add(cpus=8, max_workers=10)
    cluster.submit(exclusive=True, array="1-3")
    cluster.submit(exclusive=True, array="1-3", begin=cluster.now + 3600)
    cluster.advance(60)
    assert len(site.orders()) == 3


def test_a_gang_with_more_members_than_nodes_is_told_that_each_needs_a_node(cluster):
    for name in ("n1", "n2"):
        cluster.add_node(name, cpus=8)
    gang = cluster.submit(exclusive=True, gang=3)
    why = cluster.why(gang)
    assert why.message == "needs a whole node for each of its 3 members, but fits on only 2 nodes"
    assert why.change == f"refab update {gang} --reset exclusive"


def test_local_jobs_and_an_exclusive_job_do_not_keep_each_other_waiting(cluster):
    """Otherwise one long exclusive job on the submit side would stop the steps of every workflow."""
    cluster.add_node("n1", traits=["submit-side"])
    jobs = [cluster.submit(local=True), cluster.submit(exclusive=True), cluster.submit(local=True)]
    assert sorted(cluster.running()) == jobs
