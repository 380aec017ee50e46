"""Pools on real batch systems. `make test-slurm` and `make test-htcondor` run these."""

from collections import Counter
from functools import partial
from typing import NamedTuple

import pytest

from refab_common.units import MIB
from support.batch_systems import sites
from support.cluster import LocalCluster
from support.waiting import wait_until

NO_ROOM = "nodes: [{name: login, cpus: 1, taints: [login]}]"
SETTINGS = {"REFAB_POOL_POLL_INTERVAL": "1s", "REFAB_PILOT_BACKOFF": "1s", "REFAB_PILOT_TRIES": "2"}


class Kind(NamedTuple):
    start: object
    list_ids: tuple
    cancel: str
    refused_option: str
    complaint: str


KINDS = {
    "slurm": Kind(
        partial(sites.slurm, gpus=True), ("squeue", "-h", "-o", "%i"), "scancel", "partition=nowhere", "partition"
    ),
    "htcondor": Kind(sites.htcondor, ("condor_q", "-af", "ClusterId"), "condor_rm", "universe=nowhere", "universe"),
}


class Site:
    def __init__(self, provider, env, cluster):
        self.provider, self.kind, self.env, self.cluster = provider, KINDS[provider], env, cluster
        self.client = cluster.client

    def add(self, name, *options):
        address = ("--address", self.client.url.replace("127.0.0.1", "127.0.0.2"))
        self.cluster.refab("pools", "add", name, "--provider", self.provider, "--memory", "640M", *address, *options)

    def pool(self):
        return self.client.pools()[0]

    def jobs(self):
        return sites.ask(self.env, *self.kind.list_ids)

    def workers(self):
        return [node for node in self.client.nodes() if node.name != "login"]


@pytest.fixture(scope="module", params=KINDS)
def running(request, tmp_path_factory):
    with (
        KINDS[request.param].start(tmp_path_factory.mktemp("site")) as env,
        LocalCluster(tmp_path_factory.mktemp("home"), NO_ROOM, env | SETTINGS) as cluster,
    ):
        # In this namespace, all addresses are loopback's.
        cluster.refab("down")
        cluster.up("--listen-all")
        yield Site(request.param, env, cluster)


@pytest.fixture
def site(running):
    yield running
    for pool in running.client.pools():
        print(pool, pool.reason)
        running.client.remove_pool(pool.name, now=True)
    wait_until(lambda: not running.client.pools() and not running.jobs(), "the pilots to go")


def test_from_no_workers_through_500_jobs_and_a_wall_time_end_back_to_none(site, tmp_path):
    client = site.client
    site.add("site", "--max-workers", 2, "--walltime", "40s", "--idle-timeout", "4s")
    assert (site.workers(), site.jobs()) == ([], [])

    # Its first attempt outlasts its pilot.
    long = client.submit(["sh", "-c", "[ $REFAB_ATTEMPT -gt 1 ] || sleep 600"])
    site.cluster.await_state(long.id, "running")
    (first,) = site.workers()
    assert (first.cpus.total, first.memory_bytes.total, first.labels["pool"]) == (1, 640 * MIB, "site")

    array = client.submit(["sh", "-c", f"sleep 0.05; echo $REFAB_ARRAY_INDEX >>{tmp_path}/done"], array="1-500")
    client.wait(array.id, long.id, timeout=400)

    assert client.job(array.id).counts["succeeded"] == 500
    assert Counter((tmp_path / "done").read_text().split()).keys() == {str(index) for index in range(1, 501)}
    cut, again = client.job(long.id).attempts
    assert (cut.node, cut.outcome, again.outcome, again.exit_code) == (first.name, "interrupted", "exited", 0)
    assert again.node != first.name

    wait_until(lambda: not (site.pool().workers.asked or site.workers() or site.jobs()), "no workers", 120)
    assert (dict(site.pool().jobs), site.pool().reason) == ({"running": 0, "succeeded": 501, "failed": 0}, None)


def test_a_pilot_that_the_site_cancels_costs_its_job_no_retry(site):
    site.add("cancelled", "--max-workers", 1)
    job = site.client.submit(["sh", "-c", "[ $REFAB_ATTEMPT -gt 1 ] || sleep 600"], retries=0)
    site.cluster.await_state(job.id, "running")

    sites.ask(site.env, site.kind.cancel, *site.jobs())

    site.client.wait(job.id, timeout=200)
    assert (site.client.job(job.id).state, len(site.client.job(job.id).attempts)) == ("succeeded", 2)


def test_a_pilot_that_cannot_start_shows_its_stderr(site):
    site.add("broken", "--workers", 1, "--setup", "echo 'no module named python' >&2; false")

    wait_until(lambda: site.pool().state == "stopped", "the pool to stop", 120)
    assert "no module named python" in site.cluster.refab("status").stdout


def test_a_refused_submission_shows_the_sites_complaint(site):
    site.add("refused", "--workers", 1, "--option", site.kind.refused_option)

    wait_until(lambda: site.pool().state == "stopped", "the pool to stop", 120)
    assert site.kind.complaint in site.pool().reason.message


def test_a_queued_pilot_is_found_again_after_a_crash_and_cancelled_when_its_job_goes(site):
    never = {"slurm": "hold", "htcondor": "requirements=false"}[site.provider]
    site.add("queued", "--max-workers", 4, "--option", never)
    job = site.client.submit(["true"])
    (queued,) = wait_until(site.jobs, "a pilot at the site")

    site.cluster.kill("accelerator")  # The provisioner shares its process.
    wait_until(lambda: site.pool().workers.queued == 1, "the pilot to be known")
    assert site.jobs() == [queued]

    site.client.cancel(job.id)
    wait_until(lambda: not (site.jobs() or site.pool().workers.asked), "the pilot to be cancelled")


def test_one_request_starts_a_worker_on_each_of_its_nodes(site):
    if site.provider != "slurm":
        pytest.skip("HTCondor is asked for one node at a time")
    site.add("wide", "--max-workers", 2, "--nodes-per-request", 2, "--cpus", 2, "--option", "partition=wide")
    gang = site.client.submit(["true"], gang=2, cpus=2)

    site.client.wait(gang.id, timeout=200)
    assert site.client.job(gang.id).state == "succeeded"
    assert (len(site.jobs()), [node.cpus.total for node in site.workers()]) == (1, [2, 2])


@pytest.mark.parametrize(
    ("flags", "nodes", "cpus", "memory_mib"),
    [
        (["--cpus=2", "--option=mem-per-cpu=350M"], 1, 2, 700),
        (["--gpus=1", "--option=mem-per-gpu=900M"], 1, 1, 900),
        (["--gpus=1", "--option=cpus-per-gpu=2"], 1, 2, 640),
        (["--gpus=1", "--option=cpus-per-gpu=2", "--option=mem-per-cpu=400M", "--option=partition=wide"], 2, 2, 800),
        (["--gpus=1", "--option=gpus-per-task=1"], 1, 1, 640),
    ],
)
def test_a_pool_may_ask_for_memory_and_cpus_in_sbatchs_other_ways(site, flags, nodes, cpus, memory_mib):
    if site.provider != "slurm":
        pytest.skip("these are options of sbatch")
    site.add("sized", "--workers", nodes, "--nodes-per-request", nodes, *flags)

    wait_until(lambda: len(site.workers()) == nodes or site.pool().reason, "the workers", 120)

    assert site.pool().reason is None
    assert [(node.cpus.total, node.memory_bytes.total) for node in site.workers()] == [(cpus, memory_mib * MIB)] * nodes
