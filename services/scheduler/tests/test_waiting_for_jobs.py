"""Throttled arrays, jobs that wait for others, and the rescue of plain jobs."""

import pytest

from refab import Refused, Workflow
from refab_common.contracts.events import JobsAssigned
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.requests.scheduler import FindRescuable, ListJobs, SubmitJob
from refab_simulator.machine import Behaviour


@pytest.fixture(autouse=True)
def _node(cluster):
    cluster.add_node("n1")


def rescue(cluster, job, **ended):
    command = cluster.views.rescuable(FindRescuable(job=job))
    rescued = cluster.ask(command.model_copy(update=ended))
    cluster.settle()
    return command, rescued.jobs


def test_a_throttled_array_runs_so_many_at_once_and_why_says_so(cluster):
    cluster.submit(array="1-5%2")
    cluster.restart("scheduler")
    assert cluster.running() == ["1.1", "1.2"]
    assert (cluster.why("1.3").code, cluster.why("1.3").message) == (
        "array-throttle",
        "its array runs at most 2 jobs at once (%2)",
    )
    cluster.change("hold", "1.3")
    cluster.finish("1.1", 1)
    assert cluster.running() == ["1.2", "1.4"]
    cluster.change("release", "1.3")
    cluster.change("cancel", "1.5")
    assert cluster.running() == ["1.2", "1.4"]
    cluster.finish("1.2")
    assert cluster.running() == ["1.4", "1.3"]


@pytest.mark.parametrize(("exit_code", "runs"), [(0, ["2", "4"]), (1, ["3", "4"])])
def test_a_job_waits_for_the_ending_that_it_names_or_is_cancelled(cluster, exit_code, runs):
    first = cluster.submit()
    for wanted in ("ok", "failed", "any"):
        cluster.submit(after=f"{wanted}:{first}")
    last = cluster.submit(after="2")
    cluster.restart("scheduler")
    assert cluster.why("2").message == "it waits for job 1 to succeed"

    cluster.finish(first, exit_code)

    assert sorted(cluster.running()) == runs
    assert cluster.why("2" if exit_code else "3").code == "dependency-failed"
    assert cluster.job(last).state == ("cancelled" if exit_code else "pending")


def test_a_job_waits_for_one_job_of_an_array_or_for_all(cluster):
    cluster.submit(array="1-2")
    one, whole = cluster.submit(after="1.2"), cluster.submit(after="1")
    cluster.finish("1.2")
    assert (cluster.job(one).state, cluster.job(whole).state) == ("running", "pending")
    cluster.finish("1.1")
    assert cluster.job(whole).state == "running"


def test_a_job_waits_for_a_workflow(cluster):
    flow = Workflow()
    flow.add("a", "job")
    waiter = cluster.submit(after=cluster.workflows.submit(flow.describe()))
    assert cluster.why(waiter).code == "dependency"
    cluster.finish(*cluster.running())
    assert cluster.running() == [waiter]


def test_the_ending_of_a_job_that_the_core_has_forgotten_comes_with_the_command(cluster):
    cluster.finish(cluster.submit())
    command = SubmitJob(spec=JobSpec(command=("job",), folder="/", after="1"), owner="user", key="k")
    with pytest.raises(Refused, match="has just ended"):
        cluster.ask(command)
    cluster.ask(command.model_copy(update={"ended": {"1": "succeeded"}}))
    cluster.settle()
    assert cluster.running() == ["2"]


def test_a_rescue_runs_what_failed_or_never_ran_under_the_same_id(cluster):
    array = cluster.submit(array="1-3%2")
    cluster.change("cancel", "1.3")
    cluster.finish("1.1")
    cluster.finish("1.2", 1)

    command, count = rescue(cluster, array)
    cluster.restart("scheduler")

    assert (count, cluster.running()) == (2, ["1.2", "1.3"])
    listed = [(job.id, job.state) for job in cluster.views.page(ListJobs()).jobs]
    assert listed == [("1.1", "succeeded"), ("1.2", "running"), ("1.3", "running")]
    cluster.finish("1.2")
    cluster.finish("1.3")
    assert (cluster.job(array).state, len(cluster.job("1.2").attempts)) == ("succeeded", 2)
    assert cluster.views.totals().jobs["failed"] == cluster.views.totals().jobs["cancelled"] == 0
    assert cluster.ask(command).is_stale


def test_one_job_of_a_running_array_can_be_rescued(cluster):
    cluster.submit(array="1-3")
    cluster.finish("1.1", 1)
    cluster.finish("1.2", 1)
    assert (rescue(cluster, "1.2")[1], sorted(cluster.running())) == (1, ["1.2", "1.3"])


def test_a_rescued_job_waits_again_for_the_one_that_it_needs(cluster):
    first = cluster.submit()
    second = cluster.submit(after=first)
    cluster.finish(first, 1)
    rescue(cluster, first)
    rescue(cluster, second)
    assert cluster.why(second).code == "dependency"
    cluster.finish(first)
    assert cluster.running() == [second]


@pytest.mark.parametrize(
    ("wanted", "status", "seen"),
    [("ok", 0, {"1": "succeeded"}), ("failed", 1, {"1": "failed"}), ("ok", 1, {}), ("ok", None, {})],
)
def test_a_rescue_recalls_only_the_conditions_that_were_met(cluster, wanted, status, seen):
    first = cluster.submit()
    second = cluster.submit(after=f"{wanted}:{first}")
    if status is not None:
        cluster.finish(first, status)
    if cluster.job(second).state != "cancelled":
        cluster.change("cancel", second)
    assert cluster.views.rescuable(FindRescuable(job=second)).ended == seen


def test_each_job_of_a_templated_array_gets_its_own_words(cluster):
    spec = JobSpec(
        command=("job", "{{{index}}}"), variables={"AT": "{job} {node}"}, templated=True, folder="/", array="1-2"
    )
    cluster.submit_spec(spec, Behaviour(1, 0))
    programs = [batch.program for event in cluster.published(JobsAssigned) for batch in event.batches]
    assert [(one.command[1], one.variables["AT"]) for one in programs] == [("{1}", "1.1 n1"), ("{2}", "1.2 n1")]
