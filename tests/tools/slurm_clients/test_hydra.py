"""Hydra's submitit launcher, which runs a sweep as an array."""

from refab_common.units import GIB
from support.batch_systems.slurm_clients import PROGRAMS

TOOL = "hydra"
SWEEP = ["python", PROGRAMS / "with_hydra.py", "--multirun", "hydra/launcher=submitit_slurm", "hydra.launcher.mem_gb=1"]


def test_a_sweep_runs_as_an_array_with_the_launchers_resources(tool):
    settings = ["cpus_per_task=2", "timeout_min=10", "partition=main", "qos=normal", "comment=a_sweep"]

    assert tool.run(*SWEEP, *(f"hydra.launcher.{setting}" for setting in settings), "+divisor=4,5") == 0

    first, second = tool.ended_jobs()
    assert second.is_in_array_of(first)
    assert (first.state, second.state) == ("succeeded", "succeeded")
    assert (first.spec.cpus, first.spec.memory_bytes, first.spec.time_limit) == (2, GIB, 600)
    assert (tool.folder / "quotient.4").read_text() == f"15 {first.id}"
    assert (tool.folder / "quotient.5").read_text() == f"12 {second.id}"


def test_an_error_in_the_application_fails_the_sweep(tool):
    assert tool.run(*SWEEP, "+divisor=0") == 1

    assert "ZeroDivisionError" in tool.output()
    # Hydra catches the error inside the job and returns it as the result, so the job itself succeeds, as under Slurm.
    assert [job.state for job in tool.ended_jobs()] == ["succeeded"]


def test_a_job_that_fails_before_the_application_starts_fails_the_sweep(tool):
    assert tool.run(*SWEEP, "hydra.launcher.setup=['exit 7']", "+divisor=4") == 1

    assert "(state: FAILED)" in tool.output()
    assert [(job.state, job.exit_code) for job in tool.ended_jobs()] == [("failed", 7)]
