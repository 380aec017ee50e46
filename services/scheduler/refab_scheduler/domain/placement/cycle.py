"""One scheduling cycle: filter, score, reserve, permit. A cycle serves a shape, however many jobs wait.

Nodes are the rows of NumPy arrays. A `Column` has a number for each node, a `Mask` has a boolean for each, and a `Host`
is one node as plugins see it. A node's *room* is the number of allocations that it could still take, and `among` marks
the nodes that the filters so far have left. `refab.plugins.Cycle` documents the fields of a cycle.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, cast

import numpy as np

from refab.plugins import Column, Cycle, Host, Mask, Preference, Rejection, Wait
from refab_scheduler.domain.allocations.table import AllocationTable
from refab_scheduler.domain.framework import FAULTS, PluginEntry, Plugins, expect
from refab_scheduler.domain.model.queues import LiveAllocation, Queue

UNLIMITED = 2**31

NO_PREFERENCE = Preference()


class Vetoed(Exception):
    """A plugin has ended the cycle, or failed."""

    def __init__(self, entry: PluginEntry, rejection: Rejection) -> None:
        self.code = rejection.code or entry.code
        self.rejection = rejection


class Blocker(NamedTuple):
    """The filter that left too little room, and the nodes that reached it."""

    entry: PluginEntry
    among: Mask


@lru_cache(4)
def _initial_room(nodes: int, without: tuple[int, ...], most: int) -> tuple[Column, Mask]:
    """What the first filter starts from: room for `most` on every node but those in the rows `without`."""
    room = np.full(nodes, most)
    room[list(without)] = 0
    among = room > 0
    among.flags.writeable = room.flags.writeable = False
    return room, among


class CycleRunner:
    """The part that calls the plugins of a cycle, and proposes an allocation on each node that they choose.

    It has no state of its own. The `SchedulingPass` decides which queue gets a cycle.
    """

    def __init__(self, plugins: Plugins, allocations: AllocationTable) -> None:
        self._plugins = plugins
        self._allocations = allocations

    def _failed(self, entry: PluginEntry, point: str, error: BaseException, cycle: Cycle) -> Vetoed:
        return Vetoed(entry, self._plugins.report_fault(entry, point, error, report=not cycle.explaining))

    def filter(
        self,
        cycle: Cycle,
        without: Sequence[int] = (),
        ruled_out: dict[str, int] | None = None,
        filters: Sequence[PluginEntry] | None = None,
    ) -> Blocker | None:
        """Run the filters and set `cycle.room`, or return the filter that left too little room.

        The nodes in the rows `without` are left out. `ruled_out` gets the number of nodes that each filter removed.
        `filters` replaces those of the policy.
        """
        self._allocations.nodes.refresh()
        most = 1 if cycle.shape.one_per_node else UNLIMITED
        room, among = _initial_room(len(self._allocations.nodes.hosts), tuple(without), most)
        needed = cycle.wanted if cycle.shape.gang else 1
        cycle.room = room
        cycle.suitable = cycle.loadable = None
        cycle.allowed = UNLIMITED
        for entry in self._plugins.at["filter"] if filters is None else filters:
            # The filters for free room come last. The nodes that reach them would do if other jobs made room.
            if cycle.suitable is None and entry.plugin.crowding:
                if cycle.shape.local:  # A local job runs however busy its node is.
                    continue
                cycle.suitable = among
            try:
                if (answer := entry.plugin.filter(cycle, among)) is None:
                    if cycle.allowed >= needed:
                        continue
                    answer = room
                limit = np.asarray(answer)
                if limit.shape != room.shape:
                    raise ValueError(f"it returned {limit.shape} values for {len(room)} nodes")
                room = np.where(limit, room, 0) if limit.dtype == bool else np.minimum(room, limit, dtype=np.int64)
            except FAULTS as error:
                raise self._failed(entry, "filter", error, cycle) from None
            left = room > 0
            count = int(np.count_nonzero(left)) if cycle.allowed > 0 else 0
            if ruled_out is not None and (lost := int(np.count_nonzero(among)) - count):
                ruled_out[entry.code] = ruled_out.get(entry.code, 0) + lost
            if cycle.allowed < needed or (count < needed and (not count or room[left].sum() < needed)):
                cycle.fitting = max(0, min(cycle.allowed, int(room[left].sum()) if count else 0))
                return Blocker(entry, among)
            left.flags.writeable = room.flags.writeable = False
            cycle.room = room
            among = left
        return None

    def explain(self, cycle: Cycle, blocker: Blocker) -> Rejection:
        try:
            return cast(Rejection, expect(blocker.entry.plugin.explain(cycle, blocker.among) or "", Rejection))
        except FAULTS as error:
            return self._failed(blocker.entry, "explain", error, cycle).rejection

    def place(self, queue: Queue, cycle: Cycle, proposed: list[LiveAllocation]) -> Blocker | None:
        """Add allocations to `proposed` until the cycle wants no more. Raises Vetoed, or returns what blocked it."""
        turned_down: list[int] = []
        veto: Vetoed | None = None
        while cycle.wanted:
            if blocker := self.filter(cycle, turned_down):
                if veto:
                    raise veto
                return blocker
            for host in self._choose(cycle):
                allocation = self._allocations.propose(queue, cycle.shape, host, self._pick(cycle, host))
                if refusal := self._reserve(cycle, allocation):
                    veto = refusal
                    turned_down.append(host.row)
                    if veto.code == "plugin-error":
                        raise veto
                    break
                proposed.append(allocation)
                if cycle.shape.one_per_node:
                    turned_down.append(host.row)
                cycle.wanted -= 1
        return None

    def _choose(self, cycle: Cycle) -> list[Host]:
        """Score the nodes that have room, and return one node for each of the next few allocations."""
        rows = (cycle.room > 0).nonzero()[0]
        count = min(cycle.wanted, cycle.allowed)
        if len(rows) == 1:  # There is nothing to score.
            return [self._allocations.nodes.hosts[rows[0]]] * min(int(cycle.room[rows[0]]), count)
        total = np.zeros(len(rows))  # Scores are subtracted, so that the best node sorts first.
        fills = True  # Whether every scorer would keep choosing a node until it is full.
        for entry in self._plugins.at["score"]:
            try:
                if (scores := entry.plugin.score(cycle, rows)) is not None:
                    total = total - entry.weight * np.asarray(scores, float)
                    fills = fills and entry.plugin.fills
                    if total.shape != rows.shape or not np.isfinite(total.sum()):
                        raise ValueError("it did not return one finite number for each row")
            except FAULTS as error:
                raise self._failed(entry, "score", error, cycle) from None
        if not fills:
            # Scoring anew for every job of a large array would be slow, so the best few nodes get one each.
            count = 1 + min(count, len(rows)) // 8
        best = rows[[total.argmin()] if count == 1 else np.argsort(total, kind="stable")[:count]]
        chosen: list[Host] = []
        for row, room in zip(best.tolist(), cycle.room[best].tolist(), strict=False):
            chosen += [self._allocations.nodes.hosts[row]] * min(room if fills else 1, count - len(chosen))
        return chosen

    def _pick(self, cycle: Cycle, host: Host) -> Preference:
        """Which of the node's GPUs and regions to use, according to the first plugin that has a preference."""
        needs_devices = cycle.shape.gpus or cycle.shape.functions or cycle.shape.wants_whole_region
        for entry in self._plugins.pickers if needs_devices else ():
            try:
                if preference := expect(entry.plugin.pick(cycle, host), Preference):
                    return Preference(list(preference.gpus), list(preference.regions))
            except FAULTS as error:
                raise self._failed(entry, "pick", error, cycle) from None
        return NO_PREFERENCE

    def _reserve(self, cycle: Cycle, allocation: LiveAllocation) -> Vetoed | None:
        """Call the `reserve` plugins. If one rejects the allocation, withdraw it and return the rejection."""
        entries, placed = self._plugins.at["reserve"], allocation.placed
        for at, entry in enumerate(entries):
            try:
                rejection = expect(entry.plugin.reserve(cycle, placed), Rejection)
            except FAULTS as error:
                rejection = self._plugins.report_fault(entry, "reserve", error)
            if rejection:
                self._allocations.withdraw(allocation)
                self._plugins.notify(entries[:at][::-1], "unreserve", placed)
                return Vetoed(entry, rejection)
        return None

    def undo(self, proposed: list[LiveAllocation]) -> None:
        while proposed:
            allocation = proposed.pop()
            self._allocations.withdraw(allocation)
            self._plugins.notify(self._plugins.at["reserve"][::-1], "unreserve", allocation.placed)

    def permit(self, cycle: Cycle, proposed: list[LiveAllocation]) -> Wait | None:
        """Ask the `permit` plugins. Raises Vetoed, or returns the shortest wait that any of them wants."""
        self._allocations.nodes.refresh()
        waits = []
        for entry in self._plugins.at["permit"]:
            try:
                answer = expect(entry.plugin.permit(cycle, [one.placed for one in proposed]), Rejection, Wait)
                if isinstance(answer, Wait):
                    waits.append(Wait(min(86_400, max(0.01, answer.seconds)), f"{entry.name}: {answer.message}"))
            except FAULTS as error:
                raise self._failed(entry, "permit", error, cycle) from None
            if isinstance(answer, Rejection):
                raise Vetoed(entry, answer)
        return min(waits, default=None)
