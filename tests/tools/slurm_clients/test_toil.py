"""Toil, which runs each job of a workflow as a Slurm job."""

import signal

import pytest

from refab_common.units import MIB
from support.batch_systems.slurm_clients import PROGRAMS, TIMEOUT_SECONDS
from support.waiting import wait_until

TOOL = "toil"
PROGRAM = "with_toil.py"
OPTIONS = [
    *("./store", "--batchSystem=slurm", "--slurmTime=10:00", "--statePollingWait=1", "--batchLogsDir=."),
    *("--retryCount=0", "--publishWorkflowMetrics=no"),
]


@pytest.fixture(autouse=True)
def _no_cloud_lookups(tool):
    """With a zone in this variable, Toil has no reason to ask a cloud's metadata service for one."""
    tool.env |= {"TOIL_AWS_ZONE": "us-west-2a", "TOIL_HISTORY": "False"}


def test_a_workflow_runs_as_jobs_with_their_resources(tool):
    report = tool.report_of(PROGRAM, *OPTIONS, "--divisors", "4", "5")

    jobs = tool.ended_jobs()
    assert report["sum"] == 27
    assert sorted(report["jobs"]) == sorted(job.id for job in jobs if "divide_sixty" in job.name)
    assert {(job.state, job.spec.memory_bytes, job.spec.time_limit) for job in jobs} == {("succeeded", 700 * MIB, 600)}


def test_a_failed_job_fails_the_workflow(tool):
    assert tool.run("python", PROGRAMS / PROGRAM, *OPTIONS, "--divisors", "0") == 1

    assert "Job failed with exit value 1" in tool.output()
    assert "ZeroDivisionError" in tool.output()
    assert [job.exit_code for job in tool.ended_jobs() if job.state == "failed"] == [1]


def test_an_interrupt_cancels_the_running_job(tool):
    with tool.started("python", PROGRAMS / PROGRAM, *OPTIONS, "--sleep", tool.folder / "started") as process:
        wait_until((tool.folder / "started").exists, "the job to start", TIMEOUT_SECONDS)
        process.send_signal(signal.SIGINT)
        process.wait(TIMEOUT_SECONDS)

    assert [job.state for job in tool.ended_jobs()] == ["cancelled"]
