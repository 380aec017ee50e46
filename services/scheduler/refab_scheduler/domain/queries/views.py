"""Jobs as users see them, made from the scheduler's records and from the archive."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import get_args

from refab_common.contracts.base import Reason
from refab_common.contracts.files import OfAttempt
from refab_common.contracts.jobs import Job, State, job_id, parse_job_id
from refab_common.contracts.requests.scheduler import Counts, FindRescuable, JobPage, ListJobs, Progress, RescueJobs
from refab_common.errors import NoRecord, Refused
from refab_common.indexes import Indexes
from refab_scheduler.domain.allocations.table import AllocationTable
from refab_scheduler.domain.jobs.archive import Archive
from refab_scheduler.domain.jobs.rescue import Rescues
from refab_scheduler.domain.jobs.store import JobStore, check_index
from refab_scheduler.domain.model.jobs import AttemptRecord, JobRecord, Submission
from refab_scheduler.domain.queries.explain import AWAITING_GANG, Explainer
from refab_scheduler.domain.queries.pages import fill_page, merge_pages, position

STATES: tuple[State, ...] = get_args(State)
"""The three unfinished states come first, and then the three final ones."""
ARRAY_STATES: tuple[State, ...] = ("running", "pending", "held", "failed", "cancelled", "succeeded")
"""An array is in the first of these states that any of its jobs is in."""


@dataclass(eq=False, repr=False)
class ArchiveViews:
    """The views of finished submissions. They need only the archive, so they can be made while the core works."""

    _archive: Archive

    def _records(self, submission: Submission) -> Mapping[int, JobRecord]:
        """The records of its unfinished jobs, by index."""
        return {}

    def _unarchived_job(self, submission: Submission, index: int) -> Job:
        """In a finished submission, only a job that was cancelled before any attempt has no row in the archive."""
        return _job(submission, index, "cancelled", submission.cancel_reason, [])

    def job_of(self, submission: Submission, index: int | None = None) -> Job:
        if index is None and submission.spec.indexes:
            return self._array(submission)
        index = index or 0
        if index in self._unarchived(submission, None):
            return self._unarchived_job(submission, index)
        row = self._archive.jobs([submission.id], (submission.id, index - 1), None, 1)[0]
        return finished_job(submission, row.state, row.record)

    def finished_page(self, query: ListJobs) -> JobPage:
        if query.job:
            number, index = parse_job_id(query.job)
            return self._page(self._archive.by_ids([number] if index is None else []), query)
        if query.among is not None:
            return self._page(self._archive.by_ids(query.among), query)
        return self._page(self._archive.submissions(query, _first_id(query)), query)

    def matches(self, submission: Submission, query: ListJobs) -> bool:
        is_owned = query.user in (None, submission.owner) and query.namespace in (None, submission.namespace)
        is_named = query.name is None or query.name == submission.name
        if not (is_owned and is_named and submission.submitted_at >= (query.since or 0)):
            return False
        return query.state is None or self.counts(submission)[query.state] > 0

    def _matching(self, submissions: Iterable[Submission], query: ListJobs) -> list[Submission]:
        first = _first_id(query)
        in_order = sorted(submissions, key=lambda submission: submission.id)
        return list(islice((one for one in in_order if one.id >= first and self.matches(one, query)), query.limit))

    def _page(self, candidates: Iterable[Submission], query: ListJobs) -> JobPage:
        submissions = self._matching(candidates, query)
        may_be_more = len(submissions) == query.limit and not query.job
        jobs = islice(self._jobs_of(submissions, query), query.limit)
        page = fill_page(jobs, query.limit, str(submissions[-1].id) if may_be_more else None)
        return page.model_copy(update={"next": page.jobs[-1].id}) if len(page.jobs) == query.limit else page

    def _jobs_of(self, submissions: list[Submission], query: ListJobs) -> Iterator[Job]:
        """The jobs that the query asks for, in order. With `fold`, an array is shown as one job."""
        if not submissions:
            return
        after = position(query.after or "0")
        folded = {submission.id for submission in submissions if query.fold and submission.spec.indexes}
        by_id = {submission.id: submission for submission in submissions}
        archived = self._archive.jobs([key for key in by_id if key not in folded], after, query.state, query.limit)

        def unarchived() -> Iterator[tuple[int, int, None, None]]:
            for submission in submissions:
                indexes = Indexes.one(0) if submission.id in folded else self._unarchived(submission, query.state)
                if query.tried:  # Only the jobs that have been given to a worker are wanted.
                    indexes &= Indexes.of((index, index) for index in self._records(submission))
                seen = Indexes(((0, after[1]),)) if submission.id == after[0] else Indexes()
                yield from ((submission.id, index, None, None) for index in indexes - seen)

        for number, index, state, record in heapq.merge(archived, unarchived(), key=lambda entry: entry[:2]):
            if state and record:
                yield _job(by_id[number], index, state, record.reason, record.attempts)
            else:
                yield self._array(by_id[number]) if number in folded else self._unarchived_job(by_id[number], index)

    def _unarchived(self, submission: Submission, state: State | None) -> Indexes:
        """The jobs that have no row in the archive and are in that state, or in any."""
        active = [job for job in self._records(submission).values() if job.is_active]
        not_running = Indexes.of((job.index, job.index) for job in active if job.state != "running")
        by_state = {
            "pending": submission.waiting | submission.deferred | not_running,
            "running": Indexes.of((job.index, job.index) for job in active if job.state == "running"),
            "held": submission.held,
            "cancelled": submission.dropped,
        }
        if state:
            return by_state.get(state, Indexes())
        return Indexes.of(part for indexes in by_state.values() for part in indexes.ranges)

    def _array(self, submission: Submission) -> Job:
        """An array as one job, with the reason of the first of its jobs that is in the array's state."""
        counts = self.counts(submission)
        state = next(state for state in ARRAY_STATES if counts[state])
        reason = submission.cancel_reason if state == "cancelled" else None
        if state in ("pending", "held"):
            indexes = (state == "pending" and submission.waiting) or self._unarchived(submission, state)
            reason = self._unarchived_job(submission, next(iter(indexes))).reason
        elif state == "failed":
            first = self._archive.jobs([submission.id], (0, 0), "failed", 1)[0].record
            cause = first.reason or Reason(code="failed", message="failed")
            message = f"{counts['failed']} of {submission.size} jobs failed; the first, {first.id}: {cause.message}"
            reason = cause if submission.spec.gang else Reason(code=cause.code, message=message)
        return _job(submission, 0, state, reason, []).model_copy(update={"id": str(submission.id), "counts": counts})

    def counts(self, submission: Submission) -> dict[State, int]:
        running = sum(job.state == "running" for job in self._records(submission).values())
        held = len(submission.held)
        ended = (submission.succeeded, submission.failed, submission.cancelled)
        return dict(zip(STATES, (submission.unfinished - running - held, running, held, *ended), strict=True))


@dataclass(eq=False, repr=False)
class JobViews(ArchiveViews):
    """The views of all jobs. They read the core's state, so they must be made and used between two steps."""

    _store: JobStore
    _allocations: AllocationTable
    _rescues: Rescues
    reasons: Explainer

    def _records(self, submission: Submission) -> Mapping[int, JobRecord]:
        return self._store.records_of.get(submission.id, {})

    def _unarchived_job(self, submission: Submission, index: int) -> Job:
        job = self._records(submission).get(index)
        attempts = job.attempts if job else []
        if job and job.state == "running":
            resources = self._allocations.of(job).resources
            running = AttemptRecord(resources.node, job.started_at, requested_memory_bytes=resources.memory_bytes)
            return _job(submission, index, "running", self.reasons.on_worker(job), [*attempts, running])
        if job and job.is_active:
            reason = self.reasons.on_worker(job) if job.state == "assigned" else AWAITING_GANG
            return _job(submission, index, "pending", reason, attempts)
        if index in submission.waiting:
            return _job(submission, index, "pending", self.reasons.in_queue(submission, index), attempts)
        if index in submission.deferred:
            return _job(submission, index, "pending", self.reasons.outside_queue(submission), attempts)
        if index in submission.held:
            reason = (job and job.reason) or self._store.hold_reason(submission, index)
            return _job(submission, index, "held", reason, attempts)
        return super()._unarchived_job(submission, index)

    def find(self, text: str) -> tuple[Submission, int | None]:
        submission, index = self._store.find(text)
        submission = submission or next(iter(self._archive.by_ids([parse_job_id(text)[0]])), None)
        if submission is None:
            raise _expired(text)
        check_index(submission, index)
        return submission, index

    def job(self, text: str) -> Job:
        return self.job_of(*self.find(text))

    def assigned(self, query: OfAttempt) -> Job:
        """The job, provided that the attempt is its current one and is on the node that asks."""
        job = self._store.records.get(query.job)
        is_on_node = job and self._allocations.reported_job(job.id, job.ticket, query.node)
        if not (job and is_on_node and job.assignment.attempt == query.attempt):
            raise Refused(f"attempt {query.attempt} of job {query.job} is over, or is not on node {query.node}")
        return self.job(query.job)

    def rescuable(self, query: FindRescuable) -> RescueJobs:
        return self._rescues.make_command(query, *self.find(query.job), self._archive)

    def page(self, query: ListJobs) -> JobPage:
        return merge_pages(self.live_page(query), self.finished_page(query), query.limit)

    def live_page(self, query: ListJobs) -> JobPage:
        """The part of a page that comes from unfinished submissions. It also answers a query for a single index."""
        if not query.job:
            live = self._store.submissions.values()
            return self._page((one for one in live if query.among is None or one.id in query.among), query)
        submission, index = self.find(query.job)
        if index is None:
            return self._page([submission] if submission.unfinished else [], query)
        job = self.job_of(submission, index)
        return JobPage(jobs=(job,) if self._matching([submission], query) and query.state in (None, job.state) else ())

    def totals(self) -> Counts:
        live = [self.counts(submission) for submission in self._store.submissions.values()]
        totals = {state: sum(counts[state] for counts in live) for state in STATES[:3]}
        return Counts(jobs=totals | {state: getattr(self._store.counters, state) for state in STATES[3:]})

    def expired_among(self, numbers: Sequence[int]) -> set[int]:
        ended = {n for n in numbers if n <= self._store.counters.submission and str(n) not in self._store.submissions}
        return ended - {submission.id for submission in self._archive.by_ids(sorted(ended))}

    def progress(self, ids: Sequence[str]) -> Progress:
        """Counts the jobs with these ids by state. A job that is named alone and with its array counts once."""
        totals = Counter(dict.fromkeys(STATES, 0))
        found = {parse_job_id(text): self._store.find(text)[0] for text in ids}
        named_whole = {number: live for (number, index), live in found.items() if index is None}
        ended = [number for number, live in named_whole.items() if live is None]
        finished = self._archive.by_ids(ended)
        if gone := set(ended) - {one.id for one in finished}:
            raise _expired(str(min(gone)))
        for submission in (*filter(None, named_whole.values()), *finished):
            totals.update(self.counts(submission))
        for number, index in found:
            if number not in named_whole:
                totals[self.job(job_id(number, index)).state] += 1
            elif index is not None:
                self.find(job_id(number, index))  # An index that the array does not have is an error here too.
        return Progress(jobs=dict(totals), settled=not (totals["pending"] or totals["running"]))


def _first_id(query: ListJobs) -> int:
    """The first submission that can have jobs on the page."""
    number, index = parse_job_id(query.after or "0")
    return number + 1 if index is None else number


def _expired(text: str) -> NoRecord:
    return NoRecord(f"job {text} has expired: it ended, and its record is no longer kept")


def finished_job(submission: Submission, state: State, record: JobRecord) -> Job:
    return _job(submission, record.index, state, record.reason, record.attempts)


def _job(submission: Submission, index: int, state: State, reason: Reason | None, attempts: list[AttemptRecord]) -> Job:
    last = attempts[-1] if attempts and state != "pending" else AttemptRecord("")
    return Job(
        id=submission.job_id(index),
        name=submission.name,
        owner=submission.owner,
        unix_user=submission.unix_user,
        namespace=submission.namespace,
        submitted_at=submission.submitted_at,
        state=state,
        reason=reason,
        exit_code=last.exit_code,
        peak_memory_bytes=last.peak_memory_bytes,
        attempts=tuple(attempt.view(number) for number, attempt in enumerate(attempts, 1)),
        spec=submission.spec,
        workflow=submission.workflow,
    )
