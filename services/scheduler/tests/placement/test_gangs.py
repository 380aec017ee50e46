"""All members start, or none; and they end together."""

import pytest

from refab_common.contracts import events
from refab_common.errors import Refused
from refab_inventory.domain.core import WorkerSilent
from support.fixtures import cluster_with, fpga, starts


@pytest.fixture
def cluster(cluster):
    for number in range(5):
        cluster.add_node(f"n{number}", cpus=2)
    return cluster


def members(gang, size):
    return [f"{gang}.{rank}" for rank in range(size)]


def outcomes(cluster, gang, size):
    return [[attempt.outcome for attempt in cluster.job(member).attempts] for member in members(gang, size)]


def test_members_start_in_one_claim_and_know_their_peers(cluster):
    gang = cluster.submit(gang=3, cpus=2)
    (claim,) = cluster.published(events.AllocationRequested)
    assert len(claim.allocations) == 3
    peers = ",".join(map(cluster.node_of, members(gang, 3)))
    assert [sent.batches[0].program.variables for sent in cluster.published(events.JobsAssigned)] == [
        {"REFAB_GANG_RANK": str(rank), "REFAB_GANG_SIZE": "3", "REFAB_GANG_PEERS": peers} for rank in range(3)
    ]


@pytest.mark.parametrize("together", [True, False])
def test_two_gangs_of_sixty_percent_run_one_after_the_other(cluster, together):
    cluster.eager = not together
    first, second = cluster.submit(gang=6, runtime=10), cluster.submit(gang=6, runtime=10, owner="other")
    cluster.settle()
    assert sum(node.cpus.used for node in cluster.nodes()) == 6
    why = cluster.why(second)
    assert (why.message, why.change) == ("there is room for 4 of its 6 members (cpus-busy)", "submit it with --gang 4")
    cluster.advance(30)
    assert starts(cluster) == dict.fromkeys(members(first, 6), 0) | dict.fromkeys(members(second, 6), 10)
    assert cluster.job(second).state == "succeeded"


def test_a_gang_larger_than_the_cluster_is_warned_of_and_starts_once_it_has_grown(cluster):
    gang = cluster.submit(gang=11)
    assert "needs room for 11 members, but the nodes hold 10" in cluster.why(gang).message
    cluster.add_node("n5")
    assert len(cluster.running()) == 11


def test_losing_a_member_restarts_all_even_those_that_had_ended(cluster):
    gang = cluster.submit(gang=4, cpus=2)
    cluster.finish(f"{gang}.0")
    assert cluster.why(f"{gang}.0").code == "gang-ending"
    cluster.restart("scheduler")
    machine, launcher = cluster.launcher_of(f"{gang}.1")
    machine.stop_runner(launcher, "lost")
    cluster.settle()

    assert sorted(cluster.running()) == members(gang, 4)
    assert outcomes(cluster, gang, 4) == [["exited", None], ["lost", None], ["evicted", None], ["evicted", None]]


def test_a_member_that_fails_for_want_of_a_silent_peer_costs_no_retry(cluster):
    gang = cluster.submit(gang=2, cpus=2)
    silent = cluster.node_of(f"{gang}.1")
    cluster.parts[f"worker:{silent}"].paused = True
    cluster.tell("inventory", WorkerSilent(node=silent))
    cluster.finish(f"{gang}.0", exit_code=1)
    cluster.advance(61)
    assert outcomes(cluster, gang, 2) == [["exited", None], ["lost", None]]


def test_a_failure_ends_the_others_and_costs_the_gang_one_retry(cluster):
    gang = cluster.submit(gang=3, retries=1)
    cluster.finish(f"{gang}.2", exit_code=7)
    assert len(cluster.running()) == 3
    cluster.finish(f"{gang}.1", exit_code=8)

    assert (cluster.running(), cluster.job(gang).counts["failed"]) == ([], 3)
    assert cluster.why(f"{gang}.0").message.startswith(f"member {gang}.1: exited with 8")


def test_a_gang_that_may_not_rerun_is_held_and_released_whole(cluster):
    gang = cluster.submit(gang=2, rerun=False)
    cluster.finish(f"{gang}.0", None, "interrupted")
    assert cluster.job(gang).counts["held"] == 2
    assert cluster.change("release", f"{gang}.1") == 2
    assert len(cluster.running()) == 2


def test_cancelling_a_member_cancels_all_and_a_started_gang_cannot_be_held(cluster):
    gang = cluster.submit(gang=3)
    cluster.finish(f"{gang}.0")
    with pytest.raises(Refused):
        cluster.change("hold", gang)
    cluster.change("cancel", f"{gang}.1")
    assert (cluster.running(), cluster.job(gang).counts["cancelled"]) == ([], 3)


def test_no_member_starts_if_a_node_goes_between_claim_and_grant(cluster):
    cluster.parts["scheduler"].paused = True
    gang = cluster.submit(gang=10)
    cluster.change_node("n4", taint=["cordoned"])
    cluster.parts["scheduler"].paused = False
    cluster.settle()
    assert len(cluster.running()) in (0, 10)
    cluster.change_node("n4", untaint=["cordoned"])
    assert sorted(cluster.running()) == members(gang, 10)


@pytest.mark.parametrize("needs", [{"functions": {"A": 1}}, {"device_type": "emu"}])
def test_a_gang_gets_all_its_devices_before_any_member_starts(needs):
    cluster = cluster_with()
    cluster.add_image("a", {"A": 1})
    for number in range(3):
        cluster.add_node(f"n{number}", devices=[fpga(load_time=1 + number)])
    gang = cluster.submit(gang=3, runtime=1, **needs)
    cluster.advance(100)
    assert (cluster.job(gang).state, len(set(starts(cluster).values()))) == ("succeeded", 1)
