"""Plugins that make room for a waiting job by evicting running jobs, which then wait and run again.

`refab.plugins.Plugin` documents the methods, and class attributes such as `crowding`. Arrays have one row for each
node, and `among` marks the nodes that earlier filters have left. A `Placed` is an allocation on a node. A *draft* is a
copy of a node on which changes are tried out, and `carve` picks the resources for one job there.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, islice

import numpy as np

from refab.plugins import (
    Cluster,
    Cycle,
    Duration,
    Host,
    Mask,
    NodeInfo,
    Placed,
    Plugin,
    PluginOptions,
    Reason,
    Rejection,
    Shape,
    regions_of,
)
from refab_scheduler.plugins.backfill import RESERVED

MOST_AT_ONCE = 32
"""How many jobs of an array get room made for them in one go."""
CANDIDATE_NODES = 100
"""Victims are chosen among this many nodes."""
MOST_REMEMBERED = 4096
NOT_LOADED = "function-not-loaded"


def _may_evict(victim: Placed, shape: Shape, max_priority: int) -> bool:
    """The job of an advance reservation is evicted only for another job of that reservation."""
    other = victim.shape
    return other.rerun and other.priority <= max_priority and other.reservation in (None, shape.reservation)


class EvictionPlan:
    """The evictions planned on one node, with a copy of the node as it will be once those jobs have gone.

    Allocations that are already leaving count as gone. Only jobs that may run again, with a priority up to
    `max_priority`, can become victims.
    """

    def __init__(self, cluster: Cluster, host: Host, shape: Shape, max_priority: int) -> None:
        self.host = host
        self.draft = cluster.draft_for(host, shape)
        placed = cluster.placed(host)
        self._shape = shape
        self._kept = host.kept(shape)  # The regions that are reserved for other shapes.
        for one in placed:
            if one.leaving:
                self.draft.remove(one.allocation)
        staying = (one for one in placed if not one.leaving)
        evictable = (one for one in staying if _may_evict(one, shape, max_priority))
        self._evictable = sorted(evictable, key=lambda one: (one.shape.priority, bool(one.shape.gang), -one.since))

    def victims(self) -> list[Placed] | None:
        """The jobs whose end makes room for one more job of the shape, or None if no such jobs exist.

        It takes the lowest priorities and the youngest jobs first, and then spares each one that turns out not to be
        needed.
        """
        draft = self.draft.copy()
        chosen = []
        others = iter(self._evictable)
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
        """Applies the evictions to the copy, and places one job of the shape there."""
        for victim in victims:
            self.draft.remove(victim.allocation)
            self._evictable.remove(victim)
        self.draft.add(self.draft.carve(f"next {len(self.draft.allocations)}", self._shape, self._kept))


class EvictionOptions(PluginOptions):
    after: Duration = 10.0
    """How long a job waits before others are ended for it."""
    grace: Duration = 30.0
    """The time between SIGTERM and SIGKILL."""


class EvictingPlugin(Plugin):
    """The base class of `Preemption` and `Descheduler`. It decides when to evict, and finds the possible victims."""

    options: EvictionOptions

    def setup(self) -> None:
        self._pauses: dict[str | None, tuple[float, float]] = {}
        """For each waiting job, the end and length of its pause between evictions.

        The pause doubles each time, because a filter may keep the job off the node that was cleared for it.
        """
        self._fruitless_searches: dict[str, tuple[int, bytes]] = {}
        """For each shape, the cluster's version and the nodes of its last fruitless search, to avoid repeating it."""

    def may_evict_now(self, cycle: Cycle) -> bool:
        """Whether the job has waited long enough for others to be evicted. If not, it arranges another try."""
        cycle.watch()  # The shape is tried again after any change in the cluster.
        pause_left = self._pauses.get(cycle.job, (0, 0))[0] - self.cluster.now
        if (left := max(pause_left, self.options.after - cycle.waited)) > 0.001:
            cycle.retry_in(left)
        return left <= 0.001

    def evict(self, cycle: Cycle, victims: Sequence[Placed], reason: Reason, on: Iterable[Host] = ()) -> None:
        if victims:
            seconds = 2 * self._pauses.pop(cycle.job, (0, 0.5))[1]
            self._pauses = dict(list(self._pauses.items())[-MOST_REMEMBERED:])
            self._pauses[cycle.job] = (self.cluster.now + seconds, seconds)
            self.scheduler.evict(victims, reason, self.options.grace, making_way_for=cycle.shape, on=on)

    def node_plans(self, cycle: Cycle, max_priority: int) -> list[EvictionPlan]:
        """A plan for each node on which the shape would fit after evicting priorities up to `max_priority`."""
        shape, cluster = cycle.shape, self.cluster
        if cycle.suitable is None:  # No node would fit the shape even if other jobs made room.
            return []
        allowed = cycle.suitable.copy()
        allowed[[host.row for host, other in self.scheduler.clearing() if other.id != shape.id]] = False
        allowed[cycle.data.get(RESERVED, list)()] = False  # Backfill has reserved these nodes for other jobs.
        version, nodes = self._fruitless_searches.get(shape.id, (0, b""))
        rows = (allowed & (cluster.changed > version) if nodes == allowed.tobytes() else allowed).nonzero()[0]
        hosts = (cluster.hosts[row] for row in rows.tolist())
        every = (EvictionPlan(cluster, host, shape, max_priority) for host in hosts)
        found = list(islice((one for one in every if one.victims() is not None), max(CANDIDATE_NODES, shape.gang or 0)))
        if not (found or cycle.explaining):
            if len(self._fruitless_searches) > MOST_REMEMBERED:
                self._fruitless_searches.clear()
            self._fruitless_searches[shape.id] = (int(cluster.changed.max()), allowed.tobytes())
        return found

    def jobs_on_draining_regions(self, cycle: Cycle, max_priority: int) -> Iterator[list[Placed]]:
        """The jobs on each draining region that could be loaded with the shape's functions, if all may be evicted."""
        if cycle.loadable is None:  # It would list the nodes on which images may be loaded for this shape.
            return
        images = [image for image in self.cluster.images() if image.functions.keys() & cycle.shape.functions.keys()]
        for host in compress(self.cluster.hosts, cycle.loadable):
            for device, region in regions_of(host.node):
                if region.state == "draining" and any(map(device.accepts, images)):
                    key = (device.name, region.index)
                    placed = [one for one in self.cluster.placed(host) if key in one.allocation.regions]
                    if all(_may_evict(one, cycle.shape, max_priority) for one in placed):
                        yield [one for one in placed if not one.leaving]

    def cost(self, victims: Sequence[Placed]) -> tuple[float, ...]:
        """The cost by which plans are compared: first the highest priority, then the CPU-seconds that are lost."""
        lost = sum((self.cluster.now - one.since + 1) * one.shape.cpus * (one.shape.gang or 1) for one in victims)
        return max((one.shape.priority for one in victims), default=-np.inf), lost


class Preemption(EvictingPlugin):
    """A plugin that evicts jobs of a lower priority for a job that has waited long enough."""

    stage = 92

    def _has_possible_victims(self, cycle: Cycle) -> bool:
        return any(other.priority < cycle.shape.priority and other.rerun for other, _ in self.cluster.allocated())

    def after_failure(self, cycle: Cycle, code: str) -> None:
        priority = cycle.shape.priority
        if code != NOT_LOADED and cycle.suitable is None:
            return
        if not (self._has_possible_victims(cycle) and self.may_evict_now(cycle)):
            return
        reason = Reason(code="preempted", message=f"preempted by job {cycle.job}, which has priority {priority}")
        if code == NOT_LOADED:
            choices = self.jobs_on_draining_regions(cycle, priority - 1)
            self.evict(cycle, min(choices, key=self.cost, default=[]), reason)
        else:
            victims, hosts = self._plan(cycle)
            self.evict(cycle, victims, reason, hosts)

    def expected_start(self, cycle: Cycle) -> float | None:
        if self._has_possible_victims(cycle) and self._plan(cycle)[0]:
            return self.cluster.now + max(0, self.options.after - cycle.waited) + self.options.grace
        return None

    def _plan(self, cycle: Cycle) -> tuple[list[Placed], list[Host]]:
        """The victims, and the nodes that the shape will use."""
        plans = {one: one.victims() for one in self.node_plans(cycle, cycle.shape.priority - 1)}
        chosen: list[Placed] = []
        hosts: list[Host] = []
        for _ in range(cycle.shape.gang or min(cycle.wanted, cycle.allowed, MOST_AT_ONCE)):
            if not (possible := [(one, victims) for one, victims in plans.items() if victims is not None]):
                return ([], []) if cycle.shape.gang else (chosen, hosts)
            node_plan, victims = min(possible, key=lambda plan: self.cost(plan[1]))
            node_plan.commit(victims)
            chosen += victims
            hosts.append(node_plan.host)
            plans[node_plan] = None if cycle.shape.one_per_node else node_plan.victims()
        return chosen, hosts


class DeschedulerOptions(EvictionOptions):
    after: Duration = 60.0


class Descheduler(EvictingPlugin):
    """Frees a node or a region for a job by restarting others where there is room for them."""

    stage = 94
    options: DeschedulerOptions

    def after_failure(self, cycle: Cycle, code: str) -> None:
        shape = cycle.shape
        reason = Reason(code="moved", message=f"moved to make room for job {cycle.job}")
        if shape.gang or not (code == NOT_LOADED or cycle.suitable is not None):
            return
        if not self.may_evict_now(cycle) or any(self.scheduler.clearing()):
            return
        plans: list[tuple[list[Placed], EvictionPlan | None]]
        if code == NOT_LOADED:
            plans = [(victims, None) for victims in self.jobs_on_draining_regions(cycle, shape.priority)]
        else:
            plans = [(one.victims() or [], one) for one in self.node_plans(cycle, shape.priority)]
        for victims, node_plan in sorted(plans, key=lambda plan: self.cost(plan[0])):
            if node_plan:
                node_plan.commit(victims)
            if self._fit_elsewhere(victims, {node_plan.host.row: node_plan.draft} if node_plan else {}):
                self.evict(cycle, victims, reason)
                return

    def _fit_elsewhere(self, victims: Sequence[Placed], drafts: dict[int, NodeInfo]) -> bool:
        """Whether all the victims could start again at once. `drafts` has the changed copies of nodes, by row."""
        for victim in victims:
            if victim.shape.gang:
                return False
            for row in self.cluster.room(victim.shape).nonzero()[0].tolist():
                draft = drafts[row] = drafts.get(row) or self.cluster.hosts[row].draft()
                if draft.fits(victim.shape):
                    draft.add(draft.carve(victim.allocation.id, victim.shape))
                    break
            else:
                return False
        return True


class MakingWay(Plugin):
    """Keeps a node that is being cleared for one job from all others, except those of a higher priority."""

    code = "making-way"
    stage = 80
    crowding = True

    def _kept_for_others(self, shape: Shape) -> list[tuple[Host, Shape]]:
        clearing = self.scheduler.clearing()
        if shape.reservation:  # Evictions for other jobs make no room in what an advance reservation holds.
            clearing = (pair for pair in clearing if pair[1].reservation == shape.reservation)
        return [(host, other) for host, other in clearing if other.id != shape.id and other.priority >= shape.priority]

    def filter(self, cycle: Cycle, among: Mask) -> Mask | None:
        if not (kept := self._kept_for_others(cycle.shape)):
            return None
        left = among.copy()
        left[[host.row for host, _ in kept]] = False
        return left

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        host, other = next(pair for pair in self._kept_for_others(cycle.shape) if among[pair[0].row])
        message = f"{host.node.name} is being cleared for a job of {other.owner} with priority {other.priority}"
        return Rejection(message, "it is tried again once that job has started")
