"""Image files that are read when their jobs become ready. The tests stand in for the submit side and the gateway."""

import pytest

from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.requests.scheduler import FindRescuable
from refab_replay.redaction import redact
from refab_replay.testing import replayed
from refab_scheduler.domain.jobs.image_reads import ImageFileRead
from support.fixtures import fpga
from support.in_memory.recording import RecordedCluster, write_export


@pytest.fixture
def cluster():
    cluster = RecordedCluster()
    cluster.add_node("n1", devices=[fpga(regions=2)], traits=["submit-side"])
    cluster.reads = []
    cluster.parts["scheduler"].perform = cluster.reads.append
    return cluster


def answer(cluster, image=None, error="", read=-1):
    order = cluster.reads[read]
    own = image and cluster.add_image(image, {}, owner=order.owner)
    cluster.tell("scheduler", ImageFileRead(job=order.job, ticket=order.ticket, image=own, error=error))
    cluster.advance(10)


def images_run(cluster):
    return [(run.job, run.allocation.whole.image.name) for run in cluster.executions if run.allocation.whole]


def rescue(cluster, job):
    cluster.ask(cluster.views.rescuable(FindRescuable(job=job)))
    cluster.settle()


def test_the_file_is_read_once_the_dependency_has_ended_and_the_job_waits_for_it(cluster):
    job = cluster.submit(after=cluster.submit(), image_path="top.bin")
    assert (cluster.reads, cluster.why(job).code) == ([], "dependency")

    cluster.finish("1")
    cluster.advance(100)
    assert (len(cluster.reads), cluster.why(job).code, cluster.running()) == (1, "reading-image-file", [])

    answer(cluster, "top")
    assert images_run(cluster) == [(job, "top")]
    cluster.finish(job)
    uses = [event["data"]["in_use"] for event in cluster.stream if event["type"] == "own-image-use-changed"]
    assert uses == [True, False]


def test_a_job_whose_dependency_fails_has_no_file_read(cluster):
    job = cluster.submit(after=cluster.submit(), image_path="top.bin")
    cluster.finish("1", 1)
    assert (cluster.reads, cluster.job(job).state) == ([], "cancelled")


def test_one_read_serves_a_throttled_array(cluster):
    cluster.submit(1, array="1-3%1", image_path="top.bin")
    answer(cluster, "top")
    assert (len(cluster.reads), images_run(cluster)) == (1, [("1.1", "top"), ("1.2", "top"), ("1.3", "top")])


def test_a_bad_file_holds_the_jobs_and_a_release_reads_it_again(cluster):
    cluster.submit(array="1-3", image_path="top.bin")
    cluster.change("hold", "1.3")
    answer(cluster, error="top.bin is empty")
    cluster.restart("scheduler")
    why = cluster.why("1.1")
    assert (why.state, why.message) == ("held", "its image file cannot be used: top.bin is empty")
    assert "`refab release 1.1` reads the file again" in why.advice

    cluster.change("release", "1.1")
    answer(cluster, "mended")
    assert (len(cluster.reads), images_run(cluster)) == (2, [("1.1", "mended")])
    assert [cluster.why(job).code for job in ("1.2", "1.3")] == ["unusable-image-file", "held-by-user"]


def test_a_restarted_scheduler_repeats_the_read_and_takes_one_answer(cluster):
    job = cluster.submit(image_path="top.bin")
    cluster.restart("scheduler")
    assert len(cluster.reads) == 2
    answer(cluster, "first", read=0)
    answer(cluster, "second")
    assert images_run(cluster) == [(job, "first")]


def test_a_job_that_was_held_during_the_read_has_its_file_read_again(cluster):
    job = cluster.submit(image_path="top.bin")
    cluster.change("hold", job)
    answer(cluster, "old")
    cluster.change("release", job)
    answer(cluster, "new")
    assert images_run(cluster) == [(job, "new")]


def test_a_rescue_reads_the_file_again_and_ignores_an_earlier_answer(cluster):
    job = cluster.submit(image_path="top.bin")
    cluster.change("cancel", job)
    rescue(cluster, job)
    answer(cluster, "stale", read=0)
    answer(cluster, "faulty")
    cluster.finish(job, 1)
    rescue(cluster, job)
    answer(cluster, "mended")
    assert images_run(cluster) == [(job, "faulty"), (job, "mended")]


def test_why_says_that_there_is_no_submit_side():
    cluster = RecordedCluster()
    cluster.add_node("n1", devices=[fpga()])
    why = cluster.why(cluster.submit(image_path="top.bin"))
    assert (why.code, cluster.running()) == ("no-submit-side", [])
    assert "REFAB_SUBMIT_SIDE=true" in why.advice


@pytest.mark.parametrize("other", [{"functions": {"gzip": 1}}, {"local": True}])
def test_an_image_path_is_refused_where_an_image_is(other):
    with pytest.raises(ValueError, match=r"not both|no gang, GPU or FPGA"):
        JobSpec(command=("job",), folder="/", image_path="top.bin", **other)


def test_a_redacted_export_hides_the_path_and_still_verifies(cluster, tmp_path):
    job = cluster.submit(1, image_path="/secret/secret.bin", owner="secretive")
    answer(cluster, error="/secret/secret.bin is empty")
    cluster.take_snapshots()
    cluster.change("release", job)
    cluster.restart("scheduler")
    answer(cluster, "top")

    export = write_export(tmp_path / "redacted", redact(cluster.stream))

    assert "secret" not in export.read_text()
    assert replayed(export).job(job).state == "succeeded"
