"""Making room by ending jobs that may run again: those of a lower priority, or those that would fit elsewhere."""

from collections.abc import Iterator, Sequence

import numpy as np

from refab.plugins import Cycle, Duration, Host, Mask, Placed, Plugin, PluginOptions, Reason, Rejection, Shape

MOST_AT_ONCE = 32
"""How many jobs of an array get room made for them in one go."""
CANDIDATES = 100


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
        self._resting: dict[str, float] = {}
        """By shape, until when. Should another filter make its evictions useless, they at least do not spin."""

    def is_time(self, cycle: Cycle) -> bool:
        cycle.watch()
        rest = self._resting.get(cycle.shape.id, 0) - self.cluster.now
        if (left := max(rest, self.options.after - cycle.waited)) > 0.001:
            cycle.retry_in(left)
        return left <= 0.001

    def evict(self, victims: Sequence[Placed], reason: Reason, shape: Shape) -> None:
        if victims:
            now = self.cluster.now
            self._resting = {key: until for key, until in self._resting.items() if until > now} | {shape.id: now + 1}
            self.scheduler.evict(victims, reason, self.options.grace, making_way_for=shape)

    def clearances(self, shape: Shape, suitable: Mask, top: int) -> Iterator[Clearance]:
        closed = {host.row for host, other in self.scheduler.clearing() if other.id != shape.id}
        found = 0
        for host in (self.cluster.hosts[row] for row in suitable.nonzero()[0].tolist() if row not in closed):
            if (clearance := Clearance(host, self.cluster.placed(host), shape, top)).victims() is not None:
                yield clearance
                if (found := found + 1) >= max(CANDIDATES, shape.gang or 0):
                    return

    def cost(self, victims: Sequence[Placed]) -> tuple[float, ...]:
        """The highest priority, and the work that is lost."""
        lost = sum((self.cluster.now - one.since + 1) * one.shape.cpus * (one.shape.gang or 1) for one in victims)
        return max((one.shape.priority for one in victims), default=-np.inf), lost


class Preemption(Evicting):
    stage = 40

    def after_failure(self, cycle: Cycle, code: str) -> None:
        shape = cycle.shape
        lower = (other for other, _ in self.cluster.allocated() if other.priority < shape.priority and other.rerun)
        if cycle.suitable is None or not any(lower) or not self.is_time(cycle):
            return
        plans = {one: one.victims() for one in self.clearances(shape, cycle.suitable, shape.priority - 1)}
        chosen: list[Placed] = []
        for _ in range(shape.gang or min(cycle.wanted, cycle.allowed, MOST_AT_ONCE)):
            if not (possible := [(one, victims) for one, victims in plans.items() if victims is not None]):
                if shape.gang:
                    return
                break
            clearance, victims = min(possible, key=lambda plan: self.cost(plan[1]))
            clearance.commit(victims)
            chosen += victims
            plans[clearance] = clearance.victims()
        reason = Reason(code="preempted", message=f"preempted by job {cycle.job}, which has priority {shape.priority}")
        self.evict(chosen, reason, shape)


class DeschedulerOptions(EvictionOptions):
    after: Duration = 60.0


class Descheduler(Evicting):
    """Frees a node or a region for a job by restarting others where there is room for them."""

    stage = 60
    options: DeschedulerOptions

    def after_failure(self, cycle: Cycle, code: str) -> None:
        shape, suitable = cycle.shape, cycle.suitable
        ways = [shape] if suitable is not None else []
        if code == "function-not-loaded":
            ways, suitable = self._whole_regions(shape), cycle.loadable
        if suitable is None or shape.gang or not self.is_time(cycle) or any(self.scheduler.clearing()):
            return
        clearances = [one for way in ways for one in self.clearances(way, suitable, shape.priority)]
        plans = sorted(((one, one.victims() or []) for one in clearances), key=lambda plan: self.cost(plan[1]))
        for clearance, victims in plans:
            if not victims:
                return
            clearance.commit(victims)
            if self._fit_elsewhere(victims, clearance):
                reason = Reason(code="moved", message=f"moved to make room for job {cycle.job}")
                self.evict(victims, reason, shape)
                return

    def _whole_regions(self, shape: Shape) -> list[Shape]:
        """A load needs an idle region, of a type that some image with the functions fits. None if one is under way."""
        regions = (one for host in self.cluster.hosts for device in host.node.devices for one in device.regions)
        if any(region.state == "locked" for region in regions):
            return []
        images = (one for one in self.cluster.images() if shape.functions.keys() <= one.functions.keys())
        types = sorted({image.type for image in images})
        return [shape.model_copy(update={"functions": {}, "device_type": kind, "id": shape.id}) for kind in types]

    def _fit_elsewhere(self, victims: Sequence[Placed], clearance: Clearance) -> bool:
        drafts = {clearance.host.row: clearance.draft}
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
