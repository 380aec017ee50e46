"""Carries out each load, from locking its region to telling the scheduler that the region is ready.

An *order* is a load or reset that an operator asked for. A *group* is the loads that one job needs together. A *demand*
is the waiting jobs of one shape.
"""

from refab_accelerator.domain.catalogue import Catalogue
from refab_accelerator.domain.fleet import Fleet, FleetRegion
from refab_accelerator.domain.quarantine import Quarantine
from refab_accelerator.domain.records import Demand, Load
from refab_common.contracts import events
from refab_common.contracts.base import Reason
from refab_common.contracts.resources import Image, RegionId
from refab_common.core import Core, Records, handles

TRIES = 2
"""How often a load is tried on one region before the planner looks for another."""

RETRY_SECONDS = 0.5


class Loader:
    """The loads that are under way. It alone changes them.

    A load for functions has the stages `locking` (the inventory drains and locks the region), `sent` (the worker
    programs it) and `done` (it waits for the other loads of its group). The region is then unlocked. After a failure
    the stage is `due`, until the load is sent again.

    A job that gets a whole region needs no lock, because its allocation keeps other jobs away. Its load is called a
    preparation, and it starts at `due`.
    """

    def __init__(
        self, core: Core, fleet: Fleet, catalogue: Catalogue, quarantine: Quarantine, demands: Records[Demand]
    ) -> None:
        self._core = core
        self._fleet = fleet
        self._quarantine = quarantine
        self._demands = demands
        self._catalogue = catalogue
        self.loads = Records(core, "loads", Load)
        """The loads that hold or wait for a lock, by region."""
        self._preparations = Records(core, "preparations", Load)
        """The loads for whole-region allocations, by allocation id. Each lasts until the job has taken the region."""
        self._orders = Records(core, "orders", Load)
        """The loads and resets that operators have asked for, by region. Each waits here until its region is free."""

    def _save(self, load: Load) -> Load:
        records = self._preparations if load.allocation else self.loads
        return records.put(load.allocation or str(load.region), load)

    # Beginning

    def begin(self, load: Load, cause: str | None = None) -> None:
        self._core.emit(events.RegionLockRequested(region=self._save(load).region), cause)

    def order(self, region: FleetRegion, image: Image | None) -> None:
        """Queues an operator's load, or a reset if there is no image."""
        load = Load(region.id, region.node_info.node.worker, image, group=region.name, ordered=True)
        self._orders.put(region.name, load)

    def renew_orders(self, image: Image) -> None:
        """Makes operators' unsent loads use an image's new content, because an operator asks for an image by name."""
        for records in (self._orders, self.loads):
            for key, load in records.items():
                if load.ordered and load.stage != "sent" and load.image and load.image.key == image.key:
                    records.put(key, load).image = image

    def files(self) -> set[str | None]:
        return {load.image.file for load in (*self.loads.values(), *self._preparations.values()) if load.image}

    @handles
    def allocation_granted(self, event: events.AllocationGranted) -> None:
        """Begins a preparation for each allocation that is for a whole region."""
        for allocation in event.allocations:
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

    @handles
    def region_lock_refused(self, event: events.RegionLockRefused) -> None:
        if (load := self.loads.get(str(event.region))) and load.stage == "locking":
            self._end(load)

    @handles
    def region_locked(self, event: events.RegionLocked) -> None:
        load = self.loads.get(str(event.region))
        region = self._fleet.region(event.region)
        if not (region and load and load.stage == "locking" and load.worker == event.worker):
            return
        if self._only_clears(load):
            self._finish(load)
        elif self._is_unwanted(load):
            self._end(load)
        else:
            self._send(load, event.generation)

    def _only_clears(self, load: Load) -> bool:
        """Says whether the region stays as it is, so that the lock only keeps other jobs off it for a while."""
        if load.ordered or load.allocation or not (region := self._fleet.region(load.region)):
            return False
        return load.image is None or (load.image == region.reported.image and bool(region.reported.offers))

    def _is_unwanted(self, load: Load) -> bool:
        """Says whether the load's region or image has gone out of service.

        The planner must never choose such a load, or it would be begun and cancelled for ever.
        """
        region = str(load.region)
        quarantine = self._quarantine
        if load.image and self._only_clears(load):
            return bool(quarantine.why_out_of_service(region))
        closed = not load.ordered and (quarantine.why_out_of_service(region) or quarantine.is_pinned(region))
        outdated = not load.allocation and self._catalogue.is_outdated(load.image)
        return bool(closed or outdated or (load.image and quarantine.why_image_is_quarantined(load.image.key)))

    def _send(self, load: Load, generation: int) -> None:
        self._save(load).stage = "sent"
        load.at = self._core.now
        request = events.ReprogramRequested(
            node=load.region.node,
            worker=load.worker,
            region=load.region,
            generation=generation,
            image=load.image,
            allocation=load.allocation,
        )
        self._core.emit(request)

    def advance_loads(self) -> float:
        """Starts, retries and ends the loads that are due, and returns when the next retry will be."""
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
                self._end(load, "its region has gone")
            elif load.stage == "locking":
                if self._is_unwanted(load) or (not load.ordered and region.name in self._orders):
                    self.cancel(load)
            elif load.stage != "due" or self._is_prepared(load, region):
                continue
            elif self._is_unwanted(load):
                self._end(load, "its image or its region is out of service")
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
        """Handles a worker's report of what a region holds, which is how the result of a load arrives."""
        if not report.requested:  # This service did not ask for the change, as when a job has taken the region.
            self.forget(report.allocation or "")
            return
        loads = self._preparations if report.allocation else self.loads
        load = loads.get(report.allocation or str(report.region))
        region = self._fleet.region(report.region)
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
            self._save(load).stage = "due"  # It is sent again if the region changes before the job starts.
        else:
            self._finish(load)

    def _fail(self, load: Load, region: FleetRegion, report: events.RegionReadBack) -> None:
        load.failures += 1
        load.error = report.error or "it gave no reason"
        load.stage = "due"
        load.at = self._core.now + RETRY_SECONDS
        if not report.refused:
            reason = Reason(code="load-failed", message=load.error)
            name = load.image.name if load.image else ""
            self._core.emit(events.ReprogramFailed(region=load.region, image=name, reason=reason))
        if load.failures % TRIES != 0 and not report.blames_image:
            return  # It has another try on this region.
        # Jobs may still name what an operator has since replaced, and the new content is not to blame for it.
        if not (report.refused or self._catalogue.is_outdated(load.image)):
            self._quarantine.failed(region, load.image, load.error, report.blames_image)
        # A job whose allocation is abandoned avoids the region for a while. That is no help if there is no other
        # region, so the load then gets a second round of tries.
        of_its_type = [other for other in self._fleet.changeable() if other.device.type == region.device.type]
        if not (load.allocation and load.failures == TRIES and len(of_its_type) == 1):
            self._end(load, load.error)

    def _finish(self, load: Load) -> None:
        self._save(load).stage = "done"
        self._release(load.group)

    def _release(self, group: str) -> None:
        """Once all loads of a group are done, asks the scheduler to place their job, and then unlocks their regions.

        In that order, the scheduler knows which job a region is kept for before any job can use the region.
        """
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
        """Ends a load that still waits for its lock, but only once the inventory reports the region as draining.

        Before that, the lock may already be on its way, and could be mistaken for that of the region's next load.
        """
        region = self._fleet.region(load.region)
        if load.stage == "locking" and region and region.reported.state == "draining":
            self._end(load)

    def _end(self, load: Load, problem: str = "") -> None:
        """Gives up a load. `problem` tells the scheduler why, if the load was for an allocation."""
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
