"""The figures by which a simulation is judged."""

from collections.abc import Sequence
from statistics import fmean

from refab_common.contracts.base import Model, Reason
from refab_jobfiles.workload import WorkloadJob
from refab_simulator.simulation import History


class Unstarted(Model):
    job: str
    reason: Reason


class Summary(Model):
    """Times are in seconds. They cover the jobs that ran, and are null if none did."""

    jobs: int
    started: int
    mean_wait: float | None
    p99_wait: float | None
    longest_wait: float | None
    loads: int
    makespan: float | None
    never_started: tuple[Unstarted, ...]


def summarise(jobs: Sequence[WorkloadJob], history: History) -> Summary:
    submitted, runs = {job.id: job.submit for job in jobs}, history.runs
    waits = sorted(round(run.start - submitted[run.job], 6) for run in runs)
    return Summary(
        jobs=len(jobs),
        started=len(runs),
        mean_wait=round(fmean(waits), 6) if runs else None,
        p99_wait=waits[len(waits) * 99 // 100] if runs else None,
        longest_wait=waits[-1] if runs else None,
        loads=len(history.loads),
        makespan=round(max(run.end for run in runs) - min(submitted.values()), 6) if runs else None,
        never_started=tuple(Unstarted(job=job, reason=reason) for job, reason in history.never_started.items()),
    )
