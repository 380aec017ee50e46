"""The store of unfinished jobs, which moves them from state to state. Where they run is decided elsewhere."""

from collections.abc import Iterator
from typing import Any

from refab_common.contracts import events
from refab_common.contracts.base import Reason
from refab_common.contracts.jobs import FIRST_SLURM_ID_OF_ARRAYS, JobSpec, Shape, Stream, parse_job_id
from refab_common.contracts.jobs.changes import SpecChanges
from refab_common.contracts.requests.scheduler import SubmitJob
from refab_common.core import Core, Records
from refab_common.errors import NoRecord, NotFound
from refab_common.indexes import MAX_RANGES, Indexes
from refab_scheduler.domain.jobs.archive import REVIVED
from refab_scheduler.domain.jobs.attempt_history import ATTEMPTS_IN_RECORD, archive_attempts
from refab_scheduler.domain.jobs.specs import JobSpecs, SameJobs
from refab_scheduler.domain.model.job_states import RANGE_STATES, TRANSITIONS, FinalState, IllegalTransition, JobState
from refab_scheduler.domain.model.jobs import Counters, JobRecord, Submission, indexes_of
from refab_scheduler.domain.model.queues import Queue
from refab_scheduler.domain.queues.table import QueueTable

RESTORED = Reason(
    code="restored",
    message="it may have run since the backup that the cluster was restored from; check, then release or cancel it",
)


class JobStore:
    """The owner of all unfinished submissions, and of the records of their jobs.

    Only this class puts jobs into a submission's ranges or takes them out, and it checks each such move against the
    table in `job_states`. It keeps the queues' counts in step, emits the jobs' events, and archives what has ended.

    The *ranges* are the sets of indexes `waiting`, `held` and `deferred`. A job needs a record of its own only once it
    has been given to a worker. One that is cancelled before that is only noted in the set `dropped`.
    """

    def __init__(self, core: Core, queues: QueueTable) -> None:
        self._core = core
        self._queues = queues
        self.submissions = Records(core, "submissions", Submission)
        self.specs = JobSpecs(self.submissions, queues)
        self.records = Records(core, "tried", JobRecord)  # The stored kind keeps an older name.
        self._counters = Records(core, "counters", Counters)
        self._held_by_restore = Records(core, "in-doubt", Indexes)  # The stored kind keeps an older name.
        self._skipped_ids = Records(core, "skipped-ids", tuple[int, int])
        """For each restore, the last id before the gap that it left, and the first id after it."""

    def reindex(self) -> None:
        self.counters = self._counters.get("all") or Counters()
        self._queues.reindex(self.submissions.values())
        self.deferred_to_check = {one.id: one for one in self.submissions.values() if one.deferred}
        """The submissions whose deferred jobs may have become ready. `Dependencies` empties it in each step."""
        self.records_of: dict[int, dict[int, JobRecord]] = {one.id: {} for one in self.submissions.values()}
        """The records by submission and index."""
        for job in self.records.values():
            self.records_of[job.submission][job.index] = job
            if job.allocation_id:
                job.state = "assigned" if job.started_at is None else "running"
            elif job.awaits_gang:
                job.state = "awaiting-gang"
            for state in RANGE_STATES:
                if job.index in getattr(self.submission_of(job), state):
                    job.state = state

    def save(self, submission: Submission) -> None:
        self.submissions.put(str(submission.id), submission)

    def save_job(self, job: JobRecord) -> None:
        self.records.put(job.id, job)

    # Ids

    def counters_to_change(self) -> Counters:
        return self._counters.put("all", self.counters)

    def new_id(self) -> int:
        counters = self.counters_to_change()
        counters.submission += 1
        if counters.submission >= FIRST_SLURM_ID_OF_ARRAYS:  # A restore can skip this far.
            counters.submission = max(counters.submission, counters.slurm_id + 1)
        return counters.submission

    def _new_slurm_ids(self, count: int) -> int:
        """Returns the first of `count` integers in a row that are no other job's id or Slurm id."""
        counters = self.counters_to_change()
        first = max(counters.slurm_id, counters.submission) + 1
        counters.slurm_id = first + count - 1
        return first

    def skip_ids(self, following: int) -> None:
        """After a restore, leave a gap for the ids that may have been given out since the backup."""
        last = self.last_id_up_to(self.counters.submission)
        self._skipped_ids.put(str(last), (last, following))
        self.counters.slurm_id += max(0, following - 1 - self.counters.submission)
        self.counters_to_change().submission = following - 1

    def last_id_up_to(self, number: int) -> int:
        """The number itself, or the last id before the gap if a restore has skipped it."""
        return next((last for last, following in self._skipped_ids.values() if last < number < following), number)

    # Looking jobs up

    def submission_of(self, job: JobRecord) -> Submission:
        return self.submissions[str(job.submission)]

    def find(self, text: str) -> tuple[Submission | None, int | None]:
        """Look up a job id. The submission is None if it has ended, and the index is None if the id means all jobs."""
        number, index = parse_job_id(text)
        submission = self.submissions.get(str(number))
        if not 0 < number <= self.counters.submission:
            raise NotFound(f"there is no job {text}; `refab jobs` lists them")
        if submission:
            check_index(submission, index)
        elif self.last_id_up_to(number) != number:
            raise NoRecord(f"job {text} is not in the backup that the cluster was restored from")
        return submission, index

    def records_among(self, submission: Submission, indexes: Indexes) -> list[JobRecord]:
        """The records that exist of these jobs, oldest first."""
        return [job for job in self.records_of[submission.id].values() if job.index in indexes]

    def active_among(self, submission: Submission, indexes: Indexes) -> list[JobRecord]:
        return [job for job in self.records_among(submission, indexes) if job.is_active]

    def _records_in(self, submission: Submission, indexes: Indexes) -> list[JobRecord]:
        """The same records by index. This is quick even if there are very many indexes, or very many records."""
        records = self.records_of[submission.id]
        if not records:
            return []
        if len(indexes) > len(records):
            indexes &= indexes_of(records.values())
        return [records[index] for index in indexes if index in records]

    def record(self, submission: Submission, index: int, state: JobState) -> JobRecord:
        """The job's record. If it has none, one is made in the given state."""
        records = self.records_of[submission.id]
        if index not in records:
            records[index] = JobRecord(submission.job_id(index), submission.id, index, state=state)
        return records[index]

    def unfinished_indexes(self, submission: Submission) -> Indexes:
        recorded = indexes_of(self.records_of[submission.id].values())
        return submission.waiting | submission.held | submission.deferred | recorded

    def is_settled(self, number: int, index: int | None) -> bool:
        """Whether the job, or every job of the submission, has ended or is held."""
        if (submission := self.submissions.get(str(number))) is None:
            return True
        if index is None:
            return submission.unfinished == len(submission.held)
        job = self.records_of[number].get(index)
        return not (index in submission.waiting or index in submission.deferred or (job and job.is_active))

    def hold_reason(self, submission: Submission, index: int) -> Reason:
        if (job := self.records_of[submission.id].get(index)) and job.reason:
            return job.reason
        if submission.image_read and index in submission.image_read.held:
            return submission.image_read.hold_reason
        return RESTORED if index in self.held_by_restore(submission) else submission.hold_reason

    def held_by_restore(self, submission: Submission) -> Indexes:
        return self._held_by_restore.get(str(submission.id), Indexes())

    # Changing states

    def move(self, submission: Submission, indexes: Indexes, source: JobState, target: JobState) -> None:
        """Move jobs that are all in one state to another. It emits nothing; the methods below do that."""
        if target not in TRANSITIONS[source]:
            raise IllegalTransition(f"the jobs {indexes} of {submission.id} cannot go from {source} to {target}")
        if not indexes:
            return
        if source in RANGE_STATES:
            if missing := indexes - getattr(submission, source):
                raise IllegalTransition(f"the jobs {missing} of {submission.id} are not {source}")
            setattr(submission, source, getattr(submission, source) - indexes)
        if target in RANGE_STATES:
            setattr(submission, target, getattr(submission, target) | indexes)
        for job in self._records_in(submission, indexes):
            job.move_to(target)
        if "waiting" in (source, target):
            self._queues.count_by_shape(submission, indexes, 1 if target == "waiting" else -1)
        if source == "held":
            self._forget_hold_reasons(submission, indexes)
        self.save(submission)

    def _forget_hold_reasons(self, submission: Submission, indexes: Indexes) -> None:
        if submission.image_read:
            submission.image_read.held -= indexes
        restored = self._held_by_restore.drop(str(submission.id))
        if restored and (still_held := restored & submission.held):
            self._held_by_restore.put(str(submission.id), still_held)

    def accept(self, request: SubmitJob, spec: JobSpec, shape: Shape, indexes: Indexes) -> Submission:
        number = int(request.id) if request.id else self.new_id()
        size = len(indexes)
        submission = Submission(
            number, spec, request.environment, shape.owner, shape.namespace, shape.id, self._core.now, size
        )
        submission.unix_user = request.unix_user
        submission.first_slurm_id = self._new_slurm_ids(size) if spec.array else None
        self._add(submission, shape)
        self._core.emit(events.JobSubmitted(job=str(number), jobs=size, owner=request.owner, shape=shape.id, spec=spec))
        if spec.hold:
            submission.changed_by = request.owner
            self.move(submission, indexes, "new", "held")
            self._announce_hold(submission, indexes, submission.hold_reason)
        else:
            self._enqueue_or_defer(submission, indexes, "new")
        return submission

    def _add(self, submission: Submission, shape: Shape) -> None:
        self._queues.join(shape)
        self._queues.count_unfinished_jobs(submission, submission.unfinished)
        self.records_of[submission.id] = {}
        self.save(submission)

    def _enqueue_or_defer(self, submission: Submission, indexes: Indexes, source: JobState) -> None:
        if submission.spec.is_deferred_at_first:
            self.move(submission, indexes, source, "deferred")
            self.deferred_to_check[submission.id] = submission
        else:
            self.enqueue(submission, indexes, source)

    def enqueue(self, submission: Submission, indexes: Indexes, source: JobState) -> None:
        self.move(submission, indexes, source, "waiting")
        self.request_placement(submission, indexes)

    def check_conditions_again(self, submission: Submission) -> None:
        """After an update, take the waiting jobs out of their queues until their start conditions have been checked."""
        if submission.spec.begin or submission.spec.singleton:
            self.move(submission, submission.waiting, "waiting", "deferred")
        self.deferred_to_check[submission.id] = submission

    def request_placement(self, submission: Submission, indexes: Indexes) -> None:
        """Announce with `build-requested` that these waiting jobs need a place."""
        for shape in submission.shapes:
            if of_shape := submission.with_shape(indexes, shape):
                self._queues.note_cause(self._queues.by_id[shape])
                is_part = submission.deferred and len(of_shape) > 1
                part = str(of_shape) if is_part and len(of_shape.ranges) <= MAX_RANGES else None
                self._core.emit(events.BuildRequested(shape=shape, job=_name_of(submission, of_shape), indexes=part))

    def take(self, queue: Queue, count: int) -> tuple[Submission, list[JobRecord]]:
        """Take up to `count` jobs of the queue's oldest submission, for the caller to give to an allocation."""
        submission = queue.submissions[0]
        taken, left = submission.waiting_in(queue.id).take(count)
        submission.waiting = submission.waiting - taken if submission.resized else left
        self._queues.count_waiting(submission, queue, -len(taken))
        queue.record.served_at = self._core.now
        self._queues.save(queue)
        self.save(submission)
        jobs = [self.record(submission, index, "waiting") for index in taken]
        for job in jobs:
            job.move_to("assigned")
        return submission, jobs

    def put_back(self, job: JobRecord) -> None:
        """Queue a job that has left its worker unfinished, unless it is to be held or cancelled."""
        submission = self.submission_of(job)
        index = Indexes.one(job.index)
        action = job.requested_action
        job.requested_action = None
        if action == "cancel":
            self.finish(job, "cancelled", submission.cancel_reason)
            return
        if job.next_changes:
            self.specs.apply_next_changes(submission, job)
        if job.reason or action == "hold":
            self.move(submission, index, job.state, "held")
            self._announce_hold(submission, index, job.reason or submission.hold_reason)
        else:
            self.move(submission, index, job.state, "waiting")
            if (submission.spec.begin or 0) > self._core.now:  # An update has postponed it while it was on a worker.
                self.check_conditions_again(submission)
        if job.attempt_count or job.reason:
            self.save_job(job)
        else:
            self._forget(job)

    def hold(self, submission: Submission, indexes: Indexes, reason: Reason) -> Indexes:
        """Hold those of the jobs that are waiting or deferred, and return them."""
        deferred, waiting = submission.deferred & indexes, submission.waiting & indexes
        self.move(submission, deferred, "deferred", "held")
        self.move(submission, waiting, "waiting", "held")
        if held := deferred | waiting:
            self._announce_hold(submission, held, reason)
        return held

    def hold_after_restore(self, submission: Submission) -> None:
        if held := self.hold(submission, submission.indexes, RESTORED):
            key = str(submission.id)
            self._held_by_restore.put(key, self._held_by_restore.get(key, Indexes()) | held)

    def _announce_hold(self, submission: Submission, indexes: Indexes, reason: Reason) -> None:
        for subject in _event_subjects(submission, indexes):
            self._core.emit(events.JobHeld(**subject, reason=reason))

    def announce_update(
        self, submission: Submission, jobs: SameJobs, changes: SpecChanges, user: str, after_recall: bool = False
    ) -> None:
        for subject in _event_subjects(submission, jobs.indexes):
            details: dict[str, Any] = {"user": user, "new_shape": jobs.shape.id, "after_recall": after_recall}
            self._core.emit(events.JobUpdated(**subject, changes=changes, needs=jobs.shape, **details))

    def release(self, submission: Submission, indexes: Indexes) -> int:
        if released := submission.held & indexes:
            for job in self._records_in(submission, released):
                job.reason = None
                job.losses = 0
                self.save_job(job)
            for subject in _event_subjects(submission, released):
                self._core.emit(events.JobReleased(**subject))
            self._enqueue_or_defer(submission, released, "held")
        return len(released)

    def cancel(self, submission: Submission, indexes: Indexes, own_reason: Reason | None = None) -> int:
        """Cancel those of the jobs that are not on a worker, and return how many they are."""
        reason = own_reason or submission.cancel_reason
        cancelled = Indexes()
        for state in RANGE_STATES:
            part = getattr(submission, state) & indexes
            self.move(submission, part, state, "cancelled")
            cancelled |= part
        recorded = self.records_among(submission, cancelled)
        if unrecorded := cancelled - indexes_of(recorded):
            submission.dropped |= unrecorded
            if own_reason:
                submission.drop_reasons = [*(submission.drop_reasons or ()), (own_reason, unrecorded)]
            for subject in _event_subjects(submission, unrecorded):
                self._core.emit(events.JobFinished(**subject, state="cancelled", reason=reason))
            self._count_ended(submission, "cancelled", len(unrecorded))
        for job in recorded:
            self._archive_job(submission, job, "cancelled", reason)
        return len(cancelled)

    def finish(self, job: JobRecord, state: FinalState, reason: Reason | None = None) -> None:
        submission = self.submission_of(job)
        if job.state in RANGE_STATES:
            self.move(submission, Indexes.one(job.index), job.state, state)
        else:
            job.move_to(state)
        self._archive_job(submission, job, state, reason)

    def _archive_job(self, submission: Submission, job: JobRecord, state: FinalState, reason: Reason | None) -> None:
        job.reason = reason
        self._forget(job)
        if submission.resized or submission.updated or job.next_changes:
            self.specs.forget(submission, job)
        if len(job.attempts) > ATTEMPTS_IN_RECORD:  # The first release kept every attempt in the record.
            archive_attempts(self._core, job, keep=ATTEMPTS_IN_RECORD)
        self._core.archive("jobs", submission=job.submission, position=job.index, state=state, body=job)
        exit_code = job.attempts[-1].exit_code if job.attempts else None
        self._core.emit(events.JobFinished(job=job.id, state=state, exit_code=exit_code, reason=reason))
        if state == "succeeded" and submission.spec.delete_logs_on_success:
            self.discard_output(job, Reason(code="succeeded", message="deleted, because the job succeeded"))
        self._count_ended(submission, state, 1)

    def discard_output(self, job: JobRecord, reason: Reason, first: int = 1) -> None:
        """Have the output of the job's ended attempts deleted, from the attempt with the number `first` on."""
        for number in range(first, job.attempt_count + 1):
            lengths: dict[Stream, int | None] = {"stdout": None, "stderr": None}  # Only the archive may know them.
            if number > job.earlier_attempts:
                attempt = job.attempts[number - job.earlier_attempts - 1]
                lengths = {"stdout": attempt.stdout_bytes, "stderr": attempt.stderr_bytes}
            if set(lengths.values()) != {0}:
                self._core.emit(events.OutputDiscarded(job=job.id, attempt=number, lengths=lengths, reason=reason))

    def _forget(self, job: JobRecord) -> None:
        self.records.drop(job.id)
        del self.records_of[job.submission][job.index]

    def _count_ended(self, submission: Submission, state: JobState, change: int) -> None:
        before = getattr(submission, state)
        setattr(submission, state, before + change)
        self._queues.count_unfinished_jobs(submission, -change)
        if submission.spec.spans_nodes:  # All of its members count as one job.
            change = bool(before + change) - bool(before)
        setattr(self.counters_to_change(), state, getattr(self.counters, state) + change)
        if submission.unfinished:
            self.save(submission)
            return
        self.submissions.drop(str(submission.id))
        del self.records_of[submission.id]
        self._queues.leave(submission)
        self._archive_submission(submission, self._core.now)

    def _archive_submission(self, submission: Submission, ended_at: float) -> None:
        columns = ("id", "owner", "namespace", "name", "submitted_at", "first_slurm_id")
        row = {column: getattr(submission, column) for column in columns}
        for state in ("succeeded", "failed", "cancelled"):
            row[state] = min(getattr(submission, state), submission.visible_size)
        self._core.archive("submissions", **row, ended_at=ended_at, body=submission)

    # Rescues

    def reopen(self, submission: Submission) -> None:
        """Take a finished submission back from the archive. The caller then revives some of its jobs."""
        shape = Shape.of(submission.spec, submission.owner, submission.namespace)
        submission.shape = shape.id
        submission.resized = {}
        self._add(submission, shape)
        self._archive_submission(submission, REVIVED)

    def revive(self, submission: Submission, dropped: Indexes, jobs: list[JobRecord]) -> None:
        """Run ended jobs again: those in `dropped` have no records, and `jobs` come from the archive."""
        submission.dropped -= dropped
        kept = ((reason, indexes - dropped) for reason, indexes in submission.drop_reasons or ())
        submission.drop_reasons = [(reason, indexes) for reason, indexes in kept if indexes] or None
        self.move(submission, dropped, "cancelled", "new")
        if dropped:
            self._count_ended(submission, "cancelled", -len(dropped))
        for job in jobs:
            self._count_ended(submission, job.state, -1)
            job.move_to("new")
            self.records_of[submission.id][job.index] = job
            self.save_job(job)
        self._enqueue_or_defer(submission, dropped | indexes_of(jobs), "new")


def check_index(submission: Submission, index: int | None) -> None:
    if index is not None and not (submission.spec.indexes and index in submission.indexes):
        what = f"has the indexes {submission.spec.indexes:.200}" if submission.spec.indexes else "is not an array"
        raise NotFound(f"there is no job {submission.id}.{index}: job {submission.id} {what}")


def _name_of(submission: Submission, indexes: Indexes) -> str:
    """The id of the job if it is only one, and else that of its array."""
    first, last = indexes.ranges[0][0], indexes.ranges[-1][1]
    return submission.job_id(first) if first == last else str(submission.id)


def _event_subjects(submission: Submission, indexes: Indexes) -> Iterator[dict[str, Any]]:
    """The fields with which events name these jobs. Jobs in very many separate ranges need several events."""
    for start in range(0, len(indexes.ranges), MAX_RANGES):
        part = Indexes(indexes.ranges[start : start + MAX_RANGES])
        yield {"job": _name_of(submission, part), "indexes": str(part) if len(part) > 1 else None}
