"""Handles the commands with which users submit, rescue, cancel, hold and release jobs."""

from dataclasses import dataclass

from refab.plugins import Submission as PluginSubmission
from refab_common.contracts import events
from refab_common.contracts.jobs import JobSpec, Shape
from refab_common.contracts.jobs.spec import MAX_SPEC_BYTES
from refab_common.contracts.requests import scheduler as requests
from refab_common.core import Core, handles
from refab_common.errors import RefabError, Refused
from refab_common.indexes import Indexes
from refab_common.limits import check_size
from refab_common.submission.job_size import json_bytes
from refab_scheduler.domain.attempts.actions import JobActions
from refab_scheduler.domain.cluster.namespaces import Namespaces
from refab_scheduler.domain.conditions.dependencies import Dependencies
from refab_scheduler.domain.framework import Plugins
from refab_scheduler.domain.jobs.batch_defaults import with_all_gpus, with_default_memory, without_unknown_reservation
from refab_scheduler.domain.jobs.idempotency import IdempotencyKeys, IdempotencyRecord
from refab_scheduler.domain.jobs.namespace_limits import NamespaceLimits
from refab_scheduler.domain.jobs.node_count import with_enough_nodes
from refab_scheduler.domain.jobs.rescue import Rescues
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.jobs.workflows import ReservedIds, WorkflowJobs
from refab_scheduler.domain.model.jobs import all_indexes
from refab_scheduler.domain.placement.plugin_access import PluginCluster
from refab_scheduler.domain.settings import SchedulerSettings

WHY_NOT_APPLICABLE = {
    "cancel": "has already ended",
    "hold": "is not waiting; `refab hold --stop` stops and holds a running job, unless it is on a terminal",
    "release": "is not held or suspended",
}
"""For each action, what a user is told about a job to which it does not apply."""


@dataclass(eq=False, repr=False)
class JobCommands:
    """The part that checks each command about jobs, and then has the other parts carry it out."""

    _core: Core
    _store: JobStore
    _keys: IdempotencyKeys
    _reserved_ids: ReservedIds
    _workflows: WorkflowJobs
    _rescues: Rescues
    _actions: JobActions
    _namespaces: Namespaces
    _limits: NamespaceLimits
    _plugins: Plugins
    _settings: SchedulerSettings

    def reindex(self, dependencies: Dependencies, nodes: PluginCluster) -> None:
        """Takes the two parts that the core builds anew whenever it loads its records."""
        self._dependencies = dependencies
        self._nodes = nodes

    @handles
    def submit(self, request: requests.SubmitJob) -> requests.Submitted:
        if (accepted := self._keys.find(request)) is None:
            check_size("the job's description", json_bytes(request.spec), MAX_SPEC_BYTES, "shorten its longest options")
            self._namespaces.check(request.namespace)
            self._dependencies.check(request.spec, request.ended, request.unsuccessful)
            self._dependencies.start_times.check(request.spec.start_by)
            if request.id:
                self._reserved_ids.check(request.id, request.owner)
            self._nodes.refresh()
            spec, of_script = self._completed_script(request.spec) if request.spec.tasks else (request.spec, [])
            indexes = all_indexes(spec)
            spec, of_limits = self._limits.admit(request.namespace, spec, len(indexes))
            shape = Shape.of(spec, request.owner, request.namespace)
            warnings = (*self._plugins.admit(PluginSubmission(spec, shape, len(indexes))), *of_script, *of_limits)
            warnings = spec.admission_notes + warnings
            submission = self._store.accept(request, spec, shape, indexes)
            accepted = self._keys.add(
                request, IdempotencyRecord(submission.id, submission.visible_size, self._core.now, warnings)
            )
            self._reserved_ids.reservations.drop(str(submission.id))
            if request.spec.after or request.spec.singleton or request.spec.start_by:
                self._dependencies.add_waiter(submission, request.ended, request.unsuccessful)
        return requests.Submitted(id=str(accepted.submission), jobs=accepted.jobs, warnings=accepted.warnings)

    def _completed_script(self, spec: JobSpec) -> tuple[JobSpec, list[str]]:
        """Returns a batch script's spec with what only the cluster knows, and the warnings about it."""
        nodes = [node_info.node for node_info in self._nodes.node_infos]
        spec, about_reservation = without_unknown_reservation(spec, self._nodes.reservation_names)
        spec, about_memory = with_default_memory(spec, self._settings.default_memory_per_cpu)
        spec, about_gpus = with_all_gpus(with_enough_nodes(spec, nodes), nodes)
        return spec, about_reservation + about_memory + about_gpus

    @handles
    def submit_batch(self, request: requests.SubmitBatch) -> requests.SubmittedBatch:
        accepted: list[requests.Submitted] = []
        emitted, first = self._core.out.events, len(self._core.out.events)
        try:
            for submission in request.submissions:
                accepted.append(self.submit(submission))
        except RefabError as refusal:
            return requests.SubmittedBatch.cut_short(accepted, refusal)
        # Only consecutive events of one type share a message, so all the submissions are announced first.
        emitted[first:] = sorted(emitted[first:], key=lambda one: not isinstance(one[0], events.JobSubmitted))
        return requests.SubmittedBatch(accepted=tuple(accepted))

    @handles
    def reserve_id(self, request: requests.ReserveId) -> requests.Reserved:
        """Gives out an id ahead of its submission. With `claim`, it only checks that this id belongs to the user."""
        self._namespaces.check(request.namespace)
        if request.claim and self._workflows.running.get(request.claim) != request.owner:
            self._reserved_ids.check(request.claim, request.owner)
        return requests.Reserved(id=request.claim or self._reserved_ids.reserve(request.owner))

    @handles
    def rescue(self, request: requests.RescueJobs) -> requests.Rescued:
        if (submission := self._rescues.submission_of(request)) is None:
            return requests.Rescued(jobs=0, is_stale=True)
        self._namespaces.check(submission.namespace)
        self._dependencies.check(submission.spec, request.ended, request.unsuccessful)
        if request.only_shortens:
            self._rescues.shorten_records(request)
            return requests.Rescued(jobs=0, is_stale=True)
        self._nodes.refresh()
        self._dependencies.start_times.check(request.changes.values.get("start_by") if request.changes else None)
        warnings = self._rescues.check(submission, request)
        if count := self._rescues.apply(submission, request):
            self._dependencies.add_waiter(submission, request.ended, request.unsuccessful)
        return requests.Rescued(jobs=min(count, submission.visible_size), warnings=warnings)

    @handles
    def change_job(self, request: requests.ChangeJob) -> requests.Changed:
        if request.key and (accepted := self._keys.find(request)):
            return requests.Changed(id=request.job, jobs=accepted.jobs)
        submission, index = self._store.find(request.job)
        if submission is None:
            raise Refused(f"job {request.job} {WHY_NOT_APPLICABLE['cancel']}")
        indexes = submission.indexes if index is None or submission.spec.gang else Indexes.one(index)
        count = self._actions.apply(request.action, submission, indexes, request.user, request.stop)
        if not count:
            raise Refused(f"job {request.job} {WHY_NOT_APPLICABLE[request.action]}")
        count = min(count, submission.visible_size)
        if request.key:
            self._keys.add(request, IdempotencyRecord(submission.id, count, self._core.now))
        return requests.Changed(id=request.job, jobs=count)
