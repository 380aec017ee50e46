"""Handles the command that cancels, holds, releases, requeues or signals the jobs that a filter selects."""

from dataclasses import dataclass

from refab_common.contracts import events
from refab_common.contracts.requests.job_filters import ChangedPart, ChangeMatchingJobs
from refab_common.core import Core, handles
from refab_common.errors import BadInput
from refab_scheduler.domain.allocations.table import AllocationTable, address
from refab_scheduler.domain.attempts.actions import JobActions
from refab_scheduler.domain.jobs.idempotency import IdempotencyKeys, IdempotencyRecord
from refab_scheduler.domain.jobs.namespace_limits import NamespaceLimits
from refab_scheduler.domain.jobs.selection import Selection, select_jobs
from refab_scheduler.domain.jobs.store import JobStore

MOST_SUBMISSIONS = 1000
"""How many submissions one command changes. The scheduler answers nobody else while it handles a command."""


@dataclass(eq=False, repr=False)
class FilterCommands:
    """The part that applies one action to many jobs. A job whose state does not allow the action is left as it is."""

    _core: Core
    _store: JobStore
    _allocations: AllocationTable
    _keys: IdempotencyKeys
    _actions: JobActions
    _limits: NamespaceLimits

    @handles
    def change_matching_jobs(self, request: ChangeMatchingJobs) -> ChangedPart:
        if request.key and (accepted := self._keys.find(request)):
            return ChangedPart(jobs=accepted.jobs, next=accepted.submission or None)
        selection = select_jobs(self._store, request.filter, MOST_SUBMISSIONS, request.after, request.except_workflows)
        count = 0
        if request.action == "requeue":
            self._check_limits(selection)
        if request.action == "signal":
            count = self._signal(selection, request)
        else:
            for submission, indexes in selection.jobs:
                # The members of a gang start and end together, so only a signal can go to some of them.
                whole = submission.indexes if submission.spec.gang else indexes
                changed = self._actions.apply(request.action, submission, whole, request.user, request.stop)
                count += min(changed, submission.visible_size)
        if request.key:
            self._keys.add(request, IdempotencyRecord(selection.next or 0, count, self._core.now))
        return ChangedPart(jobs=count, next=selection.next)

    def _check_limits(self, selection: Selection) -> None:
        """Otherwise a job that requeues itself would keep its options for ever after a limit is lowered."""
        for submission, indexes in selection.jobs:
            active = self._store.active_among(submission, indexes)
            remedy = f"stop it with `refab hold --stop {submission.id}`, and release it after an update with"
            self._limits.check_options(submission.namespace, (submission.spec_of(job.index) for job in active), remedy)

    def _signal(self, selection: Selection, request: ChangeMatchingJobs) -> int:
        """Suspended jobs are left out, since they could not act on a signal, and SIGCONT would go unrecorded."""
        if request.signal is None:
            raise BadInput("name the signal to send, such as USR1")
        records = (job for selected in selection.jobs for job in self._store.records_among(*selected))
        running = [job for job in records if job.state == "running" and not job.suspension]
        for job in running:
            self._allocations.check_feature(job, "signals" if request.step is None else "step-signals")
        for job in running:
            self._core.emit(
                events.JobSignalRequested(
                    **address(self._allocations.of(job)),
                    job=job.id,
                    ticket=job.ticket,
                    signal=request.signal,
                    to=request.to if request.step is None else "tasks",
                    step=request.step,
                    user=request.user,
                )
            )
        # Users see the members of a job on several nodes as one job.
        return len({job.submission if self._store.submission_of(job).spec.spans_nodes else job.id for job in running})
