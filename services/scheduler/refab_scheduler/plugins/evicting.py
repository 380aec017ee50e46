"""Making room by ending jobs that may run again: those of a lower priority, or those that would fit elsewhere."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, islice

import numpy as np

from refab.plugins import Cycle, Duration, Host, Mask, Placed, Plugin, PluginOptions, Reason, Rejection, Shape
from refab_common.tree import NodeInfo, regions_of
from refab_scheduler.plugins.backfill import RESERVED

MOST_AT_ONCE = 32
"""How many jobs of an array get room made for them in one go."""
CANDIDATES = 100
REMEMBERED = 4096
NOT_LOADED = "function-not-loaded"


class Clearance:
    """A node as it will be once the jobs that are leaving, and those chosen so far, have gone."""

    def __init__(self, host: Host, placed: Sequence[Placed], shape: Shape, top: int) -> None:
        self.host, self.draft, self._shape, self._kept = host, host.draft(), shape, host.kept(shape)
        for one in placed:
            if one.leaving:
                self.draft.remove(one.allocation)
        movable = (one for one in placed if one.shape.rerun and one.shape.priority <= top and not one.leaving)
        self._movable = sorted(movable, key=lambda one: (one.shape.priority, bool(one.shape.gang), -one.since))

    def victims(self) -> list[Placed] | None:
        """The lowest and youngest jobs whose end makes room for one more; none of them is needless."""
        draft, chosen, others = self.draft.copy(), [], iter(self._movable)
        while not draft.fits(self._shape, self._kept):
            if (victim := next(others, None)) is None:
                return None
            draft.remove(victim.allocation)
            chosen.append(victim)
        for victim in chosen[::-1]:
            draft.add(victim.allocation)
            if draft.fits(self._shape, self._kept):
                chosen.remove(victim)
            else:
                draft.remove(victim.allocation)
        return chosen

    def commit(self, victims: Sequence[Placed]) -> None:
        for victim in victims:
            self.draft.remove(victim.allocation)
            self._movable.remove(victim)
        self.draft.add(self.draft.carve(f"next {len(self.draft.allocations)}", self._shape, self._kept))


class EvictionOptions(PluginOptions):
    after: Duration = 10.0
    """How long a job waits before others are ended for it."""
    grace: Duration = 30.0
    """Between SIGTERM and SIGKILL."""


class Evicting(Plugin):
    options: EvictionOptions

    def setup(self) -> None:
        self._rests: dict[str | None, tuple[float, float]] = {}
        """By job: until when it evicts no more, and for how long. That doubles, in case a filter makes it useless."""
        self._futile: dict[str, tuple[int, bytes]] = {}
        """By shape: the cluster's version at which no node could be cleared, and which nodes those were."""

    def is_time(self, cycle: Cycle) -> bool:
        cycle.watch()
        rest = self._rests.get(cycle.job, (0, 0))[0] - self.cluster.now
        if (left := max(rest, self.options.after - cycle.waited)) > 0.001:
            cycle.retry_in(left)
        return left <= 0.001

    def evict(self, cycle: Cycle, victims: Sequence[Placed], reason: Reason, on: Iterable[Host] = ()) -> None:
        if victims:
            seconds = 2 * self._rests.pop(cycle.job, (0, 0.5))[1]
            self._rests = dict(list(self._rests.items())[-REMEMBERED:]) | {
                cycle.job: (self.cluster.now + seconds, seconds)
            }
            self.scheduler.evict(victims, reason, self.options.grace, making_way_for=cycle.shape, on=on)

    def clearances(self, cycle: Cycle, top: int) -> list[Clearance]:
        """Of the nodes that the shape could have by evicting priorities up to `top`."""
        shape, cluster = cycle.shape, self.cluster
        if cycle.suitable is None:
            return []
        allowed = cycle.suitable.copy()
        allowed[[host.row for host, other in self.scheduler.clearing() if other.id != shape.id]] = False
        allowed[cycle.data.get(RESERVED, list)()] = False
        version, nodes = self._futile.get(shape.id, (0, b""))
        rows = (allowed & (cluster.changed > version) if nodes == allowed.tobytes() else allowed).nonzero()[0]
        hosts = (cluster.hosts[row] for row in rows.tolist())
        every = (Clearance(host, cluster.placed(host), shape, top) for host in hosts)
        found = list(islice((one for one in every if one.victims() is not None), max(CANDIDATES, shape.gang or 0)))
        if not (found or cycle.explaining):
            if len(self._futile) > REMEMBERED:
                self._futile.clear()
            self._futile[shape.id] = (int(cluster.changed.max()), allowed.tobytes())
        return found

    def drains(self, cycle: Cycle, top: int) -> Iterator[list[Placed]]:
        """The jobs of each region that is being drained and could get the shape's functions, if all of them may go."""
        images = [image for image in self.cluster.images() if image.functions.keys() & cycle.shape.functions.keys()]
        for host in () if cycle.loadable is None else compress(self.cluster.hosts, cycle.loadable):
            for device, region in regions_of(host.node):
                if region.state == "draining" and any(map(device.accepts, images)):
                    placed = [
                        one
                        for one in self.cluster.placed(host)
                        if (device.name, region.index) in one.allocation.regions
                    ]
                    if all(one.shape.rerun and one.shape.priority <= top for one in placed):
                        yield [one for one in placed if not one.leaving]

    def cost(self, victims: Sequence[Placed]) -> tuple[float, ...]:
        """The highest priority, and the work that is lost."""
        lost = sum((self.cluster.now - one.since + 1) * one.shape.cpus * (one.shape.gang or 1) for one in victims)
        return max((one.shape.priority for one in victims), default=-np.inf), lost


class Preemption(Evicting):
    stage = 92

    def _has_prey(self, cycle: Cycle) -> bool:
        return any(other.priority < cycle.shape.priority and other.rerun for other, _ in self.cluster.allocated())

    def after_failure(self, cycle: Cycle, code: str) -> None:
        needs_load, priority = code == NOT_LOADED, cycle.shape.priority
        if (needs_load or cycle.suitable is not None) and self._has_prey(cycle) and self.is_time(cycle):
            reason = Reason(code="preempted", message=f"preempted by job {cycle.job}, which has priority {priority}")
            if needs_load:
                self.evict(cycle, min(self.drains(cycle, priority - 1), key=self.cost, default=[]), reason)
            else:
                victims, hosts = self._plan(cycle)
                self.evict(cycle, victims, reason, hosts)

    def expected_start(self, cycle: Cycle) -> float | None:
        if self._has_prey(cycle) and self._plan(cycle)[0]:
            return self.cluster.now + max(0, self.options.after - cycle.waited) + self.options.grace
        return None

    def _plan(self, cycle: Cycle) -> tuple[list[Placed], list[Host]]:
        """The victims, and the nodes that the shape will use."""
        plans = {one: one.victims() for one in self.clearances(cycle, cycle.shape.priority - 1)}
        chosen: list[Placed] = []
        hosts: list[Host] = []
        for _ in range(cycle.shape.gang or min(cycle.wanted, cycle.allowed, MOST_AT_ONCE)):
            if not (possible := [(one, victims) for one, victims in plans.items() if victims is not None]):
                return ([], []) if cycle.shape.gang else (chosen, hosts)
            clearance, victims = min(possible, key=lambda plan: self.cost(plan[1]))
            clearance.commit(victims)
            chosen += victims
            hosts.append(clearance.host)
            plans[clearance] = clearance.victims()
        return chosen, hosts


class DeschedulerOptions(EvictionOptions):
    after: Duration = 60.0


class Descheduler(Evicting):
    """Frees a node or a region for a job by restarting others where there is room for them."""

    stage = 94
    options: DeschedulerOptions

    def after_failure(self, cycle: Cycle, code: str) -> None:
        shape, reason = cycle.shape, Reason(code="moved", message=f"moved to make room for job {cycle.job}")
        if shape.gang or not (code == NOT_LOADED or cycle.suitable is not None):
            return
        if not self.is_time(cycle) or any(self.scheduler.clearing()):
            return
        plans: list[tuple[list[Placed], Clearance | None]]
        if code == NOT_LOADED:
            plans = [(victims, None) for victims in self.drains(cycle, shape.priority)]
        else:
            plans = [(one.victims() or [], one) for one in self.clearances(cycle, shape.priority)]
        for victims, clearance in sorted(plans, key=lambda plan: self.cost(plan[0])):
            if clearance:
                clearance.commit(victims)
            if self._fit_elsewhere(victims, {clearance.host.row: clearance.draft} if clearance else {}):
                self.evict(cycle, victims, reason)
                return

    def _fit_elsewhere(self, victims: Sequence[Placed], drafts: dict[int, NodeInfo]) -> bool:
        for victim in victims:
            for row in () if victim.shape.gang else self.cluster.room(victim.shape).nonzero()[0].tolist():
                draft = drafts[row] = drafts.get(row) or self.cluster.hosts[row].draft()
                if draft.fits(victim.shape):
                    draft.add(draft.carve(victim.allocation.id, victim.shape))
                    break
            else:
                return False
        return True


class MakingWay(Plugin):
    """What evictions free is for the job that they were made for."""

    code, stage, crowding = "making-way", 80, True

    def _closed(self, shape: Shape) -> list[tuple[Host, Shape]]:
        clearing = self.scheduler.clearing()
        return [(host, other) for host, other in clearing if other.id != shape.id and other.priority >= shape.priority]

    def filter(self, cycle: Cycle, among: Mask) -> Mask | None:
        if not (closed := self._closed(cycle.shape)):
            return None
        left = among.copy()
        left[[host.row for host, _ in closed]] = False
        return left

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        host, other = next(pair for pair in self._closed(cycle.shape) if among[pair[0].row])
        message = f"{host.node.name} is being cleared for a job of {other.owner} with priority {other.priority}"
        return Rejection(message, "it is tried again once that job has started")
