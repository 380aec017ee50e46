"""submitit, which runs Python functions as Slurm jobs."""

from refab_common.units import GIB
from support.batch_systems.slurm_clients import PROGRAMS, TIMEOUT_SECONDS
from support.waiting import wait_until

TOOL = "submitit"
PROGRAM = "with_submitit.py"


def test_an_array_returns_its_results_and_reports_the_job_that_failed(tool):
    first, second, third = tool.report_of(PROGRAM, "array")

    jobs = tool.ended_jobs()
    assert [job.state for job in jobs] == ["succeeded", "failed", "succeeded"]
    assert (jobs[0].spec.time_limit, jobs[0].spec.memory_bytes) == (1800, GIB)
    assert [first["state"], second["state"], third["state"]] == ["COMPLETED", "FAILED", "COMPLETED"]
    assert first["results"] == [[15, jobs[0].id]]
    assert "ZeroDivisionError" in second["error"]
    assert third["results"] == [[12, jobs[2].id]]


def test_tasks_on_two_nodes_have_their_ranks_and_their_own_logs(tool):
    report = tool.report_of(PROGRAM, "tasks")

    ranks = [result[:5] for result in report["results"]]
    assert ranks == [[0, 0, 0, 4, 2], [1, 1, 0, 4, 2], [2, 0, 1, 4, 2], [3, 1, 1, 4, 2]]
    assert sorted(result[5] for result in report["results"]) == ["n1", "n1", "n2", "n2"]
    for rank, log in enumerate(report["logs"]):
        assert log.count("this is rank") == log.count(f"this is rank {rank}") == 1
    assert report["state"] == "COMPLETED"
    assert {job.state for job in tool.ended_jobs()} == {"succeeded"}


def assert_resumed_from_checkpoint(report):
    assert (report["state"], report["results"]) == ("COMPLETED", [[0, 1]])
    assert "run 1 has started" in report["log"]
    assert "run 2 has started" in report["log"]


def test_a_job_saves_a_checkpoint_before_its_time_limit_and_requeues_itself(tool):
    report = tool.report_of(PROGRAM, "time_limit")

    assert_resumed_from_checkpoint(report)
    assert [(job.state, job.attempt_count) for job in tool.ended_jobs()] == [("succeeded", 2)]


def test_an_evicted_job_resumes_from_its_checkpoint_on_another_node(tool):
    with tool.started("python", PROGRAMS / PROGRAM, "training") as process:
        wait_until((tool.folder / "started").exists, "the job to start")
        node = tool.jobs()[0].attempts[0].node
        tool.cluster.refab("nodes", "drain", node)
        try:
            assert process.wait(TIMEOUT_SECONDS) == 0
        finally:
            tool.cluster.refab("nodes", "uncordon", node)

    assert_resumed_from_checkpoint(tool.report())
    (job,) = tool.ended_jobs()
    assert sorted(attempt.node for attempt in job.attempts) == ["n1", "n2"]


def test_a_signalled_job_of_an_array_requeues_only_itself(tool):
    report = tool.report_of(PROGRAM, "signal_in_array")

    assert_resumed_from_checkpoint(report)
    assert [(job.state, job.attempt_count) for job in tool.ended_jobs()] == [("succeeded", 2), ("succeeded", 1)]


def test_a_running_job_is_cancelled(tool):
    assert tool.report_of(PROGRAM, "cancel").startswith("CANCELLED")
    assert [job.state for job in tool.ended_jobs()] == ["cancelled"]
