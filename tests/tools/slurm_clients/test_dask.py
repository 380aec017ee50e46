"""dask-jobqueue, which starts Dask's workers as Slurm jobs, or a whole Dask cluster as the tasks of one job."""

from refab_common.units import MIB
from support.batch_systems.slurm_clients import PROGRAMS, TIMEOUT_SECONDS
from support.waiting import wait_until

TOOL = "dask"
PROGRAM = PROGRAMS / "with_dask.py"
SUM_OF_SQUARES = sum(number**2 for number in range(100))


def test_workers_compute_and_a_failed_one_is_reported_and_the_other_ends_with_the_cluster(tool):
    with tool.started("python", PROGRAM, "cluster") as process:
        wait_until(lambda: any(job.state == "failed" for job in tool.jobs()), "a job to fail", TIMEOUT_SECONDS)
        (tool.folder / "may-close").touch()
        assert process.wait(TIMEOUT_SECONDS) == 0

    jobs = tool.ended_jobs()
    assert tool.report() == {
        "sum": SUM_OF_SQUARES,
        "jobs": sorted(job.id for job in jobs),
        "error": "ZeroDivisionError",
        "killed_worker": True,
    }
    assert [job.exit_code for job in jobs if job.state == "failed"] == [7]
    for job in jobs:
        assert (job.name, job.spec.memory_bytes, job.spec.time_limit) == ("dask-worker", 954 * MIB, 600)
        assert "Start worker at" in (tool.folder / f"logs/dask-worker-{job.id}.err").read_text()


def test_closing_the_cluster_cancels_the_jobs_that_still_wait(tool):
    assert tool.run("python", PROGRAM, "held_jobs") == 0

    assert [job.state for job in tool.ended_jobs()] == ["cancelled", "cancelled"]


def test_the_runner_forms_a_cluster_from_the_tasks_of_a_job_of_an_array(tool):
    options = ["--array=7", "--ntasks=4", "--mem=2G", "--output=tool.log"]

    assert tool.run("sbatch", "--wait", *options, f"--wrap=srun python {PROGRAM} runner") == 0

    assert tool.report() == {"sum": SUM_OF_SQUARES, "ranks": ["2", "3"]}
    assert [job.state for job in tool.ended_jobs()] == ["succeeded"]
