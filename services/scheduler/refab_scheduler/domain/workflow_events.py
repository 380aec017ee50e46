"""Handles the workflow service's requests for jobs, and keeps those for which the namespace's queue has no room."""

from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass

from refab_common.contracts.base import Reason
from refab_common.contracts.requests.scheduler import SubmitJob
from refab_common.contracts.workflows import NodeJobRequested, WorkflowChanged, WorkflowUpdated
from refab_common.core import Core, Records, handles
from refab_common.errors import RefabError
from refab_scheduler.domain.attempts.actions import JobActions
from refab_scheduler.domain.attempts.restore import BackupRecovery
from refab_scheduler.domain.job_commands import JobCommands
from refab_scheduler.domain.jobs.namespace_limits import NamespaceLimits
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.jobs.workflows import ReservedIds, WorkflowJobs
from refab_scheduler.domain.model.jobs import all_indexes
from refab_scheduler.domain.updates.commands import JobUpdates


@dataclass(slots=True)
class WaitingRequest:
    """A workflow's request for a job, which is submitted once its namespace has room for it."""

    request: NodeJobRequested
    jobs: int
    """How many jobs it needs room for."""
    position: int
    """The requests of a namespace are submitted in the order of this number."""


@dataclass(eq=False, repr=False)
class WorkflowEvents:
    """The part that submits the jobs of workflows, and passes changes of a workflow on to them.

    A person whose submission finds the queue full can try again later. A workflow cannot, so its request waits here.
    """

    _core: Core
    _store: JobStore
    _workflows: WorkflowJobs
    _reserved_ids: ReservedIds
    _commands: JobCommands
    _actions: JobActions
    _updates: JobUpdates
    _limits: NamespaceLimits
    _recovery: BackupRecovery

    def __post_init__(self) -> None:
        self._records = Records(self._core, "waiting-node-jobs", WaitingRequest)

    def reindex(self) -> None:
        self._waiting: dict[str, OrderedDict[str, WaitingRequest]] = {}
        """The same records by namespace, oldest first. A namespace without any is left out."""
        self._reserved_ids.kept.clear()
        for waiting in sorted(self._records.values(), key=lambda one: one.position):
            self._index(waiting)

    @handles
    def node_job_requested(self, request: NodeJobRequested) -> None:
        """Submits the job of one step of a workflow's node, or lets it wait behind the earlier requests."""
        earlier = self._waiting.get(request.namespace)
        jobs = len(all_indexes(request.spec))
        if not (earlier or self._limits.must_wait_for_room(request.namespace, jobs)):
            self._submit(request)
            return
        waiting = WaitingRequest(request, jobs, next(reversed(earlier.values())).position + 1 if earlier else 0)
        self._index(self._records.put(_key(request), waiting))
        message = f"its job waits for room in the queue of the namespace {request.namespace}"
        self._workflows.report_without_job(request, "pending", Reason(code="namespace-queue-full", message=message))

    @handles
    def workflow_changed(self, event: WorkflowChanged) -> None:
        if event.action == "release":
            self._recovery.workflows.drop(event.workflow)
        for submission in self._workflows.affected_by(event):
            self._actions.apply(event.action, submission, submission.indexes, event.user, event.stop)
            if event.action == "hold":
                self._actions.hold_retries(submission, event.user)
        for waiting in self._waiting_of(event.workflow, event.tickets):
            request = waiting.request
            if event.action == "cancel":
                self._remove(request)
                reason = Reason(code="cancelled", message=f"cancelled by {event.user}")
                self._workflows.report_without_job(request, "cancelled", reason)
            else:
                spec = request.spec.model_copy(update={"hold": event.action == "hold"})
                self._change(waiting, spec=spec, epoch=event.epoch or request.epoch)

    @handles
    def workflow_updated(self, event: WorkflowUpdated) -> None:
        self._updates.update_late_jobs(event)
        for waiting in self._waiting_of(event.workflow, event.late_tickets) if event.late_tickets else ():
            earlier = waiting.request.changes
            self._change(waiting, changes=earlier | event.changes if earlier else event.changes)

    def next_with_room(self) -> NodeJobRequested | None:
        for namespace, of_namespace in sorted(self._waiting.items()):
            first = next(iter(of_namespace.values()))
            if not self._limits.must_wait_for_room(namespace, first.jobs):
                return first.request
        return None

    def submit_waiting(self) -> None:
        while request := self.next_with_room():
            self._remove(request)
            self._submit(request)

    def _submit(self, request: NodeJobRequested) -> None:
        same = {name: getattr(request, name) for name in ("environment", "owner", "unix_user", "namespace", "id")}
        try:
            submitted = self._commands.submit(SubmitJob(**same, spec=request.changed_spec(), key=_key(request)))
        except RefabError as refusal:
            self._workflows.report_without_job(request, "failed", Reason(code="refused", message=str(refusal)))
        else:
            # The workflow has had the admission webhook's notes since its graph arrived.
            warnings = tuple(one for one in submitted.warnings if one not in request.spec.admission_notes)
            self._workflows.add(request, submitted.id, warnings)
            if request.workflow in self._recovery.workflows:
                self._store.hold_after_restore(self._store.submissions[submitted.id])

    def _waiting_of(self, workflow: str, tickets: Collection[str] | None) -> list[WaitingRequest]:
        """Without tickets, it returns all of the workflow's."""
        wanted = set(tickets or ())
        found = (one for one in self._records.values() if one.request.workflow == workflow)
        found = (one for one in found if not wanted or one.request.ticket in wanted)
        return sorted(found, key=lambda one: (one.request.namespace, one.position))

    def _change(self, waiting: WaitingRequest, **fields: object) -> None:
        waiting.request = waiting.request.model_copy(update=fields)
        self._records.put(_key(waiting.request), waiting)

    def _index(self, waiting: WaitingRequest) -> None:
        self._waiting.setdefault(waiting.request.namespace, OrderedDict())[_key(waiting.request)] = waiting
        if waiting.request.id:
            self._reserved_ids.kept.add(waiting.request.id)

    def _remove(self, request: NodeJobRequested) -> None:
        self._records.drop(_key(request))
        self._reserved_ids.kept.discard(request.id)
        del self._waiting[request.namespace][_key(request)]
        if not self._waiting[request.namespace]:
            del self._waiting[request.namespace]


def _key(request: NodeJobRequested) -> str:
    return f"node {request.workflow} {request.ticket}"
