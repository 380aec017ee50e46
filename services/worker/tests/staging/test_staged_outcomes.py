"""The outcome of a staged job, as the worker's core decides it from what its launcher and its staging report."""

import pytest

from refab_common.contracts import events
from refab_common.contracts.files import Results
from refab_common.contracts.jobs import JobSpec
from refab_common.units import GIB, MIB
from refab_replay.redaction import redact
from refab_replay.testing import replayed
from refab_simulator.machine import Behaviour
from refab_worker.domain import effects, notices
from refab_worker.domain.staged_jobs import StagedJob
from support.fixtures import fpga
from support.in_memory.recording import RecordedCluster, write_export

WORKER = "worker:n1"
CHECKPOINTS = {"checkpoint_exit_code": 85}


def start(cluster, behaviour=None, **options):
    cluster.add_node("n1", traits=["submit-side"], devices=[fpga()] if "device_type" in options else [])
    spec = JobSpec.model_validate({"command": ["job"], "folder": "/", "sandbox": True, "outputs": ["a"]} | options)
    return cluster.submit_spec(spec, behaviour or Behaviour()).id


def first_exit(cluster):
    return cluster.published(events.JobExited)[0]


def attempt_of(cluster):
    """The runner and the ticket of the worker's only staged attempt."""
    ((runner, launcher),) = cluster.machines["n1"].launchers.items()
    (ticket,) = launcher.staged
    return {"runner": runner, "ticket": ticket}


def tell(cluster, *told):
    for notice in told:
        cluster.tell(WORKER, notice)
    cluster.settle()


@pytest.fixture
def waiting(cluster):
    """A job whose command has succeeded, and whose outputs wait for a submit side that is away."""
    job = start(cluster, Behaviour(file_fault="submit-side-away"))
    cluster.finish(job)
    assert (cluster.job(job).state, cluster.published(events.JobExited)) == ("running", [])
    return job


@pytest.mark.parametrize(
    ("ended", "fault", "outcome", "stored", "problem_in"),
    [
        (("exited", 0), None, "exited", {"outputs"}, None),
        (("exited", 0), "missing-output", "missing-output", set(), "detail"),
        (("exited", 0), "refused-delivery", "undelivered", {"outputs"}, "detail"),
        (("exited", 1), None, "exited", {"outputs"}, None),
        (("exited", 1), "missing-output", "exited", set(), "results"),
        (("exited", 1), "refused-delivery", "exited", {"outputs"}, "results"),
        (("exited", 85), None, "checkpointed", {"checkpoint"}, None),
        (("exited", 85), "no-checkpoint", "exited", set(), "results"),
        (("exited", 85), "submit-side-away", "checkpointed", {"checkpoint"}, "results"),
        (("time-limit", 0), None, "time-limit", {"checkpoint"}, None),
        (("time-limit", 143), None, "time-limit", set(), None),
        (("interrupted", 85), None, "interrupted", {"checkpoint"}, None),
        (("stopped", 0), "refused-delivery", "stopped", {"checkpoint"}, "results"),
        (("memory-limit", 0), "submit-side-away", "memory-limit", set(), "results"),
    ],
)
def test_the_commands_end_and_its_files_make_one_outcome(cluster, ended, fault, outcome, stored, problem_in):
    job = start(cluster, Behaviour(file_fault=fault), **CHECKPOINTS)
    cluster.finish(job, exit_code=ended[1], outcome=ended[0])

    exited = first_exit(cluster)
    assert (exited.outcome, exited.exit_code) == (outcome, ended[1])
    assert {name for name in ("outputs", "checkpoint") if getattr(exited.results, name)} == stored
    problems = {"detail": exited.detail, "results": exited.results.problem}
    assert [place for place, text in problems.items() if text] == ([problem_in] if problem_in else [])


def test_a_signal_that_looks_like_the_checkpoint_code_keeps_no_checkpoint():
    staged = StagedJob("runner", 1, checkpoints=True, checkpoint_exit_code=137)
    exited = events.JobExited(job="1", attempt=1, ticket=1, node="n1", at=0, outcome="exited", exit_code=137)
    assert staged.collection(exited).checkpoint
    assert not staged.collection(exited.model_copy(update={"detail": "signal"})).checkpoint


def test_a_job_whose_input_is_missing_never_starts(cluster):
    start(cluster, Behaviour(file_fault="missing-input"))
    assert (first_exit(cluster).outcome, first_exit(cluster).stdout_bytes) == ("missing-input", 0)
    assert cluster.executions == []


def test_a_job_without_a_unix_user_says_so(cluster):
    start(cluster)
    tell(cluster, notices.StagingFailed(**attempt_of(cluster), at=0, detail="no ann", kind="no-unix-user"))
    assert (first_exit(cluster).outcome, first_exit(cluster).detail) == ("no-unix-user", "no ann")


@pytest.mark.parametrize(("used", "outcomes"), [(GIB, []), (2 * GIB, ["over-disk"])])
def test_a_job_that_outgrows_its_disk_is_stopped(cluster, used, outcomes):
    start(cluster, Behaviour(disk_bytes=used), disk_bytes=GIB)
    assert [exited.outcome for exited in cluster.published(events.JobExited)] == outcomes


def test_a_job_that_ends_by_itself_just_as_it_outgrows_its_disk_keeps_its_outcome(cluster):
    job = start(cluster, disk_bytes=GIB)
    cluster.tell(WORKER, notices.DiskExceeded(**attempt_of(cluster), used_bytes=2 * GIB, limit_bytes=GIB))
    cluster.finish(job)
    assert cluster.job(job).state == "succeeded"


def outcome_and_resets(cluster):
    cluster.advance(1)
    return first_exit(cluster).outcome, len(cluster.machines["n1"].cards.resets)


@pytest.mark.parametrize(("used", "expected"), [(GIB, ("exited", 0)), (2 * GIB, ("over-disk", 1))])
def test_a_whole_region_is_reset_if_its_job_was_stopped_for_its_disk(cluster, used, expected):
    start(cluster, Behaviour(0.5, disk_bytes=used), disk_bytes=GIB, device_type="emu")
    assert outcome_and_resets(cluster) == expected


@pytest.mark.parametrize(("ended", "resets"), [("exited", 0), ("time-limit", 1), ("memory-limit", 1)])
def test_a_failed_delivery_does_not_hide_that_a_whole_region_job_was_killed(cluster, monkeypatch, ended, resets):
    job = start(cluster, device_type="emu")
    monkeypatch.setattr(cluster.machines["n1"], "_collect", lambda wanted: None)
    cluster.finish(job, outcome=ended)
    tell(cluster, notices.StagingFailed(**attempt_of(cluster), at=0, detail="OSError()"))
    assert outcome_and_resets(cluster) == ("undelivered", resets)


def test_a_whole_region_is_reset_if_staging_failed_while_its_job_ran(cluster):
    start(cluster, device_type="emu")
    tell(cluster, notices.StagingFailed(**attempt_of(cluster), at=0, detail="OSError()"))
    assert outcome_and_resets(cluster) == ("missing-input", 1)


def test_a_cancel_ends_the_wait_for_the_submit_side(cluster, waiting):
    cluster.change("cancel", waiting)
    assert (first_exit(cluster).outcome, cluster.job(waiting).state) == ("stopped", "cancelled")


def test_a_leaving_worker_ends_the_wait_and_its_job_can_run_again(cluster, waiting):
    tell(cluster, notices.Leave())
    assert (first_exit(cluster).outcome, cluster.job(waiting).state) == ("interrupted", "pending")
    assert not cluster.parts[WORKER].core.allocations


@pytest.mark.parametrize("restarts", [False, True])
def test_the_files_are_still_delivered_after_the_launcher_has_gone(cluster, waiting, restarts):
    machine, attempt = cluster.machines["n1"], attempt_of(cluster)
    machine.stop_runner(machine.launchers[attempt["runner"]], "lost")
    cluster.settle()
    if restarts:
        cluster.restart(WORKER)
        cluster.settle()
    assert cluster.job(waiting).state == "running"

    tell(cluster, notices.FilesCollected(**attempt, at=0, results=Results(), container_peak_bytes=5 * MIB))
    assert (cluster.job(waiting).state, first_exit(cluster).peak_memory_bytes) == ("succeeded", 5 * MIB)
    assert (machine.launchers, cluster.parts[WORKER].core.allocations) == ({}, {})


def test_a_reboot_loses_a_job_whose_files_were_not_delivered(cluster, waiting):
    tell(cluster, notices.LauncherReported(shift=attempt_of(cluster)["runner"], ended=True, complete=False))
    assert (first_exit(cluster).outcome, first_exit(cluster).detail) == ("lost", "lost in a reboot")


def test_a_job_whose_state_file_is_gone_after_a_restart_is_lost(cluster, waiting):
    cluster.machines["n1"].launchers[attempt_of(cluster)["runner"]].staged.clear()
    cluster.restart(WORKER)
    cluster.settle()
    assert first_exit(cluster).outcome == "lost"


def test_an_error_after_the_command_leaves_the_job_undelivered(cluster, waiting):
    tell(cluster, notices.StagingFailed(**attempt_of(cluster), at=0, detail="OSError()"))
    assert (first_exit(cluster).outcome, first_exit(cluster).exit_code) == ("undelivered", 0)


def test_an_attempt_that_the_first_release_staged_is_collected(cluster):
    job = start(cluster, Behaviour(file_fault="missing-output"))
    del cluster.parts[WORKER].stored["staged-jobs"]
    cluster.restart(WORKER)
    cluster.finish(job)
    assert first_exit(cluster).outcome == "missing-output"


def test_staging_is_abandoned_for_a_job_that_was_returned_meanwhile(cluster):
    cluster.add_node("n1")
    performed = []
    cluster.parts[WORKER].perform = performed.append
    tell(cluster, notices.AttemptStaged(runner="gone", ticket=7, checkpoints=False, checkpoint_exit_code=None))
    assert performed == [effects.DiscardStaging("gone", 7)]


def test_a_replay_verifies_the_outcome_and_notices_another_rule(tmp_path, monkeypatch):
    cluster = RecordedCluster()
    job = start(cluster, Behaviour(1, file_fault="missing-output"))
    cluster.advance(2)
    export = write_export(tmp_path / "export", cluster.stream)
    assert replayed(export).job(job).attempts[0].outcome == "missing-output"

    monkeypatch.setattr(StagedJob, "after_collection", lambda staged, exited, *facts: exited)
    with pytest.raises(AssertionError, match=r'(?s)worker:n1 decides otherwise.*"missing-output" -> "exited"'):
        replayed(export)


def test_a_redacted_export_hides_what_staging_reports_and_still_verifies(tmp_path):
    cluster = RecordedCluster()
    job = start(cluster, Behaviour(file_fault="submit-side-away"), array="1-2")
    machine = cluster.machines["n1"]
    attempts = [{"runner": name, "ticket": one.running[0].ticket} for name, one in machine.launchers.items()]
    for attempt in attempts:
        exit = notices.Exit(attempt["ticket"], 0, "exited", 0, "a secret")
        tell(cluster, notices.LauncherReported(shift=attempt["runner"], exited=[exit]))
    cluster.take_snapshots()
    missing = notices.FilesCollected(**attempts[0], at=0, results=Results(problem="no secret"), files_missing=True)
    tell(cluster, missing, notices.StagingFailed(**attempts[1], at=0, detail="another secret"))

    export = write_export(tmp_path / "redacted", redact(cluster.stream))

    assert "secret" not in export.read_text()
    outcomes = {replayed(export).job(f"{job}.{index}").attempts[0].outcome for index in (1, 2)}
    assert outcomes == {"missing-output", "undelivered"}
