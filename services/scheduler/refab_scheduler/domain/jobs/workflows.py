"""The scheduler's part in workflows: it reserves ids for them, and tells their service what becomes of their jobs."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Annotated

from refab_common.contracts import events
from refab_common.contracts.base import Reason
from refab_common.contracts.jobs import State
from refab_common.contracts.sensitive import Sensitive
from refab_common.contracts.workflows import NodeJobChanged, NodeJobRequested, WorkflowChanged
from refab_common.core import Core, Records
from refab_common.errors import Refused
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.jobs import Submission

RESERVED_SECONDS = 86400
"""How long a reserved id may stay unused."""


@dataclass(slots=True)
class IdReservation:
    owner: Annotated[str, Sensitive.USER]
    at: float


class ReservedIds:
    """The ids that were given out ahead of their submission. Jobs and workflows share one series of ids."""

    def __init__(self, core: Core, store: JobStore) -> None:
        self._core = core
        self._store = store
        self.reservations = Records(core, "reserved-ids", IdReservation)
        self.kept: set[str] = set()
        """The ids that do not expire, because their jobs wait for room in a namespace's queue."""

    def reserve(self, owner: str) -> str:
        oldest = self._core.now - RESERVED_SECONDS
        for key in list(takewhile(lambda key: self.reservations[key].at < oldest, self.reservations)):
            if key not in self.kept:
                self.reservations.drop(key)
        id = str(self._store.new_id())
        self.reservations.put(id, IdReservation(owner, self._core.now))
        return id

    def check(self, id: str, owner: str) -> None:
        if id not in self.reservations or self.reservations[id].owner != owner:
            raise Refused(f"the id {id} is not reserved for you, or has been used; reserve another")


@dataclass(slots=True)
class WorkflowJob:
    """The link from a submission to the step of a workflow that it runs."""

    workflow: str
    ticket: str
    """The workflow service's name for its request."""
    epoch: int
    """A number that rises with each change to the workflow, so that a report from before a change is recognised."""
    reported: State | None = None
    """What the workflow service was last told."""
    exit_code: int | None = None
    """The exit code and the reason are those of the first of its jobs to fail."""
    reason: Reason | None = None


class WorkflowJobs:
    """The unfinished submissions that belong to workflows. It emits `node-job-changed` when one changes its state."""

    def __init__(self, core: Core, store: JobStore) -> None:
        self._core = core
        self._store = store
        self._links = Records(core, "workflow-jobs", WorkflowJob)
        self.running = Records(core, "running-workflows", str)
        """The owner of each running workflow, by the workflow's id."""

    def reindex(self) -> None:
        self._submissions = {key: self._store.submissions[key] for key in self._links}
        """They are kept here because the store forgets them as they end."""
        self._warnings: dict[str, tuple[str, ...]] = {}
        """Those of the jobs that this step has submitted. They go out with the first report, in the same step."""

    def add(self, request: NodeJobRequested, job: str, warnings: tuple[str, ...]) -> None:
        self._warnings[job] = warnings
        self._links.put(job, WorkflowJob(request.workflow, request.ticket, request.epoch))
        self._submissions[job] = self._store.submissions[job]
        self._submissions[job].workflow = request.workflow

    def report_without_job(self, request: NodeJobRequested, state: State, reason: Reason) -> None:
        step = request.model_dump(include={"workflow", "ticket", "epoch"})
        self._core.emit(NodeJobChanged(**step, job=None, state=state, reason=reason))

    def affected_by(self, change: WorkflowChanged) -> Iterator[Submission]:
        """Each of these submissions is reported anew, whether or not the change does anything to it."""
        tickets = set(change.tickets or ())
        for key, link in self._links.items():
            is_meant = link.workflow == change.workflow and (not tickets or link.ticket in tickets)
            if is_meant and self._submissions[key].unfinished:
                link.epoch = change.epoch or link.epoch
                link.reported = None
                self._links.put(key, link)
                self._store.save(self._submissions[key])
                yield self._submissions[key]

    def with_tickets(self, workflow: str, tickets: Collection[str]) -> list[Submission]:
        wanted = set(tickets)
        keys = (key for key, link in self._links.items() if link.workflow == workflow and link.ticket in wanted)
        return [self._submissions[key] for key in keys]

    def report(self) -> None:
        """Runs at the end of a step, and looks at the submissions whose records the step has changed."""
        if not self._links:
            return
        for event, _ in self._core.out.events:
            if isinstance(event, events.JobFinished) and event.state != "succeeded":
                key = event.job.partition(".")[0]
                link = self._links.get(key)
                if link and not link.reason:
                    link.exit_code, link.reason = event.exit_code, event.reason
                    self._links.put(key, link)
        # Job records are stored under the kind `tried`.
        changed = (key.partition(".")[0] for kind, key in self._core.out.records if kind in ("submissions", "tried"))
        for key in [key for key in dict.fromkeys(changed) if key in self._links]:
            link, submission = self._links[key], self._submissions[key]
            if (state := self._state(submission, link)) != link.reported:
                link.reported = state
                self._links.put(key, link)
                report = NodeJobChanged(
                    workflow=link.workflow,
                    ticket=link.ticket,
                    epoch=link.epoch,
                    job=key,
                    state=state,
                    exit_code=None if submission.unfinished else link.exit_code,
                    reason=None if submission.unfinished else link.reason,
                    warnings=self._warnings.pop(key, ()),
                )
                self._core.emit(report)
            if not submission.unfinished:
                self._links.drop(key)
                del self._submissions[key]

    def _state(self, submission: Submission, link: WorkflowJob) -> State:
        if not submission.unfinished:
            return "cancelled" if submission.cancelled else "failed" if submission.failed else "succeeded"
        if submission.unfinished == len(submission.held):
            return "held"
        if link.reported == "running" and submission.size > 1:  # An array stays running between its jobs.
            return "running"
        is_running = any(job.state == "running" for job in self._store.records_of[submission.id].values())
        return "running" if is_running else "pending"
