"""Keeps the timers of `begin` and `start_by`, and cancels the jobs that have not started in time."""

from refab_common.contracts.base import Reason
from refab_common.core import Core
from refab_common.errors import Refused
from refab_common.indexes import Indexes
from refab_common.units import format_duration, format_time
from refab_scheduler.domain.allocations.table import AllocationTable
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.jobs import JobRecord, Submission, indexes_of
from refab_scheduler.domain.timers import Timers


class StartTimes:
    """The timers of the submissions that have a `begin` or a `start_by`. All of them are derived from the specs."""

    def __init__(self, core: Core, store: JobStore, allocations: AllocationTable) -> None:
        self._core = core
        self._store = store
        self._allocations = allocations
        self._begin_timers = Timers()
        self._start_by_timers = Timers()
        self._overdue: list[str] = []
        """The submissions that are past their `start_by`, and have jobs that could not be cancelled at once."""

    def next_deadline(self) -> float | None:
        deadlines = (self._begin_timers.next(), self._start_by_timers.next())
        return min((at for at in deadlines if at is not None), default=None)

    def check(self, start_by: float | None) -> None:
        if start_by is not None and start_by <= self._core.now:
            raise Refused(f"the job was to start by {format_time(start_by)}, which has passed; give a later time")

    def watch(self, submission: Submission) -> None:
        self._set(self._start_by_timers, submission, submission.spec.start_by)

    def wake_at_begin(self, submission: Submission) -> None:
        self._set(self._begin_timers, submission, submission.spec.begin)

    def awaiting_retry(self, submission: Submission) -> Indexes:
        """Returns the jobs whose delayed retry is not due yet, and sets a timer for the first of them."""
        later = [(at, indexes) for at, indexes in submission.delayed_retries or () if at > self._core.now]
        if len(later) != len(submission.delayed_retries or ()):
            submission.delayed_retries = later or None
            self._store.save(submission)
        if later:
            self._set(self._begin_timers, submission, later[0][0])
        return Indexes.of(part for _, indexes in later for part in indexes.ranges)

    def why_retry_waits(self, submission: Submission, index: int) -> Reason | None:
        for at, indexes in submission.delayed_retries or ():
            if index in indexes and at > self._core.now:
                left = format_duration(at - self._core.now)
                return Reason(code="begin-time", message=f"its periodic_release lets it run again in {left}")
        return None

    def _set(self, timers: Timers, submission: Submission, at: float | None) -> None:
        timers.set(str(submission.id), at)
        if len(timers) > 2 * len(self._store.submissions):  # Most of them belong to submissions that have ended.
            timers.keep_only(self._store.submissions)

    def why_too_early(self, submission: Submission) -> Reason | None:
        if (begin := submission.spec.begin) is None or begin <= self._core.now:
            return None
        left = format_duration(begin - self._core.now)
        return Reason(code="begin-time", message=f"it may not begin before {format_time(begin)}, which is in {left}")

    def apply_due_timers(self) -> None:
        """Runs in every step before jobs are placed, so that a late timer cannot let an overdue job start."""
        now = self._core.now
        for key in self._begin_timers.due(now):
            if submission := self._store.submissions.get(key):
                self._store.deferred_to_check[submission.id] = submission
        keys = dict.fromkeys((*self._overdue, *self._start_by_timers.due(now)))
        self._overdue = []
        for key in keys:
            if (submission := self._store.submissions.get(key)) and not self._cancel_unstarted(submission):
                self._overdue.append(key)

    def _cancel_unstarted(self, submission: Submission) -> bool:
        """Returns False if some jobs have to be looked at again, because a worker may or may not have started them."""
        start_by = submission.spec.start_by
        if start_by is None or start_by > self._core.now:  # It was changed after the timer had been set.
            self.watch(submission)
            return True
        records = list(self._store.records_of[submission.id].values())
        if submission.spec.gang and any(map(has_started, records)):
            return True
        on_workers = [job for job in records if job.is_active and not has_started(job)]
        if not submission.spec.gang:  # Other members of a gang may have started, so none can be taken back.
            self._allocations.recall(job for job in on_workers if not job.recalled)
        held_by_restore = self._store.held_by_restore(submission)
        started = indexes_of(job for job in records if has_started(job))
        reason = Reason(code="start-by-passed", message=f"it had not started by {format_time(start_by)}")
        self._store.cancel(submission, submission.indexes - started - held_by_restore, reason)
        return not (on_workers or held_by_restore)


def has_started(job: JobRecord) -> bool:
    has_run = job.earlier_attempts > 0 or any(attempt.started_at is not None for attempt in job.attempts)
    return has_run or job.started_at is not None
