"""Makes each job of an array wait for the job with the same index in another array, as the condition `each:42` asks."""

from collections.abc import Mapping

from refab_common.contracts import events
from refab_common.contracts.base import Reason
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.jobs.start_conditions import arrays_awaited_by_index
from refab_common.errors import Refused
from refab_common.indexes import Indexes
from refab_scheduler.domain.conditions.recent_failures import RecentFailures, finished_indexes
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.jobs import AwaitedIndexes, Submission


class SameIndexDependencies:
    """The index of which arrays, the *waiters*, wait job by job for which others, their *parents*.

    A waiter keeps the indexes that it still waits for as ranges, so the cost does not grow with the arrays' size.
    """

    def __init__(self, store: JobStore, recent_failures: RecentFailures) -> None:
        self._store = store
        self._recent_failures = recent_failures
        self.waiters: dict[str, dict[int, Submission]] = {}
        """By the id of the parent, and then by their own."""

    def check(self, spec: JobSpec, unsuccessful: Mapping[str, str]) -> None:
        """The core only counts the jobs that have failed, so the request must say which they are."""
        for id in arrays_awaited_by_index(spec.after):
            parent = self._store.submissions.get(id)
            if parent and len(self._unsuccessful(id, unsuccessful)) != parent.failed + parent.cancelled:
                raise Refused(f"jobs of the array {id}, which it is to wait for, have just failed; try again")

    def _unsuccessful(self, id: str, listed: Mapping[str, str]) -> Indexes:
        """The jobs that a request lists, with those that have failed since and without those that were rescued."""
        indexes = Indexes.parse(listed[id]) if listed.get(id) else Indexes()
        if parent := self._store.submissions.get(id):
            return (indexes | self._recent_failures.of(id)) - self._store.unfinished_indexes(parent)
        return indexes

    def add_waiter(self, waiter: Submission, unsuccessful: Mapping[str, str]) -> None:
        """After a rescue this starts over, since the parents may have been rescued too."""
        if not (ids := arrays_awaited_by_index(waiter.spec.after)):
            return
        waiter.awaited_indexes = {id: AwaitedIndexes() for id in ids}
        for id, awaited in waiter.awaited_indexes.items():
            if parent := self._store.submissions.get(id):
                awaited.unfinished = self._store.unfinished_indexes(parent) & waiter.indexes
        self._store.save(waiter)
        for id, awaited in waiter.awaited_indexes.items():
            if failed := self._unsuccessful(id, unsuccessful) & waiter.indexes:
                awaited.has_failures = True
                self._cancel(waiter, id, failed)

    def watch(self, waiter: Submission) -> None:
        for id, awaited in (waiter.awaited_indexes or {}).items():
            if awaited.unfinished:
                self.waiters.setdefault(id, {})[waiter.id] = waiter

    def jobs_finished(self, event: events.JobFinished) -> None:
        id = event.job.partition(".")[0]
        if not (waiters := self.waiters.get(id)):
            return
        finished = finished_indexes(event)
        for waiter in list(waiters.values()):
            awaited = (waiter.awaited_indexes or {})[id]
            if waiter.unfinished and (ended := awaited.unfinished & finished):
                awaited.unfinished -= ended
                self._store.save(waiter)
                self._store.deferred_to_check[waiter.id] = waiter
                if event.state != "succeeded":
                    awaited.has_failures = True
                    self._cancel(waiter, id, ended)
            if not (waiter.unfinished and awaited.unfinished):
                del waiters[waiter.id]
        if not waiters:
            del self.waiters[id]

    def _cancel(self, waiter: Submission, parent: str, indexes: Indexes) -> None:
        if not (waiter.unfinished and (indexes := indexes & (waiter.deferred | waiter.held))):
            return
        if len(indexes) == 1:
            # With a record the job goes to the archive. Scattered failures would otherwise make `dropped` very long.
            (index,) = indexes
            job = self._store.record(waiter, index, "held" if index in waiter.held else "deferred")
            self._store.finish(job, "cancelled", _not_succeeded(f"job {parent}.{index}"))
        else:
            self._store.cancel(waiter, indexes, _not_succeeded(f"the job with its index in the array {parent}"))


def ready_indexes(submission: Submission) -> Indexes:
    """The deferred jobs that wait for no job of the same index."""
    ready = submission.deferred
    for awaited in (submission.awaited_indexes or {}).values():
        ready -= awaited.unfinished
    return ready


def why_index_waits(submission: Submission, index: int) -> Reason | None:
    for id, awaited in (submission.awaited_indexes or {}).items():
        if index in awaited.unfinished:
            return Reason(code="dependency", message=f"it waits for job {id}.{index} to succeed")
    return None


def _not_succeeded(job: str) -> Reason:
    return Reason(code="dependency-failed", message=f"it was to run if {job} should succeed, and that job did not")
