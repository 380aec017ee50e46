"""One cycle: filter, score, reserve, permit. It serves a shape, however many jobs and nodes there are."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from refab.plugins import Column, Cycle, Host, Mask, Preference, Rejection, Wait
from refab_scheduler.domain.allocations.table import Lanes
from refab_scheduler.domain.framework import FAULTS, Member, Plugins, expect
from refab_scheduler.domain.model.queues import Lane, Queue

UNLIMITED = 2**31

ANY_PART = Preference()


class Vetoed(Exception):
    """A plugin has ended the cycle, or failed."""

    def __init__(self, member: Member, rejection: Rejection) -> None:
        self.code, self.rejection = rejection.code or member.code, rejection


class Blocker(NamedTuple):
    """The filter that left too little room, and the nodes that reached it."""

    member: Member
    among: Mask


@lru_cache(4)
def _everywhere(nodes: int, without: tuple[int, ...]) -> tuple[Column, Mask]:
    room = np.full(nodes, UNLIMITED)
    room[list(without)] = 0
    among = room > 0
    among.flags.writeable = room.flags.writeable = False
    return room, among


class Placement:
    def __init__(self, plugins: Plugins, lanes: Lanes) -> None:
        self._plugins, self._lanes, self._nodes = plugins, lanes, lanes.nodes

    def _failed(self, member: Member, point: str, error: BaseException, cycle: Cycle) -> Vetoed:
        return Vetoed(member, self._plugins.blame(member, point, error, report=not cycle.explaining))

    def sift(self, cycle: Cycle, without: Sequence[int] = (), tally: dict[str, int] | None = None) -> Blocker | None:
        """Sets the cycle's room. `tally` gets the number of nodes that each filter rules out."""
        self._nodes.refresh()
        room, among = _everywhere(len(self._nodes.hosts), tuple(without))
        needed = cycle.wanted if cycle.shape.gang else 1
        cycle.room, cycle.suitable, cycle.loadable, cycle.allowed = room, None, None, UNLIMITED
        for member in self._plugins.at["filter"]:
            if cycle.suitable is None and member.plugin.crowding:
                if cycle.shape.local:
                    continue
                cycle.suitable = among
            try:
                if (answer := member.plugin.filter(cycle, among)) is None:
                    if cycle.allowed >= needed:
                        continue
                    answer = room
                limit = np.asarray(answer)
                if limit.shape != room.shape:
                    raise ValueError(f"it returned {limit.shape} values for {len(room)} nodes")
                room = np.where(limit, room, 0) if limit.dtype == bool else np.minimum(room, limit, dtype=np.int64)
            except FAULTS as error:
                raise self._failed(member, "filter", error, cycle) from None
            left = room > 0
            count = int(np.count_nonzero(left)) if cycle.allowed > 0 else 0
            if tally is not None and (lost := int(np.count_nonzero(among)) - count):
                tally[member.code] = tally.get(member.code, 0) + lost
            if cycle.allowed < needed or (count < needed and (not count or room[left].sum() < needed)):
                cycle.fitting = max(0, min(cycle.allowed, int(room[left].sum()) if count else 0))
                return Blocker(member, among)
            left.flags.writeable = room.flags.writeable = False
            cycle.room, among = room, left
        return None

    def explain(self, cycle: Cycle, blocker: Blocker) -> Rejection:
        try:
            rejection: Rejection = expect(blocker.member.plugin.explain(cycle, blocker.among) or "", Rejection)
        except FAULTS as error:
            return self._failed(blocker.member, "explain", error, cycle).rejection
        return rejection

    def place(self, queue: Queue, cycle: Cycle, lanes: list[Lane]) -> Blocker | None:
        """Adds to `lanes` what it proposes. Raises Vetoed, or returns the filter that stopped it."""
        turned_down: list[int] = []
        veto: Vetoed | None = None
        while cycle.wanted:
            if blocker := self.sift(cycle, turned_down):
                if veto:
                    raise veto
                return blocker
            for host in self._choose(cycle):
                lane = self._lanes.propose(queue, cycle.shape, host, self._pick(cycle, host))
                if refusal := self._reserve(cycle, lane):
                    veto = refusal
                    turned_down.append(host.row)
                    if veto.code == "plugin-error":
                        raise veto
                    break
                lanes.append(lane)
                cycle.wanted -= 1
        return None

    def _choose(self, cycle: Cycle) -> list[Host]:
        """A node for each of some of the allocations that are wanted."""
        rows, count = (cycle.room > 0).nonzero()[0], min(cycle.wanted, cycle.allowed)
        total, fills = np.zeros(len(rows)), True
        for member in self._plugins.at["score"] if len(rows) > 1 else ():
            try:
                if (scores := member.plugin.score(cycle, rows)) is not None:
                    total, fills = total - member.weight * np.asarray(scores, float), fills and member.plugin.fills
                    if total.shape != rows.shape or not np.isfinite(total.sum()):
                        raise ValueError("it did not return one finite number for each row")
            except FAULTS as error:
                raise self._failed(member, "score", error, cycle) from None
        if not fills:
            # Scoring anew for every job of a large array would be slow, so the best few nodes get one each.
            count = 1 + min(count, len(rows)) // 8
        best = rows[[total.argmin()] if count == 1 else np.argsort(total, kind="stable")[:count]]
        chosen: list[Host] = []
        for row, room in zip(best.tolist(), cycle.room[best].tolist(), strict=False):
            chosen += [self._nodes.hosts[row]] * min(room if fills else 1, count - len(chosen))
        return chosen

    def _pick(self, cycle: Cycle, host: Host) -> Preference:
        shape = cycle.shape
        for member in self._plugins.pickers if shape.gpus or shape.functions or shape.wants_whole_region else ():
            try:
                if preference := expect(member.plugin.pick(cycle, host), Preference):
                    return Preference(list(preference.gpus), list(preference.regions))
            except FAULTS as error:
                raise self._failed(member, "pick", error, cycle) from None
        return ANY_PART

    def _reserve(self, cycle: Cycle, lane: Lane) -> Vetoed | None:
        members, placed = self._plugins.at["reserve"], lane.placed
        for at, member in enumerate(members):
            try:
                rejection = expect(member.plugin.reserve(cycle, placed), Rejection)
            except FAULTS as error:
                rejection = self._plugins.blame(member, "reserve", error)
            if rejection:
                self._lanes.withdraw(lane)
                self._plugins.tell(members[:at][::-1], "unreserve", placed)
                return Vetoed(member, rejection)
        return None

    def undo(self, lanes: list[Lane]) -> None:
        while lanes:
            self._lanes.withdraw(lane := lanes.pop())
            self._plugins.tell(self._plugins.at["reserve"][::-1], "unreserve", lane.placed)

    def permit(self, cycle: Cycle, lanes: list[Lane]) -> Wait | None:
        """Raises Vetoed, or returns the shortest wait."""
        self._nodes.refresh()
        waits = []
        for member in self._plugins.at["permit"]:
            try:
                answer = expect(member.plugin.permit(cycle, [lane.placed for lane in lanes]), Rejection, Wait)
                if isinstance(answer, Wait):
                    waits.append(Wait(min(86_400, max(0.01, answer.seconds)), f"{member.name}: {answer.message}"))
            except FAULTS as error:
                raise self._failed(member, "permit", error, cycle) from None
            if isinstance(answer, Rejection):
                raise Vetoed(member, answer)
        return min(waits, default=None)
