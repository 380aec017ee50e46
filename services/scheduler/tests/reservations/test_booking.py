"""Adding and removing advance reservations: what they get, who may book, and what becomes of their jobs."""

import pytest

from refab_common.contracts.requests.inventory import RemoveNode
from refab_common.contracts.reservations import (
    AddReservation,
    RemoveReservation,
    ReservationAdded,
    ReservationChanged,
    ReservationEnded,
    ReservationSpec,
)
from refab_common.errors import BadInput, Forbidden, NotFound, Refused
from refab_common.validation import checked
from refab_inventory.domain.core import WorkerSilent
from support.fixtures import fpga, starts

HOUR = 3600


@pytest.fixture
def lab(cluster):
    cluster.add_image("zip", {"gzip": 1})
    for name in ("n1", "n2"):
        cluster.add_node(name, cpus=4, gpus=["NVIDIA A100"], devices=[fpga("fpga0"), fpga("fpga1")])
    return cluster


def held(cluster, name):
    return [str(device) for device in cluster.reservations()[name].devices]


def add_as(cluster, user, namespace="default", name="mine", start=HOUR, duration=HOUR, key=None, **spec):
    wanted = ReservationSpec(name=name, start=start, duration=duration, device_type="emu", **spec)
    reply = cluster.ask(AddReservation(spec=wanted, user=user, namespace=namespace, key=key or f"{name} {start}"))
    cluster.settle()
    return reply


def test_it_books_nodes_named_devices_or_a_number_of_a_type(lab):
    lab.add_reservation("whole", HOUR, HOUR, nodes=["n1"])
    lab.add_reservation("named", HOUR, HOUR, devices=["n2/fpga1"])
    lab.add_reservation("typed", HOUR, HOUR, device_type="emu")
    lab.add_reservation("gpu", HOUR, HOUR, device_type="A100")
    assert lab.reservations()["whole"].nodes == ("n1",)
    assert [held(lab, name) for name in ("named", "typed", "gpu")] == [["n2/fpga1"], ["n2/fpga0"], ["n2/gpu0"]]


def test_a_number_of_a_type_prefers_a_node_that_has_no_wall_time(cluster):
    cluster.add_node("a-pilot", devices=[fpga()], ends_at=10 * HOUR)
    cluster.add_node("n1", devices=[fpga()])
    cluster.add_reservation("class", HOUR, HOUR, device_type="emu")
    assert held(cluster, "class") == ["n1/fpga0"]


def test_a_name_that_is_used_again_is_closed_to_the_users_of_the_earlier_reservation(lab):
    lab.add_reservation("class", 0, HOUR, nodes=["n1"])
    earlier = lab.submit(reservation="class")
    lab.remove_reservation("class")
    lab.add_reservation("class", lab.now, HOUR, nodes=["n2"], users=["bob"])
    assert (lab.job(earlier).state, lab.reservations()["class"].nodes) == ("cancelled", ("n2",))
    with pytest.raises(Refused, match="for other users"):
        lab.submit(reservation="class")


def test_a_number_of_a_type_gets_the_cards_that_have_no_job(lab):
    lab.submit(device_type="emu")
    lab.add_reservation("class", HOUR, HOUR, device_type="emu", count=3)
    assert held(lab, "class") == ["n1/fpga1", "n2/fpga0", "n2/fpga1"]


@pytest.mark.parametrize("wanted", [{"nodes": ["n1"]}, {"devices": ["n1/fpga0"]}, {"device_type": "emu", "count": 4}])
def test_an_overlap_is_refused_with_the_next_time_that_is_free_for_long_enough(lab, wanted):
    lab.add_reservation("first", HOUR, HOUR, devices=["n1/fpga0"])
    lab.add_reservation("second", 2.5 * HOUR, HOUR, nodes=["n1"])
    with pytest.raises(Refused, match=r"reservation first .*; the next free time is 1970-01-01T03:30:00Z"):
        lab.add_reservation("third", 1.5 * HOUR, HOUR, **wanted)
    assert lab.add_reservation("third", 3.5 * HOUR, HOUR, **wanted).state == "scheduled"
    assert lab.add_reservation("between", 2 * HOUR, HOUR / 2, **wanted).state == "scheduled"


def test_cpus_that_another_reservation_has_set_aside_are_an_overlap_too(lab):
    lab.add_reservation("first", HOUR, HOUR, devices=["n1/fpga0"], cpus=3)
    with pytest.raises(Refused, match=r"CPUs or memory of n1; the next free time is 1970-01-01T02:00:00Z"):
        lab.add_reservation("second", HOUR, HOUR, devices=["n1/fpga1"], cpus=2)


@pytest.mark.parametrize(
    ("wanted", "error", "message"),
    [
        ({"nodes": ["n9"]}, NotFound, "no node n9"),
        ({"devices": ["n1/fpga9"]}, NotFound, "fpga0, fpga1, gpu0"),
        ({"device_type": "u55c"}, NotFound, "the types are: NVIDIA A100, emu"),
        ({"device_type": "emu", "count": 5}, Refused, "has 4 devices of type emu to book, not 5"),
        ({"device_type": "emu", "image": "nothing"}, NotFound, "no image nothing"),
        ({"device_type": "emu", "image": "other"}, Refused, "wrong type for the image other"),
        ({"nodes": ["n1"], "image": "other"}, Refused, "can hold the image other"),
        ({"devices": ["n1/gpu0"], "image": "zip"}, Refused, "these devices are GPUs"),
        ({"device_type": "emu", "cpus": 5}, Refused, "lower --cpus"),
        ({"nodes": ["n1"], "namespace": "nobody"}, NotFound, "no namespace"),
        ({"nodes": ["n1"], "start": 0}, Refused, "in the past"),
        ({"nodes": ["n1"], "name": "taken"}, Refused, "already a reservation taken"),
    ],
)
def test_what_no_other_time_would_cure_is_refused_with_its_cause(lab, wanted, error, message):
    lab.add_image("other", {"fft": 1}, type="big")
    lab.add_reservation("taken", 9 * HOUR, HOUR, nodes=["n2"])
    lab.advance(100)
    with pytest.raises(error, match=message):
        lab.add_reservation(**{"name": "new", "start": HOUR, "duration": HOUR} | wanted)
    assert list(lab.reservations()) == ["taken"]


@pytest.mark.parametrize(
    "wanted",
    [{}, {"count": 2}, {"nodes": ["a"], "devices": ["a/b"]}, {"devices": ["fpga0"]}, {"nodes": ["a", "a"]}],
)
def test_a_reservation_names_its_resources_in_exactly_one_way(wanted):
    with pytest.raises(BadInput):
        checked(ReservationSpec, name="new", start=0, duration=60, **wanted)


def test_users_may_book_only_within_the_limits_of_their_namespace(lab):
    with pytest.raises(Forbidden, match="only operators"):
        add_as(lab, "ann")
    lab.set_namespace("default", max_reservation_duration=2 * HOUR, max_reservation_ahead=24 * HOUR)
    with pytest.raises(Refused, match="up to 2h, not 3h"):
        add_as(lab, "ann", duration=3 * HOUR)
    with pytest.raises(Refused, match="up to 1d ahead"):
        add_as(lab, "ann", start=25 * HOUR)
    with pytest.raises(Refused, match="only an operator may keep"):
        add_as(lab, "ann", release_after=2 * HOUR)
    assert add_as(lab, "ann", start=24 * HOUR, duration=2 * HOUR).owner == "ann"
    assert lab.add_reservation("operators", 48 * HOUR, 9 * HOUR, nodes=["n1"]).state == "scheduled"


def test_only_its_owner_or_an_operator_removes_it(lab):
    lab.set_namespace("default", max_reservation_duration=HOUR)
    add_as(lab, "ann", users=["bob"])
    with pytest.raises(Forbidden, match="belongs to ann"):
        lab.ask(RemoveReservation(name="mine", user="bob"))
    assert lab.ask(RemoveReservation(name="mine", user="ann")).state == "removed"


def test_a_request_that_is_sent_again_books_once(lab):
    lab.set_namespace("default", max_reservation_duration=HOUR)
    assert add_as(lab, "ann", key="k") == add_as(lab, "ann", key="k")
    assert len(lab.published(ReservationAdded)) == 1


def test_a_job_that_names_an_unknown_ended_or_foreign_reservation_is_refused(lab):
    lab.set_namespace("course")
    lab.add_reservation("class", 0, HOUR, nodes=["n1"], users=["ann"], namespace="course")
    with pytest.raises(Refused, match="there is no reservation 'clas'"):
        lab.submit(reservation="clas")
    with pytest.raises(Refused, match="class is for other users"):
        lab.submit(reservation="class", owner="bob")
    jobs = [lab.submit(reservation="class", owner="ann"), lab.submit(reservation="class", namespace="course")]
    assert lab.running() == jobs
    lab.advance(HOUR)
    with pytest.raises(Refused, match="class ended at 1970-01-01T01:00:00Z"):
        lab.submit(reservation="class", owner="ann")


@pytest.mark.parametrize("how", ["ended", "was removed"])
def test_its_end_cancels_its_jobs_and_frees_its_resources(lab, how):
    lab.add_reservation("class", 0, HOUR, nodes=["n1", "n2"])
    jobs = [lab.submit(reservation="class", cpus=4, array="1-3"), lab.submit(reservation="class", hold=True)]
    other = lab.submit()
    lab.advance(HOUR - 1)
    assert lab.running() == ["1.1", "1.2"]
    lab.advance(1) if how == "ended" else lab.remove_reservation("class")

    for job in ("1.1", "1.3", jobs[1]):
        assert (lab.job(job).state, lab.job(job).reason.code) == ("cancelled", "reservation-ended")
        assert f"the reservation class {how} at" in lab.why(job).message
    assert lab.running() == [other]


def test_one_that_nobody_uses_is_released_and_its_events_hold_its_real_span(lab):
    lab.add_reservation("class", 100, 4 * HOUR, nodes=["n1", "n2"], release_after=600)
    other = lab.submit()
    lab.advance(400)
    lab.restart("scheduler")
    lab.advance(1000)
    (event,) = lab.published(ReservationEnded)
    ended = event.reservation
    assert (ended.state, ended.started_at, ended.ended_at, starts(lab)[other]) == ("released", 100, 700, 700)


def test_the_time_to_its_release_counts_from_its_last_job(lab):
    lab.add_reservation("class", 0, 4 * HOUR, nodes=["n1"], release_after=600)
    lab.advance(500)
    lab.submit(runtime=1000, reservation="class")
    lab.advance(4 * HOUR)
    assert lab.reservations()["class"].ended_at == 500 + 1000 + 600


def test_one_that_passes_while_the_scheduler_is_down_keeps_its_planned_span(lab):
    lab.add_reservation("class", 100, 50, nodes=["n1"])
    lab.now = 1000
    lab.restart("scheduler")
    lab.settle()
    ended = lab.reservations()["class"]
    assert (ended.state, ended.started_at, ended.ended_at) == ("ended", 100, 150)


def lose_node(cluster):
    cluster.tell("inventory", WorkerSilent(node="n1"))
    cluster.settle()


def remove_node(cluster):
    lose_node(cluster)
    cluster.ask(RemoveNode(node="n1"))
    cluster.settle()


def make_unhealthy(cluster):
    cluster.machines["n1"].cards.faults["fpga0", 0] = "too hot"
    cluster.check_health("n1")


FAILURES = {
    "unreachable": lose_node,
    "removed": remove_node,
    "unhealthy": make_unhealthy,
    "drained": lambda cluster: cluster.change_regions("drain", "n1/fpga0"),
    "cordoned": lambda cluster: cluster.change_node("n1", taint=["cordoned"]),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_card_that_fails_is_replaced_by_another_of_its_type_with_the_image(cluster, failure):
    cluster.add_image("zip", {"gzip": 1})
    cluster.add_node("n1", devices=[fpga()])
    cluster.add_node("n2", devices=[fpga("big", type="big"), fpga("spare")])
    cluster.add_reservation("class", 0, HOUR, devices=["n1/fpga0"], image="zip")
    batch = cluster.submit(device_type="emu")
    cluster.advance(60)
    FAILURES[failure](cluster)
    cluster.advance(60)

    assert held(cluster, "class") == ["n2/spare"]
    assert "n2/spare replaces n1/fpga0" in cluster.published(ReservationChanged)[-1].reason.message
    assert cluster.job(batch).attempts[0].outcome == "evicted"
    assert [(load.region.node, load.image) for load in cluster.loads] == [("n1", "zip"), ("n2", "zip")]
    assert cluster.node_of(cluster.submit(functions={"gzip": 1}, reservation="class")) == "n2"


@pytest.mark.parametrize("others", [[], ["n1/fpga1"]])
def test_a_card_on_which_the_image_does_not_load_is_replaced_by_the_start(cluster, others):
    cluster.add_image("zip", {"gzip": 1})
    cluster.add_node("n1", devices=[fpga("fpga0", fail_loads=100), fpga("fpga1"), fpga("fpga2")])
    cluster.add_reservation("class", 100, HOUR, devices=["n1/fpga0", *others], image="zip")
    cluster.advance(100)
    loaded = [f"n1/{device.name}" for device in cluster.devices() if device.regions[0].image == "zip"]
    assert (sorted(held(cluster, "class")), len(loaded)) == (loaded, 1 + len(others))
    assert cluster.devices()[0].regions[0].state == "quarantined"


def test_an_image_that_loads_nowhere_is_quarantined_and_takes_no_card_with_it(cluster):
    cluster.add_image("zip", {"gzip": 1})
    cluster.add_node("n1", devices=[fpga(f"fpga{number}") for number in range(4)])
    cluster.machines["n1"].cards.broken_images.add("zip")
    cluster.add_reservation("class", 100, HOUR, device_type="emu", image="zip")
    job = cluster.submit(functions={"gzip": 1}, reservation="class")
    cluster.advance(120)
    assert cluster.why(job).code == "image-quarantined"
    assert "quarantined" not in [device.regions[0].state for device in cluster.devices()]


def test_a_card_that_another_reservation_holds_is_no_replacement(cluster):
    cluster.add_node("n1", devices=[fpga("fpga0"), fpga("fpga1")])
    cluster.add_reservation("class", 0, HOUR, devices=["n1/fpga0"])
    cluster.add_reservation("later", HOUR / 2, HOUR, devices=["n1/fpga1"])
    cluster.change_regions("drain", "n1/fpga0")
    job = cluster.submit(device_type="emu", reservation="class")
    assert (cluster.reservations()["class"].failed, cluster.why(job).code) == (
        ("n1/fpga0",),
        "reservation-out-of-service",
    )

    cluster.remove_reservation("later")
    assert (held(cluster, "class"), cluster.reservations()["class"].failed) == (["n1/fpga1"], ())
    assert cluster.running() == [job]


def test_a_named_card_that_recovers_before_the_start_is_booked_again(lab):
    lab.add_reservation("class", HOUR, HOUR, devices=["n1/fpga0"])
    lab.change_regions("drain", "n1/fpga0")
    assert held(lab, "class") == ["n1/fpga1"]
    lab.change_regions("resume", "n1/fpga0")
    assert held(lab, "class") == ["n1/fpga0"]


@pytest.mark.parametrize("hold", [False, True])
def test_one_is_released_after_an_update_has_moved_its_last_job_out(lab, hold):
    lab.add_reservation("class", 0, 4 * HOUR, nodes=["n1"], release_after=600)
    job = lab.submit(reservation="class", begin=3 * HOUR, hold=hold)
    lab.advance(1000)
    lab.update(job, reservation=None)
    lab.advance(HOUR)
    assert (lab.reservations()["class"].state, lab.reservations()["class"].ended_at) == ("released", 1600)
    lab.change("cancel", job)
    assert lab.job(job).reason.code == "cancelled"


def test_one_is_kept_for_a_job_that_an_update_has_moved_out_and_in_again(lab):
    lab.add_reservation("class", 0, 4 * HOUR, nodes=["n1"], release_after=600)
    job = lab.submit(reservation="class", hold=True)
    lab.update(job, reservation=None)
    lab.advance(100)
    lab.update(job, reservation="class")
    lab.advance(HOUR)
    assert lab.reservations()["class"].state == "active"


def test_its_end_is_given_as_the_reason_only_for_the_jobs_of_an_array_that_it_has_cancelled(lab):
    lab.add_reservation("class", 0, HOUR, nodes=["n1"])
    array = lab.submit(array="1-3", hold=True)
    lab.update(f"{array}.2", reservation="class")
    lab.change("cancel", f"{array}.1")
    lab.advance(2 * HOUR)
    lab.change("cancel", f"{array}.3")
    expected = ["cancelled", "reservation-ended", "cancelled"]
    assert [lab.job(f"{array}.{index}").reason.code for index in (1, 2, 3)] == expected
