"""Snakemake with its Slurm plugin, which runs each job of a rule as a Slurm job."""

import csv
import signal

from refab_common.units import MIB
from support.batch_systems.slurm_clients import PROGRAMS, TIMEOUT_SECONDS
from support.waiting import wait_until

TOOL = "snakemake"
SNAKEMAKE = [
    *("snakemake", "--snakefile", PROGRAMS / "Snakefile", "--executor=slurm", "--jobs=4"),
    *("--default-resources", "mem_mb=1000", "--slurm-no-account"),
    *("--slurm-init-seconds-before-status-checks=1", "--seconds-between-status-checks=1"),
]


def test_rules_run_as_jobs_with_their_resources(tool):
    assert tool.run(*SNAKEMAKE, "--slurm-status-command=squeue", "total", "ranks") == 0

    jobs = tool.ended_jobs()
    assert {job.state for job in jobs} == {"succeeded"}
    parts = dict(line.split() for line in (tool.folder / "total").read_text().splitlines())
    assert list(parts) == ["1", "2"]
    assert len(set(parts.values()) & {job.id for job in jobs}) == 2
    assert (jobs[-1].spec.cpus, jobs[-1].spec.memory_bytes, jobs[-1].spec.time_limit) == (2, 900 * MIB, 300)
    assert (tool.folder / "ranks").read_text() == "0\n1\n2\n3\n"


def test_the_jobs_of_a_rule_run_as_an_array(tool):
    assert tool.run(*SNAKEMAKE, "--slurm-array-jobs=part", "part.1", "part.2") == 0

    first, second = tool.ended_jobs()
    assert second.is_in_array_of(first)
    assert {(tool.folder / f"part.{n}").read_text().split()[1] for n in (1, 2)} == {first.id, second.id}


def test_the_efficiency_report_has_a_row_for_each_job_with_its_own_usage(tool):
    assert tool.run(*SNAKEMAKE, "--slurm-efficiency-report", "--slurm-efficiency-report-path=.", "busy", "part.1") == 0

    (report,) = tool.folder.glob("efficiency_report_*.csv")
    rows = {row["RuleName"].split("_")[1]: row for row in csv.DictReader(report.read_text().splitlines())}
    assert sorted(row["JobID"] for row in rows.values()) == sorted(f"{job.id}.0" for job in tool.ended_jobs())
    busy, idle = rows["busy"], rows["part"]
    assert (busy["NCPUS"], float(busy["RequestedMem_MB"])) == ("2", 1000)
    assert 400 < float(busy["MaxRSS_MB"]) < 700
    assert 0 < float(idle["MaxRSS_MB"]) < 300
    assert float(busy["TotalCPU_sec"]) > 3


def test_a_failed_job_fails_the_workflow(tool):
    assert tool.run(*SNAKEMAKE, "never") == 1

    (job,) = tool.ended_jobs()
    assert job.state == "failed"
    assert f"SLURM-job '{job.id}' failed, SLURM status is: 'FAILED'" in tool.output()


def test_an_interrupt_cancels_the_running_job(tool):
    with tool.started(*SNAKEMAKE, "later") as process:
        wait_until((tool.folder / "started").exists, "the rule to start", TIMEOUT_SECONDS)
        process.send_signal(signal.SIGINT)
        process.wait(TIMEOUT_SECONDS)

    assert [job.state for job in tool.ended_jobs()] == ["cancelled"]
