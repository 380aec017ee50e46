"""Lets deferred jobs into the queue once their start conditions are met and their throttle allows it."""

from collections.abc import Container, Mapping

from refab_common.contracts import events
from refab_common.contracts.base import Reason
from refab_common.contracts.jobs import JobSpec, State, parse_job_id
from refab_common.contracts.jobs.start_conditions import SAME_INDEX, STARTED
from refab_common.core import Core
from refab_common.errors import Refused
from refab_common.indexes import Indexes
from refab_common.units import plural
from refab_scheduler.domain.allocations.table import AllocationTable
from refab_scheduler.domain.conditions.recent_failures import RecentFailures, finished_indexes
from refab_scheduler.domain.conditions.same_index import SameIndexDependencies, ready_indexes, why_index_waits
from refab_scheduler.domain.conditions.singletons import Singletons
from refab_scheduler.domain.conditions.start_times import StartTimes, has_started
from refab_scheduler.domain.jobs.image_reads import ImageReads
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.jobs import Submission

_WANTED = {"ok": "succeed", "failed": "fail", "any": "end", "started": "start"}


class Dependencies:
    """The index of which submissions wait for which jobs, and the decision of when their deferred jobs are ready.

    A condition reads like `ok:12.3`. Its target, here `12.3`, is a job, a whole submission or a workflow. A submission
    that has conditions is a waiter. If a condition can no longer be met, the waiter's jobs are cancelled. With
    `after_any`, one condition is enough, and they are cancelled only when the last one can no longer be met.

    An array's *throttle* is the most of its jobs that may be queued or running at once. Other parts of this
    package keep the other start conditions, and this class asks them before it queues a job.
    """

    def __init__(
        self,
        core: Core,
        store: JobStore,
        allocations: AllocationTable,
        image_reads: ImageReads,
        recent_failures: RecentFailures,
        running_workflows: Container[str],
    ) -> None:
        self._core = core
        self._store = store
        self._image_reads = image_reads
        self._running_workflows = running_workflows
        self._waiters: dict[int, dict[int, Submission]] = {}
        """By the id of the submission that they wait for, and then by their own."""
        self._targets: dict[int, Submission | None] = {}
        """The awaited submissions. They are kept here because the store forgets them as they end."""
        self._throttled: dict[int, Submission] = {}
        self.start_times = StartTimes(core, store, allocations)
        self._singletons = Singletons(core, store)
        self._same_index = SameIndexDependencies(store, recent_failures)
        self._recent_failures = recent_failures
        for submission in store.submissions.values():
            self._watch(submission)

    def check(self, spec: JobSpec, ended: Mapping[str, State], unsuccessful: Mapping[str, str]) -> None:
        """The core forgets jobs that have ended, so the request must say in `ended` how each such target did.

        `unsuccessful` is for conditions such as `each:42`, by which each job waits for the job with the same index in
        array 42. It gives the ranges of the indexes that have failed or were cancelled, by the id of each such array.
        """
        for target in map(_target, spec.after):
            if not (self._is_unfinished(target) or target in ended):
                raise Refused(f"job {target}, which it is to wait for, has just ended; submit it again")
        self._same_index.check(spec, unsuccessful)

    def _is_unfinished(self, target: str) -> bool:
        number, index = parse_job_id(target)
        if (submission := self._store.submissions.get(str(number))) is None:
            return index is None and str(number) in self._running_workflows
        unfinished = (submission.waiting, submission.held, submission.deferred, self._store.records_of[number])
        return index is None or any(index in jobs for jobs in unfinished)

    def add_waiter(self, submission: Submission, ended: Mapping[str, State], unsuccessful: Mapping[str, str]) -> None:
        """Begins to follow the start conditions of a submission that is new or has been rescued."""
        submission.awaited = [one for one in submission.spec.after if not one.startswith(SAME_INDEX)]
        self._same_index.add_waiter(submission, unsuccessful)
        for target in map(_target, list(submission.awaited)):
            if not self._is_unfinished(target):
                self._resolve(submission, target, ended[target])
        self._resolve_starts(submission)
        if submission.unfinished:
            self._watch(submission)

    def _watch(self, submission: Submission) -> None:
        self.start_times.watch(submission)
        self._singletons.watch(submission)
        self._same_index.watch(submission)
        for target in map(_target, submission.awaited):
            number = parse_job_id(target)[0]
            self._waiters.setdefault(number, {})[submission.id] = submission
            self._targets[number] = self._store.submissions.get(str(number))

    def _resolve(self, waiter: Submission, target: str, state: State) -> None:
        """The target has ended in that state, which meets or breaks the waiter's conditions on it."""
        for condition in [condition for condition in waiter.awaited if _target(condition) == target]:
            if not (waiter.unfinished and waiter.awaited):
                return
            wanted = condition.partition(":")[0]
            if wanted in ("any", "started", "ok" if state == "succeeded" else "failed"):
                self._meet(waiter, condition)
                continue
            waiter.awaited.remove(condition)
            self._store.save(waiter)
            if not (waiter.spec.after_any and waiter.awaited):
                ending = "was cancelled" if state == "cancelled" else state
                message = f"it was to run if job {target} should {_WANTED[wanted]}, and that job {ending}"
                waiter.set_cancel_reason(waiter.changed_by, Reason(code="dependency-failed", message=message))
                self._store.cancel(waiter, waiter.indexes)

    def _meet(self, waiter: Submission, condition: str) -> None:
        waiter.awaited = [] if waiter.spec.after_any else [one for one in waiter.awaited if one != condition]
        self._store.save(waiter)
        self._store.deferred_to_check[waiter.id] = waiter

    def check_starts(self, number: int) -> None:
        """Call this when a job of the submission has started."""
        for waiter in self._waiters.get(number, {}).values():
            self._resolve_starts(waiter)

    def _resolve_starts(self, waiter: Submission) -> None:
        for condition in list(waiter.awaited):
            if condition.startswith(STARTED) and waiter.unfinished and self._has_started(_target(condition)):
                self._meet(waiter, condition)

    def _has_started(self, target: str) -> bool:
        """For an array, it says whether all of its unfinished jobs have started at some time."""
        number, index = parse_job_id(target)
        if (submission := self._store.submissions.get(str(number))) is None:
            return False
        records = self._store.records_of[number]  # A job has a record from its first assignment until it ends.
        if index is not None:
            return index in records and has_started(records[index])
        return len(records) == submission.unfinished and all(map(has_started, records.values()))

    def target_ended(self, number: int, state: State) -> None:
        """A whole submission or workflow has ended."""
        self._targets.pop(number, None)
        for waiter in self._waiters.pop(number, {}).values():
            self._resolve(waiter, str(number), state)

    def enqueue_ready(self) -> None:
        """Runs after a step's inputs, and queues the deferred jobs that those have made ready."""
        self.start_times.apply_due_timers()
        if self._waiters or self._throttled or self._same_index.waiters:
            self._follow_events()
        self._recent_failures.update()
        self._singletons.apply_changes()
        for submission in self._store.deferred_to_check.values():
            self._enqueue_if_ready(submission)
        self._store.deferred_to_check.clear()

    def _follow_events(self) -> None:
        for event, _ in self._core.out.events:  # The list grows as one broken dependency cancels the next.
            if isinstance(event, events.JobFinished | events.JobHeld):
                number = parse_job_id(event.job)[0]
                if throttled := self._throttled.get(number):
                    self._store.deferred_to_check[number] = throttled
                if isinstance(event, events.JobFinished):
                    if number in self._waiters:
                        self._jobs_finished(event, number)
                    self._same_index.jobs_finished(event)

    def _jobs_finished(self, event: events.JobFinished, number: int) -> None:
        finished = finished_indexes(event)
        for waiter in list(self._waiters[number].values()):
            for target in map(_target, list(waiter.awaited)):
                awaited, position = parse_job_id(target)
                if awaited == number and position is not None and position in finished:
                    self._resolve(waiter, target, event.state)
        self.check_starts(number)  # The last job of an array that had not started may have been cancelled.
        # The whole submission counts as ended once no waiter needs a later event about one of its jobs.
        submission = self._targets[number]
        if submission and not submission.unfinished and not self._is_one_job_awaited(number):
            state_of_array: State = "succeeded" if submission.succeeded == submission.size else "failed"
            self.target_ended(number, event.state if submission.size == 1 else state_of_array)

    def _is_one_job_awaited(self, number: int) -> bool:
        waiters = (waiter for waiter in self._waiters[number].values() if waiter.unfinished)
        return any(_target(condition).startswith(f"{number}.") for waiter in waiters for condition in waiter.awaited)

    def _enqueue_if_ready(self, submission: Submission) -> None:
        ready = Indexes() if submission.awaited else ready_indexes(submission)
        if ready and submission.delayed_retries:
            ready -= self.start_times.awaiting_retry(submission)
        if ready and self.start_times.why_too_early(submission):
            self.start_times.wake_at_begin(submission)
            ready = Indexes()
        if ready and self._singletons.why_blocked(submission):
            ready = Indexes()
        if ready and submission.spec.awaits_image:
            self._image_reads.start(submission)
        elif ready:
            admitted = submission.unfinished - len(submission.held) - len(submission.deferred)
            room = (submission.spec.throttle or submission.size) - admitted
            if room > 0:
                self._store.enqueue(submission, ready.take(room)[0], "deferred")
        if submission.deferred and submission.spec.throttle:
            self._throttled[submission.id] = submission
        else:
            self._throttled.pop(submission.id, None)

    def unmet_condition(self, submission: Submission, index: int | None = None) -> Reason | None:
        """The first start condition that keeps a deferred job waiting. The default is the job that will go next."""
        if submission.awaited:
            return why_deferred(submission)
        if index is None:
            index = next(iter(ready_indexes(submission) or submission.deferred))
        too_early = self.start_times.why_too_early(submission) or self.start_times.why_retry_waits(submission, index)
        return too_early or why_index_waits(submission, index) or self._singletons.why_blocked(submission)


def why_deferred(submission: Submission) -> Reason:
    if submission.awaited:
        wanted, _, target = submission.awaited[0].partition(":")
        joint = "or" if submission.spec.after_any else "and"
        more = f", {joint} for {plural(len(submission.awaited) - 1, 'other')}" if submission.awaited[1:] else ""
        return Reason(code="dependency", message=f"it waits for job {target} to {_WANTED[wanted]}{more}")
    if submission.spec.awaits_image:
        return Reason(code="reading-image-file", message="its image file is being read on the submit side")
    throttle = submission.spec.throttle or 0
    message = f"its array runs at most {plural(throttle, 'job')} at once (%{throttle})"
    return Reason(code="array-throttle", message=message)


def _target(condition: str) -> str:
    return condition.partition(":")[2]
