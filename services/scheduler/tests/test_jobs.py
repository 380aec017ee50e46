"""The life of jobs, on the in-memory cluster."""

import pytest
from pydantic import ValidationError

from refab_common.contracts import events
from refab_common.contracts.jobs import Job, JobSpec
from refab_common.contracts.requests.scheduler import ListJobs, SubmitJob
from refab_common.errors import BadInput, NotFound, Refused
from refab_common.units import GIB
from refab_simulator.machine import Behaviour
from refab_worker.domain.notices import Leave

FOREVER = float("inf")


def test_a_job_takes_the_main_path_and_leaves_no_state_behind(cluster):
    cluster.add_node("n1")
    before = len(cluster.events)
    job = cluster.submit(runtime=5)
    cluster.advance(FOREVER)

    assert [sent.event.type for sent in cluster.events[before:]] == [
        "job-submitted",
        "build-requested",
        "allocation-requested",
        "allocation-granted",
        "jobs-assigned",
        "job-started",
        "job-exited",
        "job-finished",
        "allocation-close-requested",
        "allocation-closed",
        "allocation-released",
    ]
    done = cluster.job(job)
    assert (done.state, done.exit_code, done.reason) == ("succeeded", 0, None)
    assert [(a.node, a.started_at, a.ended_at) for a in done.attempts] == [("n1", 0, 5)]
    assert set(cluster.parts["scheduler"].stored) == {"counters", "nodes", "receipts", "runtimes", "plugin-states"}
    assert set(cluster.parts["inventory"].stored) == {"nodes"}
    assert set(cluster.parts["worker:n1"].stored) == {"machine"}


def test_allocations_of_any_size_are_carved_from_one_lump(cluster):
    cluster.add_node("n1", cpus=8, memory="8G")
    sizes = [(5, GIB), (0.5, 6 * GIB), (2.5, GIB)]
    fitting = [cluster.submit(cpus=cpus, memory_bytes=memory) for cpus, memory in sizes]
    extra = cluster.submit(cpus=0.5)
    assert cluster.running() == fitting
    assert cluster.why(extra).message == "needs 0.5 CPUs, and the most free on one node is 0"

    cluster.finish(fitting[1])  # The clock stands still, so no sweep can be the cause.

    assert cluster.job(extra).state == "running"


@pytest.mark.parametrize(
    ("needs", "code"),
    [({"cpus": 3}, "cpus-busy"), ({"memory_bytes": 3 * GIB}, "memory-busy"), ({"gpus": 1}, "gpus-busy")],
)
def test_a_waiting_job_names_what_is_short(cluster, needs, code):
    cluster.add_node("n1", cpus=4, memory="4G", gpus=1)
    cluster.submit(**needs)
    job = cluster.submit(**needs)
    assert (cluster.job(job).reason.code, cluster.why(job).nodes) == (code, {code: 1})


def test_fractions_share_a_gpu_and_leave_the_other_whole(cluster):
    cluster.add_node("n1", gpus=2)
    jobs = [cluster.submit(gpus=0.5), cluster.submit(gpus=0.25), cluster.submit(gpus=1)]
    assert cluster.running() == jobs
    assert [run.allocation.gpus[0].gpu for run in cluster.executions] == ["gpu0", "gpu0", "gpu1"]


def test_a_job_too_large_for_any_node_is_accepted_with_both_numbers_and_blocks_nobody(cluster):
    cluster.add_node("n1", cpus=8)
    huge = cluster.submit_spec(JobSpec(command=("x",), folder="/", cpus=64, priority=9), Behaviour())
    small = cluster.submit()

    assert "needs 64 CPUs, but the largest node has 8 CPUs" in huge.warnings[0]
    assert (cluster.job(huge.id).reason.code, cluster.running()) == ("too-large", [small])
    cluster.add_node("big", cpus=64)
    assert cluster.job(huge.id).state == "running"


def test_a_node_that_has_stopped_does_not_count_for_the_warning(cluster):
    cluster.add_node("gone", cpus=64)
    cluster.add_node("n1", cpus=8)
    cluster.tell("worker:gone", Leave())
    cluster.settle()
    (warning,) = cluster.submit_spec(JobSpec(command=("x",), folder="/", cpus=16), Behaviour()).warnings
    assert "the largest node has 8 CPUs" in warning


@pytest.mark.parametrize("needs", [{"cpus": 0}, {"cpus": 1e-10}, {"gpus": 1e-10}, {"gpus": 1.5}, {"cpus": 0.0015}])
def test_an_amount_that_cannot_be_carved_is_refused(needs):
    with pytest.raises(ValidationError):
        JobSpec(command=("x",), folder="/", **needs)


def test_a_page_of_jobs_with_long_commands_fits_in_a_message(cluster):
    for _ in range(12):
        cluster.submit_spec(JobSpec(command=("x" * 130_000,), folder="/"), Behaviour())
    page = cluster.views.page(ListJobs())
    assert (len(page.model_dump_json()) < 300_000, page.next) == (True, page.jobs[-1].id)


def test_jobs_wait_for_the_first_node(cluster):
    job = cluster.submit()
    assert cluster.job(job).reason.code == "node-not-ready"
    cluster.add_node("n1")
    assert cluster.running() == [job]


@pytest.mark.parametrize("state", ["pending", "held"])
def test_a_waiting_job_cannot_be_represented_without_a_reason(cluster, state):
    fields = cluster.job(cluster.submit()).model_dump() | {"state": state}
    assert Job.model_validate(fields).state == state
    with pytest.raises(ValidationError, match="needs a reason"):
        Job.model_validate(fields | {"reason": None})


def test_a_failing_job_is_retried_as_often_as_asked(cluster):
    cluster.add_node("n1")
    job = cluster.submit(runtime=1, exit_code=3, retries=2)
    cluster.advance(FOREVER)
    failed = cluster.job(job)
    assert (failed.state, failed.exit_code, failed.reason.message) == ("failed", 3, "exited with 3 on n1")
    assert [run.attempt for run in cluster.executions] == [attempt.number for attempt in failed.attempts] == [1, 2, 3]


def test_a_retry_that_works_ends_the_job(cluster):
    cluster.add_node("n1")
    job = cluster.submit(retries=5)
    cluster.finish(job, exit_code=1)
    cluster.finish(job, exit_code=0)
    assert (cluster.job(job).state, len(cluster.job(job).attempts)) == ("succeeded", 2)


def test_a_time_limit_fails_the_job(cluster):
    cluster.add_node("n1")
    job = cluster.submit(time_limit=90)
    cluster.advance(FOREVER)
    assert (cluster.job(job).state, cluster.job(job).reason.message) == (
        "failed",
        "reached its time limit of 1m30s on n1",
    )


def test_cancel_ends_running_waiting_and_held_jobs_without_a_retry(cluster):
    cluster.add_node("n1", cpus=1)
    array = cluster.submit(array="1-5", retries=3)
    cluster.change("hold", f"{array}.5")

    assert cluster.change("cancel", array) == 5
    assert (cluster.job(array).counts["cancelled"], cluster.running()) == (5, [])
    assert [len(job.attempts) for job in cluster.views.page(ListJobs()).jobs] == [1, 0, 0, 0, 0]
    with pytest.raises(Refused, match="already ended"):
        cluster.change("cancel", array)


def test_hold_keeps_jobs_from_starting_and_release_lets_them(cluster):
    cluster.add_node("n1", cpus=1)
    array = cluster.submit(array="1-3", runtime=1)
    assert cluster.change("hold", array) == 2
    cluster.advance(FOREVER)
    assert [job.state for job in cluster.views.page(ListJobs()).jobs] == ["succeeded", "held", "held"]
    assert cluster.why(f"{array}.2").advice == f"`refab release {array}.2` lets it run"
    assert cluster.views.progress([array]).settled

    assert cluster.change("release", array) == 2
    cluster.advance(FOREVER)
    assert cluster.job(array).state == "succeeded"


def test_a_job_submitted_on_hold_does_not_start(cluster):
    cluster.add_node("n1")
    job = cluster.submit(hold=True)
    assert (cluster.job(job).state, cluster.running()) == ("held", [])


def test_a_missing_folder_holds_the_job_and_costs_no_retry(cluster):
    cluster.add_node("n1")
    job = cluster.submit()
    cluster.finish(job, None, "missing-folder")
    assert (cluster.job(job).state, cluster.job(job).reason.code) == ("held", "missing-folder")
    cluster.change("release", job)
    cluster.finish(job)
    assert cluster.job(job).state == "succeeded"


@pytest.mark.parametrize(("text", "error"), [("9", NotFound), ("1.4", NotFound), ("2.0", NotFound), ("x", BadInput)])
def test_an_unknown_job_is_an_error(cluster, text, error):
    cluster.submit(array="1-3")
    cluster.submit()
    for look in (cluster.job, lambda job: cluster.change("cancel", job), lambda job: cluster.views.progress([job])):
        with pytest.raises(error):
            look(text)


def test_a_repeated_submit_gives_the_same_job_even_after_a_restart(cluster):
    request = SubmitJob(spec=JobSpec(command=("x",), folder="/"), owner="a", key="k")
    first = cluster.ask(request)
    cluster.restart("scheduler")
    assert cluster.ask(request) == first
    assert cluster.ask(request.model_copy(update={"owner": "b"})).id != first.id


def test_a_million_jobs_are_stored_as_one_range(cluster):
    cluster.add_node("n1", cpus=2)
    array = cluster.submit(array="1-1000000")
    cluster.change("hold", f"{array}.500000")

    assert sum(map(len, (body for kind in cluster.parts["scheduler"].stored.values() for body in kind.values()))) < 4000
    assert cluster.views.totals().jobs["pending"] == 999_997
    assert [job.id for job in cluster.views.page(ListJobs(state="held")).jobs] == [f"{array}.500000"]
    assert cluster.change("cancel", array) == 1_000_000
    assert len(cluster.published(events.JobFinished)) == 3


@pytest.mark.parametrize("limit", [1, 2, 3, 500])
def test_pages_give_every_job_once_in_order(cluster, limit):
    cluster.add_node("n1", cpus=1)
    cluster.submit(runtime=1)
    cluster.submit(runtime=1, exit_code=1, array="1-2", name="bad")
    cluster.submit(hold=True, owner="other")
    cluster.submit(runtime=1, array="0-3")
    cluster.advance(4.5)

    def listed(**filters):
        page, found = cluster.views.page(ListJobs(limit=limit, **filters)), []
        while found.extend(f"{job.id} {job.state}" for job in page.jobs) or page.next:
            page = cluster.views.page(ListJobs(limit=limit, after=page.next, **filters))
        return found

    last = ["4.0 succeeded", "4.1 running", "4.2 pending", "4.3 pending"]
    assert listed() == ["1 succeeded", "2.1 failed", "2.2 failed", "3 held", *last]
    assert listed(fold=True) == ["1 succeeded", "2 failed", "3 held", "4 running"]
    assert listed(state="succeeded") == ["1 succeeded", "4.0 succeeded"]
    assert listed(state="pending") == last[2:]
    assert listed(job="4") == last
    assert listed(job="4.2") == ["4.2 pending"]
    assert listed(user="other") == ["3 held"]
    assert listed(name="bad") == ["2.1 failed", "2.2 failed"]
    assert listed(job="4", tried=True) == last[:2]
    assert listed(since=1) == []
    assert listed(active_since=2.5) == ["2.1 failed", "2.2 failed", "3 held", *last]
