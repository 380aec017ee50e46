"""Updates of jobs that have not started, and rescues with new options."""

import random
from contextlib import suppress

import pytest

from refab_common.contracts import events
from refab_common.contracts.jobs.changes import SpecChanges
from refab_common.contracts.requests.scheduler import FindRescuable
from refab_common.contracts.requests.updates import UpdateJobs
from refab_common.errors import BadInput, Refused
from refab_common.units import MIB
from refab_replay.redaction import redact
from refab_replay.testing import replayed
from support.in_memory.recording import RecordedCluster, write_export


@pytest.fixture
def cluster(cluster):
    cluster.add_node("n1", cpus=2, memory="1G", gpus=1, labels={"zone": "a"})
    return cluster


def allocation_of(cluster, job):
    return cluster.launcher_of(job)[1].allocation


def results(updated):
    return {group.result: group.ids for group in updated.groups}


def records(cluster):
    return cluster.parts["scheduler"].core.snapshot()


def rescue(cluster, job, **changes):
    command = cluster.views.rescuable(FindRescuable(job=job))
    rescued = cluster.ask(command.model_copy(update={"changes": SpecChanges(**changes), "user": "user"}))
    cluster.settle()
    return rescued.jobs


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"cpus": 64}, {"cpus": 2}),
        ({"memory_bytes": 4096 * MIB}, {"memory_bytes": 512 * MIB}),
        ({"gpus": 2}, {"gpus": 1}),
        ({"require": ("zone=b",)}, {"require": ("zone=a",)}),
        ({"functions": {"gzip": 1}}, {"functions": {}}),
    ],
)
def test_a_job_that_fits_nowhere_starts_once_it_is_updated_and_keeps_its_dependant(cluster, before, after):
    job = cluster.submit(**before)
    dependant = cluster.submit(after=job)
    assert cluster.running() == []

    assert results(cluster.update(job, **after)) == {"changed": job}

    assert cluster.running() == [job]
    assert {name: getattr(cluster.job(job).spec, name) for name in after} == after
    cluster.finish(job)
    assert cluster.running() == [dependant]
    cluster.finish(dependant)
    cluster.advance(1)
    assert not cluster.parts["scheduler"].core.queues.by_id


def test_a_higher_priority_moves_a_job_ahead(cluster):
    running, _, last = (cluster.submit(cpus=2) for _ in range(3))
    cluster.update(last, priority=5)
    cluster.finish(running)
    assert cluster.running() == [last]


def test_a_held_job_stays_held_and_its_changes_outlast_a_restart(cluster):
    job = cluster.submit(hold=True)
    cluster.update(job, cpus=2, time_limit=10, name="better")
    cluster.restart("scheduler")
    assert (cluster.job(job).state, cluster.job(job).name) == ("held", "better")

    cluster.change("release", job)
    assert allocation_of(cluster, job).cpus == 2
    cluster.advance(11)
    assert cluster.why(job).message == "reached its time limit of 10s on n1"
    (event,) = cluster.published(events.JobUpdated)
    assert (event.user, event.changes.values) == ("user", {"cpus": 2, "time_limit": 10, "name": "better"})


def test_a_partly_running_array_is_told_what_changed_and_each_job_keeps_the_spec_that_it_ran_with(cluster):
    array = cluster.submit(array="1-6", time_limit=100)
    cluster.advance(5)
    cluster.finish(f"{array}.1")

    updated = cluster.update(array, cpus=2, time_limit=200)

    assert updated.jobs == 5
    assert results(updated) == {"changed": "1.[4-6]", "running-changed": "1.[2-3]", "ended": "1.1"}
    assert updated.groups[1].message.startswith("changed --time; did not change --cpus")
    assert cluster.job(array).spec.cpus == 2
    cluster.restart("scheduler")
    for index in range(2, 7):
        assert allocation_of(cluster, f"{array}.{index}").cpus == (1 if index < 4 else 2)
        cluster.finish(f"{array}.{index}")
    specs = [cluster.job(f"{array}.{index}").spec for index in range(1, 7)]
    assert [(one.cpus, one.time_limit) for one in specs] == [(1, 100), (1, 200), (1, 200), *3 * [(2, 200)]]


def test_one_job_of_an_array_is_updated_alone_and_a_later_update_of_all_keeps_that(cluster):
    array = cluster.submit(array="1-3", hold=True)
    cluster.update(f"{array}.2", retries=1, memory_bytes=256 * MIB)
    cluster.update(array, cpus=0.5)
    cluster.change("release", array)

    sizes = [allocation_of(cluster, f"{array}.{index}") for index in (1, 2, 3)]
    assert [(one.cpus, one.memory_bytes // MIB) for one in sizes] == [(0.5, 128), (0.5, 256), (0.5, 128)]
    for index in (1, 2):
        cluster.finish(f"{array}.{index}", 1)
    assert [cluster.job(f"{array}.{index}").state for index in (1, 2)] == ["failed", "running"]
    with pytest.raises(Refused, match="share their --name"):
        cluster.update(f"{array}.2", name="mine")


def test_a_running_job_refuses_what_cannot_change_and_then_changes_nothing(cluster):
    job = cluster.submit(time_limit=10)
    before = records(cluster)
    with pytest.raises(Refused, match="is running or being started, so --cpus, --priority cannot change; only --time"):
        cluster.update(job, cpus=2, priority=1, time_limit=20)
    assert records(cluster) == before

    cluster.update(job, name="renamed")
    cluster.finish(job)
    assert cluster.job(job).name == "renamed"
    with pytest.raises(Refused, match="has already ended"):
        cluster.update(job, time_limit=20)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"priority": 6}, Refused, "allows priorities up to 5"),
        ({"cpus": 3}, Refused, "has a quota of 2 CPUs"),
        ({"tolerate": ("spot",)}, Refused, "may not tolerate spot"),
        ({"gpu_model": "A100"}, BadInput, "a GPU model needs a number of GPUs"),
        ({"disk_bytes": MIB}, BadInput, "sandbox"),
        ({}, BadInput, "nothing to change"),
    ],
)
def test_an_update_is_checked_like_a_submission(cluster, changes, error, message):
    cluster.set_namespace("default", max_priority=5, max_cpus=2, tolerations=())
    array = cluster.submit(array="1-4")
    before = records(cluster)
    with pytest.raises(error, match=message):
        cluster.update(array, **changes)
    assert records(cluster) == before


def test_an_updated_job_waits_for_its_quota_and_a_warning_is_passed_on(cluster):
    cluster.set_namespace("default", max_memory_bytes=2048 * MIB, max_cpus=1.5)
    cluster.submit()
    job = cluster.submit(cpus=0.5, hold=True)
    cluster.update(job, cpus=1)
    cluster.change("release", job)
    assert cluster.why(job).code == "quota"
    assert "will wait for a larger node" in cluster.update(job, memory_bytes=2048 * MIB).warnings[0]


def test_memory_that_was_raised_after_an_overuse_stays_until_an_update_names_memory(cluster):
    array = cluster.submit(array="1-2", on_memory_overuse="hold")
    for index in (1, 2):
        machine, launcher = cluster.launcher_of(f"{array}.{index}")
        machine.exit(launcher, "memory-limit", 137, 130 * MIB)
    cluster.settle()

    cluster.update(array, time_limit=50)
    cluster.update(f"{array}.2", memory_bytes=200 * MIB)
    cluster.change("release", array)

    assert [allocation_of(cluster, f"{array}.{index}").memory_bytes // MIB for index in (1, 2)] == [256, 200]
    machine, launcher = cluster.launcher_of(f"{array}.2")
    machine.exit(launcher, "memory-limit", 137, 210 * MIB)
    cluster.settle()
    cluster.change("release", f"{array}.2")
    assert (allocation_of(cluster, f"{array}.2").memory_bytes // MIB, allocation_of(cluster, "1.2").duration) == (
        400,
        50,
    )


@pytest.mark.parametrize(("retries", "attempts"), [(0, 2), (1, 2), (2, 3)])
def test_retries_that_were_used_still_count(cluster, retries, attempts):
    job = cluster.submit(retries=5, cpus=2)
    other = cluster.submit(priority=1, cpus=2)
    cluster.finish(job, 1)

    assert bool(cluster.update(job, retries=retries).warnings) == (retries < 2)
    cluster.finish(other)
    while cluster.running():
        cluster.finish(job, 1)
    assert (cluster.job(job).state, cluster.job(job).attempt_count) == ("failed", attempts)


def test_the_begin_time_can_be_moved_both_ways(cluster):
    running = cluster.submit(cpus=2)
    job = cluster.submit()
    cluster.update(job, begin=cluster.now + 100)
    cluster.finish(running)
    cluster.advance(50)
    assert cluster.why(job).code == "begin-time"
    cluster.update(job, begin=cluster.now + 10)
    cluster.advance(11)
    assert cluster.running() == [job]


def test_the_time_to_start_by_can_be_set_and_removed(cluster):
    kept, given_up = cluster.submit(cpus=8, start_by=cluster.now + 10), cluster.submit(cpus=8)
    with pytest.raises(Refused, match="has passed"):
        cluster.update(given_up, start_by=cluster.now)
    cluster.update(kept, start_by=None)
    cluster.update(given_up, start_by=cluster.now + 10)
    cluster.advance(11)
    assert (cluster.job(kept).state, cluster.why(given_up).code) == ("pending", "start-by-passed")


def test_a_queued_singleton_waits_for_the_jobs_of_its_new_name(cluster):
    cluster.submit(name="backup")
    job = cluster.submit(name="other", singleton=True, cpus=2)
    cluster.update(job, name="backup", cpus=1)
    assert cluster.why(job).code == "singleton"


def test_a_job_can_be_made_exclusive(cluster):
    running, job = cluster.submit(), cluster.submit(hold=True)
    cluster.update(job, exclusive=True)
    cluster.change("release", job)
    assert cluster.running() == [running]
    cluster.finish(running)
    cluster.advance(1)
    assert allocation_of(cluster, job).cpus == 2


def test_a_gang_is_updated_as_a_whole(cluster):
    gang = cluster.submit(gang=2, cpus=2)
    assert cluster.update(f"{gang}.1", cpus=1).jobs == 2
    assert sorted(cluster.running()) == [f"{gang}.0", f"{gang}.1"]


def test_prefetched_jobs_are_recalled_and_each_shows_the_spec_that_it_ran_with(cluster):
    array = cluster.submit(0.001, array="1-600")
    cluster.advance(0.05)

    updated = cluster.update(array, memory_bytes=64 * MIB)
    cluster.advance(5)

    assert {"changed", "recalled", "running-unchanged", "ended"} == results(updated).keys()
    assert cluster.job(array).state == "succeeded"
    ran_with = {one.job: one.allocation.memory_bytes for one in cluster.executions}
    assert sum(size == 64 * MIB for size in ran_with.values()) == updated.jobs
    views = cluster.views
    assert ran_with == {job: views.job(job).spec.memory_bytes for job in ran_with}


def test_a_prefetched_job_that_starts_before_its_recall_keeps_its_spec(cluster):
    array = cluster.submit(0.001, array="1-600", cpus=2)
    cluster.advance(0.05)
    machine, launcher = cluster.launcher_of(cluster.running()[0])
    following = launcher.queue[0][0].job
    cluster.eager = False

    assert results(cluster.update(following, cpus=1)) == {"recalled": following}
    machine.exit(launcher, "exited", 0)
    cluster.advance(5)

    assert (cluster.job(array).state, cluster.job(following).spec.cpus) == ("succeeded", 2)


def test_an_update_of_a_million_jobs_makes_one_event_and_a_small_record(cluster):
    array = cluster.submit(array="1-1000000")
    cluster.advance(5)
    cluster.finish(f"{array}.1")
    assert cluster.update(array, memory_bytes=64 * MIB).jobs == 999_997
    assert [event.indexes for event in cluster.published(events.JobUpdated)] == ["4-1000000"]
    assert len(records(cluster)["submissions"][array]) < 3000


def test_a_repeated_request_gets_the_same_reply_and_does_not_undo_a_later_update(cluster):
    job = cluster.submit(hold=True)
    request = UpdateJobs(job=job, changes=SpecChanges(priority=1), user="user", key="once")
    first = cluster.ask(request)
    cluster.update(job, priority=2)
    cluster.restart("scheduler")
    assert (cluster.ask(request), cluster.job(job).spec.priority) == (first, 2)


def test_ten_jobs_that_hit_their_limit_are_rescued_with_more_time(cluster):
    array = cluster.submit(5, array="1-12", time_limit=10)
    cluster.behaviours |= {f"{array}.{index}": type(cluster.behaviours[array])(20) for index in range(3, 13)}
    cluster.advance(100)
    assert cluster.job(array).counts["failed"] == 10

    assert rescue(cluster, array, time_limit=30) == 10
    cluster.restart("scheduler")
    cluster.advance(200)

    assert cluster.job(array).state == "succeeded"
    assert [cluster.job(f"{array}.{index}").spec.time_limit for index in (2, 3, 12)] == [10, 30, 30]


def test_a_rescue_keeps_earlier_updates_and_is_checked_again(cluster):
    cluster.set_namespace("default", max_cpus=2)
    array = cluster.submit(array="1-3", hold=True)
    cluster.update(f"{array}.1", memory_bytes=200 * MIB)
    cluster.update(f"{array}.2", memory_bytes=300 * MIB)
    cluster.change("release", f"{array}.1")
    cluster.change("cancel", array)
    before = records(cluster)
    with pytest.raises(Refused, match="quota"):
        rescue(cluster, array, cpus=3)
    assert records(cluster) == before

    assert rescue(cluster, array, cpus=0.5) == 3

    sizes = [allocation_of(cluster, f"{array}.{index}") for index in (1, 2, 3)]
    assert [(one.cpus, one.memory_bytes // MIB) for one in sizes] == [(0.5, 200), (0.5, 300), (0.5, 128)]


@pytest.mark.parametrize("seed", range(8))
def test_after_random_updates_every_job_ends_and_shows_the_resources_of_its_last_attempt(cluster, seed):
    chance = random.Random(seed)
    kinds = ({"array": "1-6"}, {"array": "1-6%2"}, {"gang": 2}, {})
    ids = [cluster.submit(chance.choice([0.01, 3]), chance.choice([0, 1]), retries=1, **kind) for kind in kinds]
    options = {"cpus": [0.5, 1], "time_limit": [2, 10, None], "retries": [0, 2], "priority": [0, 1], "name": ["a"]}
    for _ in range(60):
        job = chance.choice([*ids, f"{chance.choice(ids[:2])}.{chance.randint(1, 6)}"])
        changes = {name: chance.choice(options[name]) for name in chance.sample(sorted(options), chance.randint(1, 2))}
        action = chance.choice([*4 * ["update"], "hold", "release", "cancel", "rescue", "restart"])
        with suppress(Refused):
            if action == "update":
                cluster.update(job, by_operator=True, **changes)
            elif action == "rescue":
                rescue(cluster, job, **changes)
            elif action == "restart":
                cluster.restart(chance.choice(["scheduler", "worker:n1"]))
            else:
                cluster.change(action, job)
        cluster.advance(chance.choice([0, 0.01, 1]))
    for job in ids:
        with suppress(Refused):
            cluster.change("release", job)
    cluster.advance(500)

    assert not cluster.parts["scheduler"].core.queues.by_id
    for job, cpus in {one.job: one.allocation.cpus for one in cluster.executions}.items():
        assert cluster.job(job).state == "cancelled" or cluster.job(job).spec.cpus == cpus


def test_an_update_with_reviewed_options_replays_from_a_redacted_export(tmp_path):
    cluster = RecordedCluster()
    job = cluster.submit(name="secret", require=("zone=b",))
    changes = SpecChanges(time_limit=60)
    reviewed = SpecChanges.all_of(changes.applied_to(cluster.job(job).spec))
    cluster.ask(UpdateJobs(job=job, changes=changes, user="user", reviewed_options=reviewed))
    with pytest.raises(Refused, match="would get other options"):
        cluster.ask(UpdateJobs(job=job, changes=SpecChanges(cpus=2), user="user", reviewed_options=reviewed))
    cluster.settle()

    assert replayed(write_export(tmp_path / "export", redact(cluster.stream))).job(job).spec.time_limit == 60
