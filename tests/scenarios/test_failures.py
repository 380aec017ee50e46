"""Lost launchers, silent nodes, restarts and races, on the in-memory cluster."""

import pytest

from refab_common.contracts import events
from refab_common.contracts.requests.runtime import BadEvent, ResolveSetAside
from refab_common.contracts.resources import Image, RegionId
from refab_common.core import StepRaised
from refab_inventory.domain.core import WorkerHeard, WorkerSilent
from refab_worker.domain.notices import LauncherReported, Leave
from support.fixtures import fpga

FOREVER = float("inf")


def cut_off(cluster, node):
    cluster.parts[f"worker:{node}"].paused = True
    cluster.tell("inventory", WorkerSilent(node=node))
    cluster.settle()


def reconnect(cluster, node):
    cluster.parts[f"worker:{node}"].paused = False
    cluster.tell("inventory", WorkerHeard(node=node))
    cluster.settle()


def lose_launcher(cluster, job):
    machine, launcher = cluster.launcher_of(job)
    machine.stop_runner(launcher, "lost")
    cluster.settle()


def test_a_lost_launcher_costs_no_retry_until_it_keeps_happening(cluster):
    cluster.add_node("n1")
    job = cluster.submit()
    for _ in range(5):
        assert cluster.job(job).state == "running"
        lose_launcher(cluster, job)
    assert cluster.job(job).state == "held"
    assert "that has happened 5 times" in cluster.why(job).message


def test_a_node_that_returns_in_time_keeps_its_jobs(cluster):
    cluster.add_node("n1")
    job = cluster.submit()
    cut_off(cluster, "n1")
    cluster.advance(59)
    assert (cluster.job(job).state, cluster.why(job).code) == ("running", "node-unreachable")
    reconnect(cluster, "n1")
    cluster.advance(FOREVER)
    assert (len(cluster.executions), cluster.job(job).reason) == (1, None)


def test_a_silent_nodes_jobs_run_elsewhere_and_are_killed_before_it_offers_anything(cluster):
    cluster.add_node("n1", cpus=2)
    job, precious = cluster.submit(), cluster.submit(rerun=False)
    cut_off(cluster, "n1")
    cluster.add_node("n2", cpus=1)
    cluster.advance(60)
    assert [(a.node, a.outcome) for a in cluster.job(job).attempts] == [("n1", "lost"), ("n2", None)]
    assert cluster.job(precious).state == "held"

    cluster.finish(job, exit_code=7)  # On n1: the superseded attempt.
    waiting = cluster.submit(cpus=2)
    reconnect(cluster, "n1")
    assert (cluster.job(job).state, cluster.running()) == ("running", [job, waiting])


def test_time_that_the_scheduler_was_away_does_not_count_against_a_node(cluster):
    cluster.add_node("n1")
    job = cluster.submit()
    cut_off(cluster, "n1")
    cluster.parts["scheduler"].paused = True
    cluster.advance(3600)
    cluster.parts["scheduler"].paused = False
    cluster.restart("scheduler")
    cluster.advance(59)
    assert cluster.job(job).state == "running"


def test_a_leaving_worker_stays_until_its_results_are_committed(cluster):
    cluster.add_node("n1", cpus=1)
    job = cluster.submit()
    cluster.parts["scheduler"].paused = True
    cluster.tell("worker:n1", Leave())
    cluster.settle()
    assert (cluster.running(), cluster.machines["n1"].quit) == ([], False)

    cluster.parts["scheduler"].paused = False
    cluster.settle()
    assert (cluster.machines["n1"].quit, cluster.why(job).code) == (True, "node-not-ready")
    cluster.restart("worker:n1")
    cluster.settle()
    assert [attempt.outcome for attempt in cluster.job(job).attempts] == ["interrupted", None]


def test_a_worker_with_a_fresh_database_starts_with_no_allocations(cluster):
    cluster.add_node("n1", cpus=1)
    job = cluster.submit()
    cluster.add_node("n1", cpus=1)
    assert [attempt.outcome for attempt in cluster.job(job).attempts] == ["lost", None]
    assert cluster.published(events.WorkerDismissed)[0].replaced


def test_after_a_reboot_no_queued_job_is_assumed_not_to_have_run(cluster):
    cluster.add_node("n1", cpus=1)
    cluster.parts["worker:n1"].perform = lambda effect: None
    job = cluster.submit(rerun=False)
    (shift,) = cluster.parts["worker:n1"].core.allocations
    cluster.tell("worker:n1", LauncherReported(shift=shift, ended=True, complete=False))
    cluster.settle()
    assert (cluster.job(job).state, cluster.job(job).attempts[0].outcome) == ("held", "lost")


def test_a_job_runs_once_if_the_worker_dies_between_its_commit_and_the_launch(cluster):
    cluster.add_node("n1")
    worker = cluster.parts["worker:n1"]
    perform, worker.perform = worker.perform, lambda effect: None
    job = cluster.submit(runtime=1, rerun=False)
    worker.perform = perform
    cluster.restart("worker:n1")
    cluster.advance(FOREVER)
    assert (cluster.job(job).state, len(cluster.job(job).attempts), len(cluster.executions)) == ("succeeded", 1, 1)


def test_a_claim_is_granted_whole_or_not_at_all(cluster):
    cluster.add_node("n1", cpus=2)
    cluster.submit()
    (granted,) = cluster.published(events.AllocationGranted)[0].allocations
    claim = tuple(granted.model_copy(update={"id": name}) for name in ("fits", "does-not"))
    cluster.tell("inventory", events.AllocationRequested(allocations=claim))
    cluster.settle()

    assert cluster.published(events.AllocationRefused)[0].allocations == ("fits", "does-not")
    assert cluster.parts["inventory"].core.node_infos["n1"].free_millicpus == 1000


def test_a_refused_claim_is_placed_again(cluster):
    cluster.add_node("n1")
    cluster.add_node("n2")
    cluster.parts["scheduler"].paused = True
    cut_off(cluster, "n1")
    job = cluster.submit()
    cluster.parts["scheduler"].paused = False
    cluster.settle()
    assert (len(cluster.published(events.AllocationRefused)), cluster.job(job).attempts[0].node) == (1, "n2")


@pytest.mark.parametrize(
    ("generation", "device_type", "refusal"),
    [(0, "emu", "a job holds the region"), (5, "emu", "the region has changed"), (0, "u50", "fits u50, not emu")],
)
def test_the_worker_is_the_last_guard_of_a_load(cluster, generation, device_type, refusal):
    cluster.add_image("a", {"A": 1})
    cluster.add_node("n1", devices=[fpga(loaded="a")])
    cluster.submit(functions={"A": 1})
    request = events.ReprogramRequested(
        node="n1",
        worker=cluster.executions[0].allocation.worker,
        region=RegionId(node="n1", device="fpga0", index=0),
        generation=generation,
        image=Image(name="b", type=device_type, functions={"B": 1}),
    )
    cluster.tell("worker:n1", request)
    cluster.settle()
    assert refusal in cluster.published(events.RegionReadBack)[0].error
    assert cluster.loads == []


def test_a_grant_for_an_image_that_has_gone_is_refused_by_the_worker(cluster):
    cluster.add_image("a", {"A": 1})
    cluster.add_node("n1", devices=[fpga(loaded="a")])
    cluster.parts["worker:n1"].paused = True
    job = cluster.submit(functions={"A": 1})
    cluster.machines["n1"].content["fpga0", 0] = None
    cluster.parts["worker:n1"].paused = False
    cluster.restart("worker:n1")
    cluster.advance(FOREVER)
    assert cluster.published(events.JobsReturned)[0].unusable
    assert (cluster.running(), len(cluster.loads), len(cluster.job(job).attempts)) == ([job], 1, 1)


@pytest.mark.parametrize("part", ["scheduler", "inventory", "accelerator", "worker:n1"])
def test_a_restart_in_the_middle_of_a_load_leaves_no_region_locked(cluster, part):
    cluster.add_image("a", {"A": 1})
    cluster.add_node("n1", devices=[fpga(load_time=2)])
    job = cluster.submit(functions={"A": 1})
    cluster.advance(1)
    cluster.restart(part)
    cluster.advance(FOREVER)
    assert (cluster.running(), cluster.devices()[0].regions[0].state) == ([job], "ready")


def test_a_report_that_was_set_aside_holds_its_job(cluster):
    cluster.add_node("n1")
    job = cluster.submit()
    exited = events.JobExited(job=job, attempt=1, ticket=1, node="n1", at=1, outcome="exited", exit_code=0)
    bad = BadEvent(id="w/9", type=exited.type, data=exited.model_dump_json(), error="KeyError()", at=1)
    cluster.tell("scheduler", StepRaised(event=bad))
    cluster.settle()
    assert cluster.why(job).message == "the scheduler could not apply job-exited w/9 (KeyError())"

    cluster.ask(ResolveSetAside(input="w/9", action="discard"), "scheduler")
    assert (cluster.job(job).state, cluster.parts["scheduler"].core.set_aside) == ("held", {})


def test_a_stop_keeps_its_own_grace_through_a_restart_of_the_worker(cluster):
    cluster.add_node("n1")
    cluster.submit()
    (given,), performed = cluster.published(events.JobsAssigned), []
    cluster.parts["worker:n1"].perform = performed.append
    to = {"node": "n1", "worker": given.worker, "allocation": given.allocation.id}
    cluster.tell("worker:n1", events.JobsRecallRequested(**to, runs=given.batches[0].runs, stop=True, grace=42))
    cluster.settle()
    cluster.restart("worker:n1")
    assert [effect.grace for effect in performed if getattr(effect, "stop", False)] == [42, 42]
