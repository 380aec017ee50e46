"""The planner loads images only for the jobs that `node-cap` lets a node run."""

from refab_common.contracts.policy import Policy
from refab_scheduler.adapters.policy_loader import load_profile
from refab_scheduler.domain.core import SchedulerCore
from refab_scheduler.domain.settings import SchedulerSettings
from refab_simulator.cluster import MemoryCluster
from support.fixtures import fpga

A, B = {"A": 1}, {"B": 1}


def capped_at(jobs):
    cluster = MemoryCluster(policy=Policy(plugins={"node-cap": {"jobs": jobs}}))
    cluster.add_image("a", A)
    cluster.add_image("b", B)
    return cluster


def cards(count):
    return [fpga(f"fpga{number}") for number in range(count)]


def test_no_more_regions_are_loaded_than_the_cap_lets_jobs_use():
    cluster = capped_at(2)
    cluster.add_node("n1", devices=cards(4))
    cluster.submit(array="1-3", functions=A)
    cluster.submit(array="1-3", functions=B)
    cluster.advance(5)
    assert (len(cluster.loads), len(cluster.running())) == (2, 2)


def test_the_load_goes_to_the_node_that_is_below_its_cap():
    cluster = capped_at(1)
    cluster.add_node("full", devices=cards(1))
    cluster.submit()
    cluster.add_node("free", devices=cards(1))
    job = cluster.submit(functions=A)
    cluster.advance(5)
    assert ([load.region.node for load in cluster.loads], cluster.node_of(job)) == (["free"], "free")


def test_a_job_is_told_of_the_cap_and_gets_its_load_when_another_ends():
    cluster = capped_at(1)
    cluster.add_node("n1", devices=cards(1))
    first, second = cluster.submit(), cluster.submit(functions=A)
    cluster.advance(2)
    why = cluster.why(second)
    assert (cluster.loads, why.code) == ([], "node-cap")
    assert why.message == "n1 has an idle region for it, but its cap of 1 job leaves no room"

    cluster.finish(first)
    cluster.advance(3)
    assert cluster.running() == [second]


def test_a_gang_that_the_cap_never_admits_gets_no_load_until_a_label_raises_the_cap():
    cluster = capped_at(1)
    cluster.add_node("n1", devices=cards(2))
    gang = cluster.submit(functions=A, gang=2)
    cluster.advance(1000)
    assert (cluster.loads, cluster.why(f"{gang}.0").code) == ([], "node-cap")

    cluster.change_node("n1", labels={"max-jobs": "2"})
    cluster.advance(5)
    assert len(cluster.running()) == 2


def test_a_cap_that_a_new_policy_lifts_no_longer_holds_back_a_load():
    cluster = capped_at(1)
    cluster.add_node("n1", devices=cards(1))
    jobs = [cluster.submit(), cluster.submit(functions=A)]

    cluster.parts["scheduler"].make = lambda: SchedulerCore(SchedulerSettings(), load_profile(Policy()))
    cluster.restart("scheduler")
    cluster.advance(3)

    assert cluster.running() == jobs
