"""The cluster and the scheduler, as plugins are given them."""

from collections.abc import Collection, Iterable, Iterator
from math import inf
from typing import TYPE_CHECKING

import numpy as np

from refab.plugins import Blocked, Column, Cycle, Host, Placed
from refab_common.contracts.base import Reason
from refab_common.contracts.image_builds import NOT_BUILT
from refab_common.contracts.jobs import Shape
from refab_common.contracts.policy import Namespace
from refab_common.contracts.resources import Image
from refab_scheduler.domain.cluster.node_cache import Nodes

if TYPE_CHECKING:
    from refab_scheduler.domain.core import SchedulerCore


class Cache(Nodes):
    def __init__(self, core: "SchedulerCore") -> None:
        super().__init__(core.lanes.keeps)
        self._core = core

    @property
    def now(self) -> float:
        return self._core.now

    @property
    def last_number(self) -> int:
        return self._core.store.counters.allocation

    def placed(self, host: Host) -> list[Placed]:
        lanes = self._core.lanes.by_id
        # Trials on a ledger reorder its allocations.
        keys = sorted(self.node_infos[host.row].allocations, key=lambda key: (len(key), key))
        return [lanes[key].placed for key in keys]

    def allocated(self) -> Iterator[tuple[Shape, int]]:
        return ((queue.shape, len(queue.lanes)) for queue in self._core.lanes.active.values())

    def ahead_of(self, shape: Shape) -> Iterator[Blocked]:
        store, ways = self._core.store, self._core.catalogue.ways
        for queue in self._core.order.ahead_of(store.queues.get(shape.id)):
            obstacle, suitable = queue.obstacle, queue.obstacle.suitable
            if suitable is not None and len(suitable) < len(self.hosts):
                suitable = np.pad(suitable, (0, len(self.hosts) - len(suitable)))
            yield Blocked(store.head(queue)[0], ways(queue.shape)[-1], obstacle.code, suitable, inf not in queue.turn)

    def waiting_owners(self) -> Collection[str]:
        return self._core.store.waiting_owners.keys()

    def usual_runtime(self, shape: Shape) -> float | None:
        return self._core.runtimes.usual(shape)

    def room(self, shape: Shape) -> Column:
        cycle = Cycle(shape, explaining=True)
        return self.ready * 0 if self._core.claims.placement.sift(cycle) else np.maximum(cycle.room, 0)

    def namespace(self, name: str) -> Namespace | None:
        return self._core.namespaces.described.get(name)

    def images(self) -> Iterable[Image]:
        catalogue = self._core.catalogue
        barred = {key for key, reason in catalogue.unusable.items() if reason.code != NOT_BUILT}
        return [image for key, image in sorted(catalogue.images.items()) if key not in barred]

    def image_fault(self, image: Image) -> Reason | None:
        return self._core.catalogue.unusable.get(image.key)


class Controls:
    def __init__(self, core: "SchedulerCore") -> None:
        self._core = core

    def evict(
        self, victims: Iterable[Placed], reason: Reason, grace: float, *, making_way_for: Shape, on: Iterable[Host] = ()
    ) -> None:
        core, reason = self._core, Reason.model_validate(reason)
        queue, lanes = core.store.queues[making_way_for.id], [core.lanes.by_id[one.allocation.id] for one in victims]
        core.endings.evict([job for lane in lanes for job in lane.jobs.values()], reason, max(0.0, float(grace)))
        for lane in lanes:
            lane.slot.retired = lane.slot.evicted = True
            core.lanes.save(lane)
        if lanes:
            nodes = [lane.slot.allocation.node for lane in lanes] + [host.node.name for host in on]
            queue.line.clearing = sorted({*queue.line.clearing, *nodes})
            core.claims.clearing[queue.id] = queue
            core.store.save_line(queue)
            core.lanes.nodes.version += 1

    def clearing(self) -> Iterator[tuple[Host, Shape]]:
        for queue in self._core.claims.clearing.values():
            yield from ((self._core.lanes.nodes.host(node), queue.shape) for node in queue.line.clearing)

    def cap(self, host: Host, allocations: int) -> None:
        self._core.cache.node_infos[host.row].most_allocations = int(allocations)

    def retire(self, placed: Placed) -> None:
        self._core.lanes.retire(self._core.lanes.by_id[placed.allocation.id])

    def wake(self) -> None:
        self._core.claims.wake_all()
