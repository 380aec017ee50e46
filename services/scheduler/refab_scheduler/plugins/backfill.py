"""Two plugins that decide which jobs may overtake a blocked job: `Backfill` and `InOrder`.

`refab.plugins.Plugin` documents the methods, and class attributes such as `crowding`. Arrays have one row for each
node, and `among` marks the nodes that earlier filters have left. A *blocked* job is one that found no place, and it is
*due* once it has waited long enough for a reservation. `cycle.watch()` has the shape tried again whenever room is
freed.
"""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby, islice
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from pydantic import Field

from refab.plugins import (
    Blocked,
    Change,
    Column,
    Cycle,
    Extension,
    Host,
    Mask,
    NodeInfo,
    Placed,
    Plugin,
    PluginOptions,
    Preference,
    Rejection,
    Shape,
    format_duration,
    plural,
)

CANDIDATE_NODES = 128
"""A reservation is chosen among this many of the emptiest nodes."""
FIRST_REVIEW_SECONDS = 60
"""A reservation's nodes are chosen again after these seconds, and then ever less often, so that some do run empty."""
SHORTEST_GUESS_SECONDS = 10
"""A job without a time limit is guessed to run for at least these seconds."""
REMEMBERED_RESERVATIONS = 256
CANDIDATE_JOBS = 1000
"""Only this many blocked jobs are considered for reservations."""
RESERVED = "backfill/reserved"
"""The key in `cycle.data` of a function that lists the rows of the nodes that are reserved against the shape."""
END_ORDER = attrgetter("is_newer", "at")


class ExpectedEnd(NamedTuple):
    """The expected end of an allocation on a node that a reservation may use."""

    is_newer: bool
    """Whether it has no time limit and was made after the reservation. The reservation counts on those last."""
    at: float
    row: int
    placed: Placed


@dataclass(slots=True)
class Reservation:
    """The nodes that are kept for one blocked job, and the time at which that job should be able to start."""

    job: str
    made_at: float
    last_number: int
    """The `Placed.number` of the newest allocation at `made_at`."""
    review_at: float = 0
    planned_for: tuple[int, float] = (-1, 0)
    """The cluster's version and the time for which it was planned."""
    shape: Shape | None = None
    """The shape for which it was planned."""
    start: float = 0
    is_reliable: bool = True
    """Whether `start` is reliable: each job that must end first has a time limit, or an estimate that it has kept."""
    guessed_until: float | None = None
    """The guessed end of the last job in the way that has no time limit and is older than the reservation."""
    nodes_after_start: dict[int, NodeInfo] = field(default_factory=dict)
    """Each reserved node, by its row, as it will be once the job has started. What is free there is free for others."""


class BackfillOptions(PluginOptions):
    reservations: int = Field(default=4, ge=1, le=64)


class Backfill(Plugin):
    """A plugin that reserves nodes for the first blocked jobs. Later jobs may use them only if that delays nobody.

    A later job may use a reserved node if it will end before the reserved job can start, or if it fits in what that job
    will leave over. Only the age of each reservation is stored; its nodes are planned again after a restart.
    """

    code = "reserved"
    stage = 90
    crowding = True
    options: BackfillOptions

    def setup(self) -> None:
        stored = (Reservation(job, *self.state[job]) for job in self.state)
        self._reservations = {one.job: one for one in sorted(stored, key=lambda one: one.made_at)}

    def filter(self, cycle: Cycle, among: Mask) -> Column | None:
        binding = [one for one in self._reservations_ahead(cycle) if not self._ends_before(cycle, one)]
        cycle.data["reservations"] = binding
        if not binding:
            return None
        cycle.watch()
        room = cycle.room.copy()
        for reservation in binding:
            for row, node in reservation.nodes_after_start.items():
                room[row] = node.room(cycle.shape)
        return room

    def pick(self, cycle: Cycle, host: Host) -> Preference | None:
        for reservation in cycle.data.get("reservations", ()):
            if node := reservation.nodes_after_start.get(host.row):
                left = node.carve("", cycle.shape)
                return Preference([part.gpu for part in left.gpus], sorted(left.regions))
        return None

    def after_failure(self, cycle: Cycle, code: str) -> None:
        """Tells the evicting plugins which nodes are reserved.

        It leaves a function, because few cycles need the answer.
        """
        cycle.data[RESERVED] = lambda: [
            row
            for one in self._reservations_ahead(cycle)
            for row, node in one.nodes_after_start.items()
            if not node.fits(cycle.shape)
        ]

    def extend(self, extension: Extension) -> Rejection | None:
        """Plans each reservation on the extended jobs' nodes again, and objects if it would then start later."""
        new_ends = {one.placed.number: one.ends_at for one in extension.jobs}
        jobs_by_row = {self.cluster.host(one.placed.allocation.node).row: one for one in extension.jobs}
        priority = min(one.placed.shape.priority for one in extension.jobs)
        for reserved in self._plan_all(None, priority, keep=False):
            rows = [row for row in reserved.nodes_after_start if row in jobs_by_row]
            if not (rows and reserved.shape) or int(reserved.job.partition(".")[0]) in extension.submissions:
                continue
            delayed = Reservation(reserved.job, reserved.made_at, reserved.last_number)
            self._plan(delayed, reserved.shape, list(reserved.nodes_after_start), new_ends)
            if delayed.start > reserved.start:
                job, placed, _ = jobs_by_row[rows[0]]
                longest = format_duration(max(1, int(reserved.start - placed.since)))
                return Rejection(
                    f"a longer limit for job {job} would delay job {reserved.job}, for which "
                    f"{placed.allocation.node} is reserved",
                    f"a limit of up to {longest} would not, and an operator may give more",
                )
        return None

    def _ends_before(self, cycle: Cycle, reservation: Reservation) -> bool:
        """Whether a job of the shape would end before the reserved job can start.

        A job without a time limit can go first only on a guess, and only if the reservation's start is a guess too.
        """
        now, shape = self.cluster.now, cycle.shape
        if shape.time_limit:
            length = shape.time_limit
            left = reservation.start - now
        else:
            length = max(SHORTEST_GUESS_SECONDS, 2 * (self.cluster.usual_runtime(shape) or 0))
            left = (reservation.guessed_until or now) - now
        if length > left and reservation.guessed_until is not None:
            cycle.retry_in(max(1, length - left))  # Such a guess grows with time.
        return length <= left

    def _reservations_ahead(self, cycle: Cycle) -> list[Reservation]:
        """The reservations of the blocked jobs that come before the shape. No two of them share a node."""
        return self._plan_all(cycle.shape, cycle.shape.priority, keep=not cycle.explaining)

    def _plan_all(self, ahead_of: Shape | None, priority: int, keep: bool) -> list[Reservation]:
        """The reservations that bind a job of this priority. With a shape, only those of the jobs ahead of it."""
        found: list[Reservation] = []
        taken: list[int] = []
        tries = 2 * self.options.reservations
        for blocked in islice(self.cluster.crowded_ahead_of(ahead_of), CANDIDATE_JOBS):
            if not blocked.due and blocked.shape.priority <= priority:
                break
            # A job that wants one function instance needs no reservation: the first in line gets the next free one.
            wants_one = blocked.code == "function-busy" and sum(blocked.shape.functions.values()) == 1
            if wants_one and not blocked.shape.gang:
                continue
            if reservation := self._reserve(blocked, taken, keep):
                found.append(reservation)
                taken += reservation.nodes_after_start
            tries -= 1
            if not tries or len(found) == self.options.reservations or len(taken) == len(self.cluster.hosts):
                break
        return found

    def _reserve(self, blocked: Blocked, taken: list[int], keep: bool) -> Reservation | None:
        """Plans a blocked job's reservation on nodes that are not `taken`. With `keep`, the plan is remembered."""
        cluster = self.cluster
        now = cluster.now
        suitable = blocked.suitable
        assert suitable is not None
        before = self._reservations.get(blocked.job) or Reservation(blocked.job, now, cluster.last_number)
        rows = list(before.nodes_after_start)
        keeps_nodes = rows and now < before.review_at and all(suitable[row] and row not in taken for row in rows)
        if keeps_nodes and before.planned_for == (cluster.version, now):
            return before
        review_at = before.review_at
        if not keeps_nodes:
            rows = [row for row in suitable.nonzero()[0].tolist() if row not in taken]
            enough = max(CANDIDATE_NODES, blocked.shape.gang or 1)
            if len(rows) > enough:
                used = 1 - cluster.free_millicpus[rows] / cluster.millicpus[rows]
                rows = [rows[at] for at in np.argsort(used, kind="stable")[:enough].tolist()]
            review_at = now + max(FIRST_REVIEW_SECONDS, now - before.made_at)
        reservation = Reservation(blocked.job, before.made_at, before.last_number, review_at, (cluster.version, now))
        self._plan(reservation, blocked.shape, rows, {})
        if keep:
            if not self._reservations.pop(blocked.job, None):
                self.state[blocked.job] = [before.made_at, before.last_number]
            self._reservations[blocked.job] = reservation
            if len(self._reservations) > REMEMBERED_RESERVATIONS:
                del self.state[self._reservations.pop(next(iter(self._reservations))).job]
        return reservation if reservation.nodes_after_start else None

    def _plan(self, reservation: Reservation, shape: Shape, rows: list[int], new_ends: Mapping[int, float]) -> None:
        """Plans the reservation by ending jobs on copies of the nodes, in the expected order, until the shape fits.

        Such a copy is called a *draft*. `carve` picks the resources for one job on it. `new_ends` replaces the expected
        ends of some allocations, by their numbers.
        """
        reservation.shape = shape
        hosts = self.cluster.hosts
        wanted = shape.gang or 1
        now = self.cluster.now
        drafts = {row: self.cluster.draft_for(hosts[row], shape) for row in rows}
        most = 1 if shape.one_per_node else sys.maxsize
        room = {row: min(most, draft.room(shape)) for row, draft in drafts.items()}
        placed = ((row, one) for row in rows for one in self.cluster.placed(hosts[row]))
        expected_ends = [self._expected_end(reservation, now, *pair) for pair in placed]
        if new_ends:
            expected_ends = [one._replace(at=new_ends.get(one.placed.number, one.at)) for one in expected_ends]
        expected_ends.sort(key=END_ORDER)
        ended: list[ExpectedEnd] = []
        total = sum(room.values())
        for _, together in groupby(expected_ends, END_ORDER):
            if total >= wanted:
                break
            for expected in together:
                ended.append(expected)
                draft = drafts[expected.row]
                draft.remove(expected.placed.allocation)
                total -= room[expected.row]
                room[expected.row] = min(most, draft.room(shape))
                total += room[expected.row]
        if total < wanted:
            return
        for row in sorted(rows, key=lambda row: -room[row]):
            for _ in range(min(wanted, room[row])):
                drafts[row].add(drafts[row].carve(f"reserved {wanted}", shape))
                reservation.nodes_after_start[row] = drafts[row]
                wanted -= 1
        for row, draft in reservation.nodes_after_start.items():
            draft.describe(hosts[row].node)  # What advance reservations keep from this shape is left for other shapes.
        needed = [one for one in ended if one.row in reservation.nodes_after_start and not one.placed.leaving]
        unlimited = [one for one in needed if not one.placed.shape.time_limit]
        reservation.start = max((one.at for one in needed), default=now)
        reservation.is_reliable = all(one.placed.since + (one.placed.shape.estimate or 0) > now for one in unlimited)
        reservation.guessed_until = max((one.at for one in unlimited if not one.is_newer), default=None)

    def _expected_end(self, reservation: Reservation, now: float, row: int, placed: Placed) -> ExpectedEnd:
        if placed.leaving:
            return ExpectedEnd(False, now, row, placed)
        if placed.shape.time_limit:
            return ExpectedEnd(False, max(now, placed.since + placed.shape.time_limit), row, placed)
        end = placed.since + (self.cluster.usual_runtime(placed.shape) or 0)
        if end <= now:
            end = 2 * now - placed.since  # A job that has run longer than usual is guessed to be halfway through.
        return ExpectedEnd(placed.number > reservation.last_number, end, row, placed)

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        first: Reservation = next(one for one in cycle.data["reservations"] if among[list(one.nodes_after_start)].any())
        names = [self.cluster.hosts[row].node.name for row in first.nodes_after_start]
        left = first.start - self.cluster.now
        where = f"{names[0]} is" if len(names) == 1 else f"{plural(len(names), 'node')} are"
        when = "waits for jobs to end"
        if first.is_reliable:
            when = f"is to start within {format_duration(max(1, round(left)))}"
        limit = int(left // 60 * 60 if left > 120 else left - 1)
        change = None
        if first.is_reliable and limit > 0:
            change = Change(f"--time {format_duration(limit)}", {"time_limit": limit})
        advice = "a job may go first if its --time shows that it ends in time"
        return Rejection(f"{where} reserved for job {first.job}, which {when}", advice, ahead=first.job, change=change)

    def expected_start(self, cycle: Cycle) -> float | None:
        # `Preemption.expected_start` is asked next, and needs to know which nodes are reserved.
        self.after_failure(cycle, "")
        if (suitable := cycle.suitable) is None or not cycle.due or suitable.sum() > CANDIDATE_NODES:
            return None
        reservations = {one.job: one for one in self._reservations_ahead(cycle)}
        for blocked in self.cluster.crowded_ahead_of(cycle.shape):
            if blocked.job not in reservations and blocked.suitable is not None and (blocked.suitable & suitable).any():
                return None
        taken = [row for one in reservations.values() for row in one.nodes_after_start]
        own = self._reserve(Blocked("", cycle.shape, "", suitable, True), taken, keep=False)
        return own.start if own and own.is_reliable else None


class InOrder(Plugin):
    """Lets no job overtake a blocked job on the nodes that suit the blocked one."""

    code = "in-order"
    stage = 90
    crowding = True

    def _first(self, cycle: Cycle, among: Mask) -> tuple[str | None, Mask]:
        """The first blocked job that wants one of these nodes, and the nodes that no blocked job wants."""
        first = None
        for blocked in self.cluster.crowded_ahead_of(cycle.shape):
            if blocked.suitable is not None and (among & blocked.suitable).any():
                first = first or blocked.job
                among = among & ~blocked.suitable
            if not among.any():
                break
        return first, among

    def filter(self, cycle: Cycle, among: Mask) -> Mask:
        cycle.watch()
        return self._first(cycle, among)[1]

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        ahead = self._first(cycle, among)[0]
        return Rejection(f"job {ahead} is ahead of it, and this policy lets no job overtake", ahead=ahead)
