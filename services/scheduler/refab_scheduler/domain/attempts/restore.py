"""Recovery from a backup: every unfinished job is held, and then each worker says which of them it still runs."""

from dataclasses import dataclass
from typing import Any

from refab_common.contracts import events
from refab_common.contracts.jobs import parse_job_id
from refab_common.contracts.jobs.changes import SpecChanges
from refab_common.contracts.resources import Node
from refab_common.contracts.restoring import Restoration
from refab_common.core import Core, Records
from refab_common.indexes import Indexes
from refab_common.submission.job_size import shortened
from refab_scheduler.domain.accounting.attempts import AttemptAccounts
from refab_scheduler.domain.allocations.table import AllocationTable
from refab_scheduler.domain.attempts.exit_rules import rule_for
from refab_scheduler.domain.attempts.outcomes import AttemptOutcomes, failure_reason
from refab_scheduler.domain.jobs.attempt_history import add_attempt
from refab_scheduler.domain.jobs.store import RESTORED, JobStore
from refab_scheduler.domain.model.jobs import AttemptRecord, JobRecord, Submission

NUMBERS_PER_SECOND = 1_000_000
"""More tickets or allocations than a scheduler can give out in a second."""


@dataclass(slots=True)
class LastRestore:
    restore: str
    """The id of the latest restore."""
    first_ticket: int
    """Lower tickets were given out before that restore."""


@dataclass(slots=True)
class NodeRecovery:
    """How far a node has come since the restore."""

    backed_up: str = ""
    """The node's worker in the backup. Another may come from another cluster, whose job ids mean nothing here."""
    reported: str = ""
    """The worker that has reported what it runs."""
    withheld: Node | None = None
    """The node as the inventory has it. Until its worker has reported, the scheduler treats it as unreachable."""


@dataclass(eq=False, repr=False)
class BackupRecovery:
    """The part that reconciles a restored backup with what the workers have done since it was taken.

    Any job in the backup may have run since, so all are held. A job that was on a worker gets a placeholder attempt
    with the reason `RESTORED`. If a worker reports that it still runs the job, or how the job ended, the placeholder
    is replaced. Otherwise a person has to release or cancel the job.

    A worker reports one `Work` for each of its allocations, with a `Run` for each attempt there. The latest restore is
    the only record of its kind, and has the key `this`.
    """

    _core: Core
    _store: JobStore
    _allocations: AllocationTable
    _outcomes: AttemptOutcomes
    _accounts: AttemptAccounts

    def __post_init__(self) -> None:
        self._last_restore = Records(self._core, "era", LastRestore)  # The stored kind keeps an older name.
        self.nodes = Records(self._core, "standings", NodeRecovery)  # The stored kind keeps an older name.
        self.workflows = Records(self._core, "restored-workflows", bool)
        """The workflows in the backup. Their later jobs may have run too, and are held until they are released."""

    def skip_numbers(self, restoration: Restoration) -> None:
        """Skip every id and ticket that can have been given out since the backup."""
        self._store.skip_ids(restoration.next_job)
        counters = self._store.counters_to_change()
        skipped = int(restoration.seconds + 1) * NUMBERS_PER_SECOND
        counters.ticket += skipped
        counters.allocation += skipped
        self._last_restore.put("this", LastRestore(restoration.id, counters.ticket + 1))

    def is_from_before_restore(self, ticket: int) -> bool:
        last = self._last_restore.get("this")
        return last is not None and ticket < last.first_ticket

    def hold_everything(self, restoration: Restoration) -> list[Node]:
        """Hold every job and forget every allocation. Returns the nodes, as the inventory has them."""
        backup_at = restoration.backup_at or self._core.now - restoration.seconds
        active = [job for job in self._store.records.values() if job.is_active]
        for allocation in list(self._allocations.by_id.values()):
            for job in allocation.jobs.values():
                self._accounts.charge_until_backup(job, allocation, backup_at)
                add_attempt(self._core, job, self._placeholder(allocation.resources.node, job.started_at))
            self._allocations.discard(allocation)
        for job in active:
            job.eviction = job.suspension = None
            self._store.put_back(job)
        for submission in list(self._store.submissions.values()):
            self._store.hold_after_restore(submission)
        for job_id, attempt in restoration.attempts.items():
            self._held_job(job_id, attempt)  # That attempt has stored output, so the next must get a higher number.
        known = [node_info.node for node_info in self._allocations.nodes.node_infos]
        nodes = [self.nodes.get(node.name, NodeRecovery()).withheld or node for node in known]
        for node in nodes:
            self.nodes.put(node.name, NodeRecovery(backed_up=node.worker))
        return nodes

    def _placeholder(self, node: str = "unknown", started_at: float | None = None) -> AttemptRecord:
        return AttemptRecord(node, started_at, self._core.now, "lost", reason=RESTORED)

    def withhold_until_reported(self, node: Node) -> Node:
        """Returns the node as the scheduler should see it. Its worker may run unknown jobs, so it must report first."""
        recovery = self.nodes.get(node.name, NodeRecovery())
        if not self._last_restore or recovery.reported == node.worker:
            return node
        self.nodes.put(node.name, recovery).withheld = node
        if node.state != "stopped":
            self._ask_for_report(node)
        return node.model_copy(update={"state": "unreachable"}) if node.state == "ready" else node

    def _ask_for_report(self, node: Node) -> None:
        restore = self._last_restore["this"].restore
        self._core.emit(events.WorkReportRequested(node=node.name, worker=node.worker, restore=restore))

    def take_report(self, report: events.WorkReported) -> Node | None:
        """Returns the node once all that runs on it is accounted for."""
        last, recovery = self._last_restore.get("this"), self.nodes.get(report.node, NodeRecovery())
        node = recovery.withheld
        if not (last and last.restore == report.restore and node and node.worker == report.worker):
            return None
        to: dict[str, Any] = {"node": node.name, "worker": node.worker}
        on_node = (work for work in report.work if work.allocation.node == node.name)
        known = [(work, self._known_jobs(work) if recovery.backed_up == node.worker else {}) for work in on_node]
        if unknown := [work.allocation.id for work, jobs in known if not jobs]:
            for allocation in unknown:
                self._core.emit(events.AllocationCloseRequested(**to, allocation=allocation))
            self._ask_for_report(node)  # The worker answers once those allocations have ended.
            return None
        for work, jobs in known:
            self._adopt(work, jobs)
            if others := tuple(run for run in work.runs if run.ticket not in jobs):
                self._core.emit(events.JobsRecallRequested(**to, allocation=work.allocation.id, runs=others, stop=True))
        if known:
            self._core.emit(events.AllocationsAdopted(allocations=tuple(work.allocation for work, _ in known)))
        self.nodes.put(node.name, NodeRecovery(recovery.backed_up, reported=node.worker))
        return node

    def _known_jobs(self, work: events.Work) -> dict[int, JobRecord]:
        """The jobs on a reported allocation that the backup has too, by ticket."""
        jobs = {}
        for run in work.runs:
            job = self._held_job(run.job, run.attempt)
            # An attempt whose time limit was changed runs in an allocation of the shape that its job had before.
            if job and work.allocation.shape in self._store.submission_of(job).shapes:
                jobs[run.ticket] = job
        return jobs

    def _adopt(self, work: events.Work, jobs: dict[int, JobRecord]) -> None:
        started = {}
        for ticket, job in jobs.items():
            submission = self._store.submission_of(job)
            if submission.spec.gang:
                # Members that no worker has reported yet wait as if their attempts had ended.
                for index in submission.held:
                    self._pad_attempts(submission, index, job.attempt_count)
                self._store.move(submission, submission.held, "held", "awaiting-gang")
            if job.state in ("held", "awaiting-gang"):
                self._store.move(submission, Indexes.one(job.index), job.state, "assigned")
            job.reason = None
            placeholder = job.attempts.pop()
            if ticket in work.started:
                started[ticket] = placeholder.started_at or self._core.now
        self._allocations.adopt(work.allocation, jobs, started)
        for ticket, job in jobs.items():
            if ticket in work.time_limits:  # The worker's limit counts, since the change may be newer than the backup.
                job.next_changes = SpecChanges.model_validate({"time_limit": work.time_limits[ticket]})
                self._store.specs.change_specs(self._store.submission_of(job), Indexes.one(job.index), job.next_changes)
                self._allocations.note_time_limit(job, work.time_limits[ticket])
        for ticket, resource in work.suspended.items():
            if ticket in jobs:
                self._outcomes.suspended(jobs[ticket], resource, work.allocation.memory_bytes)

    def _held_job(self, job_id: str, attempt: int) -> JobRecord | None:
        """The job, with that attempt as its last, if the job is held and nothing else is known of the attempt."""
        number, index = parse_job_id(job_id)
        submission, job = self._store.submissions.get(str(number)), self._store.records.get(job_id)
        if not (submission and ((index or 0) in submission.held or (job and job.state == "awaiting-gang"))):
            return None
        count = job.attempt_count if job else 0
        ends_in_placeholder = job and job.attempts and job.attempts[-1].reason == RESTORED
        is_unknown = attempt > count or (attempt == count and ends_in_placeholder)
        return self._pad_attempts(submission, index or 0, attempt) if is_unknown else None

    def _pad_attempts(self, submission: Submission, index: int, count: int) -> JobRecord:
        """Add placeholders until the job has `count` attempts."""
        job = self._store.record(submission, index, "held")
        while job.attempt_count < count:
            add_attempt(self._core, job, self._placeholder())
        self._store.save_job(job)
        return job

    def _job_of_old_report(self, event: events.JobStarted | events.JobExited) -> JobRecord | None:
        """The job that a report is about, if a worker in the backup had kept that report from before the restore."""
        last, recovery = self._last_restore.get("this"), self.nodes.get(event.node)
        if not (last and recovery and recovery.backed_up and event.ticket < last.first_ticket):
            return None
        # An event's id reads SERVICE/WORKER/NUMBER. On the in-memory bus it has no middle part.
        _, *worker, _ = self._core.cause.split("/")
        return self._held_job(event.job, event.attempt) if worker in ([], [recovery.backed_up]) else None

    def take_start(self, event: events.JobStarted) -> None:
        if job := self._job_of_old_report(event):
            job.attempts[-1] = self._placeholder(event.node, event.at)

    def take_exit(self, event: events.JobExited) -> None:
        """Only a result that ends the job counts. After any other, the job may have run again elsewhere."""
        if not (job := self._job_of_old_report(event)):
            return
        spec = self._store.submission_of(job).spec_of(job.index)
        attempt = job.attempts[-1] = AttemptRecord.from_exit(event, job.attempts[-1].started_at)
        attempt.reason = shortened(failure_reason(attempt, event.detail, spec.time_limit))
        self._accounts.charge_without_allocation(job)
        if job.state == "awaiting-gang" or rule_for(job, attempt, spec):
            return
        if attempt.reason is None:
            members = list(self._store.records_of[job.submission].values()) if spec.gang else [job]
            succeeded = [one for one in members if one.attempts and one.attempts[-1].reason is None]
            if len(succeeded) == (spec.gang or 1):
                for member in members:
                    self._store.finish(member, "succeeded")
        elif event.outcome in ("exited", "time-limit") and not spec.gang:
            job.failures += 1
            if job.failures > spec.retries:
                self._store.finish(job, "failed", attempt.reason)
