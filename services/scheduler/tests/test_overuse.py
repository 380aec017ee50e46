"""What the scheduler makes of a job that went beyond its memory."""

import pytest

from refab_common.contracts import events
from refab_common.contracts.usage import round_up
from refab_common.errors import Refused
from refab_common.units import MIB
from refab_worker.domain import notices


def overrun(cluster, job, mebibytes):
    machine, launcher = cluster.launcher_of(job)
    machine.exit(launcher, "memory-limit", 137, mebibytes * MIB)
    cluster.settle()


def granted(cluster, job):
    return cluster.launcher_of(job)[1].allocation.memory_bytes // MIB


@pytest.fixture
def cluster(cluster):
    cluster.add_node("n1", cpus=2, memory="1G")
    return cluster


def test_peaks_are_rounded_up_to_few_sizes():
    sizes = [round_up(size * MIB) // MIB for size in (0, 33, 256, 257, 1025, 5000)]
    assert sizes == [32, 64, 256, 320, 1280, 5120]


def test_a_kill_names_the_peak_the_limit_and_the_node(cluster):
    job = cluster.submit(on_memory_overuse="kill")
    overrun(cluster, job, 150)
    assert (cluster.job(job).state, cluster.why(job).code) == ("failed", "memory-limit")
    assert cluster.why(job).message == "killed: its memory peaked at 150 MiB, over its limit of 128 MiB on n1"


def test_retries_grow_to_the_largest_node_and_cost_no_retry(cluster):
    job = cluster.submit(on_memory_overuse="retry")
    for peak, following in ((130, 256), (601, 640), (700, 1024)):
        overrun(cluster, job, peak)
        assert granted(cluster, job) == following
    overrun(cluster, job, 1030)

    ended = cluster.job(job)
    assert (ended.state, ended.reason.message.endswith("no node has more")) == ("failed", True)
    sizes = [(one.requested_memory_bytes // MIB, one.peak_memory_bytes // MIB) for one in ended.attempts]
    assert sizes == [(128, 130), (256, 601), (640, 700), (1024, 1030)]
    cluster.advance(1)
    assert (cluster.nodes()[0].memory_bytes.used, cluster.views.totals().jobs["failed"]) == (0, 1)
    assert not cluster.parts["scheduler"].core.queues.by_id


@pytest.mark.parametrize("restart", [False, True])
def test_only_the_job_that_overran_grows_and_it_waits_for_its_own_reason(cluster, restart):
    other = cluster.submit(memory_bytes=512 * MIB)
    array = cluster.submit(on_memory_overuse="retry", array="1-3")
    overrun(cluster, f"{array}.1", 700)
    if restart:
        cluster.restart("scheduler")
    for job in (f"{array}.2", f"{array}.3"):
        assert granted(cluster, job) == 128
        cluster.finish(job)
    assert "memory" in cluster.why(f"{array}.1").message
    cluster.finish(other)
    assert granted(cluster, f"{array}.1") == 768

    cluster.finish(f"{array}.1")
    assert cluster.job(array).state == "succeeded"


def test_a_job_keeps_its_new_size_through_a_failure_a_hold_and_a_cancel(cluster):
    array = cluster.submit(on_memory_overuse="retry", array="1-4", retries=1)
    overrun(cluster, f"{array}.1", 1000)
    cluster.change("hold", array)
    for job in cluster.running():
        cluster.finish(job)
    cluster.change("release", f"{array}.1")
    cluster.finish(f"{array}.1", exit_code=1)
    assert granted(cluster, f"{array}.1") == 1024

    cluster.change("release", array)
    cluster.change("cancel", array)
    cluster.advance(1)
    assert (cluster.job(array).state, cluster.parts["scheduler"].core.queues.by_id) == ("cancelled", {})


def test_a_held_job_runs_with_more_once_released(cluster):
    job = cluster.submit(on_memory_overuse="hold")
    overrun(cluster, job, 300)
    assert cluster.job(job).state == "held"
    assert cluster.why(job).message.endswith("on n1; its next attempt asks for 320 MiB")
    cluster.change("release", job)
    assert granted(cluster, job) == 320


def test_a_gang_grows_together(cluster):
    gang = cluster.submit(on_memory_overuse="retry", gang=2)
    overrun(cluster, f"{gang}.1", 200)
    assert [granted(cluster, f"{gang}.{rank}") for rank in (0, 1)] == [256, 256]


def test_a_suspension_is_told_once_and_ends_with_a_release(cluster):
    job = cluster.submit(on_memory_overuse="suspend")
    machine, launcher = cluster.launcher_of(job)
    machine._report(launcher, suspended=[notices.Suspension(launcher.running[0].ticket, "memory", 200 * MIB)])
    cluster.settle()
    assert (cluster.job(job).state, cluster.why(job).code) == ("running", "suspended")

    cluster.change("release", job)
    cluster.restart("worker:n1")  # It reads the journal again.
    assert (cluster.job(job).reason, len(cluster.published(events.JobResumeRequested))) == (None, 1)
    with pytest.raises(Refused):
        cluster.change("release", job)
