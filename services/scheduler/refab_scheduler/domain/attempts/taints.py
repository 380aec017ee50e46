"""Takes jobs off nodes whose taints they do not tolerate, or no longer."""

from math import inf

from refab_common.contracts.base import Reason
from refab_common.contracts.matching import UNREACHABLE, Taint, tolerated_for
from refab_common.core import Core
from refab_common.units import format_duration
from refab_scheduler.domain.allocations.table import Lanes
from refab_scheduler.domain.attempts.outcomes import Endings
from refab_scheduler.domain.cluster.namespaces import Namespaces
from refab_scheduler.domain.model.queues import Lane
from refab_scheduler.domain.settings import SchedulerSettings
from refab_scheduler.domain.timers import Timers


class Taints:
    def __init__(
        self, core: Core, lanes: Lanes, endings: Endings, namespaces: Namespaces, settings: SchedulerSettings
    ) -> None:
        self._core, self._lanes, self._endings, self._namespaces = core, lanes, endings, namespaces
        self._silence = Taint(key=UNREACHABLE, effect="no-execute", after=settings.unreachable_toleration)
        self._silent_since: dict[str, float] = {}
        self.timers = Timers()

    def watch_node(self, name: str) -> None:
        """Silence counts from now, so the time for which this service was away is not held against a node."""
        if self._lanes.nodes[name].node.state == "unreachable":
            self._silent_since.setdefault(name, self._core.now)
        else:
            self._silent_since.pop(name, None)
        for lane in self._lanes.on(name):
            self.watch(lane)

    def watch(self, lane: Lane) -> None:
        self.timers.set(lane.id, min((at for at, _ in self._deadlines(lane)), default=None))

    def _deadlines(self, lane: Lane) -> list[tuple[float, Taint]]:
        node = self._lanes.nodes[lane.slot.allocation.node].node
        if not (node.taints or node.name in self._silent_since):
            return []
        taints = [taint for taint in node.taints if taint.effect == "no-execute" and taint.key != UNREACHABLE]
        taints *= not lane.slot.evicted
        if node.name in self._silent_since:
            taints.append(self._silence.model_copy(update={"since": self._silent_since[node.name]}))
        shape, deadlines = lane.queue.shape, []
        namespace = self._namespaces.described.get(shape.namespace)
        for taint in taints:
            seconds = tolerated_for(taint, shape.tolerate) if not namespace or namespace.allows(taint.key) else None
            if (at := (taint.since or 0) + (taint.after if seconds is None else seconds)) < inf:
                deadlines.append((at, taint))
        return deadlines

    def tick(self) -> None:
        now = self._core.now
        for lane in filter(None, map(self._lanes.by_id.get, list(self.timers.due(now)))):
            for at, taint in reversed(self._deadlines(lane)):
                if at > now:
                    continue
                if taint.key == UNREACHABLE:
                    self._lanes.close(lane)
                    for job in list(lane.jobs.values()):
                        self._endings.lose(job, detail=f"no word for over {format_duration(at - (taint.since or 0))}")
                    break
                message = f"{lane.slot.allocation.node} has the taint {taint}"
                self._endings.evict(list(lane.jobs.values()), Reason(code="taint", message=message))
                lane.slot.retired = lane.slot.evicted = True
                self._lanes.save(lane)
            else:
                self.watch(lane)
