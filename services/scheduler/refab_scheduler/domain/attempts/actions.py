"""Cancels, holds, releases and requeues jobs at the request of a user or a workflow."""

from dataclasses import dataclass
from typing import Literal

from refab_common.contracts.base import Reason
from refab_common.indexes import Indexes
from refab_scheduler.domain.allocations.table import AllocationTable
from refab_scheduler.domain.attempts.outcomes import HELD_BY_USER, REQUEUED, AttemptOutcomes
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.jobs import JobRecord, RequestedAction, Submission

Action = Literal["cancel", "hold", "release", "requeue"]


@dataclass(eq=False, repr=False)
class JobActions:
    """The part that applies an action to jobs, wherever they are.

    A job that is not on a worker changes at once. A job on a worker gets a `requested_action` and is recalled, and the
    action is carried out when the job has left the worker.

    An *active* job is one that is on a worker, or whose gang still is.
    """

    _store: JobStore
    _allocations: AllocationTable
    _outcomes: AttemptOutcomes

    def apply(self, action: Action, submission: Submission, indexes: Indexes, user: str, stop: bool = False) -> int:
        """Returns how many of the jobs the action applied to. `stop` makes a hold apply to running jobs too."""
        if action == "cancel":
            return self.cancel(submission, indexes, user)
        active = self._store.active_among(submission, indexes)
        if action == "requeue":
            stopped = _stoppable(submission, active)
            self._outcomes.stop_for_user(stopped, Reason(code=REQUEUED, message=f"requeued by {user}"))
            return len(stopped)
        if action == "hold" and stop and (stopped := _stoppable(submission, active)):
            self._request("hold", submission, stopped, user)
            self._outcomes.stop_for_user(stopped, Reason(code=HELD_BY_USER, message=f"held by {user}"))
            return len(stopped) + self._hold(submission, indexes, [], user)
        if action == "hold":
            return self._hold(submission, indexes, active, user)
        about_to_be_held = [job for job in active if job.requested_action == "hold"]
        for job in about_to_be_held:
            job.requested_action = None
            self._store.save_job(job)
        return len(about_to_be_held) + self._outcomes.resume(active) + self._store.release(submission, indexes)

    def cancel(self, submission: Submission, indexes: Indexes, user: str, reason: Reason | None = None) -> int:
        """Returns how many jobs it cancels. Without a `reason`, they are shown as cancelled by the user."""
        active = self._store.active_among(submission, indexes)
        submission.set_cancel_reason(user, reason)
        self._request("cancel", submission, active, user)
        self._allocations.recall([job for job in active if job.allocation_id], stop=True)
        return len(active) + self._store.cancel(submission, indexes)

    def _hold(self, submission: Submission, indexes: Indexes, active: list[JobRecord], user: str) -> int:
        unstarted = [job for job in active if job.state == "assigned" and job.requested_action != "cancel"]
        if submission.spec.gang:
            unstarted = []  # Other members may have started, so none can be taken back.
        if unstarted or (submission.waiting | submission.deferred) & indexes:
            self._request("hold", submission, unstarted, user)
        self._allocations.recall(unstarted)
        self._store.hold(submission, indexes, submission.hold_reason)
        return len(unstarted) + len(submission.held & indexes)

    def hold_retries(self, submission: Submission, user: str) -> None:
        """Let the jobs on workers run on, but hold any of them that would run again."""
        if active := [job for job in self._store.records_of[submission.id].values() if job.is_active]:
            self._request("hold", submission, [job for job in active if not job.requested_action], user)

    def _request(self, action: RequestedAction, submission: Submission, jobs: list[JobRecord], user: str) -> None:
        submission.set_cancel_reason(user, submission.broken)
        self._store.save(submission)
        for job in jobs:
            job.requested_action = action
            self._store.save_job(job)


def _stoppable(submission: Submission, active: list[JobRecord]) -> list[JobRecord]:
    """The jobs that can be stopped to run again later. Nobody would be at the terminal of such a second attempt."""
    return [] if submission.spec.terminal else [job for job in active if job.requested_action != "cancel"]
