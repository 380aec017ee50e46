"""Turns failed allocations into loads, and finished loads into rebuilds. It owns the image catalogue."""

from refab_accelerator.domain.planner import Planner
from refab_accelerator.domain.records import Demand, Load, Setback
from refab_common.contracts import events
from refab_common.contracts.base import Duration, Message, Model, Reason
from refab_common.contracts.requests import AddImage
from refab_common.contracts.resources import Allocation, Image, Node, RegionId
from refab_common.core import Core, Records, Tick, handles
from refab_common.tree import Ledger, with_region

FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 0.5, 60.0


class AcceleratorSettings(Model):
    drain_after: Duration = 10.0
    """How long a function that is loaded nowhere waits before a busy region is drained for it."""


class AcceleratorCore(Core):
    name = "accelerator"

    def __init__(self, settings: AcceleratorSettings) -> None:
        super().__init__(settings)
        self.settings = settings
        self.images = Records(self, "images", Image)
        self.demands = Records(self, "demands", Demand)
        self.loads = Records(self, "loads", Load)
        self._setbacks = Records(self, "setbacks", Setback)
        self._nodes = Records(self, "nodes", Node)
        self._allocations = Records(self, "allocations", Allocation)

    def reindex(self) -> None:
        self._ledgers = {name: Ledger(node) for name, node in self._nodes.items()}
        for allocation in self._allocations.values():
            self._ledgers[allocation.node].add(allocation)
        self._review_at: float | None = None
        self._stale = True

    def next_deadline(self) -> float | None:
        return self._review_at

    @handles
    def tick(self, notice: Tick) -> None:
        self._stale = True

    def decide(self) -> None:
        if not (self._stale or self.out.records):
            return
        self._stale, self._review_at = False, None
        if not self.demands:
            return
        planner = Planner(
            self.now,
            self._ledgers.values(),
            self.images.values(),
            self.loads,
            self._setbacks,
            self.settings.drain_after,
        )
        plan = planner.plan(self.demands.values())
        self._review_at = plan.review_at
        for load in plan.loads:
            self.loads.put(str(load.region), load)
            self.emit(events.RegionLockRequested(region=load.region), self.demands[load.shape].cause)
        for shape, demand in self.demands.items():
            if (reason := plan.reasons.get(shape)) != demand.reason:
                demand.reason = reason
                self.demands.put(shape, demand)
                self.emit(events.BuildDeferred(shape=shape, reason=reason), demand.cause)

    @handles
    def add_image(self, command: AddImage) -> Image:
        if self.images.get(command.image.name) != command.image:
            self.emit(events.ImageAdded(image=self.images.put(command.image.name, command.image)))
        return command.image

    @handles
    def allocation_failed(self, event: events.AllocationFailed) -> None:
        if event.needs.functions:
            known = self.demands.get(event.shape)
            demand = Demand(event.shape, event.needs, event.job, event.waiting, self.cause, self.now)
            if known:
                demand.since, demand.reason = known.since, known.reason
            self.demands.put(event.shape, demand)

    @handles
    def demand_changed(self, event: events.DemandChanged) -> None:
        if not event.job:
            self.demands.drop(event.shape)
        elif demand := self.demands.get(event.shape):
            if event.waiting < demand.waiting:
                demand.since = self.now
            demand.job, demand.waiting = event.job, event.waiting
            self.demands.put(event.shape, demand)

    @handles
    def node_changed(self, event: events.NodeChanged) -> None:
        node = event.node
        if not (node.devices or node.name in self._nodes):
            return
        ledger = self._ledgers.setdefault(node.name, Ledger(node))
        ledger.describe(self._nodes.put(node.name, node))
        for load in [load for load in self.loads.values() if load.region.node == node.name]:
            if load.worker != node.worker or (load.region.device, load.region.index) not in ledger.regions:
                self._end(load.region)

    @handles
    def allocation_requested(self, claim: events.AllocationRequested) -> None:
        """A claim counts as granted until it is refused, as it does for the scheduler."""
        for allocation in claim.allocations:
            if allocation.instances:
                self._ledgers[allocation.node].add(self._allocations.put(allocation.id, allocation))

    @handles
    def allocation_refused(self, event: events.AllocationRefused) -> None:
        for allocation in event.allocations:
            self._forget(allocation)

    @handles
    def allocation_released(self, event: events.AllocationReleased) -> None:
        self._forget(event.allocation)

    def _forget(self, allocation_id: str) -> None:
        if allocation := self._allocations.drop(allocation_id):
            self._ledgers[allocation.node].remove(allocation)

    @handles
    def region_locked(self, event: events.RegionLocked) -> None:
        load = self.loads.get(str(event.region))
        if load and not load.locked and load.worker == event.worker:
            load.locked = True
            self.loads.put(str(load.region), load)
            where = {"node": load.region.node, "worker": load.worker}
            self.emit(
                events.ReprogramRequested(**where, region=load.region, generation=event.generation, image=load.image)
            )

    @handles
    def region_lock_refused(self, event: events.RegionLockRefused) -> None:
        self.loads.drop(str(event.region))

    @handles
    def region_read_back(self, report: events.RegionReadBack) -> None:
        load = self.loads.get(str(report.region))
        if not (load and load.locked and load.worker == report.worker):
            return
        if report.error is None:
            self._setbacks.drop(str(load.region))
            self.emit(events.DeviceReprogrammed(region=load.region, image=load.image, seconds=report.seconds))
            job = self.demands[load.shape].job if load.shape in self.demands else load.job
            self.emit(events.BuildRequested(shape=load.shape, job=job, rebuild=True, region=load.region))
            # The inventory's word on this follows, and until then the region must not look blank.
            self._assume(report)
        else:
            self._fail(load, report.error)
        self._end(load.region)

    def _assume(self, report: events.RegionReadBack) -> None:
        ledger = self._ledgers[report.region.node]
        node = with_region(ledger.node, report.region, image=report.image, generation=report.generation)
        ledger.describe(self._nodes.put(node.name, node))

    def _fail(self, load: Load, error: str) -> None:
        earlier = self._setbacks.get(str(load.region))
        failures = earlier.failures + 1 if earlier else 1
        pause = min(FIRST_RETRY_SECONDS * 2 ** min(failures - 1, 20), LAST_RETRY_SECONDS)
        self._setbacks.put(str(load.region), Setback(failures, error, self.now + pause))
        reason = Reason(code="load-failed", message=error)
        self.emit(events.ReprogramFailed(region=load.region, image=load.image.name, reason=reason))

    def _end(self, region: RegionId) -> None:
        """The unlock follows the rebuild, so the scheduler knows whom the region is kept for before it is usable."""
        self.loads.drop(str(region))
        self.emit(events.RegionUnlockRequested(region=region))

    def hold_subject_of(self, event: Message, problem: str) -> None:
        if isinstance(event, events.AllocationFailed):
            self.emit(events.BuildDeferred(shape=event.shape, reason=Reason(code="set-aside", message=problem)))
