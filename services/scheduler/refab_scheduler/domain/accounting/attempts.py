"""Writes an accounting entry for each attempt when it ends, and describes the attempts that are still running."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.resources import Node
from refab_common.core import Core, Records
from refab_scheduler.domain.accounting.amounts import card_shares, estimated_amounts
from refab_scheduler.domain.accounting.bookings import BookingAccounts, write_entry
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.accounting import NEVER, Amounts, Entry
from refab_scheduler.domain.model.jobs import AttemptRecord, JobRecord, Submission
from refab_scheduler.domain.model.queues import LiveAllocation

CLOCK_ERROR_SECONDS = 86400
"""No attempt is charged for more than this beyond its job's age."""


@dataclass(eq=False, repr=False)
class AttemptAccounts:
    """The part that charges attempts to their owners. No decision depends on it."""

    _core: Core
    _store: JobStore
    _nodes: Records[Node]
    _bookings: BookingAccounts

    def charge(self, job: JobRecord, attempt: AttemptRecord, allocation: LiveAllocation) -> None:
        """Call this before the attempt is added to the job's record."""
        attempt.is_accounted = True
        for entry in self._entries(job, attempt, allocation, self._core.now):
            write_entry(self._core, entry)
        job.accounted_until = None

    def charge_until_backup(self, job: JobRecord, allocation: LiveAllocation, backup_at: float) -> None:
        """After a restore, an attempt is known to have run only until the backup. Its worker may report more."""
        if job.started_at is not None:
            self.charge(job, AttemptRecord(allocation.resources.node, job.started_at, backup_at), allocation)
            job.accounted_until = backup_at

    def charge_without_allocation(self, job: JobRecord) -> None:
        """For the job's last attempt, whose end a worker has reported after a restore."""
        submission, attempt = self._store.submission_of(job), job.attempts[-1]
        attempt.is_accounted = True
        amounts = self.estimate(submission.spec_of(job.index), attempt.node)
        earlier = job.attempts[:-1]
        if entry := attempt_entry(submission, job, job.attempt_count, attempt, earlier, amounts, self._core.now):
            write_entry(self._core, _from_backup_on(entry, job))
        job.accounted_until = None

    def estimate(self, spec: JobSpec, node: str) -> Amounts:
        return estimated_amounts(spec, self._nodes.get(node))

    def unwritten(self, allocations: Iterable[LiveAllocation], now: float) -> list[Entry]:
        """The entries that the running attempts and the active reservations would get if they ended now."""
        entries = list(self._bookings.unwritten(now))
        for allocation in allocations:
            for job in allocation.jobs.values():
                so_far = AttemptRecord(allocation.resources.node, job.started_at, now)
                entries += self._entries(job, so_far, allocation, now)
        return entries

    def _entries(
        self, job: JobRecord, attempt: AttemptRecord, allocation: LiveAllocation, now: float
    ) -> Iterator[Entry]:
        resources = allocation.resources
        gpus = sum(part.share for part in resources.gpus) if resources.gpus else 0
        shares: dict[str, float] = {}
        if resources.instances or resources.whole:
            shares = allocation.record.card_shares or card_shares(resources, self._nodes[resources.node])
        amounts = Amounts(resources.cpus, gpus, sum(shares.values()))
        submission = self._store.submission_of(job)
        if entry := attempt_entry(submission, job, job.attempt_count + 1, attempt, job.attempts, amounts, now):
            entry = _from_backup_on(entry, job)
            yield entry
            if (reservation := allocation.queue.shape.reservation) and not resources.local:
                devices = {part.gpu: Amounts(gpus=part.share) for part in resources.gpus}
                devices |= {card: Amounts(fpgas=share) for card, share in shares.items()}
                yield from self._bookings.used_by(entry, reservation, devices)


def attempt_entry(
    submission: Submission,
    job: JobRecord,
    number: int,
    attempt: AttemptRecord,
    earlier: Sequence[AttemptRecord],
    amounts: Amounts,
    now: float,
) -> Entry | None:
    """Returns None for an attempt that never started. `earlier` are the job's attempts before this one."""
    if (started_at := attempt.started_at) is None:
        return None
    previous = previous_on_node = None
    for other in earlier:
        if other.started_at is not None and other.ended_at is not None:
            previous = min(other.ended_at, started_at)
            previous_on_node = previous if other.node == attempt.node else previous_on_node
    # A node's clock can jump by years while a job runs, as when it is first set after a boot.
    seconds = min(attempt.seconds, max(0, now - submission.submitted_at) + CLOCK_ERROR_SECONDS)
    used_cpus = used_gpus = None
    if attempt.usage and seconds:
        used_cpus = attempt.usage.cpu_seconds / seconds
        if (utilization := attempt.usage.gpu_utilization) is not None:
            used_gpus = utilization * math.ceil(amounts.gpus)
    # Users see a job on several nodes as one job, for which its first member stands.
    is_further_node = job.index and submission.spec.spans_nodes
    waited = None if previous is not None or is_further_node else max(0, started_at - submission.waits_since)
    return Entry(
        id=f"{job.id}/{number}",
        owner=submission.owner,
        namespace=submission.namespace,
        name=submission.name,
        node=attempt.node,
        started_at=started_at,
        ended_at=started_at + seconds,
        cpus=amounts.cpus,
        gpus=amounts.gpus,
        fpgas=amounts.fpgas,
        used_cpus=used_cpus,
        used_gpus=used_gpus,
        waited=waited,
        previous_of_job=NEVER if is_further_node else previous,
        previous_on_node=previous_on_node,
        previous_of_attempt=None,
    )


def _from_backup_on(entry: Entry, job: JobRecord) -> Entry:
    """Leaves out the part of an attempt that was charged when the cluster was restored."""
    if (at := job.accounted_until) is None or at <= entry.started_at:
        return entry
    if_counted = at if entry.previous_of_job != NEVER else NEVER
    rest = entry._replace(id=f"{entry.id}/{at}", started_at=at, ended_at=max(at, entry.ended_at), waited=None)
    return rest._replace(previous_of_job=if_counted, previous_on_node=at, previous_of_attempt=at)
