"""Jobs as users see them, made from the scheduler's records and from the archive."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from operator import attrgetter
from typing import TypeVar, get_args

from refab_common.contracts.base import Reason
from refab_common.contracts.files import OfAttempt
from refab_common.contracts.jobs import Attempt, Job, JobSpec, State, parse_job_id
from refab_common.contracts.requests.job_tokens import GetRunningAttempt, RunningAttempt
from refab_common.contracts.requests.scheduler import (
    AttemptPage,
    Counts,
    FindRescuable,
    JobPage,
    ListAttempts,
    ListJobs,
    Progress,
    RescueJobs,
)
from refab_common.errors import NoRecord, Refused
from refab_common.indexes import Indexes
from refab_scheduler.domain.allocations.table import AllocationTable
from refab_scheduler.domain.jobs.archive import Archive, ArchivedJob
from refab_scheduler.domain.jobs.rescue import Rescues, with_archived_jobs
from refab_scheduler.domain.jobs.store import JobStore, check_index
from refab_scheduler.domain.model.jobs import AttemptRecord, JobRecord, Submission, indexes_of
from refab_scheduler.domain.queries.explain import AWAITING_GANG, Explainer
from refab_scheduler.domain.queries.pages import fill_attempt_page, fill_page, merge_pages, position

STATES: tuple[State, ...] = get_args(State)
"""The three unfinished states come first, and then the three final ones."""
ARRAY_STATES: tuple[State, ...] = ("running", "pending", "held", "failed", "cancelled", "succeeded")
"""An array is in the first of these states that any of its jobs is in."""
AWAITING_NODES = Reason(code="gang-ending", message="its script has ended, and its other nodes are finishing")
BY_INDEX = attrgetter("index")

Result = TypeVar("Result")
ArchiveRead = Callable[["ArchiveViews"], Result]
"""The second half of a query. It has copies of what it needs from the core, and so may run while the core works."""


@dataclass(eq=False, repr=False)
class ArchiveViews:
    """The views of finished submissions. They need only the archive, so they can be made while the core works."""

    archive: Archive

    def _records(self, submission: Submission) -> Mapping[int, JobRecord]:
        """The records of its unfinished jobs, by index."""
        return {}

    def _unarchived_job(self, submission: Submission, index: int) -> Job:
        """In a finished submission, only a job that was cancelled before any attempt has no row in the archive."""
        return _job(submission, index, "cancelled", submission.drop_reason(index))

    def job_of(self, submission: Submission, index: int | None = None) -> Job:
        if index is None and submission.spec.indexes and not submission.spec.spans_nodes:
            return self._array(submission)
        index = index or 0
        if index in self._unarchived(submission, None):
            return self._unarchived_job(submission, index)
        row = self.archive.jobs([submission.id], (submission.id, index - 1), None, 1)[0]
        return finished_job(submission, row.state, row.record)

    def finished_page(self, query: ListJobs, live_arrays: Sequence[Submission] = ()) -> JobPage:
        """The archived jobs of finished submissions, and those of the given unfinished ones."""
        if query.job:
            number, index = parse_job_id(query.job)
            finished = self.archive.by_ids([number] if index is None else [])
        elif query.among is not None:
            finished = self.archive.by_ids(query.among)
        else:
            finished = self.archive.submissions(query, _first_id(query))
        by_id = {submission.id: submission for submission in (*live_arrays, *finished)}
        return self._page(self._matching(by_id.values(), query), query)

    def earlier_attempts(self, job: Job, numbers: range) -> list[Attempt]:
        """Those of the attempts with these numbers that the job's view lacks."""
        number, index = parse_job_id(job.id)
        numbers = range(numbers.start, min(numbers.stop, job.earlier_attempts + 1))
        records = self.archive.earlier_attempts(number, index or 0, numbers) if numbers else []
        # If the archive lacks some, as that of a replay can, they are the first ones.
        return [record.view(at) for at, record in enumerate(records, numbers.stop - len(records))]

    def with_all_attempts(self, job: Job) -> Job:
        if not job.earlier_attempts:
            return job
        return job.with_earlier(self.earlier_attempts(job, range(1, job.attempt_count + 1)))

    def matches(self, submission: Submission, query: ListJobs) -> bool:
        is_owned = query.user in (None, submission.owner) and query.namespace in (None, submission.namespace)
        is_named = query.name is None or query.name == submission.name
        if not (is_owned and is_named and submission.submitted_at >= (query.since or 0)):
            return False
        return not query.states or any(self.counts(submission)[state] for state in query.states)

    def _matching(self, submissions: Iterable[Submission], query: ListJobs) -> list[Submission]:
        first = _first_id(query)
        in_order = sorted((one for one in submissions if one.id >= first), key=attrgetter("id"))
        return list(islice((one for one in in_order if self.matches(one, query)), query.limit))

    def _page(self, submissions: list[Submission], query: ListJobs) -> JobPage:
        may_be_more = len(submissions) == query.limit and not query.job
        jobs = islice(self._jobs_of(submissions, query), query.limit)
        page = fill_page(jobs, query.limit, str(submissions[-1].id) if may_be_more else None, query.compact)
        return page.model_copy(update={"next": page.jobs[-1].id}) if len(page.jobs) == query.limit else page

    def _jobs_of(self, submissions: list[Submission], query: ListJobs) -> Iterator[Job]:
        """The jobs that the query asks for, in order. With `fold`, an array is shown as one job."""
        if not submissions:
            return
        after = position(query.after or "0")
        folded = {one.id for one in submissions if one.spec.indexes and (query.fold or one.spec.spans_nodes)}
        by_id = {submission.id: submission for submission in submissions}
        archived = self._archived([key for key in by_id if key not in folded], after, query)

        def unarchived() -> Iterator[tuple[int, int, None, None]]:
            for submission in submissions:
                indexes = Indexes.one(0) if submission.id in folded else self._unarchived(submission, query.states)
                if query.tried:  # Only the jobs that have been given to a worker are wanted.
                    indexes &= indexes_of(self._records(submission).values())
                seen = Indexes(((0, after[1]),)) if submission.id == after[0] else Indexes()
                yield from ((submission.id, index, None, None) for index in indexes - seen)

        for number, index, state, record in heapq.merge(archived, unarchived(), key=lambda entry: entry[:2]):
            if state and record:
                yield _job(by_id[number], index, state, record.reason, record)
            else:
                yield self.job_of(by_id[number]) if number in folded else self._unarchived_job(by_id[number], index)

    def _archived(self, ids: list[int], after: tuple[int, int], query: ListJobs) -> list[ArchivedJob]:
        pages = [self.archive.jobs(ids, after, state, query.limit) for state in query.states or [None]]
        return list(islice(heapq.merge(*pages, key=lambda job: job[:2]), query.limit))

    def _unarchived(self, submission: Submission, states: Sequence[State] | None) -> Indexes:
        """The jobs that have no row in the archive and are in one of those states, or in any."""
        return submission.in_states(states or STATES, self._records(submission).values())

    def _array(self, submission: Submission) -> Job:
        """An array as one job, with the reason of the first of its jobs that is in the array's state."""
        counts = self.counts(submission)
        state = next(state for state in ARRAY_STATES if counts[state])
        reason = submission.cancel_reason if state == "cancelled" else None
        if state in ("pending", "held"):
            indexes = (state == "pending" and submission.waiting) or self._unarchived(submission, [state])
            reason = self._unarchived_job(submission, next(iter(indexes))).reason
        elif state == "cancelled" and (
            submission.spec.start_by or submission.awaited_indexes or not submission.changed_by
        ):
            # A start condition may have cancelled some of its jobs, and those have reasons of their own.
            rows = self.archive.jobs([submission.id], (0, 0), "cancelled", 1)
            reason = rows[0].record.reason if rows else submission.drop_reason(next(iter(submission.dropped)))
        elif state == "failed":
            first = self.archive.jobs([submission.id], (0, 0), "failed", 1)[0].record
            cause = first.reason or Reason(code="failed", message="failed")
            message = f"{counts['failed']} of {submission.size} jobs failed; the first, {first.id}: {cause.message}"
            reason = cause if submission.spec.gang else Reason(code=cause.code, message=message)
        whole = {"id": str(submission.id), "slurm_id": submission.id, "counts": counts, "spec": _usual_spec(submission)}
        return _job(submission, 0, state, reason).model_copy(update=whole)

    def counts(self, submission: Submission) -> dict[State, int]:
        running = sum(job.state == "running" for job in self._records(submission).values())
        held = len(submission.held)
        ended = (submission.succeeded, submission.failed, submission.cancelled)
        counts = dict(zip(STATES, (submission.unfinished - running - held, running, held, *ended), strict=True))
        if submission.spec.spans_nodes:
            # It is one job, which runs from the start of its script until its last node has finished.
            if first := self._records(submission).get(0):
                counts["running"] = first.state in ("running", "awaiting-gang")
                counts["pending"] = not (counts["running"] or held)
            return dict.fromkeys(STATES, 0) | {next(state for state in ARRAY_STATES if counts[state]): 1}
        return counts


@dataclass(eq=False, repr=False)
class JobViews(ArchiveViews):
    """The views of all jobs. They read the core's state, so they must be made and used between two steps.

    A query that may read many archived rows has two halves. A method named `start_...` reads only the core's state, and
    perhaps one row by its key. It returns an `ArchiveRead`, which the service runs outside the commit lock.
    """

    _store: JobStore
    _allocations: AllocationTable
    _rescues: Rescues
    reasons: Explainer

    def _records(self, submission: Submission) -> Mapping[int, JobRecord]:
        return self._store.records_of.get(submission.id, {})

    def _archived(self, ids: list[int], after: tuple[int, int], query: ListJobs) -> list[ArchivedJob]:
        """A page of these views has only the jobs that the core holds. See `start_page`."""
        return []

    def _unarchived_job(self, submission: Submission, index: int) -> Job:
        job = self._records(submission).get(index)
        if job and job.state == "running":
            resources = self._allocations.of(job).resources
            running = AttemptRecord(resources.node, job.started_at, requested_memory_bytes=resources.memory_bytes)
            if index == 0 and submission.spec.spans_nodes:
                running.nodes = tuple(map(self._node_of, sorted(self._records(submission).values(), key=BY_INDEX)))
            return _job(submission, index, "running", self.reasons.on_worker(job), job, running)
        if job and job.state == "awaiting-gang" and submission.spec.spans_nodes:
            return _job(submission, index, "running", AWAITING_NODES, job)
        if job and job.is_active:
            reason = self.reasons.on_worker(job) if job.state == "assigned" else AWAITING_GANG
            return _job(submission, index, "pending", reason, job)
        if index in submission.waiting:
            return _job(submission, index, "pending", self.reasons.in_queue(submission, index), job)
        if index in submission.deferred:
            return _job(submission, index, "pending", self.reasons.outside_queue(submission, index), job)
        if index in submission.held:
            return _job(submission, index, "held", self._store.hold_reason(submission, index), job)
        return super()._unarchived_job(submission, index)

    def _node_of(self, member: JobRecord) -> str:
        return self._allocations.of(member).resources.node if member.allocation_id else member.attempts[-1].node

    def find(self, text: str) -> tuple[Submission, int | None]:
        submission, index = self._store.find(text)
        submission = submission or next(iter(self.archive.by_ids([parse_job_id(text)[0]])), None)
        if submission is None:
            raise _expired(text)
        check_index(submission, index)
        return submission, index

    def id_for_slurm_id(self, slurm_id: int) -> str:
        candidates = (*self._store.submissions.values(), *self.archive.by_slurm_id(slurm_id))
        return next(filter(None, (one.job_with_slurm_id(slurm_id) for one in candidates)), str(slurm_id))

    def job(self, text: str) -> Job:
        """The job with all of its attempts, which may be too large for a message."""
        return self.with_all_attempts(self.latest(text))

    def latest(self, text: str) -> Job:
        """The job with only the attempts that are in its record."""
        return self.job_of(*self.find(text))

    def start_attempt_page(self, query: ListAttempts) -> ArchiveRead[AttemptPage]:
        job = self.latest(query.job)
        numbers = range(query.after + 1, query.after + 1 + query.limit)
        in_record = [attempt for attempt in job.attempts if attempt.number in numbers]
        return lambda views: fill_attempt_page(views.earlier_attempts(job, numbers) + in_record, job.attempt_count)

    def assigned(self, query: OfAttempt) -> Job:
        """The job, provided that the attempt is its current one and is on the node that asks."""
        job = self._store.records.get(query.job)
        is_on_node = job and self._allocations.reported_job(job.id, job.ticket, query.node)
        if not (job and is_on_node and job.assignment.attempt == query.attempt):
            raise Refused(f"attempt {query.attempt} of job {query.job} is over, or is not on node {query.node}")
        shown = self.latest(query.job).with_latest(1)
        return shown.model_copy(update={"spec": shown.spec.with_slurm_id(shown.slurm_id or 0)})

    def running_attempt(self, query: GetRunningAttempt) -> RunningAttempt:
        job = self._store.records.get(query.job)
        if not (job and job.allocation_id and job.ticket == query.ticket):
            raise Refused(f"that attempt of job {query.job} is over")
        shown = self.latest(query.job)
        node = self._allocations.by_id[job.allocation_id].resources.node
        return RunningAttempt(
            job=job.id, node=node, owner=shown.owner, unix_user=shown.unix_user, namespace=shown.namespace
        )

    def _finish(self, read: ArchiveRead[Result]) -> Result:
        return read(ArchiveViews(self.archive))

    def rescuable(self, query: FindRescuable) -> RescueJobs:
        return self._finish(self.start_rescuable(query))

    def start_rescuable(self, query: FindRescuable) -> ArchiveRead[RescueJobs]:
        submission, index = self.find(query.job)
        command = self._rescues.start_command(query, submission, index)
        is_gang = bool(submission.spec.gang)
        return lambda views: with_archived_jobs(command, query.after, is_gang, views.archive)

    def page(self, query: ListJobs) -> JobPage:
        """A page whose jobs have all of their attempts, and which may therefore be too large for a message."""
        page = self._finish(self.start_page(query))
        return page.model_copy(update={"jobs": tuple(map(self.with_all_attempts, page.jobs))})

    def start_page(self, query: ListJobs) -> ArchiveRead[JobPage]:
        live: Iterable[Submission | None] = self._store.submissions.values()
        if query.job:
            submission, index = self.find(query.job)
            if index is not None:
                job = self.job_of(submission, index)
                is_wanted = self._matching([submission], query) and job.state in (query.states or STATES)
                return lambda views: fill_page([job] if is_wanted else [], 1, None)
            live = [submission] if submission.unfinished else []
        elif query.among is not None:
            live = (self._store.submissions.get(str(number)) for number in set(query.among))
        matching = self._matching(filter(None, live), query)
        page = self._page(matching, query)
        arrays = [] if query.fold else [_archived_part(one) for one in matching if one.unfinished < one.size]
        return lambda views: merge_pages(page, views.finished_page(query, arrays), query.limit)

    def totals(self) -> Counts:
        live = [self.counts(submission) for submission in self._store.submissions.values()]
        totals = {state: sum(counts[state] for counts in live) for state in STATES[:3]}
        return Counts(jobs=totals | {state: getattr(self._store.counters, state) for state in STATES[3:]})

    def start_expired_among(self, numbers: Sequence[int]) -> ArchiveRead[set[int]]:
        ended = {n for n in numbers if n <= self._store.counters.submission and str(n) not in self._store.submissions}
        return lambda views: ended - views.archive.totals(sorted(ended)).keys()

    def progress(self, ids: Sequence[str]) -> Progress:
        return self._finish(self.start_progress(ids))

    def start_progress(self, ids: Sequence[str]) -> ArchiveRead[Progress]:
        """Counts the jobs with these ids by state. A job that is named alone and with its array counts once."""
        counts: Counter[State] = Counter()
        found = {parse_job_id(text): self._store.find(text)[0] for text in ids}
        ended: list[tuple[int, int | None]] = []
        live_arrays: dict[int, Submission] = {}
        for (number, index), live in found.items():
            if live is None:
                ended.append((number, index))
            elif index is None:
                counts.update(self.counts(live))
            elif (number, None) in found:
                continue
            elif state := self._unfinished_state(live, index):
                counts[state] += 1
            else:
                ended.append((number, index))
                live_arrays[number] = replace(live)
        return lambda views: _progress(counts, ended, live_arrays, views.archive)

    def _unfinished_state(self, submission: Submission, index: int) -> State | None:
        job = self._records(submission).get(index)
        if index in submission.held:
            return "held"
        if job and job.state == "running":
            return "running"
        return "pending" if job or index in submission.waiting or index in submission.deferred else None


def _progress(
    known: Counter[State], ended: list[tuple[int, int | None]], live_arrays: dict[int, Submission], archive: Archive
) -> Progress:
    """Adds the jobs that have ended to the known counts. Some of those jobs may belong to unfinished arrays."""
    counts = Counter({state: known[state] for state in STATES})
    whole = {number for number, index in ended if index is None}
    in_part = {number for number, index in ended if index is not None}
    totals = archive.totals(sorted(whole))
    arrays = live_arrays | {one.id: one for one in archive.by_ids(sorted(in_part - live_arrays.keys()))}
    if gone := (whole - totals.keys()) | (in_part - arrays.keys()):
        raise _expired(str(min(gone)))
    for of_submission in totals.values():
        counts.update(dict(zip(STATES[3:], of_submission, strict=True)))
    for number, index in ended:
        if index is not None:
            check_index(arrays[number], index)
            if number not in whole:
                counts[_final_state(arrays[number], index, archive)] += 1
    return Progress(jobs=dict(counts), settled=not (counts["pending"] or counts["running"]))


def _final_state(array: Submission, index: int, archive: Archive) -> State:
    return "cancelled" if index in array.dropped else archive.jobs([array.id], (array.id, index - 1), None, 1)[0].state


def _archived_part(array: Submission) -> Submission:
    """A copy of an unfinished array that has only the jobs with a row in the archive."""
    return replace(array, waiting=Indexes(), held=Indexes(), deferred=Indexes(), dropped=Indexes())


def _usual_spec(array: Submission) -> JobSpec:
    """The spec that most of an array's unfinished jobs have, or else the array's own."""
    for one in array.updated:
        if 2 * len(one.indexes - array.dropped) > array.unfinished:
            return one.changes.applied_to(array.spec)
    return array.spec


def _first_id(query: ListJobs) -> int:
    """The first submission that can have jobs on the page."""
    number, index = parse_job_id(query.after or "0")
    return number + 1 if index is None else number


def _expired(text: str) -> NoRecord:
    return NoRecord(f"job {text} has expired: it ended, and its record is no longer kept")


def finished_job(submission: Submission, state: State, record: JobRecord) -> Job:
    return _job(submission, record.index, state, record.reason, record)


def _job(
    submission: Submission,
    index: int,
    state: State,
    reason: Reason | None,
    record: JobRecord | None = None,
    running: AttemptRecord | None = None,
) -> Job:
    attempts = (record.attempts if record else []) + ([running] if running else [])
    earlier = record.earlier_attempts if record else 0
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
        attempts=tuple(attempt.view(number) for number, attempt in enumerate(attempts, earlier + 1)),
        earlier_attempts=earlier,
        spec=record.changes.applied_to(submission.spec) if record and record.changes else submission.spec_of(index),
        slurm_id=submission.slurm_id(index),
        workflow=submission.workflow,
    )
