"""On random clusters, a job starts if its owner and an operator do what `refab why` prints.

Each seed makes a cluster with running jobs and with parts out of service, and submits one more job. The test then reads
the text of `refab why`, and runs each command in it through the real command line. REFAB_ADVICE_SEEDS sets more seeds.
"""

import os
import re
import shlex
from collections import Counter
from contextlib import suppress
from random import Random

import typer

from refab_cli.main import app
from refab_common.contracts.jobs import JobSpec
from refab_common.errors import RefabError
from refab_common.job_options.flags import job_flags
from refab_common.units import GIB, MIB
from refab_simulator.cluster import MemoryCluster
from refab_simulator.machine import Behaviour
from support.fixtures import fpga
from support.in_memory.command import run_pasted

SEEDS = int(os.environ.get("REFAB_ADVICE_SEEDS", "200"))
MOST_EXTRA_SEEDS = 1000
"""Further seeds are tried until each kind of advice has come up."""
MOST_ROUNDS = 12
LOAD_SECONDS = 20
"""This is long enough for any image to be loaded, and shorter than any time limit."""

EXPECTED_ADVICE = {
    *("--cpus", "--memory", "--gpus", "--function", "--require", "--tolerate", "--time", "--disk", "--waiting-only"),
    *("--reset gpu-model", "--reset require", "--gang", "--reset exclusive", "--reservation"),
    *("release", "nodes uncordon", "nodes untaint", "devices resume", "devices unpin", "namespaces set"),
}
"""Each of these must have been advised, and have led to the start of a job, for some seed."""


def sometimes(random, chance, **options):
    return options if random.random() < chance else {}


def random_cluster(random):
    cluster = MemoryCluster(checked=False)
    cluster.add_image("a", {"A": 2})
    cluster.add_image("b", {"B": 1})
    for name in ("n1", "n2", "n3")[: random.randint(1, 3)]:
        cluster.add_node(
            name,
            cpus=random.choice([2, 3.5, 8]),
            memory=random.choice(["3000M", "7.7G", "16G"]),
            disk=random.choice(["10.3G", "100G"]),
            gpus=[random.choice(["T4", "A100"])] * random.choice([0, 1, 2]),
            labels={"zone": random.choice("ab"), "glibc": "2.28"},
            taints=["old=yes"] * (random.random() < 0.2),
            devices=[fpga(loaded=random.choice("ab"), regions=random.randint(1, 2))] * (random.random() < 0.7),
        )
    for _ in range(random.randint(0, 3)):
        needs = random.choice([{}, {"gpus": 0.5}, {"gpus": 1}, {"functions": {"A": 1}}, {"functions": {"A": 1}}])
        limit = random.choice([None, 4000, 9000])
        other = cluster.submit(cpus=random.choice([1, 2]), memory_bytes=1100 * MIB, time_limit=limit, **needs)
        if other not in cluster.running():
            cluster.change("cancel", other)
    if random.random() < 0.3:  # This job may have to wait, and then has a node reserved for it.
        cluster.submit(cpus=min(node.cpus.total for node in cluster.nodes()), tolerate="old", time_limit=4000)
    for node in cluster.nodes():
        if random.random() < 0.2:
            cluster.change_node(node.name, taint=["cordoned"])
    for device in cluster.devices():
        for region in device.regions:
            if action := random.choice([None, None, None, "drain", "pin"]):
                cluster.change_regions(action, f"{device.node}/{device.name}/{region.index}")
    if random.random() < 0.2:
        with suppress(RefabError):  # The node may be out of service.
            users = [random.choice(["user", "class"])]
            start = cluster.now + random.choice([1, 2000])
            cluster.add_reservation("class", start, 3000, nodes=["n1"], users=users, release_after=3000)
    cluster.advance(LOAD_SECONDS)
    return cluster


def random_options(random):
    if random.random() < 0.15:  # With more requests, these would rarely be what keeps the job waiting.
        return {"cpus": 0.5, **random.choice([{"functions": {"A": 2}}, {"functions": {"A": 2}}, {"exclusive": True}])}
    options = {"cpus": random.choice([0.5, 1, 1, 2, 4, 16])}
    options |= sometimes(random, 0.3, memory_bytes=random.choice([2, 6, 40]) * GIB)
    options |= sometimes(random, 0.1, disk_bytes=50 * GIB)
    options |= sometimes(
        random, 0.25, require=random.sample(["zone=a", "!zone", "glibc>=2.2", "ssd"], random.randint(1, 2))
    )
    options |= sometimes(random, 0.1, hold=True)
    options |= sometimes(random, 0.1, exclusive=True)
    options |= sometimes(random, 0.3, time_limit=20_000)
    options |= random.choice([{}, {}, {}, {"gang": random.randint(2, 3)}, {"array": "1-3"}, {"array": "1-5"}])
    gpus = {"gpus": random.choice([0.75, 1, 2]), **sometimes(random, 0.4, gpu_model="A100")}
    functions = {"functions": {random.choice("AAB"): random.choice([1, 2])}}
    return options | random.choice([{}, {}, {}, gpus, gpus, functions, functions, {"device_type": "emu"}])


class Follower:
    """Does what `refab why` says about one job. `followed` has the advice that it has acted on."""

    def __init__(self, cluster, options, random):
        self.cluster = cluster
        self.followed = []
        cluster.set_namespace("lab")
        self.submission = cluster.submit(namespace="lab", **options | {"hold": True})
        self.job = self.submission + random.choice(["", ".3"]) if "array" in options else self.submission
        if random.random() < 0.2:  # A job that exceeds a quota is refused, so the quota is lowered afterwards.
            limit = random.choice([{"max_cpus": 1}, {"max_memory_bytes": GIB}, {"max_jobs": 0}, {"max_gpus": 1}])
            cluster.set_namespace("lab", **limit)
        if not options.get("hold"):
            cluster.change("release", self.submission)

    def started_jobs(self):
        ids = {execution.job for execution in self.cluster.executions}
        return {id for id in ids if self.job in (id, id.partition(".")[0])}

    def has_started(self):
        job = self.cluster.job(self.job)
        return job.state != "held" and (not job.counts["pending"] if job.counts else job.state != "pending")

    def follow(self):
        """Returns whether the job has started."""
        for _ in range(MOST_ROUNDS):
            self.cluster.advance(LOAD_SECONDS)
            if self.has_started():
                return True
            printed = run_pasted(self.cluster, f"refab why {self.job}")
            if change := re.search(r"Smallest change +(.*)", printed):
                before = self.started_jobs()
                self.apply(change[1])
                self.cluster.advance(0)
                assert self.started_jobs() - before, f"the change did not start the job at once:\n{printed}"
            elif advice := self.advice_in(printed):
                assert advice[0] not in self.followed, f"the same advice was given twice:\n{printed}"
                for one in advice:
                    self.apply(one)
            elif not self.let_time_pass():
                self.check_nothing_would_help(printed)
                return False
        raise AssertionError(f"the job still waits after {self.followed}")

    def advice_in(self, printed):
        commands = re.findall(r"`(refab (?:update|release|\w+ (?:un\w+|resume|set)) [^`]*)`", printed)
        to_operator = [command for command in commands if not command.startswith("refab update")]
        return to_operator or commands or re.findall(r"cancel it and (submit it with.*)", printed)

    def apply(self, advice):
        self.followed.append(advice)
        if advice.startswith("refab "):
            run_pasted(self.cluster, advice)
            return
        spec = dict(self.cluster.job(self.job).spec)
        flags = {flag.flag: flag for flag in job_flags().values()}
        for flag in re.findall(r"without (\S+)", advice):
            del spec[flags[flag].field]
        given = re.search(r" with (.*?)( and without|$)", advice)
        spec |= parsed_options(shlex.split(given[1])) if given else {}
        self.cluster.change("cancel", self.submission)
        again = self.cluster.submit_spec(JobSpec(**spec | {"hold": False}), Behaviour(None, 0), namespace="lab").id
        self.job = self.submission = again

    def let_time_pass(self):
        """Ends the running jobs, or else waits out the reservation. Returns False if neither is left."""
        if running := self.cluster.running():
            for job in running:
                if job in self.cluster.running():
                    self.cluster.finish(job)
            return True
        is_booked = any(
            one.state in ("scheduled", "preparing", "active") for one in self.cluster.reservations().values()
        )
        self.cluster.advance(6000 if is_booked else 0)
        return is_booked

    def check_nothing_would_help(self, printed):
        """Without advice to follow, the job must need something that the cluster does not have at all."""
        cluster = self.cluster
        before = self.started_jobs()
        cluster.set_namespace("lab")
        for node in cluster.nodes():
            if node.taints:
                cluster.change_node(node.name, untaint=[taint.key for taint in node.taints])
        for device in cluster.devices():
            for action in ("resume", "unpin"):
                with suppress(RefabError):  # It is not drained, or not pinned.
                    cluster.change_regions(action, f"{device.node}/{device.name}")
        cluster.advance(LOAD_SECONDS)
        while cluster.running() and self.started_jobs() == before:
            self.let_time_pass()
            cluster.advance(LOAD_SECONDS)
        assert self.started_jobs() == before, f"an operator could have helped:\n{printed}"


def parsed_options(words):
    """Returns the fields of a spec that `refab submit` makes of these flags."""
    command = typer.main.get_command(app).get_command(None, "submit")
    given = command.make_context("submit", [*words, "--", "job"]).params
    flags = [flag for flag in job_flags().values() if given.get(flag.keyword) not in (None, (), [])]
    return {flag.field: (flag.value_type.convert or (lambda value: value))(given[flag.keyword]) for flag in flags}


def test_following_the_advice_starts_the_job():
    useful = Counter()
    for seed in range(SEEDS + MOST_EXTRA_SEEDS):
        if seed >= SEEDS and useful.keys() >= EXPECTED_ADVICE:
            break
        random = Random(seed)
        follower = Follower(random_cluster(random), options := random_options(random), random)
        try:
            has_started = follower.follow()
        except AssertionError as error:
            error.add_note(f"seed {seed}, options {options}, followed {follower.followed}")
            raise
        if has_started and follower.followed:
            useful["any"] += 1
            useful.update(kind for kind in EXPECTED_ADVICE if any(kind in advice for advice in follower.followed))
    assert EXPECTED_ADVICE - useful.keys() == set()
    assert useful["any"] > SEEDS / 3
