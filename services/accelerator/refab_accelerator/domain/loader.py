"""Sees each load through: the lock, the request to the worker, a retry, the rebuild and the unlock."""

from collections.abc import Mapping

from refab_accelerator.domain.catalogue import Catalogue
from refab_accelerator.domain.fleet import Fleet, FleetRegion
from refab_accelerator.domain.quarantine import Quarantine
from refab_accelerator.domain.records import Demand, Load
from refab_common.contracts import events
from refab_common.contracts.base import Reason
from refab_common.contracts.resources import Allocation, Image, RegionId
from refab_common.core import Core, Records

TRIES = 2
"""On one region, before another is looked for."""

RETRY_SECONDS = 0.5


class Loader:
    def __init__(
        self, core: Core, fleet: Fleet, catalogue: Catalogue, quarantine: Quarantine, demands: Records[Demand]
    ) -> None:
        self._core, self._fleet, self._quarantine, self._demands = core, fleet, quarantine, demands
        self._catalogue = catalogue
        self.loads = Records(core, "loads", Load)
        """Those under a lock, by region."""
        self._preparations = Records(core, "preparations", Load)
        """Those under a whole-region allocation, by its id. One lasts until the job has taken the region."""
        self._orders = Records(core, "orders", Load)
        """An operator's, by region, until the region is free of other loads."""

    def _save(self, load: Load) -> Load:
        records = self._preparations if load.allocation else self.loads
        return records.put(load.allocation or str(load.region), load)

    # Beginning

    def begin(self, load: Load, cause: str | None = None) -> None:
        self._core.emit(events.RegionLockRequested(region=self._save(load).region), cause)

    def order(self, region: FleetRegion, image: Image | None) -> None:
        self._orders.put(
            region.name, Load(region.id, region.node_info.node.worker, image, group=region.name, ordered=True)
        )

    def renew_orders(self, image: Image) -> None:
        """An operator's order is for the name, whatever it stands for when the region is free."""
        for records in (self._orders, self.loads):
            for key, load in records.items():
                if load.ordered and load.stage != "sent" and load.image and load.image.key == image.key:
                    records.put(key, load).image = image

    def files(self) -> set[str | None]:
        return {load.image.file for load in (*self.loads.values(), *self._preparations.values()) if load.image}

    def prepare(self, allocation: Allocation) -> None:
        if whole := allocation.whole:
            where = RegionId(node=allocation.node, device=whole.device, index=whole.region)
            region = self._fleet.region(where)
            failure = self._quarantine.failure(region, whole.image) if region and whole.image else None
            due = failure.retry_at if failure else 0
            self._save(Load(where, allocation.worker, whole.image, allocation=allocation.id, stage="due", at=due))

    def forget(self, allocation: str) -> None:
        self._preparations.drop(allocation)

    def forget_all(self) -> None:
        for records in (self.loads, self._preparations):
            for key in list(records):
                records.drop(key)

    def locked(self, event: events.RegionLocked) -> None:
        load, region = self.loads.get(str(event.region)), self._fleet.region(event.region)
        if not (region and load and load.stage == "locking" and load.worker == event.worker):
            return
        if self._only_clears(load):
            self._finish(load)
        elif self._is_unwanted(load):
            self.end(load)
        else:
            self._send(load, event.generation)

    def _only_clears(self, load: Load) -> bool:
        """Whether the region stays as it is, and its lock just keeps jobs off it for a while."""
        if load.ordered or load.allocation or not (region := self._fleet.region(load.region)):
            return False
        return load.image is None or (load.image == region.reported.image and bool(region.reported.offers))

    def _is_unwanted(self, load: Load) -> bool:
        """The planner must never choose such a load, or the two would begin and cancel it for ever."""
        region, quarantine = str(load.region), self._quarantine
        if load.image and self._only_clears(load):
            return bool(quarantine.barred(region))
        closed = not load.ordered and (quarantine.barred(region) or quarantine.is_pinned(region))
        outdated = not load.allocation and self._catalogue.is_outdated(load.image)
        return bool(closed or outdated or (load.image and quarantine.of_image(load.image.key)))

    def _send(self, load: Load, generation: int) -> None:
        self._save(load).stage, load.at = "sent", self._core.now
        request = events.ReprogramRequested(
            node=load.region.node,
            worker=load.worker,
            region=load.region,
            generation=generation,
            image=load.image,
            allocation=load.allocation,
        )
        self._core.emit(request)

    def pursue(self) -> float:
        """Does what is due, and returns when more will be."""
        later = []
        for key, order in list(self._orders.items()):
            if not (region := self._fleet.region(order.region)):
                self._orders.drop(key)
            elif key not in self.loads and region.reported.state == region.node_info.node.state == "ready":
                order.worker = region.node_info.node.worker
                self._orders.drop(key)
                self.begin(order)
        for load in (*self.loads.values(), *self._preparations.values()):
            region = self._fleet.region(load.region)
            if not region or region.node_info.node.worker != load.worker:
                self.end(load, "its region has gone")
            elif load.stage == "locking":
                if self._is_unwanted(load) or (not load.ordered and region.name in self._orders):
                    self.cancel(load)
            elif load.stage != "due" or self._is_prepared(load, region):
                continue
            elif self._is_unwanted(load):
                self.end(load, "its image or its region is out of service")
            elif load.at > self._core.now:
                later.append(load.at)
            else:
                self._send(load, region.reported.generation)
        return min(later, default=float("inf"))

    def _is_prepared(self, load: Load, region: FleetRegion) -> bool:
        allocation = region.node_info.allocations.get(load.allocation or "")
        return bool(allocation and allocation.whole and allocation.whole.is_prepared(region.reported))

    # Ending

    def read_back(self, report: events.RegionReadBack) -> None:
        if not report.requested:
            self.forget(report.allocation or "")
            return
        loads: Mapping[str, Load] = self._preparations if report.allocation else self.loads
        load, region = loads.get(report.allocation or str(report.region)), self._fleet.region(report.region)
        if not (region and load and load.stage == "sent" and load.worker == report.worker):
            return
        if report.error is not None:
            self._fail(self._save(load), region, report)
            return
        if load.image:
            self._fleet.time_load(region, report.seconds)
            self._quarantine.loaded(region, load.image)
            self._core.emit(events.DeviceReprogrammed(region=load.region, image=load.image, seconds=report.seconds))
        if load.allocation:
            self._save(load).stage = "due"  # If the region changes again before the job starts.
        else:
            self._finish(load)

    def _fail(self, load: Load, region: FleetRegion, report: events.RegionReadBack) -> None:
        load.failures, load.error = load.failures + 1, report.error or "it gave no reason"
        load.stage, load.at = "due", self._core.now + RETRY_SECONDS
        if not report.refused:
            reason, name = Reason(code="load-failed", message=load.error), load.image.name if load.image else ""
            self._core.emit(events.ReprogramFailed(region=load.region, image=name, reason=reason))
        if load.failures % TRIES and not report.blames_image:
            return
        # Jobs may still name what an operator has since replaced, and the new content is not to blame for it.
        if not (report.refused or self._catalogue.is_outdated(load.image)):
            self._quarantine.failed(region, load.image, load.error, report.blames_image)
        # An abandoned job keeps away from the region for a while, which is no use if there is no other.
        if not (load.allocation and load.failures == TRIES and len(self._fleet.changeable(region.device.type)) == 1):
            self.end(load, load.error)

    def _finish(self, load: Load) -> None:
        self._save(load).stage = "done"
        self._release(load.group)

    def _release(self, group: str) -> None:
        """The unlock follows the rebuild, so the scheduler knows whom a region is kept for before it is usable."""
        loads = [load for load in self.loads.values() if load.group == group]
        if any(load.stage != "done" for load in loads):
            return
        for load in loads:
            if demand := self._demands.get(load.shape or ""):
                self._demands.put(demand.shape, demand).since = self._core.now
            if load.shape:
                job = demand.job if demand else load.job
                self._core.emit(events.BuildRequested(shape=load.shape, job=job, rebuild=True, region=load.region))
        for load in loads:
            self._unlock(load)

    def cancel(self, load: Load) -> None:
        """Only once the drain shows: before that, its lock could be mistaken for that of the region's next load."""
        if (
            load.stage == "locking"
            and (region := self._fleet.region(load.region))
            and region.reported.state == "draining"
        ):
            self.end(load)

    def end(self, load: Load, problem: str = "") -> None:
        if load.allocation:
            self.forget(load.allocation)
            reason = Reason(code="load-failed", message=f"{load.region} could not be prepared: {problem}")
            self._core.emit(events.AllocationAbandoned(allocation=load.allocation, reason=reason))
        elif str(load.region) in self.loads:
            self._unlock(load)
            self._release(load.group)

    def _unlock(self, load: Load) -> None:
        self.loads.drop(str(load.region))
        self._core.emit(events.RegionUnlockRequested(region=load.region))
