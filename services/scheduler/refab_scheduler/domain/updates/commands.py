"""Handles the command that changes the options of submitted jobs."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import inf

from refab.plugins import Submission as PluginSubmission
from refab_common.contracts.jobs import JobSpec, Shape
from refab_common.contracts.jobs.changes import NO_CHANGES, SpecChanges
from refab_common.contracts.requests.job_filters import JobFilter
from refab_common.contracts.requests.updates import Updated, UpdateJobs
from refab_common.contracts.workflows import WorkflowUpdated
from refab_common.core import Core, handles
from refab_common.errors import BadInput, RefabError, Refused
from refab_common.indexes import Indexes
from refab_common.job_options.updatable import SHARED_FIELDS
from refab_scheduler.domain.allocations.table import AllocationTable
from refab_scheduler.domain.cluster.namespaces import Namespaces
from refab_scheduler.domain.conditions.start_times import StartTimes
from refab_scheduler.domain.framework import Plugins
from refab_scheduler.domain.jobs.admission import admit, check_changes, check_reviewed, flags_of
from refab_scheduler.domain.jobs.idempotency import IdempotencyKeys, IdempotencyRecord
from refab_scheduler.domain.jobs.namespace_limits import NamespaceLimits
from refab_scheduler.domain.jobs.selection import select_jobs
from refab_scheduler.domain.jobs.specs import SameJobs
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.jobs.workflows import WorkflowJobs
from refab_scheduler.domain.model.jobs import JobRecord, Submission, all_indexes, indexes_of
from refab_scheduler.domain.queues.order import QueueOrder
from refab_scheduler.domain.updates.targets import (
    Targets,
    changes_for_running,
    describe_results,
    find_targets,
)
from refab_scheduler.domain.updates.time_limits import TimeLimits

MOST_WARNINGS = 10
MOST_MATCHES = 10_000
"""How many submissions a filter may select. An update changes all or none, so it cannot be done in parts."""


@dataclass(eq=False, repr=False)
class JobUpdates:
    """The part that updates jobs. It checks all the jobs of a request before it changes any of them.

    A job that is on no worker changes at once. A job that is queued on a worker is recalled, and changes when it is
    back. A running job gets only a new time limit or name.
    """

    _core: Core
    _store: JobStore
    _allocations: AllocationTable
    _keys: IdempotencyKeys
    _workflows: WorkflowJobs
    _namespaces: Namespaces
    _plugins: Plugins
    _limits: NamespaceLimits

    def reindex(self, start_times: StartTimes, order: QueueOrder) -> None:
        """Takes the two parts that the core builds anew whenever it loads its records."""
        self._start_times = start_times
        self._order = order

    @handles
    def update_jobs(self, request: UpdateJobs) -> Updated:
        if request.key and (accepted := self._keys.find(request)) and accepted.updated:
            return accepted.updated
        if not request.changes:
            raise BadInput("nothing to change; give at least one option, such as --time")
        targets = self._find_matching(request, request.filter) if request.filter else self._find(request)
        groups = describe_results(request, targets)
        warnings = request.admission_notes + self._check(request, targets)
        for one in targets:
            self._apply(request, one)
        count = sum(group.jobs for group in groups if group.result not in ("running-unchanged", "ended"))
        reply = Updated(id=request.job, jobs=count, groups=groups, warnings=warnings)
        if request.key:
            self._keys.add(request, IdempotencyRecord(0, count, self._core.now, updated=reply))
        return reply

    def update_late_jobs(self, event: WorkflowUpdated) -> None:
        """Updates the jobs that a workflow requested after the scheduler had updated its others."""
        for submission in self._workflows.with_tickets(event.workflow, event.late_tickets):
            # Such a job may have started meanwhile. It then stays as it is, like the workflow's other running jobs.
            with suppress(RefabError):
                self.update_jobs(UpdateJobs(job=str(submission.id), changes=event.changes, user=event.user))

    def _find(self, request: UpdateJobs) -> list[Targets]:
        targets = []
        for id in request.workflow_jobs.submitted if request.workflow_jobs else (request.job,):
            submission, index = self._store.find(id)
            if submission:
                check_changes(submission, index, request.changes)
                named = submission.indexes if index is None else Indexes.one(index)
                targets.append(find_targets(self._store, self._allocations, submission, named))
        return targets

    def _find_matching(self, request: UpdateJobs, filter: JobFilter) -> list[Targets]:
        selection = select_jobs(self._store, filter, MOST_MATCHES)
        if selection.next:
            raise Refused(f"over {MOST_MATCHES} jobs and arrays match, which is too many at once; narrow the filter")
        targets = []
        for submission, indexes in selection.jobs:
            if request.namespaces is None or submission.namespace in request.namespaces:
                is_part = len(indexes) < submission.unfinished
                check_changes(submission, next(iter(indexes)) if is_part else None, request.changes)
                targets.append(find_targets(self._store, self._allocations, submission, indexes))
        return targets

    # Checks

    def _check(self, request: UpdateJobs, targets: Sequence[Targets]) -> tuple[str, ...]:
        """Raises an error if any job cannot be updated, and otherwise returns warnings."""
        _check_states(request, targets)
        self._start_times.check(request.changes.values.get("start_by"))
        self._allocations.nodes.refresh()
        for_running = changes_for_running(request)
        warnings: list[str] = []
        for one in targets:
            submission = one.submission
            groups = list(self._store.specs.preview(submission, one.waiting, request.changes))
            groups += self._preview_on_workers(submission, one.to_recall, request.changes)
            running = self._preview_on_workers(submission, one.running if for_running else [], for_running)
            self._check_limits(submission.namespace, [same.spec for same in groups], request.changes)
            self._check_limits(submission.namespace, [same.spec for same in running], for_running)
            check_reviewed(groups + running, request.reviewed_options)
            warnings += admit(self._plugins, submission, groups + running)
            warnings += self._retries_used(one, request.changes)
        if nodes := request.workflow_jobs:
            for example in nodes.examples:
                self._namespaces.check(example.namespace)
                self._check_limits(example.namespace, [example.spec], request.changes)
                shape = Shape.of(example.spec, nodes.owner, example.namespace)
                warnings += self._plugins.admit(PluginSubmission(example.spec, shape, len(all_indexes(example.spec))))
        if "time_limit" in for_running.values:
            on_workers = [job for one in targets for job in one.running if job.allocation_id]
            related = {one.submission.id for one in targets}
            self._order.refresh(self._store.counters.submission)  # A job may have become due since the last step.
            limits = TimeLimits(self._core, self._allocations, self._plugins)
            warnings += limits.check(on_workers, for_running.values["time_limit"], related, request.by_operator)
        return tuple(dict.fromkeys(warnings))[:MOST_WARNINGS]

    def _check_limits(self, namespace: str, specs: list[JobSpec], changes: SpecChanges) -> None:
        """Only the changed options are checked, since a job keeps what it had before an operator lowered a limit."""
        self._limits.check_options(namespace, specs, "give it", fields=changes.values)

    def _preview_on_workers(
        self, submission: Submission, jobs: Sequence[JobRecord], changes: SpecChanges
    ) -> list[SameJobs]:
        """The jobs as they will be once they have left their workers, with the changes that they are still to get."""
        by_changes: dict[str, list[JobRecord]] = {}
        for job in jobs:
            by_changes.setdefault(job.next_changes.model_dump_json() if job.next_changes else "", []).append(job)
        groups: list[SameJobs] = []
        for alike in by_changes.values():
            together = (alike[0].next_changes or NO_CHANGES) | changes
            groups += self._store.specs.preview(submission, indexes_of(alike), together)
        return groups

    def _retries_used(self, targets: Targets, changes: SpecChanges) -> list[str]:
        if (retries := changes.values.get("retries")) is None:
            return []
        jobs = self._store.records_among(targets.submission, targets.waiting)
        used_up = [job for job in jobs if job.failures and job.failures >= retries]
        return [f"job {job.id} has used up that many retries, so its next attempt is its last" for job in used_up[:1]]

    # Changes

    def _apply(self, request: UpdateJobs, targets: Targets) -> None:
        submission = targets.submission
        specs = self._store.specs
        changes = request.changes
        for same in list(specs.preview(submission, targets.waiting, changes)):
            specs.change_shape(submission, same.indexes, same.shape)
            self._store.announce_update(submission, same, changes, request.user)
            self._store.request_placement(submission, same.indexes & submission.waiting)
        specs.change_specs(submission, targets.waiting, changes)
        if changes.only(*SHARED_FIELDS):
            self._start_times.watch(submission)
            self._store.check_conditions_again(submission)

        self._change_on_leaving(submission, targets.to_recall, changes, request.user, after_recall=True)
        on_workers = (job for job in targets.to_recall if job.allocation_id)
        self._allocations.recall([job for job in on_workers if not (job.recalled or job.eviction)])

        if targets.running and (for_running := changes_for_running(request)):
            self._change_on_leaving(submission, targets.running, for_running, request.user, after_recall=False)
            specs.change_specs(submission, indexes_of(targets.running), for_running)
            if "time_limit" in for_running.values:
                for job in targets.running:
                    if job.allocation_id:
                        self._change_time_limit(job, for_running.values["time_limit"], request.by_operator)

    def _change_time_limit(self, job: JobRecord, limit: float | None, by_operator: bool) -> None:
        """An operator's extension takes precedence over advance reservations, unless the job agreed to be evicted."""
        placed = self._allocations.of(job).placed
        is_longer = (limit or inf) > (placed.shape.time_limit or inf)
        if by_operator and is_longer and not placed.shape.evictable:
            self._allocations.advance_reservations.spare(job.ticket, placed.allocation.node)
        self._allocations.change_time_limit(job, limit)

    def _change_on_leaving(
        self, submission: Submission, jobs: Sequence[JobRecord], changes: SpecChanges, user: str, after_recall: bool
    ) -> None:
        for same in self._preview_on_workers(submission, jobs, changes):
            self._store.announce_update(submission, same, changes, user, after_recall)
        for job in jobs:
            job.next_changes = ((job.next_changes or NO_CHANGES) | changes).without(*SHARED_FIELDS) or None
            self._store.save_job(job)


def _check_states(request: UpdateJobs, targets: Sequence[Targets]) -> None:
    """Refuses an update if one of its options would reach no job at all."""
    nodes = request.workflow_jobs
    if (nodes and nodes.unsubmitted) or any(one.waiting or one.to_recall for one in targets):
        return
    if not any(one.running for one in targets):
        if request.filter:
            return
        raise Refused(f"job {request.job} has already ended; `refab rescue {request.job}` takes the same options")
    if fixed := request.changes.without(*changes_for_running(request).values):
        subject = "each job that matches" if request.filter else f"job {request.job}"
        if request.waiting_only:
            raise Refused(f"{subject} is running, and only waiting jobs were to change")
        id = "ID" if request.filter else request.job
        raise Refused(
            f"{subject} is running or being started, so {flags_of(fixed)} cannot change; only --time and "
            f"--name can. To change the rest, stop it with `refab hold --stop {id}`, update it and release it"
        )
