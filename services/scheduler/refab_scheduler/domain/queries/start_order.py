"""Lists the unfinished jobs in the order in which they have started or will start."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from operator import attrgetter
from typing import NamedTuple

from refab_common.bus.wire import PACKED_BYTES
from refab_common.contracts.jobs import parse_job_id
from refab_common.contracts.requests.queue import ListQueue, QueueEntry, QueuePage
from refab_common.indexes import Indexes
from refab_common.submission.job_size import json_bytes, shortened
from refab_scheduler.domain.allocations.table import AllocationTable
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.jobs import JobRecord, Submission, indexes_of
from refab_scheduler.domain.model.queues import Queue, Rank
from refab_scheduler.domain.queries.views import JobViews
from refab_scheduler.domain.queues.order import QueueOrder
from refab_scheduler.domain.queues.table import QueueTable

MOST_RANGES = 50
MOST_NODES = 8
MOST_EXPECTED_STARTS = 20
"""Working out a start runs the plugins, so it is done only for the first waiting entries of a page."""


class Section(IntEnum):
    """The parts of the list, in order."""

    RUNNING = 0
    ASSIGNED = 1
    """On a worker, or waiting for the rest of their gang."""
    PLACED = 2
    """They have an allocation, which is not ready yet."""
    WAITING = 3
    UNSUITED = 4
    """No node would take them even if it were empty, so the jobs behind them start first."""
    DEFERRED = 5
    HELD = 6


class Group(NamedTuple):
    """The jobs of one submission that make one entry."""

    section: Section
    rank: Rank
    """Their place within the section."""
    submission: Submission
    indexes: Indexes
    records: tuple[JobRecord, ...] = ()


@dataclass(eq=False, repr=False)
class StartOrder:
    """The view behind `refab queue`. It reads the core's state, so it must be made and used between two steps."""

    _views: JobViews
    _store: JobStore
    _queues: QueueTable
    _allocations: AllocationTable
    _order: QueueOrder

    def page(self, query: ListQueue) -> QueuePage:
        groups = [group for queue in self._queues.by_id.values() for group in self._in_queue(queue)]
        groups += [group for one in self._store.submissions.values() for group in self._outside_queues(one)]
        groups += self._deferred()
        groups = sorted((one for one in groups if _matches(one, query)), key=attrgetter("section", "rank"))
        entries: list[QueueEntry] = []
        size = 0
        waiting = 0
        for group in groups[query.after : query.after + query.limit]:
            waiting += group.section == Section.WAITING
            entries.append(self._entry(group, group.section == Section.WAITING and waiting <= MOST_EXPECTED_STARTS))
            size += json_bytes(entries[-1])
            if size > PACKED_BYTES:
                break
        end = query.after + len(entries)
        return QueuePage(entries=tuple(entries), next=end if end < len(groups) else None)

    def _in_queue(self, queue: Queue) -> Iterator[Group]:
        is_unsuited = queue.unschedulable and queue.obstacle.lasting and not queue.obstacle.watches
        unplaced = Section.UNSUITED if is_unsuited else Section.WAITING
        idle_allocations = len(queue.idle)
        rank: Rank = ()
        for submission in queue.submissions:
            # A queue is served in the order of its submissions, so none starts before those in front of it.
            rank = max(rank, self._order.current_rank(queue, submission))
            indexes = submission.waiting_in(queue.id)
            yield Group(Section.PLACED if idle_allocations > 0 else unplaced, rank, submission, indexes)
            idle_allocations -= len(indexes)

    def _outside_queues(self, submission: Submission) -> Iterator[Group]:
        active = [job for job in self._store.records_of[submission.id].values() if job.is_active]
        if running := [job for job in active if job.state == "running"]:
            first_start = min(job.started_at or 0 for job in running)
            yield Group(Section.RUNNING, (first_start, submission.id), submission, indexes_of(running), tuple(running))
        if others := [job for job in active if job.state != "running"]:
            first_ticket = min(job.ticket for job in others)
            yield Group(Section.ASSIGNED, (first_ticket, submission.id), submission, indexes_of(others), tuple(others))
        if submission.held:
            yield Group(Section.HELD, (submission.id,), submission, submission.held)

    def _deferred(self) -> Iterator[Group]:
        """They are ranked by their begin time, and a job comes after the deferred jobs that it waits for."""
        earliest: dict[int, float] = {}
        deferred = (one for one in self._store.submissions.values() if one.deferred)
        for submission in sorted(deferred, key=attrgetter("id")):
            parents = (parse_job_id(condition.partition(":")[2])[0] for condition in submission.spec.after)
            earliest[submission.id] = max([submission.waits_since, *(earliest.get(parent, 0) for parent in parents)])
            yield Group(Section.DEFERRED, (earliest[submission.id], submission.id), submission, submission.deferred)

    def _entry(self, group: Group, with_expected_start: bool) -> QueueEntry:
        submission, indexes = group.submission, group.indexes
        first = self._views.job_of(submission, next(iter(indexes)))
        nodes = {self._allocations.of(job).resources.node for job in group.records if job.allocation_id}
        count = min(len(indexes), submission.visible_size)
        is_one = count == 1
        return QueueEntry(
            id=first.id if is_one else str(submission.id),
            jobs=count,
            indexes=None if is_one else _short_text(indexes),
            name=first.name,
            owner=first.owner,
            namespace=first.namespace,
            workflow=first.workflow,
            submitted_at=first.submitted_at,
            state=first.state,
            reason=shortened(first.reason),
            nodes=tuple(sorted(nodes)[:MOST_NODES]),
            started_at=group.rank[0] if group.section == Section.RUNNING else None,
            expected_start=self._views.reasons.explain(first).expected_start if with_expected_start else None,
        )


def _matches(group: Group, query: ListQueue) -> bool:
    submission = group.submission
    is_owned = query.user in (None, submission.owner) and query.namespace in (None, submission.namespace)
    return is_owned and (query.name is None or query.name == submission.name)


def _short_text(indexes: Indexes) -> str:
    return Indexes(indexes.ranges[:MOST_RANGES]).text_with_steps() + (",..." if indexes.ranges[MOST_RANGES:] else "")
