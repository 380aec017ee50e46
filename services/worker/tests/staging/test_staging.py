"""Where jobs with files and software go, and what their ends mean."""

import pytest

from refab_common.contracts import events
from refab_common.tree import LOCAL_JOBS
from refab_common.units import GIB
from refab_worker.staging.attempt_directory import AttemptDirectory
from support.jobs.folders import nest


@pytest.mark.parametrize(
    ("spec", "unfit", "fit"),
    [
        ({"conda": "ml"}, {"container": "podman"}, {"conda": ""}),
        ({"container": "docker://alpine"}, {"conda": ""}, {"container": "docker"}),
        ({"container": "/images/a.sif"}, {"container": "podman"}, {"container": "apptainer"}),
    ],
)
def test_a_job_waits_for_a_node_that_has_its_tool(cluster, spec, unfit, fit):
    cluster.add_node("without", labels=unfit)
    job = cluster.submit(**spec)
    assert (cluster.running(), cluster.why(job).code) == ([], "no-runtime")
    cluster.add_node("with", labels=fit)
    assert cluster.node_of(job) == "with"


def test_only_jobs_whose_files_pass_through_the_submit_side_wait_for_one(cluster):
    cluster.add_node("pool")
    fetched_later = cluster.submit(sandbox=True, outputs=["a"], deliver=False)
    others = [cluster.submit(**spec) for spec in ({"outputs": ["a"]}, {"inputs": ["b"]}, {"credentials": ["T=t"]})]
    assert (cluster.running(), {cluster.why(job).code for job in others}) == ([fetched_later], {"no-submit-side"})
    cluster.add_node("login", traits=["submit-side"], taints=["login"])
    assert {cluster.node_of(job) for job in others} == {"pool"}


def test_local_jobs_neither_wait_for_the_pool_nor_take_from_it_and_are_limited(cluster):
    cluster.add_node("login", cpus=1, traits=["submit-side"])
    first, second = cluster.submit(), cluster.submit(priority=5)
    light = cluster.submit(local=True, array=f"1-{LOCAL_JOBS + 1}")
    assert cluster.job(light).counts["running"] == LOCAL_JOBS
    assert cluster.why(f"{light}.{LOCAL_JOBS + 1}").code == "local-busy"
    cluster.finish(first)
    assert cluster.node_of(second) == "login"
    cluster.finish(f"{light}.1")
    assert cluster.job(light).counts["pending"] == 0


def test_one_users_local_jobs_delay_no_other_users(cluster):
    cluster.add_node("login", cpus=1, traits=["submit-side"])
    many = cluster.submit(local=True, array=f"1-{LOCAL_JOBS}", owner="ada")
    one_more = cluster.submit(local=True, priority=5, owner="ada")
    others = cluster.submit(local=True, array=f"1-{LOCAL_JOBS + 1}", owner="bea")
    assert [cluster.job(id).counts["running"] for id in (many, others)] == [LOCAL_JOBS, LOCAL_JOBS]
    assert cluster.why(one_more).code == "local-busy"
    cluster.finish(f"{others}.1")
    assert (cluster.job(others).counts["pending"], cluster.job(one_more).state) == (0, "pending")
    cluster.finish(f"{many}.1")
    assert cluster.job(one_more).state == "running"


def test_sandboxes_share_a_nodes_disk(cluster):
    cluster.add_node("n1", disk="10G")
    first, second, huge = (cluster.submit(disk_bytes=size * GIB) for size in (6, 5, 11))
    assert cluster.why(second).message == "needs 5 GiB of disk, and the most free on one node is 4 GiB"
    assert cluster.why(huge).message == "needs 11 GiB of disk, but the largest node has 10 GiB"
    cluster.finish(first)
    assert cluster.running() == [second]


def test_short_jobs_with_a_sandbox_are_handed_over_one_at_a_time(cluster):
    cluster.add_node("n1", cpus=1)
    job = cluster.submit(0.001, sandbox=True, array="1-50")
    cluster.advance(1)
    assert cluster.job(job).state == "succeeded"
    assert {len(batch.runs) for one in cluster.published(events.JobsAssigned) for batch in one.batches} == {1}


def test_a_checkpoint_costs_no_retry_even_of_a_job_that_may_not_be_rerun(cluster):
    cluster.add_node("n1")
    job = cluster.submit(checkpoint_exit_code=85, rerun=False)
    for _ in range(7):
        cluster.finish(job, 85, "checkpointed")
    assert (cluster.running(), len(cluster.job(job).attempts)) == ([job], 8)


def test_a_file_beyond_the_longest_path_counts_towards_the_size_of_a_sandbox(tmp_path):
    directory = AttemptDirectory(tmp_path / "attempt")
    directory.make(None)
    nest(directory.sandbox, 2500)
    used = directory.used_bytes()
    directory.remove()
    assert (used > 0, directory.folder.exists()) == (True, False)
