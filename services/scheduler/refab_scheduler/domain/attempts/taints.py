"""Takes jobs off nodes that have a `no-execute` taint or are unreachable, once the jobs no longer tolerate that."""

from dataclasses import dataclass, field
from math import inf

from refab_common.contracts.base import Reason
from refab_common.contracts.matching import UNREACHABLE, Taint, tolerated_for
from refab_common.core import Core
from refab_common.units import format_duration
from refab_scheduler.domain.allocations.table import AllocationTable
from refab_scheduler.domain.attempts.outcomes import AttemptOutcomes
from refab_scheduler.domain.cluster.namespaces import Namespaces
from refab_scheduler.domain.model.queues import LiveAllocation
from refab_scheduler.domain.settings import SchedulerSettings
from refab_scheduler.domain.timers import Timers


@dataclass(eq=False, repr=False)
class TaintEvictions:
    """A timer for each allocation on a tainted node, which runs out when its jobs must leave.

    An unreachable node counts as tainted. Its jobs cannot be asked to stop, so they are declared lost instead.
    """

    _core: Core
    _allocations: AllocationTable
    _outcomes: AttemptOutcomes
    _namespaces: Namespaces
    _settings: SchedulerSettings
    _unreachable_since: dict[str, float] = field(default_factory=dict)
    timers: Timers = field(default_factory=Timers)

    def watch_node(self, name: str) -> None:
        """A node is unreachable from now at the earliest, so the time that the scheduler was down does not count."""
        if self._allocations.nodes[name].node.state == "unreachable":
            self._unreachable_since.setdefault(name, self._core.now)
        else:
            self._unreachable_since.pop(name, None)
        for allocation in self._allocations.on(name):
            self.watch(allocation)

    def watch(self, allocation: LiveAllocation) -> None:
        self.timers.set(allocation.id, min((at for at, _ in self._deadlines(allocation)), default=None))

    def _deadlines(self, allocation: LiveAllocation) -> list[tuple[float, Taint]]:
        """When each taint evicts the jobs: after their toleration's seconds, or else after the taint's own delay."""
        node = self._allocations.nodes[allocation.resources.node].node
        taints = []
        if node.taints and not allocation.record.evicted:
            taints = [taint for taint in node.taints if taint.effect == "no-execute" and taint.key != UNREACHABLE]
        if (since := self._unreachable_since.get(node.name)) is not None:
            after = self._settings.unreachable_toleration
            taints.append(Taint(key=UNREACHABLE, effect="no-execute", since=since, after=after))
        shape = allocation.queue.shape
        deadlines = []
        for taint in taints:
            namespace = self._namespaces.by_name.get(shape.namespace)
            seconds = tolerated_for(taint, shape.tolerate) if not namespace or namespace.allows(taint.key) else None
            at = (taint.since or 0) + (taint.after if seconds is None else seconds)
            if at < inf:
                deadlines.append((at, taint))
        return deadlines

    def tick(self) -> None:
        for key in list(self.timers.due(self._core.now)):
            if allocation := self._allocations.by_id.get(key):
                self._enforce(allocation)

    def _enforce(self, allocation: LiveAllocation) -> None:
        for at, taint in reversed(self._deadlines(allocation)):  # The taint for being unreachable comes first.
            if at > self._core.now:
                continue
            if taint.key == UNREACHABLE:
                self._allocations.close(allocation)
                for job in list(allocation.jobs.values()):
                    self._outcomes.lost(job, detail=f"no word for over {format_duration(at - (taint.since or 0))}")
                return
            message = f"{allocation.resources.node} has the taint {taint}"
            self._outcomes.evict([allocation], Reason(code="taint", message=message))
        self.watch(allocation)
