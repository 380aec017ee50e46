"""Jobs that wait outside the queue: for other jobs to end, for their image file, or for their turn in an array."""

from collections.abc import Callable, Mapping

from refab_common.contracts import events
from refab_common.contracts.base import Reason
from refab_common.contracts.jobs import JobSpec, State, parse_job_id
from refab_common.core import Core
from refab_common.errors import Refused
from refab_common.indexes import Indexes
from refab_common.units import plural
from refab_scheduler.domain.jobs.image_reads import ImageReads
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.jobs import Submission

_WANTED = {"ok": "succeed", "failed": "fail", "any": "end"}


class Gates:
    def __init__(
        self, core: Core, store: JobStore, image_reads: ImageReads, workflow_runs: Callable[[int], bool]
    ) -> None:
        self._core, self._book, self._image_reads, self._workflow_runs = core, store, image_reads, workflow_runs

    def reindex(self) -> None:
        self._waiters: dict[int, dict[int, Submission]] = {}
        """By the number of the submission that they wait for."""
        self._targets: dict[int, Submission | None] = {}
        """The book forgets them as they end."""
        for submission in self._book.submissions.values():
            self._watch(submission)

    def check(self, spec: JobSpec, ended: Mapping[str, State]) -> None:
        """The core forgets jobs that have ended, so whoever asks has to say how they did."""
        for target in map(_target, spec.after):
            if not (self._is_unfinished(target) or target in ended):
                raise Refused(f"job {target}, which it is to wait for, has just ended; submit it again")

    def _is_unfinished(self, target: str) -> bool:
        number, index = parse_job_id(target)
        if (submission := self._book.submissions.get(str(number))) is None:
            return index is None and self._workflow_runs(number)
        in_play = (submission.waiting, submission.held, submission.deferred, self._book.tried_of[number])
        return index is None or any(index in jobs for jobs in in_play)

    def begin(self, submission: Submission, ended: Mapping[str, State]) -> None:
        submission.awaited = list(submission.spec.after)
        for target in map(_target, submission.spec.after):
            if not self._is_unfinished(target):
                self._resolve(submission, target, ended[target])
        if submission.unfinished:
            self._watch(submission)

    def _watch(self, submission: Submission) -> None:
        for target in map(_target, submission.awaited):
            number = parse_job_id(target)[0]
            self._waiters.setdefault(number, {})[submission.id] = submission
            self._targets[number] = self._book.submissions.get(str(number))

    def _resolve(self, waiter: Submission, target: str, state: State) -> None:
        for condition in [condition for condition in waiter.awaited if _target(condition) == target]:
            if not waiter.unfinished:
                return
            waiter.awaited.remove(condition)
            self._book.save(waiter)
            wanted = condition.partition(":")[0]
            if wanted != "any" and (wanted == "ok") != (state == "succeeded"):
                message = f"it was to run if job {target} should {_WANTED[wanted]}, and that job {_past(state)}"
                waiter.broken = Reason(code="dependency-failed", message=message)
                self._book.cancel(waiter, waiter.indexes)
            else:
                self._book.gated[waiter.id] = waiter

    def ended(self, number: int, state: State) -> None:
        self._targets.pop(number, None)
        for waiter in self._waiters.pop(number, {}).values():
            self._resolve(waiter, str(number), state)

    def open(self) -> None:
        """Queue what the step's inputs have let through."""
        if not (self._waiters or self._book.throttled or self._book.gated):
            return
        for event, _ in self._core.out.events:  # It grows as one broken dependency cancels the next.
            if isinstance(event, events.JobFinished | events.JobHeld):
                number, index = parse_job_id(event.job)
                if throttled := self._book.throttled.get(number):
                    self._book.gated[number] = throttled
                if number in self._waiters and isinstance(event, events.JobFinished):
                    self._note(event, number, index)
        gated, self._book.gated = self._book.gated, {}
        for submission in gated.values():
            self._let_through(submission)

    def _note(self, event: events.JobFinished, number: int, index: int | None) -> None:
        finished = Indexes.parse(event.indexes or str(index or 0))
        for waiter in list(self._waiters[number].values()):
            for target in map(_target, list(waiter.awaited)):
                awaited, position = parse_job_id(target)
                if awaited == number and position is not None and position in finished:
                    self._resolve(waiter, target, event.state)
        # The whole submission counts once its last event has been seen.
        whole = self._targets[number]
        if whole and not whole.unfinished and not self._waits_for_a_part(number):
            self.ended(
                number, "succeeded" if whole.succeeded == whole.size else event.state if whole.size == 1 else "failed"
            )

    def _waits_for_a_part(self, number: int) -> bool:
        waiters = (waiter for waiter in self._waiters[number].values() if waiter.unfinished)
        return any(_target(condition).startswith(f"{number}.") for waiter in waiters for condition in waiter.awaited)

    def _let_through(self, submission: Submission) -> None:
        is_ready = submission.deferred and not submission.awaited
        if is_ready and submission.spec.awaits_image:
            self._image_reads.start(submission)
        elif is_ready:
            outside = len(submission.held) + len(submission.deferred)
            room = (submission.spec.throttle or submission.size) - (submission.unfinished - outside)
            passing, submission.deferred = submission.deferred.take(max(0, room))
            if passing:
                self._book.build(submission, passing)
        if submission.deferred and submission.spec.throttle:
            self._book.throttled[submission.id] = submission
        else:
            self._book.throttled.pop(submission.id, None)


def deferral(submission: Submission) -> Reason:
    if submission.awaited:
        wanted, _, target = submission.awaited[0].partition(":")
        more = f", and for {plural(len(submission.awaited) - 1, 'other')}" if submission.awaited[1:] else ""
        return Reason(code="dependency", message=f"it waits for job {target} to {_WANTED[wanted]}{more}")
    if submission.spec.awaits_image:
        return Reason(code="reading-image-file", message="its image file is being read on the submit side")
    throttle = submission.spec.throttle or 0
    return Reason(
        code="array-throttle", message=f"its array runs at most {plural(throttle, 'job')} at once (%{throttle})"
    )


def endings_seen(submission: Submission) -> dict[str, State]:
    """As much as the conditions that were met tell of how their jobs ended."""
    met = set() if submission.broken else set(submission.spec.after) - set(submission.awaited)
    # Sorted, so that `any`, which tells least, gives way to another condition on its job.
    return {_target(one): "failed" if one.startswith("failed:") else "succeeded" for one in sorted(met)}


def _target(condition: str) -> str:
    return condition.partition(":")[2]


def _past(state: State) -> str:
    return "was cancelled" if state == "cancelled" else state
