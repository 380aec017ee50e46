"""Completes the scheduler's jobs with what only the monitor knows, so that every view shows the same figures."""

import asyncio
from collections.abc import Sequence

from refab_common.contracts.jobs import Attempt, Job
from refab_common.contracts.requests.monitor import GetPeaks, Peak
from refab_common.contracts.usage import round_up
from refab_common.errors import RefabError
from refab_common.units import format_size, plural
from refab_gateway.backend import Backend

PEAKS_SECONDS = 1.0


async def with_usage(backend: Backend, jobs: Sequence[Job]) -> tuple[Job, ...]:
    """The scheduler learns a peak when an attempt ends, and never if its node is lost. The monitor may be away."""
    unknown = tuple((job.id, one.number) for job in jobs for one in job.attempts if lacks_its_peak(one))
    try:
        async with asyncio.timeout(PEAKS_SECONDS):
            heard = (await backend.ask(GetPeaks(attempts=unknown), retry_timeout=0)).peaks if unknown else ()
    except (RefabError, TimeoutError):
        heard = ()
    return with_peaks(jobs, heard)


def with_peaks(jobs: Sequence[Job], heard: Sequence[Peak]) -> tuple[Job, ...]:
    peaks = {(peak.job, peak.attempt): peak for peak in heard}
    return tuple(_completed(job, peaks) if job.attempts else job for job in jobs)


def lacks_its_peak(attempt: Attempt) -> bool:
    return attempt.peak_memory_bytes is None and attempt.outcome in (None, "lost")


def _completed(job: Job, peaks: dict[tuple[str, int], Peak]) -> Job:
    attempts = tuple(_with_peak(one, peaks.get((job.id, one.number))) for one in job.attempts)
    if job.state == "pending":
        return job.model_copy(update={"attempts": attempts})
    last = attempts[-1]
    figures = {"peak_memory_bytes": last.peak_memory_bytes, "warnings": _warnings(job, last)}
    return job.model_copy(update={"attempts": attempts, **figures})


def _with_peak(attempt: Attempt, heard: Peak | None) -> Attempt:
    peak, usage = (heard.memory_bytes, heard.usage) if heard else (attempt.peak_memory_bytes, attempt.usage)
    if heard and usage and attempt.outcome:
        usage = usage.cut_short()
    rounded = None if peak is None else round_up(peak)
    return attempt.model_copy(update={"peak_memory_bytes": peak, "rounded_peak_bytes": rounded, "usage": usage})


def _warnings(job: Job, attempt: Attempt) -> tuple[str, ...]:
    if not (attempt.usage and attempt.usage.overused) or attempt.outcome == "memory-limit":
        return ()
    peak, requested = (format_size(size or 0) for size in (attempt.peak_memory_bytes, attempt.requested_memory_bytes))
    cpus = plural(job.spec.cpus, "CPU")
    said = {
        "memory": f"its memory peaked at {peak}, over the {requested} that it asked for",
        "cpu": f"it was throttled to its {cpus}"
        if job.spec.on_cpu_overuse == "throttle"
        else f"it used more than the {cpus} that it asked for",
    }
    return tuple(said[resource] for resource in attempt.usage.overused)
