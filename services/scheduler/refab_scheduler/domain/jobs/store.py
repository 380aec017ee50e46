"""The life of jobs: accepted, queued, tried, held, finished. Where they run is decided elsewhere."""

import bisect
import hashlib
from collections import Counter, deque
from typing import Any, Literal

from pydantic import TypeAdapter

from refab_common.contracts import events
from refab_common.contracts.base import Reason
from refab_common.contracts.jobs import Shape, Stream, parse_job_id
from refab_common.contracts.requests.scheduler import ChangeJob, SubmitJob
from refab_common.core import Core, Records
from refab_common.errors import NoRecord, NotFound
from refab_common.indexes import Indexes
from refab_scheduler.domain.model.jobs import Counters, Line, Receipt, Submission, Tried
from refab_scheduler.domain.model.queues import Queue

Ending = Literal["succeeded", "failed", "cancelled"]

KEY_SECONDS, MOST_KEYS, CROWDED_KEY_SECONDS = 3600, 10_000, 60
"""Keys beyond that many stay only for as long as a client may be repeating its request."""

RESTORED = Reason(
    code="restored",
    message="it may have run since the backup that the cluster was restored from; check, then release or cancel it",
)

submission_json = TypeAdapter(Submission)
tried_json = TypeAdapter(Tried)


class JobStore:
    def __init__(self, core: Core) -> None:
        self._core = core
        self.submissions = Records(core, "submissions", Submission)
        self.tried = Records(core, "tried", Tried)
        self._lines = Records(core, "lines", Line)
        self._receipts = Records(core, "receipts", Receipt)
        self._counters = Records(core, "counters", Counters)
        self._in_doubt = Records(core, "in-doubt", Indexes)
        """By submission, the jobs that a restore has held."""
        self._skipped_ids = Records(core, "skipped-ids", tuple[int, int])

    def reindex(self) -> None:
        self.counters = self._counters.get("all") or Counters()
        # By age. An order by id, which is a hash of the owner too, would change when an export is redacted.
        by_age = [submission.shape for submission in self.submissions.values()]
        by_age += sorted(self._lines, key=lambda key: self._lines[key].cause)
        self.queues = {key: Queue(key, self._lines[key]) for key in dict.fromkeys(by_age)}
        self.touched = dict(self.queues)
        """Queues that the next pass must look at."""
        self.waiting_owners: Counter[str] = Counter()
        """How many queues each has jobs waiting in."""
        self.tried_of: dict[int, dict[int, Tried]] = {}
        self.gated = {one.id: one for one in self.submissions.values() if one.deferred}
        """Submissions with deferred jobs, of which some may now be let into the queue."""
        self.throttled: dict[int, Submission] = {}
        self._receipt_order = deque(sorted(self._receipts, key=lambda key: self._receipts[key].at))
        for submission in self.submissions.values():
            self.tried_of[submission.id] = {}
            for shape in submission.shapes:
                self.queues[shape].unfinished += 1
            self._count_by_shape(submission, submission.waiting, 1)
        for job in self.tried.values():
            self.tried_of[job.submission][job.index] = job

    def count(self) -> Counters:
        """The counters, for a caller that is about to raise one."""
        return self._counters.put("all", self.counters)

    def save_line(self, queue: Queue) -> None:
        self._lines.put(queue.id, queue.line)

    def touch(self, queue: Queue) -> None:
        self.touched[queue.id] = queue

    def forget_if_unused(self, queue: Queue) -> None:
        if not (queue.unfinished or queue.lanes):
            self._lines.drop(queue.id)
            del self.queues[queue.id]

    def submission_of(self, job: Tried) -> Submission:
        return self.submissions[str(job.submission)]

    def find(self, text: str) -> tuple[Submission | None, int | None]:
        """The submission is None if it has ended, and the index is None for all of its jobs."""
        number, index = parse_job_id(text)
        submission = self.submissions.get(str(number))
        if not 0 < number <= self.counters.submission:
            raise no_such_job(text)
        if submission:
            check_index(submission, index)
        elif self.last_id_up_to(number) != number:
            raise NoRecord(f"job {text} is not in the backup that the cluster was restored from")
        return submission, index

    def last_id_up_to(self, number: int) -> int:
        """The number itself, unless a restore has skipped it."""
        return next((last for last, following in self._skipped_ids.values() if last < number < following), number)

    def skip_ids(self, following: int) -> None:
        last = self.last_id_up_to(self.counters.submission)
        self._skipped_ids.put(str(last), (last, following))
        self.count().submission = following - 1

    def is_settled(self, number: int, index: int | None) -> bool:
        """Whether the job, or every job of the submission, has ended or is held."""
        if (submission := self.submissions.get(str(number))) is None:
            return True
        if index is None:
            return submission.unfinished == len(submission.held)
        job = self.tried_of[number].get(index)
        return not (index in submission.waiting or index in submission.deferred or (job and (job.slot or job.parked)))

    def sign(self, submission: Submission, user: str) -> None:
        submission.changed_by = user
        self.save(submission)

    def receipt(self, request: SubmitJob | ChangeJob) -> Receipt | None:
        """Of the same request, if it was accepted lately."""
        while order := self._receipt_order:
            seconds = CROWDED_KEY_SECONDS if len(order) > MOST_KEYS else KEY_SECONDS
            if self._receipts[order[0]].at >= self._core.now - seconds:
                break
            self._receipts.drop(order.popleft())
        return self._receipts.get(_key(request))

    def accept(self, request: SubmitJob, shape: Shape, indexes: Indexes, warnings: tuple[str, ...]) -> Receipt:
        now, spec, key = self._core.now, request.spec, _key(request)
        number, size = int(request.id) if request.id else self.new_id(), len(indexes)
        submission = Submission(number, spec, request.environment, shape.owner, shape.namespace, shape.id, now, size)
        submission.unix_user = request.unix_user
        self.enter(submission, shape)
        self._core.emit(events.JobSubmitted(job=str(number), jobs=size, owner=request.owner, shape=shape.id, spec=spec))
        if spec.hold:
            submission.changed_by = request.owner
            self.hold(submission, indexes, submission.hold_reason)
        else:
            self.request_build(submission, indexes)
        self._receipt_order.append(key)
        return self._receipts.put(key, Receipt(number, size, now, warnings))

    def note_change(self, request: ChangeJob, submission: Submission, jobs: int) -> None:
        self._receipt_order.append(key := _key(request))
        self._receipts.put(key, Receipt(submission.id, jobs, self._core.now))

    def new_id(self) -> int:
        self.count().submission += 1
        return self.counters.submission

    def enter(self, submission: Submission, shape: Shape) -> None:
        self._join(shape)
        self.tried_of[submission.id] = {}
        self.save(submission)

    def _join(self, shape: Shape) -> None:
        if shape.id not in self.queues:
            self.queues[shape.id] = Queue(shape.id, self._lines.put(shape.id, Line(shape, self._core.cause)))
        self._count_unfinished(self.queues[shape.id], 1)

    def resize(self, job: Tried, memory_bytes: int) -> None:
        """For a job that is neither waiting nor on a worker. The others of its array keep their size."""
        submission = self.submission_of(job)
        shape = Shape.model_validate(dict(self.queues[submission.shape].shape, memory_bytes=memory_bytes))
        if shape.id not in submission.resized:
            self._join(shape)
        self._unresize(submission, job.index)
        submission.resized[shape.id] = submission.resized.get(shape.id, Indexes()) | Indexes.one(job.index)
        self.save(submission)

    def reshape(self, submission: Submission, shape: Shape) -> None:
        """For a submission none of whose jobs is in a queue or on a worker."""
        self._join(shape)
        for earlier in submission.shapes:
            self._count_unfinished(self.queues[earlier], -1)
        submission.shape, submission.resized = shape.id, {}
        self.save(submission)

    def _unresize(self, submission: Submission, index: int) -> None:
        if (shape := submission.shape_of(index)) != submission.shape:
            submission.resized[shape] -= Indexes.one(index)

    def request_build(self, submission: Submission, indexes: Indexes) -> None:
        if submission.spec.after or submission.spec.throttle or submission.spec.awaits_image:
            submission.deferred |= indexes
            self.gated[submission.id] = submission
            self.save(submission)
        else:
            self.build(submission, indexes)

    def build(self, submission: Submission, indexes: Indexes) -> None:
        self.enqueue(submission, indexes)
        for shape in submission.shapes:
            if own := submission.among(indexes, shape):
                queue = self.queues[shape]
                queue.line.cause = self._core.cause
                self.save_line(queue)
                self._core.emit(events.BuildRequested(shape=shape, job=_subject(submission, own)["job"]))

    def enqueue(self, submission: Submission, indexes: Indexes) -> None:
        submission.waiting |= indexes
        self._count_by_shape(submission, indexes, 1)
        self.save(submission)

    def dequeue(self, submission: Submission, indexes: Indexes) -> Indexes:
        """Returns those of the indexes that were waiting, in the queue or for their turn to join it."""
        if deferred := submission.deferred & indexes:
            submission.deferred -= deferred
            self.save(submission)
        if leaving := submission.waiting & indexes:
            submission.waiting -= leaving
            self._count_by_shape(submission, leaving, -1)
            self.save(submission)
        return leaving | deferred

    def _count_by_shape(self, submission: Submission, indexes: Indexes, sign: int) -> None:
        for shape in submission.shapes:
            self._count_waiting(submission, self.queues[shape], sign * len(submission.among(indexes, shape)))

    def _count_waiting(self, submission: Submission, queue: Queue, change: int) -> None:
        if joined := bool(queue.waiting + change) - bool(queue.waiting):
            self.waiting_owners[submission.owner] += joined
            if not self.waiting_owners[submission.owner]:
                del self.waiting_owners[submission.owner]
        queue.waiting += change
        queue.ranks.clear()
        at = bisect.bisect_left(queue.submissions, submission.id)
        listed = at < len(queue.submissions) and queue.submissions[at] == submission.id
        if listed != bool(submission.waiting_as(queue.id)):
            queue.submissions[at : at + listed] = [] if listed else [submission.id]
        self.touch(queue)

    def first_unplaced(self, queue: Queue) -> tuple[int, int]:
        """The position of the first submission with jobs that no spare lane awaits, and how many those are."""
        left = -len(queue.spare)
        for position, number in enumerate(queue.submissions):
            if (left := left + len(self.submissions[str(number)].waiting_as(queue.id))) > 0:
                return position, left
        return -1, 0

    def take(self, queue: Queue, count: int) -> tuple[Submission, list[Tried]]:
        """Up to `count` jobs of the queue's oldest submission."""
        submission = self.submissions[str(queue.submissions[0])]
        taken, left = submission.waiting_as(queue.id).take(count)
        submission.waiting = submission.waiting - taken if submission.resized else left
        queue.line.served_at = self._core.now
        self.save_line(queue)
        self._count_waiting(submission, queue, -len(taken))
        self.save(submission)
        tried = self.tried_of[submission.id]
        for index in taken:
            if index not in tried:
                tried[index] = Tried(submission.job_id(index), submission.id, index)
        return submission, [tried[index] for index in taken]

    def head(self, queue: Queue) -> tuple[str, float]:
        """The id of the queue's first job or gang, and when it was submitted."""
        submission = self.submissions[str(queue.submissions[0])]
        first = submission.waiting_as(queue.id).ranges[0][0]
        return str(submission.id) if submission.spec.gang else submission.job_id(first), submission.submitted_at

    def put_back(self, job: Tried) -> None:
        """A job has left its worker without finishing."""
        submission, index = self.submission_of(job), Indexes.one(job.index)
        wish, job.wish = job.wish, None
        if wish == "cancel":
            self.finish(job, "cancelled", submission.cancel_reason)
            return
        if job.attempts or job.reason:
            self.tried.put(job.id, job)
        else:
            self._forget(job)
        if job.reason or wish == "hold":
            self.hold(submission, index, job.reason or submission.hold_reason)
        else:
            self.enqueue(submission, index)

    def hold(self, submission: Submission, indexes: Indexes, reason: Reason) -> None:
        submission.held |= indexes
        self.save(submission)
        self._core.emit(events.JobHeld(**_subject(submission, indexes), reason=reason))

    def hold_in_doubt(self, submission: Submission) -> None:
        if waiting := self.dequeue(submission, submission.indexes):
            key = str(submission.id)
            self._in_doubt.put(key, self._in_doubt.get(key, Indexes()) | waiting)
            self.hold(submission, waiting, RESTORED)

    def hold_reason(self, submission: Submission, index: int) -> Reason:
        if (read := submission.image_read) and index in read.held:
            return read.hold_reason
        return RESTORED if index in self._in_doubt.get(str(submission.id), ()) else submission.hold_reason

    def unhold(self, submission: Submission, indexes: Indexes) -> None:
        """They do not join the queue by this."""
        submission.held -= indexes
        if submission.image_read:
            submission.image_read.held -= indexes
        self.save(submission)
        if (doubted := self._in_doubt.drop(key := str(submission.id))) and (left := doubted & submission.held):
            self._in_doubt.put(key, left)

    def release(self, submission: Submission, indexes: Indexes) -> int:
        if released := submission.held & indexes:
            self.unhold(submission, released)
            for job in self.tried_among(submission, released):
                job.reason, job.losses = None, 0
                self.tried.put(job.id, job)
            self._core.emit(events.JobReleased(**_subject(submission, released)))
            self.request_build(submission, released)
        return len(released)

    def cancel(self, submission: Submission, indexes: Indexes) -> int:
        """Cancel those of the jobs that are not on a worker."""
        cancelled = self.dequeue(submission, indexes) | (submission.held & indexes)
        if cancelled:
            self.unhold(submission, cancelled)
        tried = self.tried_among(submission, cancelled)
        if untried := cancelled - Indexes.of((job.index, job.index) for job in tried):
            submission.dropped |= untried
            subject = _subject(submission, untried)
            self._core.emit(events.JobFinished(**subject, state="cancelled", reason=submission.cancel_reason))
            self._count_ended(submission, "cancelled", len(untried))
        for job in tried:
            self.finish(job, "cancelled", submission.cancel_reason)
        return len(cancelled)

    def tried_among(self, submission: Submission, indexes: Indexes) -> list[Tried]:
        return [job for job in self.tried_of[submission.id].values() if job.index in indexes]

    def finish(self, job: Tried, state: Ending, reason: Reason | None = None) -> None:
        submission, job.reason = self.submission_of(job), reason
        self._forget(job)
        if submission.resized:
            self._unresize(submission, job.index)
        self._core.archive("jobs", submission=job.submission, position=job.index, state=state, body=job)
        exit_code = job.attempts[-1].exit_code if job.attempts else None
        self._core.emit(events.JobFinished(job=job.id, state=state, exit_code=exit_code, reason=reason))
        if state == "succeeded" and submission.spec.delete_logs_on_success:
            self.discard_output(job, Reason(code="succeeded", message="deleted, because the job succeeded"))
        self._count_ended(submission, state, 1)

    def discard_output(self, job: Tried, reason: Reason, first: int = 0) -> None:
        """That of the attempts that have ended, from the one at index `first`."""
        for number, attempt in enumerate(job.attempts[first:], first + 1):
            if attempt.stdout_bytes != 0 or attempt.stderr_bytes != 0:
                lengths: dict[Stream, int | None] = {"stdout": attempt.stdout_bytes, "stderr": attempt.stderr_bytes}
                self._core.emit(events.OutputDiscarded(job=job.id, attempt=number, lengths=lengths, reason=reason))

    def _forget(self, job: Tried) -> None:
        self.tried.drop(job.id)
        del self.tried_of[job.submission][job.index]

    def _count_ended(self, submission: Submission, state: Ending, count: int) -> None:
        for tally in (submission, self.count()):
            setattr(tally, state, getattr(tally, state) + count)
        if submission.unfinished:
            self.save(submission)
            return
        self.submissions.drop(str(submission.id))
        del self.tried_of[submission.id]
        for shape in submission.shapes:
            self._count_unfinished(self.queues[shape], -1)
        self.archive(submission, self._core.now)

    def archive(self, submission: Submission, ended_at: float) -> None:
        columns = ("id", "owner", "namespace", "name", "submitted_at", "succeeded", "failed", "cancelled")
        row = {column: getattr(submission, column) for column in columns} | {"ended_at": ended_at}
        self._core.archive("submissions", **row, body=submission)

    def _count_unfinished(self, queue: Queue, change: int) -> None:
        before, image = queue.unfinished, queue.shape.image
        queue.unfinished += change
        self.touch(queue)
        if image and image.owner and not (before and queue.unfinished):
            self._core.emit(events.OwnImageUseChanged(shape=queue.id, image=image, in_use=not before))

    def save(self, submission: Submission) -> None:
        self.submissions.put(str(submission.id), submission)


def no_such_job(text: str) -> NotFound:
    return NotFound(f"there is no job {text}; `refab jobs` lists them")


def expired(text: str) -> NotFound:
    return NoRecord(f"job {text} has expired: it ended, and its record is no longer kept")


def check_index(submission: Submission, index: int | None) -> None:
    if index is not None and not (submission.spec.indexes and index in submission.indexes):
        what = f"has the indexes {submission.spec.indexes:.200}" if submission.spec.indexes else "is not an array"
        raise NotFound(f"there is no job {submission.id}.{index}: job {submission.id} {what}")


def _key(request: SubmitJob | ChangeJob) -> str:
    scope = request.owner if isinstance(request, SubmitJob) else f"{request.user} {request.action} {request.job}"
    return hashlib.sha256(f"{scope}\n{request.key}".encode()).hexdigest()[:32]


def _subject(submission: Submission, indexes: Indexes) -> dict[str, Any]:
    if len(indexes) == 1:
        return {"job": submission.job_id(indexes.ranges[0][0])}
    return {"job": str(submission.id), "indexes": str(indexes)}
