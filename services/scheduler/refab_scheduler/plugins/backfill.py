"""Reservations for blocked jobs, and the rule for which others may go first."""

from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from pydantic import Field

from refab.plugins import (
    Blocked,
    Change,
    Column,
    Cycle,
    Host,
    Mask,
    Placed,
    Plugin,
    PluginOptions,
    Preference,
    Rejection,
    Shape,
)
from refab_common.tree import NodeInfo
from refab_common.units import format_duration, plural

CANDIDATES = 128
"""A reservation is chosen among this many of the emptiest nodes."""
FIRST_REVIEW = 60
"""The choice of nodes is reviewed after this long, and then ever less often, so that some do run empty."""
SHORTEST_GUESS = 10
REMEMBERED = 256
RESERVED = "backfill/reserved"
WHEN = itemgetter(0, 1)


class Departure(NamedTuple):
    late: bool
    """It has no limit and came after the reservation, which therefore counts on it only if it must."""
    at: float
    row: int
    placed: Placed


@dataclass(slots=True)
class Reservation:
    job: str
    made_at: float
    last_number: int
    """Of the allocations that there were then."""
    review_at: float = 0
    stamp: tuple[int, float] = (-1, 0)
    start: float = 0
    known: bool = True
    """Every job that must end first has a limit or an estimate that it has kept so far."""
    guessed_until: float | None = None
    """The guessed end of the last job that has no limit, and was in the way from the first."""
    spare: dict[int, NodeInfo] = field(default_factory=dict)
    """By row, each node as it will be once the job has started."""


class BackfillOptions(PluginOptions):
    reservations: int = Field(default=4, ge=1, le=64)


class Backfill(Plugin):
    code, stage, crowding = "reserved", 90, True
    options: BackfillOptions

    def setup(self) -> None:
        stored = (Reservation(job, *self.state[job]) for job in self.state)
        self._made = {one.job: one for one in sorted(stored, key=lambda one: one.made_at)}

    def filter(self, cycle: Cycle, among: Mask) -> Column | None:
        binding = cycle.data["reservations"] = [one for one in self._ahead(cycle) if not self._ends_before(cycle, one)]
        if not binding:
            return None
        cycle.watch()
        room = cycle.room.copy()
        for reservation in binding:
            for row, spare in reservation.spare.items():
                room[row] = spare.room(cycle.shape)
        return room

    def pick(self, cycle: Cycle, host: Host) -> Preference | None:
        for reservation in cycle.data.get("reservations", ()):
            if spare := reservation.spare.get(host.row):
                left = spare.carve("", cycle.shape)
                return Preference([part.gpu for part in left.gpus], sorted(left.regions))
        return None

    def after_failure(self, cycle: Cycle, code: str) -> None:
        """Tells the plugins that evict where that would be in vain. Few cycles need to know, so they have to ask."""
        cycle.data[RESERVED] = lambda: [
            row for one in self._ahead(cycle) for row, spare in one.spare.items() if not spare.fits(cycle.shape)
        ]

    def _ends_before(self, cycle: Cycle, reservation: Reservation) -> bool:
        """A job without a limit may go first only on a guess, and only while the reservation itself rests on one."""
        now, shape = self.cluster.now, cycle.shape
        if shape.time_limit:
            length, left = shape.time_limit, reservation.start - now
        else:
            length = max(SHORTEST_GUESS, 2 * (self.cluster.usual_runtime(shape) or 0))
            left = (reservation.guessed_until or now) - now
        if length > left and reservation.guessed_until is not None:
            cycle.retry_in(max(1, length - left))  # Such a guess grows with time.
        return length <= left

    def _ahead(self, cycle: Cycle) -> list[Reservation]:
        found: list[Reservation] = []
        taken: list[int] = []
        tries = 2 * self.options.reservations
        for blocked in self.cluster.ahead_of(cycle.shape):
            if not blocked.due and blocked.shape.priority <= cycle.shape.priority:
                break
            # One function instance is taken by the first in line as soon as it is free.
            lone = blocked.code == "function-busy" and sum(blocked.shape.functions.values()) == 1
            if blocked.suitable is None or (lone and not blocked.shape.gang):
                continue
            if reservation := self._reserve(blocked, taken, keep=not cycle.explaining):
                found.append(reservation)
                taken += reservation.spare
            tries -= 1
            if not tries or len(found) == self.options.reservations or len(taken) == len(self.cluster.hosts):
                break
        return found

    def _reserve(self, blocked: Blocked, taken: list[int], keep: bool) -> Reservation | None:
        cluster, now, suitable = self.cluster, self.cluster.now, blocked.suitable
        assert suitable is not None
        before = self._made.get(blocked.job) or Reservation(blocked.job, now, cluster.last_number)
        rows = list(before.spare)
        stands = rows and now < before.review_at and all(suitable[row] and row not in taken for row in rows)
        if stands and before.stamp == (cluster.version, now):
            return before
        review_at = before.review_at
        if not stands:
            rows = [row for row in suitable.nonzero()[0].tolist() if row not in taken]
            if len(rows) > (enough := max(CANDIDATES, blocked.shape.gang or 1)):
                used = 1 - cluster.free_millicpus[rows] / cluster.millicpus[rows]
                rows = [rows[at] for at in np.argsort(used, kind="stable")[:enough].tolist()]
            review_at = now + max(FIRST_REVIEW, now - before.made_at)
        reservation = Reservation(blocked.job, before.made_at, before.last_number, review_at, (cluster.version, now))
        self._plan(reservation, blocked.shape, rows)
        if keep:
            if not self._made.pop(blocked.job, None):
                self.state[blocked.job] = [before.made_at, before.last_number]
            self._made[blocked.job] = reservation
            if len(self._made) > REMEMBERED:
                del self.state[self._made.pop(next(iter(self._made))).job]
        return reservation if reservation.spare else None

    def _plan(self, reservation: Reservation, shape: Shape, rows: list[int]) -> None:
        """Let the jobs on these nodes end, in the order expected, until the shape fits."""
        hosts, wanted, now = self.cluster.hosts, shape.gang or 1, self.cluster.now
        drafts = {row: hosts[row].draft() for row in rows}
        room = {row: draft.room(shape) for row, draft in drafts.items()}
        placed = ((row, one) for row in rows for one in self.cluster.placed(hosts[row]))
        departures = sorted((self._departure(reservation, now, *pair) for pair in placed), key=WHEN)
        gone: list[Departure] = []
        total = sum(room.values())
        for _, together in groupby(departures, WHEN):
            if total >= wanted:
                break
            for departure in together:
                gone.append(departure)
                (draft := drafts[departure.row]).remove(departure.placed.allocation)
                total -= room[departure.row]
                room[departure.row] = draft.room(shape)
                total += room[departure.row]
        if total < wanted:
            return
        for row in sorted(rows, key=lambda row: -room[row]):
            for _ in range(min(wanted, room[row])):
                drafts[row].add(drafts[row].carve(f"reserved {wanted}", shape))
                reservation.spare[row], wanted = drafts[row], wanted - 1
        needed = [one for one in gone if one.row in reservation.spare and not one.placed.leaving]
        unlimited = [one for one in needed if not one.placed.shape.time_limit]
        reservation.start = max((one.at for one in needed), default=now)
        reservation.known = all(one.placed.since + (one.placed.shape.estimate or 0) > now for one in unlimited)
        reservation.guessed_until = max((one.at for one in unlimited if not one.late), default=None)

    def _departure(self, reservation: Reservation, now: float, row: int, placed: Placed) -> Departure:
        since, limit = placed.since, placed.shape.time_limit
        if placed.leaving or limit:
            return Departure(False, now if placed.leaving else max(now, since + (limit or 0)), row, placed)
        # One that has outrun every hint is guessed to be halfway through.
        usual = since + (self.cluster.usual_runtime(placed.shape) or 0)
        return Departure(
            placed.number > reservation.last_number, usual if usual > now else 2 * now - since, row, placed
        )

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        first: Reservation = next(one for one in cycle.data["reservations"] if among[list(one.spare)].any())
        names, left = [self.cluster.hosts[row].node.name for row in first.spare], first.start - self.cluster.now
        where = f"{names[0]} is" if len(names) == 1 else f"{plural(len(names), 'node')} are"
        when = f"is to start within {format_duration(max(1, round(left)))}" if first.known else "waits for jobs to end"
        limit = int(left // 60 * 60 if left > 120 else left - 1)
        change = (
            Change(f"--time {format_duration(limit)}", {"time_limit": limit}) if first.known and limit > 0 else None
        )
        advice = "a job may go first if its --time shows that it ends in time"
        return Rejection(f"{where} reserved for job {first.job}, which {when}", advice, ahead=first.job, change=change)

    def expected_start(self, cycle: Cycle) -> float | None:
        self.after_failure(cycle, "")
        if (suitable := cycle.suitable) is None or not cycle.due or suitable.sum() > CANDIDATES:
            return None
        reservations = {one.job: one for one in self._ahead(cycle)}
        for blocked in self.cluster.ahead_of(cycle.shape):
            if blocked.job not in reservations and blocked.suitable is not None and (blocked.suitable & suitable).any():
                return None
        taken = [row for one in reservations.values() for row in one.spare]
        own = self._reserve(Blocked("", cycle.shape, "", suitable, True), taken, keep=False)
        return own.start if own and own.known else None


class InOrder(Plugin):
    """Nothing overtakes a blocked job on the nodes that suit it."""

    code, stage, crowding = "in-order", 90, True

    def _first(self, cycle: Cycle, among: Mask) -> tuple[str | None, Mask]:
        first = None
        for blocked in self.cluster.ahead_of(cycle.shape):
            if blocked.suitable is not None and (among & blocked.suitable).any():
                first, among = first or blocked.job, among & ~blocked.suitable
            if not among.any():
                break
        return first, among

    def filter(self, cycle: Cycle, among: Mask) -> Mask:
        cycle.watch()
        return self._first(cycle, among)[1]

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        ahead = self._first(cycle, among)[0]
        return Rejection(f"job {ahead} is ahead of it, and this policy lets no job overtake", ahead=ahead)
