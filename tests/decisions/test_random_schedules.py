"""Seeded storms of arrivals, delays, failures and crashes. The simulated machines raise on any unsafe act."""

import random
from collections import Counter
from contextlib import suppress

import pytest

from refab_common.contracts.requests import ListJobs
from refab_common.errors import Refused
from refab_inventory.domain.core import WorkerHeard, WorkerSilent
from refab_simulator.cluster import MemoryCluster
from refab_worker.domain.effects import Leave
from support.fixtures import fpga

NEEDS = [
    {},
    {},
    {"cpus": 2},
    {"gpus": 0.5},
    *({"functions": f} for f in ({"A": 1}, {"B": 1}, {"C": 2}, {"A": 1, "C": 1})),
]


def build(chance):
    cluster = MemoryCluster()
    cluster.add_image("ab", {"A": 2, "B": 1})
    cluster.add_image("c", {"C": 2})
    cluster.add_node("n1", cpus=4, gpus=1, devices=[fpga(regions=2, load_time=0.3, fail_loads=chance.randrange(3))])
    cluster.add_node("n2", cpus=2, devices=[fpga(load_time=0.1), fpga("fixed", loaded="ab", fixed=True)])
    cluster.eager = False
    return cluster


def storm(cluster, chance):
    jobs, parts = [], list(cluster.parts)

    def submit():
        size = chance.choice([1, 1, 3, 12])
        array = cluster.submit(
            runtime=chance.choice([0.001, 0.01, 0.3, 2]),
            exit_code=chance.choice([0, 0, 0, 1]),
            array=f"1-{size}",
            retries=chance.randrange(2),
            priority=chance.choice([0, 0, 1]),
            rerun=chance.random() > 0.1,
            **chance.choice(NEEDS),
        )
        jobs.extend([array, f"{array}.{chance.randint(1, size)}"])

    def change():
        with suppress(Refused):
            cluster.change(chance.choice(["cancel", "hold", "release"]), chance.choice(jobs))

    def lose_launcher():
        machine = chance.choice(list(cluster.machines.values()))
        if machine.launchers:
            machine.end_shift(chance.choice(list(machine.launchers.values())), "lost")

    def liveness():
        cluster.tell(
            "inventory", chance.choice([WorkerSilent, WorkerHeard, WorkerHeard])(node=chance.choice(["n1", "n2"]))
        )

    actions = {
        submit: 4,
        change: 2,
        lose_launcher: 0.5,
        liveness: 0.5,
        lambda: cluster.deliver(chance.choice(parts), chance.choice([1, 2, None])): 70,
        lambda: cluster.advance(chance.choice([0.001, 0.02, 0.5]), settle=False): 15,
        lambda: cluster.advance(chance.choice([0.05, 3])): 2,
        lambda: cluster.restart(chance.choice(parts)): 2,
        lambda: cluster.tell(chance.choice(parts[3:]), Leave()): 0.2,
    }
    submit()
    for action in chance.choices(list(actions), list(actions.values()), k=400):
        action()


def calm(cluster):
    cluster.eager = True
    cluster.settle()
    for node in cluster.machines:
        if cluster.parts[f"worker:{node}"].core._leaving:
            cluster.restart(f"worker:{node}")
        cluster.tell("inventory", WorkerHeard(node=node))
    cluster.advance(10_000)
    while held := cluster.views.page(ListJobs(state="held")).jobs:
        cluster.change("release", held[0].id.partition(".")[0])
        cluster.advance(10_000)


@pytest.mark.parametrize("seed", range(60))
def test_every_job_ends_and_nothing_is_left_allocated(seed):
    chance = random.Random(seed)
    cluster = build(chance)
    storm(cluster, chance)
    calm(cluster)

    jobs = cluster.views.page(ListJobs(limit=1000)).jobs
    assert [(job.id, job.reason) for job in jobs if job.state in ("pending", "running", "held")] == []
    assert max(Counter((run.job, run.attempt) for run in cluster.executions).values()) == 1
    recorded = {(job.id, attempt.number) for job in jobs for attempt in job.attempts}
    assert {(run.job, run.attempt) for run in cluster.executions} <= recorded
    assert {region.state for device in cluster.devices() for region in device.regions} <= {"ready", "blank"}
    assert set(cluster.parts["scheduler"].stored) == {"counters", "images", "nodes", "receipts"}
    assert not cluster.parts["inventory"].core.allocations
    assert not cluster.parts["accelerator"].core.demands
