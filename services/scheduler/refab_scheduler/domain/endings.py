"""What an attempt's end means for its job."""

import signal

from refab_common.contracts import events
from refab_common.contracts.base import Reason
from refab_common.core import Core
from refab_common.units import format_duration
from refab_scheduler.domain.book import Book
from refab_scheduler.domain.records import Tried, Try

MAX_LOSSES = 5
"""A job that takes its launcher or node down each time must not do so for ever."""


def end_attempt(core: Core, book: Book, job: Tried, attempt: Try, detail: str | None) -> None:
    job.attempts.append(attempt)
    if attempt.outcome == "exited" and attempt.exit_code == 0:
        book.finish(job, "succeeded")
        return
    spec = book.submission_of(job).spec
    reason = _reason(attempt, detail, spec.time_limit)
    if attempt.outcome == "missing-folder":
        job.reason = reason
    elif attempt.outcome in ("lost", "interrupted"):
        job.losses += attempt.outcome == "lost"
        if not spec.rerun or job.losses >= MAX_LOSSES:
            why = f"that has happened {job.losses} times" if spec.rerun else "it may not be rerun unasked"
            job.reason = Reason(code=reason.code, message=f"{reason.message}, and {why}")
    elif job.wish != "cancel":
        job.failures += 1
        if job.failures > spec.retries:
            book.finish(job, "failed", reason)
            return
    if not (job.reason or job.wish):
        core.emit(events.JobRequeued(job=job.id, reason=reason))
    book.put_back(job)


def _reason(attempt: Try, detail: str | None, time_limit: float | None) -> Reason:
    node, code = attempt.node, attempt.exit_code or 0
    match attempt.outcome:
        case "exited" if detail:
            return Reason(code="signal", message=f"ended by {_signal_name(code - 128)} on {node}")
        case "exited":
            return Reason(code="exit-code", message=f"exited with {code} on {node}")
        case "time-limit":
            limit = format_duration(time_limit or 0)
            return Reason(code="time-limit", message=f"reached its time limit of {limit} on {node}")
        case "idle":
            return Reason(code="idle", message=f"its terminal on {node} was idle for too long")
        case "interrupted":
            return Reason(code="interrupted", message=f"the worker on {node} stopped")
        case outcome:
            return Reason(code=outcome or "lost", message=f"{detail or outcome} on {node}")


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
