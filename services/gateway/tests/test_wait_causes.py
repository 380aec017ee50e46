"""The time for which a job was kept out of its queue is not blamed on other jobs."""

import asyncio
from types import SimpleNamespace

import pytest

from refab import Workflow
from refab_common.contracts.requests.scheduler import FindRescuable
from refab_gateway.events import wait_breakdown
from refab_gateway.events.index.keys import keys_of_event
from refab_gateway.events.wait_breakdown import read_wait, with_conditions_as_held
from support.in_memory.recording import RecordedCluster


@pytest.fixture
def cluster():
    cluster = RecordedCluster()
    cluster.add_node("n1", cpus=4)
    cluster.advance(1)
    return cluster


@pytest.fixture
def wait_of(cluster, monkeypatch):
    """Reads a job's wait from only those events that the index would find."""

    async def read_events(backend, since, until, sink, usage, keys):
        for sequence, event in enumerate(cluster.stream):
            if event["type"] not in ("step-recorded", "state-recorded") and any(
                k in keys for k in keys_of_event(event)
            ):
                metadata = SimpleNamespace(sequence=SimpleNamespace(stream=sequence))
                sink.add(SimpleNamespace(events=[event], metadata=metadata))

    async def count_back(key, sequence, limit):
        return 0

    def read(job):
        cluster.advance(1000)
        backend = SimpleNamespace(event_index=SimpleNamespace(count_back=count_back))
        return asyncio.run(read_wait(backend, cluster.job(job) if isinstance(job, str) else job, None, None))

    monkeypatch.setattr(wait_breakdown, "read_events", read_events)
    monkeypatch.setattr(wait_breakdown, "events_in", lambda message: message.events)
    return read


def causes(wait):
    return {part.cause: round(part.seconds) for part in wait.parts if round(part.seconds)}


def test_a_parent(cluster, wait_of):
    parent = cluster.submit(20)
    wait = wait_of(cluster.submit(1, after=parent))
    assert (causes(wait), wait.parts[0].detail) == ({"dependency": 20}, f"it waited for job {parent}")
    assert causes(with_conditions_as_held(wait)) == {"held": 20}


def test_a_parent_and_then_other_jobs(cluster, wait_of):
    cluster.submit(50)
    assert causes(wait_of(cluster.submit(1, cpus=4, after=cluster.submit(20)))) == {"dependency": 20, "jobs-ahead": 30}


def test_a_parent_and_then_a_throttle(cluster, wait_of):
    array = cluster.submit(10, array="1-6%2", after=cluster.submit(20))
    assert causes(wait_of(f"{array}.2")) == {"dependency": 20}
    assert causes(wait_of(f"{array}.3")) == {"dependency": 20, "throttle": 10}
    assert causes(wait_of(f"{array}.6")) == {"dependency": 20, "throttle": 20}


def test_a_throttle_and_then_other_jobs(cluster, wait_of):
    array = cluster.submit(10, cpus=2, array="1-6%3")
    assert causes(wait_of(f"{array}.3")) == {"jobs-ahead": 10}
    assert causes(wait_of(f"{array}.5")) == {"throttle": 10, "jobs-ahead": 10}


def test_a_parent_and_then_a_begin_time(cluster, wait_of):
    job = cluster.submit(1, after=cluster.submit(20), begin=cluster.now + 50)
    assert causes(wait_of(job)) == {"dependency": 20, "begin-time": 30}


def test_an_earlier_job_of_the_same_name(cluster, wait_of):
    cluster.submit(20, name="nightly")
    assert causes(wait_of(cluster.submit(1, name="nightly", singleton=True))) == {"singleton": 20}


def test_the_same_index_of_another_array(cluster, wait_of):
    array = cluster.submit(1, array="1-3", after=f"each:{cluster.submit(10, array='1-3%1')}")
    wait = wait_of(f"{array}.2")
    assert (causes(wait), wait.parts[0].detail) == ({"dependency": 20}, "it waited for job 1.2")


def test_a_hold_and_then_a_parent(cluster, wait_of):
    job = cluster.submit(1, after=cluster.submit(20), hold=True)
    cluster.advance(5)
    cluster.change("release", job)
    assert causes(wait_of(job)) == {"held": 5, "dependency": 15}


def test_a_job_that_was_cancelled_while_it_waited_for_its_parent(cluster, wait_of):
    job = cluster.submit(1, after=cluster.submit(20))
    cluster.advance(5)
    cluster.change("cancel", job)
    assert causes(wait_of(job)) == {"dependency": 5}


def test_the_time_before_a_rescue(cluster, wait_of):
    job = cluster.submit(10, exit_code=1)
    cluster.advance(40)
    cluster.ask(cluster.views.rescuable(FindRescuable(job=job)))
    cluster.settle()
    assert causes(wait_of(job)) == {"held": 30}


def test_the_parent_of_a_workflows_node(cluster, wait_of):
    flow = Workflow("two")
    flow.add("second", ["second"], parents=[flow.add("first", ["first"])])
    submitted_at = cluster.now
    workflow = cluster.workflows.submit(flow.describe())
    cluster.advance(20)
    cluster.finish(cluster.running()[0])
    node = cluster.job(cluster.running()[0]).model_copy(update={"id": f"{workflow}.1", "submitted_at": submitted_at})
    assert causes(wait_of(node)) == {"workflow": 20}


def test_the_time_before_an_update_keeps_its_own_cause(cluster, wait_of):
    cluster.submit(30)
    job = cluster.submit(1, cpus=64)
    cluster.advance(10)
    cluster.update(job, cpus=4)
    assert causes(wait_of(job)) == {"no-place": 10, "jobs-ahead": 20}


def test_an_exclusive_job_waits_for_other_jobs(cluster, wait_of):
    cluster.submit(30)
    assert causes(wait_of(cluster.submit(1, exclusive=True))) == {"jobs-ahead": 30}
