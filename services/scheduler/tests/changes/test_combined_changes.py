"""Updates, requeues and holds in combination with start conditions, gangs, reservations and restarts."""

import pytest

from refab_common.contracts.requests.job_filters import ChangeMatchingJobs, JobFilter
from refab_common.errors import Refused

KINDS_OF_JOB = [{}, {"gang": 2}, {"rerun": False}, {"sandbox": True}, {"singleton": True}, {"signal": "USR1"}]


@pytest.fixture
def cluster(cluster):
    cluster.add_node("n1", cpus=4, traits=["submit-side"])
    cluster.add_node("n2", cpus=4)
    return cluster


def ask(cluster, action, job, **options):
    """Does not settle the cluster, so the next command can come before the workers have acted on this one."""
    return cluster.ask(ChangeMatchingJobs(filter=JobFilter(job=job), action=action, user="ann", **options)).jobs


def restart_everything(cluster):
    for part in list(cluster.parts):
        cluster.restart(part)
    cluster.settle()


def cpus_of_running_jobs(cluster):
    return {cluster.launcher_of(job)[1].allocation.cpus for job in cluster.running()}


@pytest.mark.parametrize("spec", KINDS_OF_JOB, ids=str)
@pytest.mark.parametrize("has_stopped", [False, True])
def test_a_running_job_gets_more_cpus_in_the_way_that_the_refusal_advises(cluster, spec, has_stopped):
    job = cluster.submit(**spec)
    dependant = cluster.submit(after=[f"ok:{job}"])
    with pytest.raises(Refused, match=f"stop it with `refab hold --stop {job}`, update it and release it"):
        cluster.update(job, cpus=2)
    cluster.eager = has_stopped
    ask(cluster, "hold", job, stop=True)
    if has_stopped:
        restart_everything(cluster)
    cluster.update(job, cpus=2)
    cluster.change("release", job)
    restart_everything(cluster)
    assert cpus_of_running_jobs(cluster) == {2}
    cluster.eager = True
    for member in cluster.running():
        cluster.finish(member)
    assert (cluster.job(job).state, cluster.running()) == ("succeeded", [dependant])


def test_a_gang_is_updated_when_only_some_of_its_members_have_stopped(cluster):
    gang = cluster.submit(gang=2, cpus=3)
    cluster.parts["worker:n2"].paused = True
    ask(cluster, "requeue", gang)
    cluster.settle()
    assert len(cluster.running()) == 1
    cluster.update(gang, cpus=4, begin=cluster.now + 5)
    cluster.parts["worker:n2"].paused = False
    cluster.advance(4)
    assert cluster.running() == []
    cluster.advance(1)
    assert (len(cluster.running()), cpus_of_running_jobs(cluster)) == (2, {4})


def test_a_job_that_waits_for_its_index_keeps_waiting_after_an_update_and_a_requeue_of_its_parent(cluster):
    parent = cluster.submit(array="1-2")
    child = cluster.submit(array="1-2", after=[f"each:{parent}"], begin=cluster.now + 100)
    cluster.update(f"{child}.2", cpus=2)
    cluster.update(child, begin=None)
    ask(cluster, "requeue", parent)
    restart_everything(cluster)
    assert sorted(cluster.running()) == [f"{parent}.1", f"{parent}.2"]
    ask(cluster, "hold", f"{parent}.1", stop=True)
    cluster.finish(f"{parent}.2")
    assert (cluster.running(), cpus_of_running_jobs(cluster)) == ([f"{child}.2"], {2})
    assert cluster.why(f"{child}.1").code == "dependency"


def test_a_singleton_does_not_start_while_the_job_before_it_is_requeued_or_stopped(cluster):
    first, second = (cluster.submit(name="train", singleton=True) for _ in range(2))
    cluster.update(second, priority=5)
    ask(cluster, "requeue", first)
    restart_everything(cluster)
    assert cluster.running() == [first]
    ask(cluster, "hold", first, stop=True)
    restart_everything(cluster)
    assert (cluster.running(), cluster.why(second).code) == ([], "singleton")


def test_a_requeue_is_no_reason_to_give_up_on_a_job_that_started_in_time(cluster):
    job = cluster.submit(gang=2, start_by=cluster.now + 10)
    ask(cluster, "hold", job, stop=True)
    cluster.advance(20)
    restart_everything(cluster)
    cluster.change("release", job)
    assert len(cluster.running()) == 2


def test_a_cancelled_job_keeps_the_name_of_its_canceller_when_someone_else_changes_its_array(cluster):
    array = cluster.submit(array="1-3", begin=cluster.now + 100)
    ask(cluster, "cancel", f"{array}.1")
    cluster.change("hold", f"{array}.2")
    cluster.change("cancel", f"{array}.3")
    restart_everything(cluster)
    messages = [cluster.job(f"{array}.{index}").reason.message for index in (1, 2, 3)]
    assert messages == ["cancelled by ann", "held by user", "cancelled by user"]


def test_a_cancelled_job_keeps_its_reason_when_a_failed_dependency_cancels_the_rest_of_its_array(cluster):
    parent = cluster.submit()
    array = cluster.submit(array="1-2", after=[f"ok:{parent}"])
    ask(cluster, "cancel", f"{array}.1")
    cluster.finish(parent, exit_code=1)
    assert [cluster.job(f"{array}.{index}").reason.code for index in (1, 2)] == ["cancelled", "dependency-failed"]


def test_a_job_is_moved_into_a_reservation_and_out_of_it(cluster):
    cluster.add_reservation("class", cluster.now + 100, 1000, nodes=["n2"])
    moved_in = cluster.submit(begin=cluster.now + 50, time_limit=500)
    moved_out = cluster.submit(reservation="class")
    cluster.update(moved_in, reservation="class")
    cluster.update(moved_out, reservation=None)
    restart_everything(cluster)
    cluster.advance(99)
    assert (cluster.running(), cluster.node_of(moved_out)) == ([moved_out], "n1")
    cluster.advance(2)
    assert cluster.node_of(moved_in) == "n2"
    with pytest.raises(Refused):
        cluster.update(cluster.submit(hold=True), reservation="unknown")
