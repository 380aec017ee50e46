"""Runs the in-memory cluster through a seeded random sequence of submissions, delays, failures and crashes.

The simulated machines raise an error as soon as a service does something unsafe, such as loading a region in use.
"""

import random
from collections import Counter
from contextlib import suppress
from functools import partial
from math import inf

from refab import Workflow
from refab_accelerator.domain.settings import AcceleratorSettings
from refab_common.contracts.events import JobFinished, PluginRaised
from refab_common.contracts.image_builds import (
    BuildImage,
    ImageBuildCancelRequested,
    ImageBuildFailed,
    ImageBuildRequested,
    ImageBuilt,
)
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.policy import Policy
from refab_common.contracts.requests.scheduler import ListJobs
from refab_common.contracts.workflows import WorkflowFinished
from refab_common.errors import RefabError, Refused
from refab_inventory.domain.core import WorkerHeard, WorkerSilent
from refab_scheduler.domain.settings import SchedulerSettings
from refab_simulator.machine import Behaviour
from refab_worker.domain.notices import Leave
from support.fixtures import fpga
from support.in_memory.random_changes import RandomChanges
from support.in_memory.unreliable import UnreliableCluster

FUNCTIONS = [{"A": 1}, {"A": 1}, {"B": 1}, {"C": 2}, {"A": 1, "C": 1}, {"A": 2, "B": 1}, {"D": 1}]
USERS = ["ann", "bob"]
REGIONS = [("n1", "fpga0", 0), ("n1", "fpga0", 1), ("n2", "fpga0", 0)]
"""Those that are not fixed."""

WORKFLOW_PARENTS = {"first": (), "left": ("first",), "right": ("first",), "last": ("left", "right")}

POLICIES = [
    {},
    {"plugins": {"preemption": {"after": 0}, "descheduler": {"after": 0.1}, "node-cap": {"jobs": 3}}},
    {"extends": "easy"},
    {"extends": "fifo"},
]
PERMANENT_RECORD_KINDS = {"counters", "images", "nodes", "receipts", "namespaces", "runtimes", "plugin-states"}
PERMANENT_RECORD_KINDS.add("advance-reservations")  # The latest of those that are over can still be listed.


class FaultSimulation:
    """An in-memory cluster of two nodes, and the random actions that users, operators and faults take on it.

    The seed decides the policy, the settings and every action, so a failure can be repeated.
    """

    def __init__(self, seed, make_cluster):
        chance = self.chance = random.Random(seed)
        cluster = self.cluster = make_cluster(
            scheduler=SchedulerSettings(flow="place-first" if seed % 2 else "rebuild"),
            policy=Policy.model_validate(POLICIES[seed // 2 % len(POLICIES)]),
            accelerator=AcceleratorSettings(
                drain_after=chance.choice([0.1, 10]), quarantine_time=chance.choice([2, 300])
            ),
        )
        self.workflows = cluster.workflows  # The service must be there before the first event.
        self.images = [cluster.add_image("ab", {"A": 2, "B": 1}), cluster.add_image("c", {"C": 2})]
        self.images.append(self.add_source("first"))
        self.own = {user: cluster.add_image(f"{user}.bit", {"A": 1}, owner=user) for user in USERS}
        cluster.add_node("n1", cpus=4, gpus=["A100"], devices=[fpga(regions=2, load_time=0.3, load_timeout=2)])
        devices = [fpga(load_time=0.1, load_timeout=1), fpga("fixed", loaded="ab", fixed=True)]
        cluster.add_node("n2", cpus=2, gpus=["T4"], devices=devices)
        cluster.set_namespace("lab")
        cluster.eager = False
        self.jobs = []
        self.workflow_ids = []
        self.changes = RandomChanges(self) if seed % 3 == 1 else None
        """Reservations keep many jobs from starting, so two seeds in three go without them."""

    def add_source(self, text):
        """The image `d` is built from source. The build of the text `broken` fails."""
        build = Behaviour(self.chance.choice([0.01, 0.5, 3]), exit_code=int(text == "broken"))
        return self.cluster.add_image_source("d", {"D": 2}, text, build=build)

    def change_source(self):
        self.add_source(self.chance.choice(["first", "second", "broken"]))
        if self.chance.random() < 0.3:
            with suppress(Refused):
                self.cluster.ask(BuildImage(image="d"))

    def submit(self):
        pick = self.chance.choice
        size, user = pick([1, 1, 3, 12]), pick(USERS)
        plain = [{}, {}, {"cpus": 2}, {"gpus": 0.5}, {"gpus": 0.3, "gpu_model": "T4"}]
        whole = [{"image": pick(self.images)}, {"image": self.own[user]}, {"device_type": "emu"}]
        gang = pick([None] * 4 + [2])
        spec = JobSpec(
            command=("job",),
            folder="/",
            array=None if gang else f"1-{size}",
            gang=gang,
            tolerate=pick([(), (), "hot", "hot:1s"]),
            retries=pick([0, 1]),
            priority=pick([0, 0, 1]),
            rerun=self.chance.random() > 0.1,
            time_limit=pick([None, None, 1]),
            estimate=pick([None, 0.1, 5]),
            **pick([*plain, *whole, *({"functions": one, "cpus": pick([1, 1, 2])} for one in FUNCTIONS)]),
        )
        loads = pick([None, self.own[user]]) if spec.wants_whole_region else None
        behaviour = Behaviour(pick([0.001, 0.01, 0.3, 2]), pick([0, 0, 0, 1]), loads)
        array = self.cluster.submit_spec(spec, behaviour, user, pick(["default", "lab"])).id
        self.jobs += [array, f"{array}.{self.chance.randint(1, 1 if gang else size)}"]

    def submit_workflow(self):
        """The job of each node is named `flowNUMBER-NODE`. Some fail, which cancels their descendants."""
        pick, name = self.chance.choice, f"flow{len(self.workflow_ids)}"
        workflow = Workflow(name)
        for node, parents in WORKFLOW_PARENTS.items():
            options = pick([{}, {}, {"cpus": 2}, {"function": "A"}])
            own_parents = [f"{name}-{parent}" for parent in parents]
            workflow.add(f"{name}-{node}", "job", parents=own_parents, retries=pick([0, 1]), **options)
            self.workflows.behaviours[f"{name}-{node}"] = Behaviour(pick([0.001, 0.3, 2]), pick([0] * 7 + [1]))
        self.workflow_ids.append(self.workflows.submit(workflow.describe()))

    def change_workflow(self):
        if self.workflow_ids:
            with suppress(Refused):
                action = self.chance.choice(["cancel", "hold", "release", "release"])
                self.workflows.change(action, self.chance.choice(self.workflow_ids))

    def change_rules(self):
        pick = self.chance.choice
        self.cluster.set_namespace("lab", max_jobs=pick([None, 0, 2]), require=pick([(), "node=n1"]))
        taint = pick([{"taint": ["hot:no-execute"]}, {"taint": ["hot"]}, {"untaint": ["hot"]}, {"untaint": ["hot"]}])
        with suppress(RefabError):
            self.cluster.change_node(pick(["n1", "n2"]), **taint)

    def change_job(self):
        with suppress(Refused):
            self.cluster.change(self.chance.choice(["cancel", "hold", "release"]), self.chance.choice(self.jobs))

    def change_region(self):
        pick = self.chance.choice
        action = pick(["pin", "unpin", "drain", "resume", "program", "program"])
        with suppress(Refused):
            self.cluster.change_regions(action, "/".join(map(str, pick(REGIONS))), pick(self.images).name)

    def make_loads_fail(self):
        cards = self.cluster.machines[self.chance.choice(["n1", "n2"])].cards
        self.chance.choice([cards.failures_left, cards.hangs_left])["fpga0"] += self.chance.choice([1, 2, 5])

    def toggle_broken_image(self):
        for machine in self.cluster.machines.values():
            machine.cards.broken_images ^= {self.chance.choice([*self.images, *self.own.values()]).name}

    def check_health(self):
        node, *key = self.chance.choice(REGIONS)
        cards = self.cluster.machines[node].cards
        cards.faults = self.chance.choice([{}, {}, {tuple(key): "too hot"}])
        self.cluster.check_health(node)

    def lose_launcher(self):
        machine = self.chance.choice(list(self.cluster.machines.values()))
        if machine.launchers:
            machine.stop_runner(self.chance.choice(list(machine.launchers.values())), "lost")

    def deliver(self):
        """Gives one part some of its inputs. If it does not sync its commit, its node sometimes loses power."""
        part = self.chance.choice(list(self.cluster.parts.values()))
        self.cluster.deliver(part.name, self.chance.choice([1, 2, None]))
        if part.unsynced_inputs and self.chance.random() < 0.1:
            self.cluster.lose_power(part.node)

    def take_random_actions(self):
        """Takes 500 actions, each chosen with the weight that stands beside it."""
        cluster, pick, parts = self.cluster, self.chance.choice, list(self.cluster.parts)
        liveness = [WorkerSilent, WorkerHeard, WorkerHeard, WorkerHeard]
        actions = {
            self.submit: 3,
            self.submit_workflow: 0.6,
            self.change_job: 1.5,
            self.change_workflow: 0.3,
            self.change_region: 0.7,
            self.change_rules: 0.7,
            self.change_source: 0.5,
            self.make_loads_fail: 0.5,
            self.toggle_broken_image: 0.1,
            self.check_health: 0.5,
            self.lose_launcher: 0.5,
            lambda: cluster.tell("inventory", pick(liveness)(node=pick(["n1", "n2"]))): 0.7,
            self.deliver: 84,
            lambda: cluster.advance(pick([0.001, 0.02, 0.5]), settle=False): 15,
            lambda: cluster.advance(pick([0.05, 3])): 2,
            lambda: cluster.restart(pick(parts)): 2,
            lambda: cluster.lose_power(pick(["n1", "n2"])): 0.2,
            lambda: cluster.tell(pick(["worker:n1", "worker:n2"]), Leave()): 0.1,
        }
        actions |= self.changes.weighted_actions() if self.changes else {}
        self.submit()
        for action in self.chance.choices(list(actions), list(actions.values()), k=500):
            action()

    def repair_and_finish(self):
        """Repairs the hardware, undoes what operators did, and lets the jobs end. Quarantines must end unaided."""
        cluster = self.cluster
        cluster.eager = True
        cluster.set_namespace("lab")
        self.add_source("final")
        for node, machine in cluster.machines.items():
            with suppress(RefabError):
                cluster.change_node(node, untaint=["hot"])
            machine.cards.faults, machine.cards.broken_images = {}, set()
            if cluster.parts[f"worker:{node}"].core.is_leaving:
                cluster.restart(f"worker:{node}")
            cluster.tell("inventory", WorkerHeard(node=node))
            cluster.advance(5)
        cluster.ask(BuildImage(image="d"))
        for workflow in self.workflow_ids:
            with suppress(Refused):
                self.workflows.change("release", workflow)
        for _ in range(8):
            for device, region in self.regions():
                for action, needed in (("unpin", region.pinned), ("resume", region.state == "drained")):
                    if needed:
                        cluster.change_regions(action, f"{device.node}/{device.name}/{region.index}")
            for node in cluster.machines:
                cluster.check_health(node)
            cluster.advance(10_000)
            for job in cluster.views.page(ListJobs(state="held")).jobs:
                with suppress(Refused):  # A gang is released whole.
                    cluster.change("release", job.id)

    def regions(self):
        return [(device, region) for device in self.cluster.devices() for region in device.regions]


def all_jobs(cluster):
    page = cluster.views.page(ListJobs())
    jobs = list(page.jobs)
    while page.next:
        page = cluster.views.page(ListJobs(after=page.next))
        jobs += page.jobs
    return jobs


def check_image_builds(cluster, jobs):
    requested = [event.build for event in cluster.published(ImageBuildRequested)]
    assert len(requested) == sum(job.name == "image-build-d" for job in jobs), "an image build was lost or doubled"
    endings = (ImageBuilt, ImageBuildFailed, ImageBuildCancelRequested)
    assert sorted(event.build for event in cluster.published(endings)) == sorted(requested), "a build has no one ending"
    sources = {event.build: event.spec.stored_inputs for event in cluster.published(ImageBuildRequested)}
    built = Counter(sources[event.build] for event in cluster.published(ImageBuilt))
    assert max(built.values(), default=1) == 1, "cached sources were built again"


def check_workflows(simulation, jobs):
    cluster = simulation.cluster
    assert simulation.workflows.views.progress(simulation.workflow_ids).settled, "a workflow waits for ever"
    finished = Counter(event.workflow for event in cluster.published(WorkflowFinished))
    assert finished == dict.fromkeys(simulation.workflow_ids, 1), "a workflow has no one ending"
    of_nodes = {job.id: job for job in jobs if job.name.startswith("flow")}
    succeeded = Counter(job.name for job in of_nodes.values() if job.state == "succeeded")
    assert max(succeeded.values(), default=1) == 1, "a node of a workflow succeeded twice"
    succeeded_at = {job.name: job.attempts[-1].ended_at for job in of_nodes.values() if job.state == "succeeded"}
    for run in (run for run in cluster.executions if run.job in of_nodes):
        workflow, _, node = of_nodes[run.job].name.partition("-")
        for parent in WORKFLOW_PARENTS[node]:
            assert succeeded_at.get(f"{workflow}-{parent}", inf) <= run.start + 1e-6, "a node ran before its parent"


def check_random_faults(seed, make_cluster=None):
    """Runs one simulation, and checks that every job ended exactly once and that nothing is left allocated."""
    simulation = FaultSimulation(seed, make_cluster or partial(UnreliableCluster, random.Random(f"bus {seed}")))
    simulation.take_random_actions()
    simulation.repair_and_finish()

    cluster = simulation.cluster
    jobs = all_jobs(cluster)
    unfinished = [(job.id, job.reason) for job in jobs if job.state in ("pending", "running", "held")]
    assert not unfinished, "a job waits for ever"
    starts = Counter((run.job, run.attempt) for run in cluster.executions)
    assert max(starts.values(), default=1) == 1, "an attempt started twice"
    results = Counter(event.job for event in cluster.published(JobFinished) if event.indexes is None)
    assert max(results.values(), default=1) == 1, "a job has two results"
    recorded = {(job.id, attempt.number) for job in jobs for attempt in job.attempts}
    # A list shows only the first member of a job on several nodes.
    others = [cluster.job(f"{job.id}.1") for job in jobs if job.spec.spans_nodes]
    recorded |= {(job.id, attempt.number) for job in others for attempt in job.attempts}
    assert {(run.job, run.attempt) for run in cluster.executions} <= recorded
    for gang in {job.id.partition(".")[0] for job in jobs if job.spec.gang and not job.spec.spans_nodes}:
        assert len({(job.state, len(job.attempts)) for job in jobs if job.id.startswith(f"{gang}.")}) == 1, (
            "a gang split"
        )
    check_image_builds(cluster, jobs)
    check_workflows(simulation, jobs)
    if simulation.changes:
        simulation.changes.check()
    assert not (raised := cluster.published(PluginRaised)), raised
    for device, region in simulation.regions():
        assert region.state in ("ready", "blank"), "a region stays out of service"
        content = cluster.machines[device.node].cards.content[device.name, region.index]
        assert region.image in (None, content and content.name), "the inventory differs from the hardware"
    assert not (left := set(cluster.parts["scheduler"].stored) - PERMANENT_RECORD_KINDS), left
    assert not cluster.parts["inventory"].core.allocations
    assert not {"demands", "loads", "orders", "preparations", "allocations"} & set(cluster.parts["accelerator"].stored)
