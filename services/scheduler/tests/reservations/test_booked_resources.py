"""Which jobs run on booked resources before and during an advance reservation, and which images are loaded there."""

import pytest

from refab_common.contracts import events
from refab_common.contracts.image_builds import ImageBuilt
from refab_common.errors import Refused
from refab_simulator.machine import Behaviour
from support.fixtures import cluster_with, fpga, starts

HOUR = 3600
GZIP = {"gzip": 1}

KINDS = {
    "node": ({"nodes": ["n1"]}, {}),
    "exclusive job": ({"devices": ["n1/fpga0"]}, {"exclusive": True}),
    "whole card": ({"devices": ["n1/fpga0"]}, {"device_type": "emu"}),
    "function": ({"device_type": "emu"}, {"functions": GZIP}),
    "gpu": ({"devices": ["n1/gpu0"]}, {"gpus": 1}),
    "part of a gpu": ({"devices": ["n1/gpu0"]}, {"gpus": 0.5}),
}
"""What is booked, and what a job needs of it."""


@pytest.fixture
def lab(cluster):
    cluster.add_image("zip", GZIP)
    cluster.add_image("sha", {"sha256": 1})
    cluster.add_node("n1", cpus=4, gpus=1, devices=[fpga(loaded="zip", load_time=4)])
    return cluster


def evicted(cluster):
    return [event.job for event in cluster.published(events.JobEvictionRequested)]


def loads(cluster):
    return [(load.region.device, load.image) for load in cluster.loads]


@pytest.mark.parametrize("kind", KINDS)
def test_before_it_only_jobs_start_that_end_in_time_or_are_evictable(lab, kind):
    booked, needs = KINDS[kind]
    lab.add_reservation("class", HOUR, HOUR, **booked)
    too_long = [lab.submit(10, **needs, **limit) for limit in ({}, {"time_limit": HOUR}, {"estimate": 10})]
    in_time, evictable = lab.submit(10, time_limit=600, **needs), lab.submit(10, evictable=True, **needs)
    own = lab.submit(10, reservation="class", **needs)
    lab.advance(100)

    assert set(starts(lab)) == {in_time, evictable}
    for job in too_long:
        why = lab.why(job)
        assert (why.code, "the reservation class holds" in why.message) == ("advance-reservation", True)
        assert "--time 57m20s" in why.change
    assert (lab.why(own).code, lab.why(own).expected_start) == ("reservation-not-started", HOUR)
    lab.advance(3 * HOUR)
    assert starts(lab)[own] == HOUR
    assert min(starts(lab)[job] for job in too_long) == 2 * HOUR
    assert not evicted(lab)


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_what_still_runs_is_evicted_with_its_grace_and_runs_again_afterwards(lab, kind, restart):
    booked, needs = KINDS[kind]
    batch = lab.submit(**needs)
    lab.add_reservation("class", HOUR, HOUR, **booked)
    lab.advance(HOUR - 31)
    if restart:
        lab.restart("scheduler")
    assert lab.running() == [batch]
    lab.advance(1)

    assert (evicted(lab), lab.published(events.JobsRecallRequested)[0].grace) == ([batch], 30)
    assert "evicted for the reservation class" in lab.job(batch).attempts[0].reason.message
    lab.advance(2 * HOUR)
    assert starts(lab)[batch] == 2 * HOUR


def test_a_job_whose_limit_ends_it_just_in_time_is_not_evicted(lab):
    lab.add_reservation("class", 100, HOUR, nodes=["n1"])
    job = lab.submit(97, time_limit=98)
    lab.advance(200)
    assert (lab.job(job).state, evicted(lab)) == ("succeeded", [])


def test_at_short_notice_the_grace_is_the_time_that_is_left(lab):
    lab.submit()
    lab.add_reservation("class", 12, HOUR, nodes=["n1"])
    assert lab.published(events.JobsRecallRequested)[0].grace == 12


@pytest.mark.parametrize("limit", [None, 20])
def test_an_allocation_that_runs_job_after_job_stops_in_time(lab, limit):
    lab.submit(0.01, array="1-100000", cpus=4, time_limit=limit)
    lab.advance(1)
    assert len(lab.published(events.JobsAssigned)[-1].batches[0].runs) > 1  # Jobs are being prefetched.
    lab.add_reservation("class", 25, 10, nodes=["n1"])
    lab.advance(33)
    last_start = max(starts(lab).values())
    assert (3.9 < last_start <= 4) if limit else (last_start <= 1.01)
    lab.advance(2)
    assert max(starts(lab).values()) >= 35


def test_its_jobs_use_only_its_devices_and_others_use_the_rest(cluster):
    cluster.add_image("zip", GZIP)
    cluster.add_node("n1", gpus=2, devices=[fpga(name, loaded="zip") for name in ("fpga0", "fpga1")])
    cluster.add_node("n2")
    cluster.add_reservation("class", 0, HOUR, devices=["n1/fpga0", "n1/gpu0"])
    others = cluster.submit(functions=GZIP, gpus=1, array="1-2")
    cluster.finish(f"{others}.1")
    cluster.finish(f"{others}.2")
    own = cluster.submit(functions=GZIP, gpus=1, array="1-2", reservation="class")
    plain = cluster.submit(reservation="class")

    used = {one.job: (one.allocation.instances[0].device, one.allocation.gpus[0].gpu) for one in cluster.executions[:3]}
    assert used == {"1.1": ("fpga1", "gpu1"), "1.2": ("fpga1", "gpu1"), "2.1": ("fpga0", "gpu0")}
    assert (cluster.running(), cluster.node_of(plain)) == ([f"{own}.1", plain], "n1")
    assert cluster.why(cluster.submit(gpus=2, reservation="class")).code == "not-in-reservation"


@pytest.mark.parametrize("policy", ["default", "easy", "fifo"])
def test_a_job_on_a_booked_card_gets_a_cpu_however_many_batch_jobs_wait(policy):
    cluster = cluster_with(extends=policy)
    cluster.add_node("n1", cpus=8, memory="8G", devices=[fpga("fpga0"), fpga("fpga1")])
    cluster.submit(array="1-100", memory_bytes=2**30)
    cluster.submit(cpus=5, priority=-1)
    cluster.add_reservation("class", HOUR, HOUR, device_type="emu", count=2)
    cluster.advance(HOUR + 60)
    assert (len(evicted(cluster)), len(cluster.running())) == (2, 6)

    own = [cluster.submit(device_type="emu", memory_bytes=2**30, reservation="class", priority=-5) for _ in range(2)]
    assert cluster.running()[6:] == own


def test_short_jobs_may_use_the_cpus_that_are_set_aside_and_long_ones_only_the_rest(lab):
    lab.add_reservation("class", HOUR, HOUR, devices=["n1/fpga0"], cpus=2)
    short = lab.submit(cpus=1, time_limit=60)
    long = [lab.submit(), lab.submit(), lab.submit()]
    assert lab.running() == [short, *long[:2]]
    assert "the reservation class holds fpga0 and some CPUs" in lab.why(long[2]).message
    assert lab.submit(time_limit=60) in lab.running()


def test_a_higher_priority_evicts_nothing_on_what_is_booked(lab):
    lab.add_reservation("class", 0, HOUR, devices=["n1/fpga0"], cpus=2)
    lab.submit(functions=GZIP, cpus=2, reservation="class")
    lab.submit()
    lab.submit(functions=GZIP, priority=9)
    lab.submit(cpus=3, priority=9)
    lab.advance(600)
    assert (evicted(lab), lab.running()) == ([], ["1", "2"])
    assert lab.submit() in lab.running()  # Nor is room kept for jobs that cannot use it.


def test_one_reservation_keeps_its_card_until_the_next_begins(lab):
    lab.add_reservation("morning", 0, HOUR, device_type="emu")
    lab.add_reservation("noon", HOUR, HOUR, device_type="emu", image="sha")
    first, second = (
        lab.submit(functions=GZIP, reservation="morning"),
        lab.submit(functions={"sha256": 1}, reservation="noon"),
    )
    lab.advance(HOUR - 1)
    assert (lab.running(), loads(lab)) == ([first], [])
    lab.advance(5)
    assert (lab.running(), loads(lab)) == ([second], [("fpga0", "sha")])


def test_why_names_the_reservation_even_if_another_node_is_merely_busy(lab):
    lab.add_node("n2", cpus=1)
    lab.add_reservation("class", 0, HOUR, nodes=["n1"], users=["ann"])
    lab.submit()
    why = lab.why(lab.submit())
    assert (why.code, why.nodes) == ("cpus-busy", {"advance-reservation": 1, "cpus-busy": 1})
    assert "the reservation class keeps it off n1" in why.message
    assert lab.why(lab.submit(functions={"sha256": 1})).code == "advance-reservation"
    assert "--reservation class" in lab.why(lab.submit(cpus=2, owner="ann")).change


@pytest.mark.parametrize("restart", [False, True])
def test_its_image_is_loaded_by_the_start(lab, restart):
    batch = lab.submit(functions=GZIP, array="1-5")
    lab.add_reservation("class", HOUR, HOUR, device_type="emu", image="sha")
    own = lab.submit(10, functions={"sha256": 1}, reservation="class")
    lab.advance(HOUR - 60)
    assert lab.running() == [f"{batch}.1"]
    for _ in range(60):
        for service in ("scheduler", "accelerator") if restart else ():
            lab.restart(service)
        lab.advance(1)
    assert (loads(lab), starts(lab)[own]) == ([("fpga0", "sha")], HOUR)
    lab.advance(HOUR + 10)
    assert (loads(lab)[1:], lab.running()) == ([("fpga0", "zip")], [f"{batch}.1"])


def test_a_slow_card_is_cleared_earlier(cluster):
    cluster.add_image("zip", GZIP)
    cluster.add_image("sha", {"sha256": 1})
    cluster.add_node("n1", devices=[fpga(load_time=100, regions=2)])
    cluster.submit(functions=GZIP)
    cluster.advance(200)
    cluster.add_reservation("class", HOUR, HOUR, nodes=["n1"], image="sha")
    cluster.advance(HOUR - 200)
    assert [region.image for region in cluster.devices()[0].regions] == ["sha", "sha"]


def test_an_image_with_only_sources_is_built_even_on_the_booked_node(lab):
    lab.add_image_source("crc", {"crc32": 1}, build=Behaviour(600))
    lab.add_reservation("class", HOUR, HOUR, nodes=["n1"], image="crc")
    lab.advance(HOUR)
    assert (len(lab.published(ImageBuilt)), lab.devices()[0].regions[0].image) == (1, "crc")


def test_loads_for_other_jobs_go_to_the_cards_that_they_may_use(cluster):
    cluster.add_image("zip", GZIP)
    cluster.add_image("sha", {"sha256": 1})
    cluster.add_node("n1", devices=[fpga("fpga0", loaded="zip"), fpga("fpga1", loaded="sha")])
    cluster.add_reservation("class", HOUR, HOUR, devices=["n1/fpga0"])
    long = cluster.submit(functions=GZIP)
    cluster.advance(10)
    assert (loads(cluster), cluster.running()) == ([("fpga1", "zip")], [long])

    waiting = cluster.submit(functions={"sha256": 1})
    cluster.advance(5)
    assert (len(cluster.loads), "class" in cluster.why(waiting).message) == (1, True)
    short = cluster.submit(1, functions={"sha256": 1}, time_limit=60)
    cluster.advance(10)
    assert (loads(cluster)[1:], cluster.job(short).state) == ([("fpga0", "sha")], "succeeded")


def test_only_its_own_jobs_have_a_booked_card_reprogrammed(lab):
    lab.add_reservation("class", 0, HOUR, device_type="emu", image="zip")
    lab.submit(1, functions={"sha256": 1}, priority=5)
    lab.advance(600)
    assert not lab.loads
    own = lab.submit(1, functions={"sha256": 1}, reservation="class")
    lab.advance(600)
    assert (loads(lab), list(starts(lab))) == ([("fpga0", "sha")], [own])


@pytest.mark.parametrize("kind", KINDS)
def test_only_an_operator_extends_a_limit_into_it_and_that_job_is_not_evicted(lab, kind):
    booked, needs = KINDS[kind]
    lab.add_reservation("class", HOUR, HOUR, **booked)
    job = lab.submit(time_limit=600, **needs)
    lab.update(job, time_limit=HOUR)
    with pytest.raises(Refused, match=r"run into the reservation class, .*; a limit of up to 1h would not"):
        lab.update(job, time_limit=HOUR + 100)

    assert "the reservation class" in lab.update(job, time_limit=HOUR + 100, by_operator=True).warnings[0]
    own = lab.submit(reservation="class", **needs | {"cpus": 4})
    lab.restart("scheduler")
    lab.advance(HOUR + 200)
    assert (evicted(lab), starts(lab)[own]) == ([], HOUR + 100)


def test_an_extension_beside_a_booked_card_must_leave_its_cpus(lab):
    lab.add_reservation("class", HOUR, HOUR, devices=["n1/fpga0"], cpus=2)
    first, second = lab.submit(cpus=2, time_limit=600), lab.submit(time_limit=600)
    lab.update(first, time_limit=None)
    with pytest.raises(Refused, match="the reservation class"):
        lab.update(second, time_limit=2 * HOUR)


def test_a_job_that_was_extended_before_the_booking_is_evicted_and_a_shortened_one_is_not(lab):
    extended, shortened = lab.submit(time_limit=600), lab.submit()
    lab.update(extended, time_limit=2 * HOUR, by_operator=True)
    lab.add_reservation("class", HOUR, HOUR, nodes=["n1"])
    lab.update(shortened, time_limit=HOUR - 10)
    lab.advance(HOUR)
    assert evicted(lab) == [extended]


def test_an_update_moves_some_jobs_of_an_array_into_it_and_only_those_end_with_it(lab):
    lab.add_reservation("class", 0, HOUR, nodes=["n1"])
    lab.submit(array="1-2")
    with pytest.raises(Refused, match="no reservation 'other'"):
        lab.update("1.1", reservation="other")
    lab.update("1.1", reservation="class")
    assert lab.running() == ["1.1"]
    lab.advance(HOUR)
    assert (lab.job("1.1").state, lab.running()) == ("cancelled", ["1.2"])


@pytest.mark.parametrize("loaded", [None, "zip"])
@pytest.mark.parametrize("booked", ["n1/fpga0", "n1/gpu0"])
def test_an_image_is_loaded_elsewhere_if_a_nodes_free_cpus_are_set_aside(cluster, booked, loaded):
    cluster.add_image("zip", GZIP)
    cluster.add_image("sha", {"sha256": 1})
    cluster.add_node("n1", cpus=4, gpus=1, devices=[fpga("fpga0"), fpga("fpga1", loaded=loaded)])
    cluster.submit(cpus=2)
    cluster.add_node("n2", cpus=4, devices=[fpga(loaded="sha")])
    cluster.add_reservation("class", HOUR, HOUR, devices=[booked], cpus=2)
    job = cluster.submit(functions=GZIP)
    cluster.advance(60)
    assert (job in cluster.running(), cluster.loads[-1:] and cluster.loads[-1].region.node) == (True, "n2")


@pytest.mark.parametrize("booked", ["n1/fpga0", "n1/gpu0"])
def test_a_job_that_waits_for_cpus_that_are_set_aside_is_told_so_and_gets_the_next_free_one(cluster, booked):
    cluster.add_image("zip", GZIP)
    cluster.add_node("n1", cpus=4, gpus=1, devices=[fpga("fpga0"), fpga("fpga1")])
    other = cluster.submit(cpus=2)
    cluster.add_reservation("class", HOUR, HOUR, devices=[booked], cpus=2)
    job = cluster.submit(functions=GZIP)
    cluster.advance(60)
    assert "the reservation class" in cluster.why(job).message
    cluster.finish(other, 0)
    cluster.advance(60)
    assert cluster.running() == [job]


def test_a_gang_with_one_member_in_its_way_is_evicted_whole(cluster):
    for name in ("n1", "n2"):
        cluster.add_node(name, cpus=1)
    gang = cluster.submit(gang=2, signal="USR1@60s")
    cluster.add_reservation("class", HOUR, HOUR, nodes=["n2"])
    cluster.advance(HOUR - 90)
    assert sorted(evicted(cluster)) == [f"{gang}.0", f"{gang}.1"]
    cluster.advance(2 * HOUR)
    assert (starts(cluster)[f"{gang}.0"], starts(cluster)[f"{gang}.1"]) == (2 * HOUR, 2 * HOUR)
