"""Jobs as users see them, from the live records and the archive of finished ones."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import islice
from typing import NamedTuple, Protocol, get_args

from refab_common.bus.wire import PACKED_BYTES
from refab_common.contracts.base import Reason
from refab_common.contracts.files import OfAttempt
from refab_common.contracts.jobs import Attempt, Job, State, job_id, parse_job_id
from refab_common.contracts.requests.scheduler import Counts, FindRescuable, JobPage, ListJobs, Progress, RescueJobs
from refab_common.errors import Refused
from refab_common.indexes import MAX_INDEX, Indexes
from refab_scheduler.domain.core import SchedulerCore
from refab_scheduler.domain.jobs.store import check_index, expired
from refab_scheduler.domain.model.jobs import Submission, Tried, Try
from refab_scheduler.domain.queries.explain import PARKED, Reasons

STATES: tuple[State, ...] = get_args(State)
ARRAY_STATES: tuple[State, ...] = ("running", "pending", "held", "failed", "cancelled", "succeeded")
"""An array is in the first of these that any of its jobs is in."""


class Ended(NamedTuple):
    submission: int
    position: int
    state: State
    job: Tried


class Archive(Protocol):
    def submissions(self, query: ListJobs, first: int) -> list[Submission]:
        """Finished submissions from `first` on that match the query, in order and up to its limit."""

    def named(self, ids: Sequence[int]) -> list[Submission]: ...

    def jobs(self, ids: Sequence[int], after: tuple[int, int], state: State | None, limit: int) -> list[Ended]: ...


class Views:
    def __init__(self, core: SchedulerCore, archive: Archive, now: float = 0) -> None:
        core.now = max(core.now, now)  # Reasons depend on the time, and the last step may be long ago.
        self._book, self._lanes, self._archive = core.store, core.lanes, archive
        self.reasons, self._rescues = Reasons(core), core.rescues

    def find(self, text: str) -> tuple[Submission, int | None]:
        submission, index = self._book.find(text)
        submission = submission or next(iter(self._archive.named([parse_job_id(text)[0]])), None)
        if submission is None:
            raise expired(text)
        check_index(submission, index)
        return submission, index

    def job(self, text: str) -> Job:
        return self.job_of(*self.find(text))

    def assigned(self, query: OfAttempt) -> Job:
        job = self._book.tried.get(query.job)
        if not (job and job.run.attempt == query.attempt and self._lanes.current(job.id, job.ticket, query.node)):
            raise Refused(f"attempt {query.attempt} of job {query.job} is over, or is not on node {query.node}")
        return self.job(query.job)

    def job_of(self, submission: Submission, index: int | None = None) -> Job:
        if index is None and submission.spec.indexes:
            return self._array(submission)
        position = index or 0
        if position in self._unarchived(submission, None):
            return self._live(submission, position)
        _, _, state, ended = self._archive.jobs([submission.id], (submission.id, position - 1), None, 1)[0]
        return _job(submission, position, state, ended.reason, ended.attempts)

    def rescuable(self, query: FindRescuable) -> RescueJobs:
        return self._rescues.find(query, *self.find(query.job), self._archive)

    def page(self, query: ListJobs) -> JobPage:
        number, index = parse_job_id(query.after or "0")
        after = (number, MAX_INDEX if index is None else index)
        submissions = self._matching(query, number + (index is None))
        if query.job and parse_job_id(query.job)[1] is not None:
            job = self.job(query.job)
            return JobPage(jobs=(job,) if submissions and query.state in (None, job.state) else ())
        jobs: list[Job] = []
        size = 0
        for job in self._expand(submissions, query, after):
            size += len(job.model_dump_json())
            if jobs and size > PACKED_BYTES:
                return JobPage(jobs=tuple(jobs), next=jobs[-1].id)
            jobs.append(job)
            if len(jobs) == query.limit:
                return JobPage(jobs=tuple(jobs), next=job.id)
        more = len(submissions) == query.limit and not query.job
        return JobPage(jobs=tuple(jobs), next=job_id(submissions[-1].id, None) if more else None)

    def _matching(self, query: ListJobs, first: int) -> list[Submission]:
        live = [self.find(query.job)[0]] if query.job else list(self._book.submissions.values())
        if query.among is not None and not query.job:
            live = [one for one in live if one.id in query.among]
            live += self._archive.named([n for n in query.among if str(n) not in self._book.submissions])
        live.sort(key=lambda submission: submission.id)  # A reserved id or a rescue comes out of turn.
        matching = (
            submission
            for submission in live
            if submission.id >= first
            and matches(submission, query)
            and (query.state is None or self.counts(submission)[query.state])
        )
        finished = [] if query.job or query.among is not None else self._archive.submissions(query, first)
        return list(islice(heapq.merge(matching, finished, key=lambda submission: submission.id), query.limit))

    def _expand(self, submissions: list[Submission], query: ListJobs, after: tuple[int, int]) -> Iterator[Job]:
        folded = {submission.id for submission in submissions if query.fold and submission.spec.indexes}
        by_id = {submission.id: submission for submission in submissions}
        ended = self._archive.jobs(
            [number for number in by_id if number not in folded], after, query.state, query.limit
        )

        def others() -> Iterator[tuple[int, int, None, None]]:
            for submission in submissions:
                indexes = Indexes.one(0) if submission.id in folded else self._unarchived(submission, query.state)
                if query.tried:
                    indexes &= Indexes.of((index, index) for index in self._book.tried_of.get(submission.id, ()))
                seen = Indexes(((0, after[1]),)) if submission.id == after[0] else Indexes()
                yield from ((submission.id, index, None, None) for index in indexes - seen)

        for number, index, state, tried in heapq.merge(ended, others(), key=lambda entry: entry[:2]):
            if state and tried:
                yield _job(by_id[number], index, state, tried.reason, tried.attempts)
            else:
                yield self._array(by_id[number]) if number in folded else self._live(by_id[number], index)

    def _unarchived(self, submission: Submission, state: State | None) -> Indexes:
        placed = [job for job in self._book.tried_of.get(submission.id, {}).values() if job.slot or job.parked]
        by_state = {
            "pending": submission.waiting
            | submission.deferred
            | Indexes.of((j.index, j.index) for j in placed if j.started_at is None),
            "running": Indexes.of((job.index, job.index) for job in placed if job.started_at is not None),
            "held": submission.held,
            "cancelled": submission.dropped,
        }
        return Indexes.of(
            part for name, indexes in by_state.items() if state in (None, name) for part in indexes.ranges
        )

    def _live(self, submission: Submission, index: int) -> Job:
        job = self._book.tried_of.get(submission.id, {}).get(index)
        attempts = job.attempts if job else []
        if job and job.slot:
            reason = self.reasons.on_worker(job)
            if job.started_at is None:
                return _job(submission, index, "pending", reason, attempts)
            allocation = self._lanes.by_id[job.slot].slot.allocation
            running = Try(allocation.node, job.started_at, requested_memory_bytes=allocation.memory_bytes)
            return _job(submission, index, "running", reason, [*attempts, running])
        if job and job.parked:
            return _job(submission, index, "pending", PARKED, attempts)
        if index in submission.waiting:
            return _job(submission, index, "pending", self.reasons.in_queue(submission, index), attempts)
        if index in submission.deferred:
            return _job(submission, index, "pending", self.reasons.outside_queue(submission), attempts)
        if index in submission.held:
            return _job(
                submission, index, "held", (job and job.reason) or self._book.hold_reason(submission, index), attempts
            )
        return _job(submission, index, "cancelled", submission.cancel_reason, attempts)

    def _array(self, submission: Submission) -> Job:
        counts = self.counts(submission)
        state = next(state for state in ARRAY_STATES if counts[state])
        reason = submission.cancel_reason if state == "cancelled" else None
        if state in ("pending", "held"):
            indexes = (state == "pending" and submission.waiting) or self._unarchived(submission, state)
            reason = self._live(submission, next(iter(indexes))).reason
        elif state == "failed":
            first = self._archive.jobs([submission.id], (0, 0), "failed", 1)[0].job
            cause = first.reason or Reason(code="failed", message="failed")
            message = f"{counts['failed']} of {submission.size} jobs failed; the first, {first.id}: {cause.message}"
            reason = cause if submission.spec.gang else Reason(code=cause.code, message=message)
        return _job(submission, 0, state, reason, []).model_copy(update={"id": str(submission.id), "counts": counts})

    def counts(self, submission: Submission) -> dict[State, int]:
        running = sum(job.started_at is not None for job in self._book.tried_of.get(submission.id, {}).values())
        held = len(submission.held)
        ended = (submission.succeeded, submission.failed, submission.cancelled)
        return dict(zip(STATES, (submission.unfinished - running - held, running, held, *ended), strict=True))

    def totals(self) -> Counts:
        live, counters = (
            [self.counts(submission) for submission in self._book.submissions.values()],
            self._book.counters,
        )
        totals = {state: sum(counts[state] for counts in live) for state in STATES}
        return Counts(jobs=totals | {state: getattr(counters, state) for state in STATES[3:]})

    def expired_among(self, numbers: Sequence[int]) -> set[int]:
        ended = {n for n in numbers if n <= self._book.counters.submission and str(n) not in self._book.submissions}
        return ended - {submission.id for submission in self._archive.named(sorted(ended))}

    def progress(self, ids: Sequence[str]) -> Progress:
        totals = dict.fromkeys(STATES, 0)
        found = {parse_job_id(text): self._book.find(text)[0] for text in ids}
        whole = {number: live for (number, index), live in found.items() if index is None}
        finished = self._archive.named([number for number, live in whole.items() if live is None])
        if gone := {number for number, live in whole.items() if live is None} - {one.id for one in finished}:
            raise expired(str(min(gone)))
        for submission in (*filter(None, whole.values()), *finished):
            for state, count in self.counts(submission).items():
                totals[state] += count
        for number, index in found:
            if index is not None:
                totals[self.job(job_id(number, index)).state] += number not in whole
        return Progress(jobs=totals, settled=not (totals["pending"] or totals["running"]))


def matches(submission: Submission, query: ListJobs) -> bool:
    owned = query.user in (None, submission.owner) and query.namespace in (None, submission.namespace)
    return (
        owned
        and (query.name is None or query.name == submission.name)
        and submission.submitted_at >= (query.since or 0)
    )


def _job(submission: Submission, index: int, state: State, reason: Reason | None, attempts: list[Try]) -> Job:
    last = attempts[-1] if attempts and state != "pending" else Try("")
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
        attempts=tuple(Attempt(number=number, **asdict(attempt)) for number, attempt in enumerate(attempts, 1)),
        spec=submission.spec,
        workflow=submission.workflow,
    )
