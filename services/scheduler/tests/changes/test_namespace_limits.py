"""A namespace's limits on time, overuse policies, processes and queued jobs hold for every kind of request."""

import pytest

from refab import Workflow
from refab_common.contracts import events
from refab_common.contracts.image_builds import ImageBuildJobChanged
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.jobs.changes import SpecChanges
from refab_common.contracts.jobs.worker_features import WORKER_FEATURES
from refab_common.contracts.policy import Namespace
from refab_common.contracts.requests.job_filters import ChangeMatchingJobs, JobFilter
from refab_common.contracts.requests.scheduler import ChangeNamespace, FindRescuable, ReserveId, SubmitBatch, SubmitJob
from refab_common.contracts.workflows import NodeJobRequested
from refab_common.errors import BadInput, Refused
from refab_replay.redaction import redact
from refab_replay.testing import replayed
from refab_scheduler.domain.jobs.workflows import RESERVED_SECONDS
from refab_simulator.machine import Behaviour
from support.fixtures import fpga
from support.in_memory.recording import RecordedCluster, write_export
from support.in_memory.workflows import WorkflowHarness

TOO_LONG = "the namespace default allows time limits of up to 1h, and the job has"


@pytest.fixture
def lab(cluster):
    cluster.add_node("n1", cpus=4)
    return cluster


def spec(**fields):
    return JobSpec(command=("job",), folder="/", **fields)


def rescue(cluster, job, **changes):
    command = cluster.views.rescuable(FindRescuable(job=job))
    rescued = cluster.ask(command.model_copy(update={"changes": SpecChanges(**changes) or None, "user": "user"}))
    cluster.settle()
    return rescued.jobs


def requeue(cluster, job):
    changed = cluster.ask(ChangeMatchingJobs(action="requeue", filter=JobFilter(job=job), user="user"))
    cluster.settle()
    return changed.jobs


def queued(cluster):
    return cluster.parts["scheduler"].core.namespaces.views()[0].queued_jobs


# Time limits


@pytest.mark.parametrize(("limits", "seconds"), [({"default_time_limit": 60}, 60), ({}, 3600)])
def test_a_job_without_a_time_limit_gets_the_default_or_else_the_longest_and_is_told(lab, limits, seconds):
    lab.set_namespace("default", max_time_limit="1h", **limits)
    submitted = lab.submit_spec(spec(), Behaviour(runtime=10_000))
    assert "names no time limit, so the namespace default gives it 1" in submitted.warnings[0]
    lab.advance(seconds - 1)
    assert lab.job(submitted.id).state == "running"
    lab.advance(2)
    assert lab.job(submitted.id).reason.code == "time-limit"


@pytest.mark.parametrize("kind", [{}, {"array": "1-3"}, {"gang": 2}])
def test_a_longer_time_limit_is_refused(lab, kind):
    lab.set_namespace("default", max_time_limit="1h")
    with pytest.raises(Refused, match=f"{TOO_LONG} 2h; submit it with --time 1h or less"):
        lab.submit(time_limit=7200, **kind)
    assert lab.submit_spec(spec(time_limit=3600, **kind), Behaviour()).warnings == ()


def test_a_default_over_the_longest_time_limit_is_bad_input():
    with pytest.raises(ValueError, match="default time limit, 2h, is over the longest one, 1h"):
        Namespace(name="lab", default_time_limit="2h", max_time_limit="1h")


@pytest.mark.parametrize("options", [{}, {"hold": True}], ids=["running", "held"])
@pytest.mark.parametrize("seconds", [3601, None])
def test_an_update_cannot_exceed_or_remove_the_time_limit(lab, options, seconds):
    lab.set_namespace("default", max_time_limit="1h")
    job = lab.submit(time_limit=60, **options)
    with pytest.raises(Refused, match=TOO_LONG):
        lab.update(job, time_limit=seconds, by_operator=True)
    assert lab.job(job).spec.time_limit == 60
    assert lab.update(job, time_limit=3600).jobs == 1


def test_accepted_jobs_keep_their_options_when_limits_are_lowered(lab):
    running, waiting = lab.submit(cpus=4, time_limit=7200), lab.submit(cpus=4, time_limit=7200)
    lab.set_namespace("default", max_time_limit="1h", weakest_memory_overuse="kill", max_queued_jobs=1)
    lab.update(waiting, priority=1)
    lab.finish(running)
    job = lab.job(waiting)
    assert (job.state, job.spec.time_limit, job.spec.on_memory_overuse) == ("running", 7200, "warn")


def test_a_rescue_and_a_requeue_must_meet_the_present_limits(lab):
    failed, running = lab.submit(), lab.submit(time_limit=7200)
    lab.finish(failed, 1)
    lab.set_namespace("default", max_time_limit="1h")
    with pytest.raises(Refused, match=f"{TOO_LONG} none; rescue it with --time 1h"):
        rescue(lab, failed)
    with pytest.raises(Refused, match=f"{TOO_LONG} 2h; stop it with `refab hold --stop {running}`"):
        requeue(lab, running)
    assert (lab.job(failed).state, len(lab.job(running).attempts)) == ("failed", 1)

    lab.update(running, time_limit=3600)
    assert (rescue(lab, failed, time_limit=3600), requeue(lab, running)) == (1, 1)


def test_the_later_nodes_of_a_workflow_get_the_default_and_are_held_to_the_limit(cluster):
    harness = WorkflowHarness(cluster)
    flow = Workflow()
    flow.add("first", ["job"])
    flow.add("plain", ["job"], parents=["first"])
    flow.add("long", ["job"], parents=["first"], time="2h")
    id = harness.start(flow)
    cluster.set_namespace("default", default_time_limit=60, max_time_limit="1h")
    with pytest.raises(Refused, match=TOO_LONG):
        cluster.workflows.update(id, time_limit=7200)
    harness.end("first")
    assert (harness.running(), harness.spec("plain").time_limit) == (["plain"], 60)
    assert harness.states()["long"] == "failed"
    assert TOO_LONG in harness.why("long").message


def test_a_workflow_has_each_warning_of_its_jobs_once(cluster):
    harness = WorkflowHarness(cluster)
    cluster.set_namespace("default", max_time_limit="1h", weakest_memory_overuse="kill")
    flow = Workflow()
    flow.add("a", ["job"], on_memory_overuse="warn")
    for name in "bc":
        flow.add(name, ["job"], parents=["a"], on_memory_overuse="kill")
    id = harness.start(flow)
    harness.end("a", "b", "c")
    cluster.restart("workflow")
    views = cluster.workflows.views
    assert views.workflow(views.graphs[id]).warnings == (
        "the node a and others: the job names no time limit, so the namespace default gives it 1h",
        "the node a: the namespace default does not allow the policy warn for memory overuse, so the job has kill",
    )


def test_an_image_build_gets_the_default_and_needs_room_in_the_queue(cluster):
    cluster.add_node("n1", cpus=4, devices=[fpga("fpga0")])
    cluster.set_namespace("default", default_time_limit=600, max_queued_jobs=3)
    for name in ("crc", "zip"):
        cluster.add_image_source(name, {name: 1})
        cluster.submit(functions={name: 1}, time_limit=5)
        cluster.advance(5)
    started, *_, refused = cluster.published(ImageBuildJobChanged)
    assert cluster.job(started.job).spec.time_limit == 600
    assert "may have 3 queued jobs and has 3" in refused.reason.message


# Overuse policies


@pytest.mark.parametrize(
    ("weakest", "options", "policy"),
    [
        ("suspend", {}, "suspend"),
        ("retry", {"rerun": False}, "hold"),
        ("suspend", {"terminal": {}, "rerun": False}, "kill"),
    ],
)
def test_a_job_that_chooses_no_policy_gets_the_weakest_that_it_can_have_and_is_told(lab, weakest, options, policy):
    lab.set_namespace("default", weakest_memory_overuse=weakest)
    submitted = lab.submit_spec(spec(**options), Behaviour())
    assert submitted.warnings[0].endswith(f"warn for memory overuse, so the job has {policy}")
    assert lab.published(events.JobsAssigned)[0].batches[0].program.overuse.on_memory_overuse == policy


def test_a_weaker_policy_is_refused_and_a_stronger_one_is_kept(lab):
    lab.set_namespace("default", weakest_memory_overuse="hold", weakest_cpu_overuse="throttle")
    with pytest.raises(Refused, match="allows is hold, and the job has retry; submit it with --on-memory-overuse hold"):
        lab.submit(on_memory_overuse="retry")
    with pytest.raises(Refused, match=r"CPU overuse .* is throttle, and the job has suspend"):
        lab.submit(on_cpu_overuse="suspend")
    with pytest.raises(Refused, match="a job on a terminal cannot be paused"):
        lab.submit(terminal={}, rerun=False)
    with pytest.raises(Refused, match="allows a --cpu-burst of up to 10s, and the job has 1h"):
        lab.submit(cpu_burst=3600)
    job = lab.submit(on_memory_overuse="kill", hold=True)
    with pytest.raises(Refused, match="the job has warn; give it --on-memory-overuse hold"):
        lab.update(job, on_memory_overuse="warn")
    assert (lab.job(job).spec.on_memory_overuse, lab.job(job).spec.on_cpu_overuse) == ("kill", "throttle")


# Queued jobs


def test_every_unfinished_job_counts_until_it_ends_and_also_after_a_restart(lab):
    lab.set_namespace("default", max_queued_jobs=10)
    lab.set_namespace("other")
    lab.submit(array="1-50", namespace="other", hold=True)
    array, _, held = lab.submit(array="1-7"), lab.submit(gang=2), lab.submit(hold=True)
    lab.restart("scheduler")
    with pytest.raises(Refused, match=r"may have 10 queued jobs and has 10, .* no room for 1 more; wait until"):
        lab.submit()
    assert requeue(lab, f"{array}.1") == 1

    lab.finish(f"{array}.2")
    lab.change("cancel", held)
    assert queued(lab) == 8
    with pytest.raises(Refused, match="no room for 3 more"):
        lab.submit(array="1-3")
    with pytest.raises(Refused, match="no room for 11 more; submit fewer at once"):
        lab.submit(array="1-11")
    lab.submit(array="1-2")


def test_a_batch_stops_at_the_limit_and_a_repeated_key_is_not_refused(lab):
    lab.set_namespace("default", max_queued_jobs=2)
    batch = SubmitBatch(submissions=[SubmitJob(spec=spec(), owner="user", key=key) for key in "abc"])
    for _ in range(2):
        reply = lab.ask(batch)
        assert [one.id for one in reply.accepted] == ["1", "2"]
        assert "may have 2 queued jobs" in reply.refusal.message


def test_a_rescue_needs_room_for_all_of_its_jobs(lab):
    array = lab.submit(runtime=1, exit_code=1, array="1-3")
    lab.advance(5)
    lab.set_namespace("default", max_queued_jobs=2)
    with pytest.raises(Refused, match="no room for 3 more"):
        rescue(lab, array)
    assert (rescue(lab, f"{array}.2"), queued(lab)) == (1, 1)


@pytest.fixture
def crowded(cluster):
    """A workflow of the nodes a, b and c, in a namespace that has room for one job."""
    harness = WorkflowHarness(cluster)
    cluster.set_namespace("default", max_queued_jobs=1)
    flow = Workflow()
    for name in "abc":
        flow.add(name, ["job"])
    harness.start(flow)
    return harness


def test_a_workflows_nodes_wait_for_room_in_their_order_and_also_over_a_restart(cluster, crowded):
    assert (crowded.running(), crowded.why("b").code) == (["a"], "namespace-queue-full")
    assert "--max-queued" in crowded.why("b").advice
    for service in ("scheduler", "workflow"):
        cluster.restart(service)
    assert crowded.states() == {"a": "running", "b": "pending", "c": "pending"}
    crowded.end("a")
    assert (crowded.running(), crowded.why("b").code, queued(cluster)) == (["b"], "running", 1)
    cluster.set_namespace("default", max_queued_jobs=2)
    crowded.end("b", "c")
    assert crowded.why().state == "succeeded"


def test_nodes_that_wait_for_room_are_cancelled_with_their_workflow_and_can_be_rescued(cluster, crowded):
    cluster.workflows.change("cancel", crowded.id)
    cluster.advance(60)
    assert (set(crowded.states().values()), crowded.ran(), queued(cluster)) == ({"cancelled"}, ["a"], 0)
    cluster.workflows.rescue(crowded.id)
    crowded.end("a", "b", "c")
    assert crowded.why().state == "succeeded"


def test_nodes_that_wait_for_room_are_held_updated_and_released_with_their_workflow(cluster, crowded):
    cluster.workflows.change("hold", crowded.id)
    cluster.workflows.update(crowded.id, cpus=3)
    cluster.restart("scheduler")
    crowded.end("a")
    assert (crowded.running(), crowded.why().state) == ([], "held")
    assert crowded.states() == {"a": "succeeded", "b": "held", "c": "held"}
    cluster.workflows.change("release", crowded.id)
    crowded.end("b", "c")
    assert (crowded.why().state, crowded.spec("b").cpus, crowded.spec("c").cpus) == ("succeeded", 3, 3)


def test_the_id_that_a_waiting_node_has_reserved_does_not_expire(cluster, crowded):
    id = cluster.ask(ReserveId(owner="user")).id
    request = cluster.published(NodeJobRequested)[-1].model_copy(update={"id": id, "ticket": "9:1"})
    cluster.tell("scheduler", request)
    cluster.advance(2 * RESERVED_SECONDS)
    cluster.ask(ReserveId(owner="user"))
    cluster.set_namespace("default")
    assert cluster.job(id).state == "running"


def test_a_node_that_can_never_fit_fails_and_keeps_no_other_waiting(cluster):
    harness = WorkflowHarness(cluster)
    cluster.set_namespace("default", max_queued_jobs=2)
    flow = Workflow()
    flow.add("a", ["job"])
    flow.add("pair", ["job"], array="1-2")
    flow.add("many", ["job"], array="1-3")
    flow.add("b", ["job"])
    harness.start(flow)
    assert harness.running() == ["a"]
    harness.end("a", "pair", "pair", "b")
    assert "no room for 3 more; submit fewer at once" in harness.why("many").message


# What workers enforce


@pytest.mark.parametrize(
    ("limits", "options", "feature"),
    [({"max_processes": 8}, {}, "process-limit"), ({"max_stored_bytes": 0}, {"sandbox": True}, "storage-limit")],
)
def test_a_job_waits_for_a_worker_that_knows_the_limit(cluster, limits, options, feature):
    cluster.add_node("old", traits=["submit-side"], features=tuple(WORKER_FEATURES.keys() - {feature}))
    job = cluster.submit(hold=True, **options)
    cluster.set_namespace("default", **limits)
    cluster.change("release", job)
    reason = cluster.job(job).reason
    assert (reason.code, WORKER_FEATURES[feature].ability in reason.message) == ("worker-too-old", True)
    cluster.add_node("new")
    assert cluster.node_of(job) == "new"
    assert cluster.published(events.JobsAssigned)[0].batches[0].program.max_processes == limits.get("max_processes")


def test_a_job_without_files_runs_on_an_old_worker_despite_a_limit_on_stored_bytes(cluster):
    cluster.add_node("old", features=())
    cluster.set_namespace("default", max_stored_bytes=0)
    assert cluster.job(cluster.submit()).state == "running"


@pytest.mark.parametrize("redacted", [False, True])
def test_decisions_under_limits_replay(tmp_path, redacted):
    cluster = RecordedCluster()
    cluster.add_node("n1")
    cluster.set_namespace(
        "default", max_time_limit=5, weakest_cpu_overuse="throttle", max_processes=4, max_queued_jobs=1
    )
    job = cluster.submit(runtime=100)
    flow = Workflow()
    flow.add("waits-for-room", ["job"])
    cluster.workflows.submit(flow.describe())
    cluster.take_snapshots()
    with pytest.raises(Refused):
        cluster.submit()
    cluster.advance(10)
    export = write_export(tmp_path / "export", redact(cluster.stream) if redacted else cluster.stream)
    assert replayed(export).job(job).reason.code == "time-limit"


def test_a_change_of_a_namespace_keeps_what_other_changes_have_set(lab):
    def change(**limits):
        command = ChangeNamespace(namespace=Namespace(name="optics", **limits), fields=tuple(limits))
        return lab.ask(ChangeNamespace.model_validate_json(command.model_dump_json()))

    change(max_cpus=4, max_stored_bytes=4096)
    change(max_time_limit=3600)
    with pytest.raises(BadInput, match="is over the longest one"):
        change(default_time_limit=7200, max_cpus=8)

    assert change(max_stored_bytes=None) == Namespace(name="optics", max_cpus=4, max_time_limit=3600)
