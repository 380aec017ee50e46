"""No record, command or page outgrows a message, however many attempts or indexes a job has."""

import random

import pytest

from refab_common.bus.wire import MAX_EVENT_BYTES
from refab_common.contracts.events import JobHeld
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.requests.scheduler import FindRescuable, JobPage, ListAttempts, ListJobs
from refab_common.errors import BadInput
from refab_common.indexes import Indexes
from refab_common.submission.job_size import SPEC_LEFT_OUT, json_bytes
from refab_scheduler.adapters.memory_archive import MemoryArchive
from refab_scheduler.domain.queries.views import ArchiveViews
from refab_simulator.machine import Behaviour

HUGE = {"prefer": tuple(f"zone={number:050}" for number in range(17_200))}


def as_the_service_answers(cluster, start):
    return start(cluster.views)(ArchiveViews(MemoryArchive(cluster.parts["scheduler"].rows)))


def pages_on_the_wire(cluster, **filters):
    """Yields the JSON of each page of a listing."""
    after = None
    while True:
        query = ListJobs(after=after, **filters)
        page = as_the_service_answers(cluster, lambda views, query=query: views.start_page(query))
        yield page.model_dump_json().encode()
        if not (after := page.next):
            return


def jobs_in(pages):
    return [job for page in pages for job in JobPage.model_validate_json(page).jobs]


def rescue(cluster, job):
    while True:
        command = cluster.views.rescuable(FindRescuable(job=job))
        assert json_bytes(command) < MAX_EVENT_BYTES * 0.9
        if not (rescued := cluster.ask(command)).is_stale:
            return rescued.jobs


@pytest.mark.parametrize("count", [300, pytest.param(10_000, marks=pytest.mark.heavy)])
def test_a_job_with_many_attempts_has_a_small_record_and_loses_none(cluster, count):
    cluster.add_node("n1")
    job = cluster.submit()
    for _ in range(count):
        cluster.finish(job, 85, "checkpointed")

    assert len(cluster.parts["scheduler"].core.snapshot()["tried"][job]) < 10_000
    (page,) = pages_on_the_wire(cluster)
    assert len(page) < 20_000
    assert jobs_in([page])[0].attempt_count == count + 1

    cluster.change("cancel", job)
    assert rescue(cluster, job) == 1
    cluster.settle()
    cluster.finish(job)

    attempts, after = [], 0
    while after is not None:
        query = ListAttempts(job=job, after=after, limit=1000 if after else 7)
        page = as_the_service_answers(cluster, lambda views, query=query: views.start_attempt_page(query))
        assert json_bytes(page) < MAX_EVENT_BYTES / 3
        attempts += page.attempts
        after = page.next
    assert [one.number for one in attempts] == list(range(1, count + 3))
    assert [one.outcome for one in attempts] == ["checkpointed"] * count + ["stopped", "exited"]
    assert cluster.job(job).attempts == tuple(attempts)


def test_a_gang_is_rescued_whole_although_its_records_do_not_fit_in_one_command(cluster):
    cluster.add_node("n1", cpus=100, memory="100G")
    gang = cluster.submit(runtime=1, exit_code=1, gang=100, retries=11)
    cluster.advance(10_000)
    before = cluster.job(f"{gang}.99").attempts
    assert (cluster.job(gang).state, len(before)) == ("failed", 12)
    assert cluster.views.rescuable(FindRescuable(job=gang)).only_shortens

    assert rescue(cluster, gang) == 100

    cluster.settle()
    assert len(cluster.running()) == 100
    assert cluster.job(f"{gang}.99").attempts[:-1] == before


def test_a_spec_that_would_not_fit_in_replies_is_refused(cluster):
    spec = JobSpec(command=("job",), folder="/").model_copy(update=HUGE)
    with pytest.raises(BadInput, match=r"the job's description .* 800 KiB"):
        cluster.submit_spec(spec, Behaviour())


def test_a_spec_that_an_earlier_release_accepted_does_not_break_a_listing(cluster):
    ids = [cluster.submit(hold=True, name=name) for name in ("before", "huge", "after")]
    huge = cluster.parts["scheduler"].core.store.submissions[ids[1]]
    huge.spec = huge.spec.model_copy(update=HUGE)

    pages = list(pages_on_the_wire(cluster))

    assert max(map(len, pages)) < MAX_EVENT_BYTES
    assert [(job.name, job.warnings) for job in jobs_in(pages)] == [
        ("before", ()),
        ("huge", (SPEC_LEFT_OUT,)),
        ("after", ()),
    ]


def test_pages_are_measured_in_bytes_and_not_in_characters(cluster):
    for _ in range(12):
        cluster.submit_spec(JobSpec(command=("\U0001f600" * 32_000,), folder="/", hold=True), Behaviour())
    pages = list(pages_on_the_wire(cluster))
    assert len(jobs_in(pages)) == 12
    assert max(map(len, pages)) < MAX_EVENT_BYTES / 3


@pytest.mark.parametrize("is_regular", [True, False])
def test_a_listing_does_not_repeat_the_indexes_for_each_job(cluster, is_regular):
    indexes = range(0, 4001, 2) if is_regular else sorted(random.Random(1).sample(range(10**6), 2001))
    cluster.add_node("n1")
    array = cluster.submit(array=",".join(map(str, indexes)))
    cluster.finish(cluster.running()[0])
    text = cluster.job(array).spec.array
    assert list(Indexes.parse(text)) == list(indexes)
    assert text == "0-4000:2" or not is_regular

    pages = list(pages_on_the_wire(cluster, compact=not is_regular))

    assert sum(map(len, pages)) < 2001 * 2000
    assert [(job.id, job.spec.array) for job in jobs_in(pages)] == [(f"{array}.{index}", text) for index in indexes]


def test_an_event_about_very_many_ranges_is_split(cluster, monkeypatch):
    monkeypatch.setattr("refab_scheduler.domain.jobs.store.MAX_RANGES", 4)
    cluster.submit(array="0-16:2", hold=True)
    held = [(event.job, event.indexes) for event in cluster.published(JobHeld)]
    assert held == [("1", "0,2,4,6"), ("1", "8,10,12,14"), ("1.16", None)]
