"""After a restore: every unfinished job is held, and then each worker says which of them it still runs."""

from dataclasses import dataclass
from typing import Any

from refab_common.contracts import events
from refab_common.contracts.jobs import parse_job_id
from refab_common.contracts.resources import Node
from refab_common.contracts.restoring import Restoration
from refab_common.core import Core, Records
from refab_common.indexes import Indexes
from refab_scheduler.domain.allocations.table import Lanes
from refab_scheduler.domain.attempts.outcomes import Endings, reason_of
from refab_scheduler.domain.jobs.store import RESTORED, JobStore
from refab_scheduler.domain.model.jobs import Submission, Tried, Try

NUMBERS_PER_SECOND = 1_000_000
"""More tickets or allocations than a scheduler can hand out."""


@dataclass(slots=True)
class Era:
    restore: str
    first_ticket: int


@dataclass(slots=True)
class Standing:
    backed_up: str = ""
    """The node's worker in the backup. Another may come from another cluster, whose job ids mean nothing here."""
    reported: str = ""
    withheld: Node | None = None
    """The node as the inventory has it, while it counts as unreachable here."""


class Restoring:
    def __init__(self, core: Core, store: JobStore, lanes: Lanes, endings: Endings) -> None:
        self._core, self._book, self._lanes, self._endings = core, store, lanes, endings
        self._era = Records(core, "era", Era)
        self.standings = Records(core, "standings", Standing)
        self.workflows = Records(core, "restored-workflows", bool)
        """Their further jobs may have run too, and are held until the workflow is released."""

    def skip_numbers(self, restoration: Restoration) -> None:
        self._book.skip_ids(restoration.next_job)
        counters, skipped = self._book.count(), int(restoration.seconds + 1) * NUMBERS_PER_SECOND
        counters.ticket += skipped
        counters.allocation += skipped
        self._era.put("this", Era(restoration.id, counters.ticket + 1))

    def hold_everything(self, restoration: Restoration) -> list[Node]:
        """Returns the nodes, as the inventory has them."""
        store, lanes = self._book, self._lanes
        placed = [job for job in store.tried.values() if job.slot or job.parked]
        for lane in list(lanes.by_id.values()):
            lane.slot.state = "closing"  # Without a word to its worker, whose jobs are to carry on.
            for job in list(lane.jobs.values()):
                job.attempts.append(self._unknown(lane.slot.allocation.node, job.started_at))
                lanes.take_off(job)
            lanes.remove(lane)
        for key in list(lanes.keeps):
            lanes.keeps.drop(key)
        for job in placed:
            job.parked, job.eviction, job.suspension = False, None, None
            store.put_back(job)
        for submission in list(store.submissions.values()):
            store.hold_in_doubt(submission)
        for job_id, attempt in restoration.attempts.items():
            self._held_job(job_id, attempt)  # Its next attempt must not write on after that output.
        nodes = [self._real(node_info.node) for node_info in lanes.nodes.node_infos]
        for node in nodes:
            self.standings.put(node.name, Standing(backed_up=node.worker))
        return nodes

    def _real(self, node: Node) -> Node:
        return self.standings.get(node.name, Standing()).withheld or node

    def _unknown(self, node: str = "unknown", started_at: float | None = None) -> Try:
        return Try(node, started_at, self._core.now, "lost", reason=RESTORED)

    def screen(self, node: Node) -> Node:
        """A worker may run jobs that nobody here knows of, so it gets none until it has reported."""
        if not self._era or (standing := self.standings.get(node.name, Standing())).reported == node.worker:
            return node
        self.standings.put(node.name, standing).withheld = node
        if node.state != "stopped":
            self._ask(node.name, node.worker)
        return node.model_copy(update={"state": "unreachable"}) if node.state == "ready" else node

    def _ask(self, node: str, worker: str) -> None:
        self._core.emit(events.WorkReportRequested(node=node, worker=worker, restore=self._era["this"].restore))

    def take_report(self, report: events.WorkReported) -> Node | None:
        """Returns the node once all that runs on it is accounted for."""
        era, standing = self._era.get("this"), self.standings.get(report.node, Standing())
        if not (era and era.restore == report.restore and (node := standing.withheld) and node.worker == report.worker):
            return None
        to: dict[str, Any] = {"node": node.name, "worker": node.worker}
        own = (work for work in report.work if work.allocation.node == node.name)
        known = [(work, self._known_runs(work) if standing.backed_up == node.worker else {}) for work in own]
        if strangers := [work.allocation.id for work, jobs in known if not jobs]:
            for allocation in strangers:
                self._core.emit(events.AllocationCloseRequested(**to, allocation=allocation))
            self._ask(**to)  # It answers once they have ended.
            return None
        for work, jobs in known:
            self._adopt(work, jobs)
            if others := tuple(run for run in work.runs if run.ticket not in jobs):
                self._core.emit(events.JobsRecallRequested(**to, allocation=work.allocation.id, runs=others, stop=True))
        if known:
            self._core.emit(events.AllocationsAdopted(allocations=tuple(work.allocation for work, _ in known)))
        self.standings.put(node.name, Standing(standing.backed_up, reported=node.worker))
        return node

    def _known_runs(self, work: events.Work) -> dict[int, Tried]:
        found = {run.ticket: self._held_job(run.job, run.attempt) for run in work.runs}
        return {
            ticket: job
            for ticket, job in found.items()
            if job and self._book.submission_of(job).shape_of(job.index) == work.allocation.shape
        }

    def _adopt(self, work: events.Work, jobs: dict[int, Tried]) -> None:
        for ticket, job in jobs.items():
            submission = self._book.submission_of(job)
            # Members that are yet to be reported wait as if their attempts had ended.
            for index in submission.held if submission.spec.gang else ():
                self._tried(submission, index, len(job.attempts)).parked = True
            self._book.unhold(submission, submission.held if submission.spec.gang else Indexes.one(job.index))
            started_at = job.attempts.pop().started_at or self._core.now
            job.ticket, job.started_at = ticket, started_at if ticket in work.started else None
            job.parked, job.reason = False, None
        self._lanes.adopt(work.allocation, list(jobs.values()))
        for ticket, resource in work.suspended.items():
            if ticket in jobs:
                self._endings.suspended(jobs[ticket], resource, work.allocation.memory_bytes)

    def _held_job(self, job_id: str, attempt: int) -> Tried | None:
        """The job, with that attempt as its last, if it is held and nothing else is known of the attempt."""
        number, index = parse_job_id(job_id)
        submission, job = self._book.submissions.get(str(number)), self._book.tried.get(job_id)
        if not (submission and ((index or 0) in submission.held or (job and job.parked))):
            return None
        attempts = job.attempts if job else []
        is_open = attempt > len(attempts) or (0 < attempt == len(attempts) and attempts[-1].reason == RESTORED)
        return self._tried(submission, index or 0, attempt) if is_open else None

    def _tried(self, submission: Submission, index: int, attempts: int) -> Tried:
        new = Tried(submission.job_id(index), submission.id, index)
        job = self._book.tried_of[submission.id].setdefault(index, new)
        job.attempts += [self._unknown() for _ in range(attempts - len(job.attempts))]
        return self._book.tried.put(job.id, job)

    def _subject(self, event: events.JobStarted | events.JobExited) -> Tried | None:
        """Of a report that a worker had kept from before the restore."""
        era, standing = self._era.get("this"), self.standings.get(event.node)
        if not (era and standing and standing.backed_up and event.ticket < era.first_ticket):
            return None
        _, *incarnation, _ = self._core.cause.split("/")  # On the in-memory bus, an id names none.
        return self._held_job(event.job, event.attempt) if incarnation in ([], [standing.backed_up]) else None

    def take_start(self, event: events.JobStarted) -> None:
        if job := self._subject(event):
            job.attempts[-1] = self._unknown(event.node, event.at)

    def take_exit(self, event: events.JobExited) -> None:
        """Only a result that ends the job counts. After any other, it may have run again elsewhere."""
        if not (job := self._subject(event)):
            return
        store, submission = self._book, self._book.submission_of(job)
        figures = (event.exit_code, event.peak_memory_bytes, event.stdout_bytes, event.stderr_bytes)
        attempt = Try(event.node, job.attempts[-1].started_at, event.at, event.outcome, *figures, usage=event.usage)
        job.attempts[-1] = attempt
        if (event.outcome, event.exit_code) != ("exited", 0):
            attempt.reason = reason_of(attempt, event.detail, submission.spec.time_limit)
        if job.parked:
            return
        members = list(store.tried_of[submission.id].values()) if submission.spec.gang else [job]
        if attempt.reason is None:
            ended_well = [one for one in members if one.attempts and one.attempts[-1].reason is None]
            for member in members if len(ended_well) == (submission.spec.gang or 1) else ():
                store.unhold(submission, Indexes.one(member.index))
                store.finish(member, "succeeded")
        elif event.outcome in ("exited", "time-limit") and not submission.spec.gang:
            job.failures += 1
            if job.failures > submission.spec.retries:
                store.unhold(submission, Indexes.one(job.index))
                store.finish(job, "failed", attempt.reason)
