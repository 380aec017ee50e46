"""The scheduler's part in workflows: it lends them ids, and tells their service what becomes of their jobs."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

from refab_common.contracts import events
from refab_common.contracts.base import Reason
from refab_common.contracts.jobs import State
from refab_common.contracts.workflows import NodeJobChanged, NodeJobRequested, WorkflowChanged
from refab_common.core import Core, Records
from refab_common.errors import Refused
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.jobs import Submission

RESERVED_SECONDS = 86400


@dataclass(slots=True)
class Member:
    workflow: str
    ticket: str
    epoch: int
    reported: State | None = None
    exit_code: int | None = None
    """Of the first of its jobs to fail, as is the reason."""
    reason: Reason | None = None


@dataclass(slots=True)
class Reservation:
    owner: str
    at: float


class Workflows:
    def __init__(self, core: Core, store: JobStore) -> None:
        self._core, self._book = core, store
        self._members = Records(core, "workflow-jobs", Member)
        self.running = Records(core, "running-workflows", str)
        """The owner of each, by its id."""
        self._reserved = Records(core, "reserved-ids", Reservation)

    def reindex(self) -> None:
        self._submissions = {key: self._book.submissions[key] for key in self._members}
        """The book forgets them as they end."""

    def reserve(self, owner: str) -> str:
        for key, _ in list(
            takewhile(lambda one: one[1].at < self._core.now - RESERVED_SECONDS, self._reserved.items())
        ):
            self._reserved.drop(key)
        self._reserved.put(id := str(self._book.new_id()), Reservation(owner, self._core.now))
        return id

    def check_reserved(self, id: str, owner: str) -> None:
        if id not in self._reserved or self._reserved[id].owner != owner:
            raise Refused(f"the id {id} is not reserved for you, or has been used; reserve another")

    def use_reserved(self, id: str) -> None:
        self._reserved.drop(id)

    def forget_reserved(self) -> None:
        """After a restore, any of them may have been used."""
        for id in list(self._reserved):
            self._reserved.drop(id)

    def join(self, request: NodeJobRequested, job: str) -> None:
        self._members.put(job, Member(request.workflow, request.ticket, request.epoch))
        submission = self._submissions[job] = self._book.submissions[job]
        submission.workflow = request.workflow

    def refuse(self, request: NodeJobRequested, reason: Reason) -> None:
        whose = request.model_dump(include={"workflow", "ticket", "epoch"})
        self._core.emit(NodeJobChanged(**whose, job=None, state="failed", reason=reason))

    def affected(self, change: WorkflowChanged) -> Iterator[Submission]:
        """Each is reported anew, whether or not the change does anything to it."""
        tickets = set(change.tickets or ())
        for key, member in self._members.items():
            is_meant = member.workflow == change.workflow and (not tickets or member.ticket in tickets)
            if is_meant and self._submissions[key].unfinished:
                member.epoch, member.reported = change.epoch or member.epoch, None
                self._members.put(key, member)
                self._book.save(self._submissions[key])
                yield self._submissions[key]

    def report(self) -> None:
        if not self._members:
            return
        for event, _ in self._core.out.events:
            if isinstance(event, events.JobFinished) and event.state != "succeeded":
                member = self._members.get(key := event.job.partition(".")[0])
                if member and not member.reason:
                    member.exit_code, member.reason = event.exit_code, event.reason
                    self._members.put(key, member)
        changed = (key.partition(".")[0] for kind, key in self._core.out.records if kind in ("submissions", "tried"))
        for key in [key for key in dict.fromkeys(changed) if key in self._members]:
            member, submission = self._members[key], self._submissions[key]
            if (state := self._state(submission, member)) != member.reported:
                member.reported = state
                self._members.put(key, member)
                ending = {} if submission.unfinished else {"exit_code": member.exit_code, "reason": member.reason}
                whose = {"workflow": member.workflow, "ticket": member.ticket, "epoch": member.epoch}
                self._core.emit(NodeJobChanged.model_validate(whose | ending | {"job": key, "state": state}))
            if not submission.unfinished:
                self._members.drop(key)
                del self._submissions[key]

    def _state(self, submission: Submission, member: Member) -> State:
        if not submission.unfinished:
            return "cancelled" if submission.cancelled else "failed" if submission.failed else "succeeded"
        if submission.unfinished == len(submission.held):
            return "held"
        if member.reported == "running" and submission.size > 1:  # An array does not flicker between its jobs.
            return "running"
        started = any(job.started_at is not None for job in self._book.tried_of[submission.id].values())
        return "running" if started else "pending"
