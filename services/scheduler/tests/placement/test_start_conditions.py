"""The options `begin`, `start_by` and `singleton`, and arrays that wait for another array index by index."""

import pytest

from refab import Refused, Workflow
from refab_common.contracts import events
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.jobs.start_conditions import arrays_awaited_by_index
from refab_common.contracts.requests.scheduler import FindRescuable, FindUnsuccessful, SubmitJob, TrackArrayFailures
from refab_scheduler.domain.queries.unsuccessful import start_unsuccessful
from support.fixtures import fpga, starts


@pytest.fixture(autouse=True)
def _node(cluster):
    cluster.add_node("n1", cpus=4)


def endings(cluster, after):
    """What the gateway adds to a command for the arrays that it waits for."""
    arrays, views = arrays_awaited_by_index(after), cluster.views
    states = {id: cluster.job(id).state for id in arrays}
    return {
        "ended": {id: state for id, state in states.items() if state in ("succeeded", "failed", "cancelled")},
        "unsuccessful": {id: start_unsuccessful(views, FindUnsuccessful(job=id))(views).indexes for id in arrays},
    }


def submit_waiter(cluster, **options):
    spec = JobSpec(command=("job",), folder="/", **options)
    submitted = cluster.ask(SubmitJob(spec=spec, owner="user", key=repr(options), **endings(cluster, spec.after)))
    cluster.settle()
    return submitted.id


def rescue(cluster, job):
    command = cluster.views.rescuable(FindRescuable(job=job))
    cluster.ask(command.model_copy(update=endings(cluster, command.after)))
    cluster.settle()


def states(cluster, *jobs):
    return [cluster.job(job).state for job in jobs]


def test_a_job_starts_at_its_begin_even_after_a_restart_and_a_release(cluster):
    job = cluster.submit(begin=cluster.now + 90, runtime=1)
    cluster.advance(30)
    cluster.change("hold", job)
    cluster.change("release", job)
    cluster.restart("scheduler")
    why = cluster.why(job)
    assert (why.code, why.message.endswith("which is in 1m")) == ("begin-time", True)
    cluster.advance(100)
    assert starts(cluster) == {job: 90}


@pytest.mark.parametrize("condition", ["begin", "singleton", "each"])
def test_a_job_that_may_not_start_yet_asks_for_no_node_and_no_image(cluster, condition):
    cluster.add_image("zip", {"gzip": 1})
    cluster.add_node("n2", devices=[fpga()])
    first = cluster.submit(array="1-2")
    options = {"begin": {"begin": cluster.now + 60}, "singleton": {"singleton": True}, "each": {"after": "each:1"}}
    submit_waiter(cluster, array="1-2", functions={"gzip": 1}, **options[condition])
    cluster.advance(59)
    assert not cluster.published(events.AllocationFailed)  # Pools and the accelerator act on this event.
    assert not cluster.published(events.ReprogramRequested)
    cluster.finish(f"{first}.1")
    cluster.finish(f"{first}.2")
    cluster.advance(30)
    assert cluster.published(events.AllocationFailed)
    assert cluster.running() == ["2.1"]


def test_the_time_before_its_begin_does_not_put_a_job_ahead_of_others(cluster):
    blocker = cluster.submit(cpus=4)
    late = cluster.submit(cpus=3, begin=cluster.now + 100)
    cluster.advance(50)
    early = cluster.submit(cpus=4)
    cluster.advance(100)
    cluster.finish(blocker)
    cluster.advance(1)
    assert states(cluster, early, late) == ["running", "pending"]


def test_jobs_that_have_not_started_in_time_are_cancelled_and_the_others_go_on(cluster):
    array = cluster.submit(array="1-4%3", cpus=2, retries=1, start_by=cluster.now + 60)
    held = cluster.submit(array="1-2", hold=True, start_by=cluster.now + 60)
    child = cluster.submit(after=held)
    cluster.restart("scheduler")
    cluster.advance(59)
    assert states(cluster, "1.3", "1.4", held) == ["pending", "pending", "held"]
    cluster.advance(1)
    assert [cluster.why(job).code for job in ("1.3", "1.4", held)] == ["start-by-passed"] * 3
    assert cluster.why(child).code == "dependency-failed"
    cluster.finish("1.1", 1)
    cluster.restart("scheduler")
    assert sorted(cluster.running()) == ["1.1", "1.2"]
    cluster.finish("1.1")
    cluster.finish("1.2")
    assert (cluster.job(array).state, cluster.why(array).code) == ("cancelled", "start-by-passed")

    rescue(cluster, array)
    assert sorted(cluster.running()) == ["1.3", "1.4"]


def test_no_prefetched_job_starts_after_its_time(cluster):
    deadline = cluster.now + 1
    array = cluster.submit(array="1-1000", cpus=4, runtime=0.01, start_by=deadline)
    cluster.advance(5)
    counts = cluster.job(array).counts
    assert counts["succeeded"] + counts["cancelled"] == 1000
    assert deadline - 0.05 < max(event.at for event in cluster.published(events.JobStarted)) <= deadline


def test_a_start_by_that_has_passed_is_refused_unless_the_request_is_a_repeat(cluster):
    spec = JobSpec(command=("job",), folder="/", start_by=cluster.now + 5)
    first = cluster.ask(SubmitJob(spec=spec, owner="user", key="a"))
    cluster.advance(10)
    assert cluster.ask(SubmitJob(spec=spec, owner="user", key="a")) == first
    with pytest.raises(Refused, match="which has passed"):
        cluster.ask(SubmitJob(spec=spec, owner="user", key="b"))


def test_singletons_run_in_order_for_each_owner_and_name(cluster):
    plain = cluster.submit(name="train")
    first, second, third = (cluster.submit(name="train", singleton=True, priority=rank) for rank in range(3))
    others = [cluster.submit(name="train", singleton=True, owner="bo"), cluster.submit(name="test", singleton=True)]
    cluster.restart("scheduler")
    assert sorted(cluster.running()) == [plain, *others]
    assert cluster.why(third).message == "it waits for job 1, which has the same name, to end"
    cluster.finish(plain, 1)
    assert states(cluster, first, second, third) == ["running", "pending", "pending"]
    cluster.change("hold", second)
    cluster.finish(first)
    assert (cluster.why(third).code, cluster.job(third).state) == ("singleton", "pending")
    cluster.change("cancel", second)
    assert cluster.job(third).state == "running"


def test_a_rescued_singleton_waits_for_the_later_one_that_runs(cluster):
    first, second, third = (cluster.submit(singleton=True) for _ in range(3))
    cluster.finish(first, 1)
    rescue(cluster, first)
    assert (cluster.running(), cluster.why(first).message[:18]) == ([second], "it waits for job 2")
    cluster.finish(second)
    assert cluster.running() == [first]
    cluster.finish(first)
    assert cluster.running() == [third]


def test_the_nodes_of_a_workflow_take_start_conditions(cluster):
    flow = Workflow()
    flow.add("later", "job", begin=cluster.now + 60, exclusive=True, singleton=True)
    flow.add("never", "job", cpus=99, start_by=cluster.now + 30)
    cluster.workflows.submit(flow.describe())
    cluster.advance(59)
    assert [cluster.why(job).code for job in ("2", "3")] == ["begin-time", "start-by-passed"]
    cluster.advance(1)
    assert cluster.running() == ["2"]


def test_each_job_waits_for_its_own_index_and_shares_its_fate(cluster):
    cluster.submit(array="1-4")
    submit_waiter(cluster, array="1-4%1", after="each:1")
    submit_waiter(cluster, array="2-3", after="each:2")
    cluster.finish("1.3")
    cluster.finish("1.4")
    cluster.restart("scheduler")
    assert sorted(cluster.running()) == ["1.1", "1.2", "2.3"]
    assert cluster.why("2.2").message == "it waits for job 1.2 to succeed"
    assert cluster.why("2.4").code == "array-throttle"
    cluster.finish("1.2", 1)
    assert cluster.why("2.2").message == "it was to run if job 1.2 should succeed, and that job did not"
    assert cluster.why("3.2").code == "dependency-failed"
    cluster.finish("2.3")
    assert sorted(cluster.running()) == ["1.1", "2.4", "3.3"]


@pytest.mark.parametrize("has_parent_ended", [False, True])
def test_an_array_learns_what_ended_before_it_and_can_be_rescued_after_its_parent(cluster, has_parent_ended):
    cluster.submit(array="1-4")
    cluster.finish("1.1")
    cluster.finish("1.2", 1)
    cluster.change("cancel", "1.3")
    if has_parent_ended:
        cluster.finish("1.4")
    submit_waiter(cluster, array="1-4", after="each:1")
    assert states(cluster, "2.1", "2.2", "2.3") == ["running", "cancelled", "cancelled"]
    assert cluster.job("2.4").state == ("running" if has_parent_ended else "pending")
    assert cluster.why("2.3").code == "dependency-failed"

    rescue(cluster, "1.2")
    rescue(cluster, "2")
    cluster.restart("scheduler")
    assert states(cluster, "2.2", "2.3") == ["pending", "cancelled"]
    cluster.finish("1.2")
    assert cluster.job("2.2").state == "running"


def test_a_failure_that_the_request_does_not_know_of_is_not_taken_for_a_success(cluster):
    cluster.submit(array="1-2")
    spec = JobSpec(command=("job",), folder="/", array="1-2", after="each:1")
    command = SubmitJob(spec=spec, owner="user", key="k", **endings(cluster, spec.after))
    cluster.finish("1.1", 1)
    with pytest.raises(Refused, match="have just failed"):
        cluster.ask(command)


def test_a_failure_between_the_lookup_and_the_submission_counts_if_the_array_is_tracked(cluster):
    cluster.submit(array="1-3")
    cluster.ask(TrackArrayFailures(job="1"))
    spec = JobSpec(command=("job",), folder="/", array="1-3", after="each:1")
    command = SubmitJob(spec=spec, owner="user", key="k", **endings(cluster, spec.after))
    cluster.finish("1.1", 1)
    cluster.finish("1.2")
    cluster.restart("scheduler")
    cluster.ask(command)
    cluster.settle()
    assert states(cluster, "2.1", "2.2", "2.3") == ["cancelled", "running", "pending"]


def test_a_million_waiting_jobs_stay_a_small_record(cluster):
    cluster.submit(array="1-1000000")
    waiter = submit_waiter(cluster, array="1-1000000", after="each:1")
    for _ in range(200):
        job = cluster.running()[0]
        cluster.finish(job, int(job.partition(".")[2]) % 2)
    assert cluster.job(waiter).counts["cancelled"] > 50
    record = cluster.parts["scheduler"].core.store.submissions[waiter]
    assert len(record.dropped.ranges) + len(record.awaited_indexes["1"].unfinished.ranges) < 5

    before = len(cluster.published(events.JobFinished))
    cluster.change("cancel", "1")
    assert len(cluster.published(events.JobFinished)) - before < 5000  # Only prefetched jobs are named one by one.
    assert cluster.why(f"{waiter}.1000000").code == "dependency-failed"


def test_a_singleton_starts_when_the_job_before_it_is_renamed(cluster):
    first, second = cluster.submit(name="train", hold=True), cluster.submit(name="train", singleton=True)
    cluster.update(first, name="other")
    assert cluster.running() == [second]
