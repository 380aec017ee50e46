"""Random jobs, reservations and faults, checked against what the machines really ran."""

import os
import random
from contextlib import suppress

import pytest

from refab_common.contracts.reservations import ReservationChanged
from refab_common.errors import Refused
from support.fixtures import cluster_with, fpga

NEEDS = [{}, {"cpus": 3}, {"gpus": 0.5}, {"device_type": "emu"}, {"functions": {"a": 1}}, {"functions": {"b": 2}}]
BOOKINGS = [
    {"nodes": ["n1"]},
    {"devices": ["n2/fpga0", "n2/gpu0"]},
    {"device_type": "emu", "count": 2, "image": "a"},
    {"device_type": "emu", "image": "b", "cpus": 2},
]


def take_a_random_action(cluster, rng):
    live = [name for name, one in cluster.reservations().items() if not one.is_over]
    action = rng.choice(["submit"] * 5 + ["book", "book", "remove", "drain", "restart"])
    if action == "submit":
        runtime = rng.choice([0.05, 5, 40, 200])
        options = rng.choice([{}, {"time_limit": runtime + 1}, {"evictable": True}, {"priority": 1}])
        size = rng.choice([{}, {"array": "1-5"}, {"gang": 2}])
        own = {"reservation": rng.choice(live)} if live and rng.random() < 0.4 else {}
        cluster.submit(runtime, **rng.choice(NEEDS) | options | size | own)
    elif action == "book":
        start, duration = cluster.now + rng.uniform(30, 200), rng.uniform(20, 200)
        with suppress(Refused):
            cluster.add_reservation(f"r{len(cluster.reservations())}", start, duration, **rng.choice(BOOKINGS))
    elif action == "remove" and live:
        cluster.remove_reservation(rng.choice(live))
    elif action == "drain":
        cluster.change_regions(rng.choice(["drain", "resume", "resume"]), rng.choice(["n1/fpga0", "n2/fpga0"]))
    elif action == "restart":
        cluster.restart(rng.choice(["scheduler", "accelerator"]))


def check_running_jobs(cluster):
    replaced = {
        one.reservation.name for one in cluster.published(ReservationChanged) if "replaces" in one.reason.message
    }
    active = {name: one for name, one in cluster.reservations().items() if one.state == "active"}
    for execution in (one for one in cluster.executions if one.end is None):
        allocation, own = execution.allocation, cluster.job(execution.job).spec.reservation
        if own and own not in replaced:  # A job finishes on a drained card that its reservation has given up.
            assert allocation.node in active[own].all_nodes
            assert all(active[own].holds(allocation.node, device) for device in allocation.device_names)
        if own not in replaced:
            assert not any(one.holds_part_of(allocation) for name, one in active.items() if name != own)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SIMULATION_SEEDS", 6))))
def test_only_its_jobs_run_on_an_active_reservation_and_every_job_ends(seed):
    rng = random.Random(seed)
    cluster = cluster_with(extends=rng.choice(["default", "easy", "fifo"]))
    cluster.add_image("a", {"a": 2})
    cluster.add_image("b", {"b": 2})
    for name in ("n1", "n2"):
        cluster.add_node(name, cpus=4, gpus=1, devices=[fpga("fpga0", load_time=2), fpga("fpga1", regions=2)])
    for _ in range(60):
        take_a_random_action(cluster, rng)
        cluster.advance(rng.choice([0, 1, 30]))
        check_running_jobs(cluster)

    for device in ("n1/fpga0", "n2/fpga0"):
        cluster.change_regions("resume", device)
    cluster.advance(50_000)
    totals = cluster.views.totals().jobs
    assert [totals[state] for state in ("pending", "running", "held", "failed")] == [0, 0, 0, 0]
    assert all(one.is_over for one in cluster.reservations().values())
