"""A batch script on several nodes: it gets distinct nodes together, and users see one job."""

import pytest

from refab_common.contracts import events
from refab_common.contracts.requests.job_filters import ChangeMatchingJobs, JobFilter
from refab_common.contracts.requests.scheduler import ListJobs
from refab_common.units import GIB
from refab_simulator.machine import Behaviour
from support.fixtures import fpga


@pytest.fixture
def cluster(cluster):
    for name in ("n1", "n2", "n3"):
        cluster.add_node(name, cpus=4, memory="8G", gpus=2)
    return cluster


def submit(cluster, nodes, count=None, **spec):
    return cluster.submit(gang=nodes, tasks={"count": count or nodes, "nodes": nodes, "most_nodes": nodes}, **spec)


def variables(cluster):
    return [sent.batches[0].program.variables for sent in cluster.published(events.JobsAssigned)]


def test_the_nodes_are_distinct_although_one_would_have_room_for_all(cluster):
    job = submit(cluster, 3, count=5, cpus=2, stdout="out")
    assert cluster.job(job).attempts[-1].nodes == ("n1", "n2", "n3")
    assert {(one["SLURM_NNODES"], one["SLURM_TASKS_PER_NODE"]) for one in variables(cluster)} == {("3", "2(x2),1")}
    assert [bool(sent.batches[0].program.streams) for sent in cluster.published(events.JobsAssigned)] == [1, 0, 0]


def test_why_names_all_of_its_nodes(cluster):
    job = submit(cluster, 2)
    assert cluster.why(job).message == "it is running on n1, n2"
    for member in list(cluster.running()):
        cluster.finish(member)
    assert cluster.why(job).message == "it succeeded on n1, n2"


def test_it_waits_until_all_of_its_nodes_have_room_and_says_so(cluster):
    filling = cluster.submit(cpus=4)
    job, too_many = submit(cluster, 3), submit(cluster, 4)
    assert cluster.running() == [filling]
    assert "room on 2 of the 3 nodes that it needs" in cluster.why(job).message
    assert "needs 4 nodes, but has only 3" in cluster.why(too_many).message
    cluster.finish(filling)
    assert cluster.job(job).state == "running"


def test_a_node_is_reserved_for_each_member(cluster):
    for _ in range(3):
        cluster.submit(cpus=3, time_limit=100, runtime=99, spread=True)
    job = submit(cluster, 2, cpus=2, priority=1, runtime=1)
    cluster.advance(120)
    assert (cluster.job(job).state, len(set(cluster.job(job).attempts[0].nodes))) == ("succeeded", 2)


def test_preemption_makes_room_on_as_many_nodes_as_it_needs(cluster):
    cluster.submit(cpus=1, array="1-12")
    job = submit(cluster, 3, priority=100)
    cluster.advance(60)
    assert cluster.job(job).attempts[-1].nodes == ("n1", "n2", "n3")
    assert len(cluster.published(events.JobEvictionRequested)) == 3


def test_a_function_is_loaded_on_as_many_nodes_as_it_needs(cluster):
    cluster.add_image("c", {"C": 2})
    for name in ("f1", "f2"):
        cluster.add_node(name, cpus=4, devices=[fpga(regions=2)])
    job = submit(cluster, 2, functions={"C": 1})
    cluster.advance(60)
    assert sorted(cluster.job(job).attempts[-1].nodes) == ["f1", "f2"]


def test_it_is_one_job_in_every_list_and_count_before_and_after_it_ends(cluster):
    def seen():
        views = cluster.views
        listed = [(one.id, one.state, one.counts) for one in views.page(ListJobs()).jobs]
        counted = [{state: n for state, n in one.jobs.items() if n} for one in (views.totals(), views.progress([job]))]
        return listed, counted

    job = submit(cluster, 2, hold=True)
    for state, action in (("held", "release"), ("running", "cancel"), ("cancelled", None)):
        cluster.restart("scheduler")
        assert seen() == ([(job, state, None)], [{state: 1}] * 2)
        assert not action or cluster.change(action, job) == 1
        cluster.advance(1)
    assert cluster.running() == []


def test_a_filter_counts_it_as_one_job(cluster):
    submit(cluster, 3)
    assert cluster.ask(ChangeMatchingJobs(filter=JobFilter(state="running"), action="requeue", user="ann")).jobs == 1


def test_it_runs_until_its_last_node_has_finished_and_has_the_scripts_exit_status(cluster):
    job = submit(cluster, 2)
    cluster.finish(job, 0)
    assert cluster.job(job).state == "running"
    cluster.finish(f"{job}.1", 0)
    assert (cluster.job(job).state, cluster.job(job).exit_code) == ("succeeded", 0)
    failing = submit(cluster, 2)
    cluster.finish(failing, 7)
    assert (cluster.job(failing).state, cluster.job(failing).exit_code) == ("failed", 7)


def test_a_failure_on_another_node_fails_the_job_even_if_the_script_has_succeeded(cluster):
    job = submit(cluster, 2)
    other = cluster.node_of(f"{job}.1")
    cluster.finish(job, 0)
    cluster.finish(f"{job}.1", 1)
    failed = cluster.job(job)
    assert (failed.state, failed.exit_code, failed.reason.message) == ("failed", 1, f"exited with 1 on {other}")


@pytest.mark.parametrize(
    ("count", "asked", "nodes", "on_each"),
    [
        (4, {"cpus": 4}, None, (4, GIB, 0)),
        (5, {"cpus": 5}, 2, (3, GIB, 0)),
        (12, {"cpus": 12, "memory_bytes": 12 * GIB, "tasks": {"memory_per": "cpu"}}, 3, (4, 4 * GIB, 0)),
        (4, {"cpus": 4, "gpus": 4, "tasks": {"gpus_are_per_node": False}}, 2, (2, GIB, 2)),
        (8, {"cpus": 8, "gpus": 2}, 2, (4, GIB, 2)),
        (13, {"cpus": 13}, None, (13, GIB, 0)),
        (8, {"cpus": 8, "array": "1-2"}, None, (8, GIB, 0)),
        (8, {"cpus": 8, "sandbox": True}, None, (8, GIB, 0)),
    ],
)
def test_tasks_that_fit_on_no_single_node_get_the_fewest_nodes_that_hold_them(cluster, count, asked, nodes, on_each):
    tasks = {"count": count, "most_nodes": count} | asked.get("tasks", {})
    spec = cluster.job(cluster.submit(**{"memory_bytes": GIB} | asked | {"tasks": tasks})).spec
    assert (spec.gang, (spec.cpus, spec.memory_bytes, spec.gpus)) == (nodes, on_each)


def test_the_variables_follow_a_change_of_the_jobs_resources(cluster):
    job = cluster.submit(cpus=4, hold=True, tasks={"count": 2, "cpus_per_task": 2})
    cluster.update(job, cpus=2)
    cluster.change("release", job)
    (given,) = variables(cluster)
    assert [given[f"SLURM_{name}"] for name in ("CPUS_PER_TASK", "CPUS_ON_NODE", "NTASKS")] == ["1", "2", "2"]


def test_a_worker_that_lacks_srun_gets_only_the_scripts_that_do_not_need_it(cluster):
    cluster.add_node("old", cpus=64, features=())
    plain, with_srun = (cluster.submit(cpus=8, tasks={"uses_srun": uses}) for uses in (False, True))
    assert (cluster.job(plain).state, cluster.job(with_srun).state) == ("running", "pending")


def test_a_submission_counts_as_one_job(cluster):
    spec = cluster.job(submit(cluster, 2)).spec
    assert cluster.submit_spec(spec, Behaviour()).jobs == 1


def test_it_is_updated_as_one_job_and_every_node_gets_its_new_time_limit(cluster):
    job = submit(cluster, 2, runtime=30, time_limit=10)
    updated = cluster.update(job, time_limit=40)
    assert (updated.jobs, updated.groups[0].ids) == (1, job)
    cluster.advance(31)
    assert cluster.job(job).state == "succeeded"


def test_the_variables_of_an_arrays_job_follow_its_update(cluster):
    array = cluster.submit(array="1-2", hold=True, tasks={"count": 1, "nodes": 1, "most_nodes": 1, "cpus_per_task": 1})
    cluster.update(f"{array}.2", cpus=3)
    cluster.change("release", array)
    assert sorted(one["SLURM_CPUS_PER_TASK"] for one in variables(cluster)) == ["1", "3"]


def test_a_signal_to_it_counts_one_job(cluster):
    command = ChangeMatchingJobs(action="signal", signal="USR1", filter=JobFilter(job=submit(cluster, 3)), user="user")
    assert cluster.ask(command).jobs == 1
