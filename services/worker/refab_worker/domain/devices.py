"""What each region holds, which loads and jobs are safe on it, and what follows a whole-region job."""

from dataclasses import dataclass, field
from typing import Any

from refab_common.contracts import events
from refab_common.contracts.resources import Allocation, Node, Region, RegionId
from refab_common.core import Core, Records
from refab_common.tree import RegionKey, map_regions, regions_of, with_region
from refab_worker.domain import effects

REMEMBERED_ALLOCATIONS = 64


@dataclass(slots=True)
class NodeRecord:
    node: Node
    boot: str
    spoiled: list[str] = field(default_factory=list)
    """Regions whose last load failed."""


@dataclass(slots=True)
class RegionOperation:
    """A load or an inspection that a whole-region allocation must outlast, since it alone keeps others away."""

    allocation: str
    inspection: effects.InspectRegion | None = None
    closing: bool = False


class DeviceState:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._machine = Records(core, "machine", NodeRecord)
        self.loads = Records(core, "loads", effects.LoadImage)
        self._chores = Records(core, "chores", RegionOperation)
        self._unused = Records(core, "unused", bool)
        """The latest allocations that were closed without a job. A load for one of them may still be on its way."""

    @property
    def is_probed(self) -> bool:
        return bool(self._machine)

    @property
    def machine(self) -> NodeRecord:
        return self._machine["this"]

    def _region(self, device: str, index: int) -> Region | None:
        regions = (region for one in self.machine.node.devices if one.name == device for region in one.regions)
        return next((region for region in regions if region.index == index), None)

    def _id(self, key: RegionKey) -> RegionId:
        return RegionId(node=self.machine.node.name, device=key[0], index=key[1])

    def _is_changing(self, where: RegionId) -> bool:
        return str(where) in self.loads or str(where) in self._chores

    def _is_fixed(self, name: str) -> bool:
        return any(device.fixed for device in self.machine.node.devices if device.name == name)

    def _set(self, where: RegionId, changed: bool, **values: object) -> None:
        if region := self._region(where.device, where.index):
            machine = self._machine.put("this", self.machine)
            machine.node = with_region(machine.node, where, generation=region.generation + changed, **values)

    def _read_back(self, where: RegionId, **facts: Any) -> None:
        region = self._region(where.device, where.index) or Region(index=where.index)
        found = {name: getattr(region, name) for name in ("generation", "image", "used_by", "fault")}
        self._core.emit(events.RegionReadBack(region=where, worker=self.machine.node.worker, **found, **facts))

    # What the hardware says

    def probed(self, notice: effects.NodeProbed) -> list[str]:
        """Repeats the work that a restart cut short. Returns the allocations that are closed now."""

        def history(device: str, region: Region) -> dict[str, object]:
            if not (old := self._region(device, region.index) if self.is_probed else None):
                return {"generation": 0}
            return {"generation": old.generation + (old.image != region.image), "used_by": old.used_by}

        node = map_regions(notice.node, history)
        self._machine.put("this", NodeRecord(node, notice.boot, self.machine.spoiled if self.is_probed else []))
        present = {str(self._id((device.name, region.index))) for device, region in regions_of(node)}
        for key in [key for key in self.loads if key not in present]:
            self.loads.drop(key)
        closed = [done for key in list(self._chores) if key not in present for done in self._end_chore(key)]
        self._core.out.effects += self.loads.values()
        self._core.out.effects += [chore.inspection for chore in self._chores.values() if chore.inspection]
        return closed

    def region_checked(self, notice: effects.RegionChecked, held: list[Allocation]) -> None:
        where = notice.region
        region = self._region(where.device, where.index)
        if not region or region.generation != notice.generation or self._is_changing(where):
            return
        # A job that has the whole region may load what it likes. The inspection afterwards finds that.
        lent = any(allocation.whole and (where.device, where.index) in allocation.regions for allocation in held)
        image = region.image if lent else notice.image
        if (image, notice.fault) != (region.image, region.fault):
            self._set(where, image != region.image, image=image, fault=notice.fault)
            self._read_back(where, requested=False)

    def gpus_checked(self, notice: effects.GpusChecked) -> bool:
        """Returns whether that is news."""
        node = self.machine.node
        gpus = tuple(gpu.model_copy(update={"fault": notice.faults.get(gpu.name)}) for gpu in node.gpus)
        if gpus != node.gpus:
            self._machine.put("this", self.machine).node = node.model_copy(update={"gpus": gpus})
        return gpus != node.gpus

    # Jobs

    def can_serve(self, allocation: Allocation) -> bool:
        """Whether the devices are still as they were when they were granted."""
        for wanted in allocation.instances:
            region = self._region(wanted.device, wanted.region)
            if not region or region.generation != wanted.generation or region.fault or not region.offers:
                return False
        if whole := allocation.whole:
            region = self._region(whole.device, whole.region)
            if not region or region.fault or not whole.is_prepared(region) or self._is_fixed(whole.device):
                return False
            if self._is_changing(self._id((whole.device, whole.region))):
                return False
        usable = {gpu.name for gpu in self.machine.node.gpus if not gpu.fault} if allocation.gpus else set()
        return all(part.gpu in usable for part in allocation.gpus)

    def lend(self, allocation: Allocation) -> None:
        if whole := allocation.whole:
            where = self._id((whole.device, whole.region))
            self._set(where, True, used_by=whole.owner)
            self._read_back(where, requested=False, allocation=allocation.id)

    def take_back(self, allocation: Allocation, reset: bool) -> None:
        if (whole := allocation.whole) and (region := self._region(whole.device, whole.region)):
            inspection = effects.InspectRegion(self._id((whole.device, whole.region)), region.image, reset)
            self._chores.put(str(inspection.region), RegionOperation(allocation.id, inspection))
            self._core.out.effects.append(inspection)

    def inspected(self, notice: effects.RegionInspected) -> list[str]:
        chore = self._chores.get(str(notice.region))
        if not (chore and chore.inspection):
            return []
        clean = {"used_by": None} if chore.inspection.reset and not notice.fault else {}
        self._set(notice.region, True, image=notice.image, fault=notice.fault, **clean)
        self._read_back(notice.region, requested=False)
        return self._end_chore(str(notice.region))

    def close(self, allocation: str, used: bool) -> list[str]:
        """Returns the allocation, unless it has to wait for its region."""
        for key, chore in self._chores.items():
            if chore.allocation == allocation:
                self._chores.put(key, chore).closing = True
                return []
        if not used and self.machine.node.devices:
            self._unused.put(allocation, True)
            if len(self._unused) > REMEMBERED_ALLOCATIONS:
                self._unused.drop(next(iter(self._unused)))
        return [allocation]

    def _end_chore(self, region: str) -> list[str]:
        chore = self._chores.drop(region)
        return self.close(chore.allocation, bool(chore.inspection)) if chore and chore.closing else []

    # Loads

    def load(self, request: events.ReprogramRequested, held: list[Allocation], leaving: bool) -> None:
        where = request.region
        region = self._region(where.device, where.index)
        refusal = self._why_not_load(request, region, held, leaving) if region else "there is no such region"
        if refusal or not region:
            error = f"the worker refused the load: {refusal}"
            self._read_back(where, error=error, refused=True, allocation=request.allocation)
            return
        reset = not request.image or bool(region.used_by or region.fault) or str(where) in self.machine.spoiled
        load = effects.LoadImage(where, request.image, self._core.cause, reset, None if request.image else region.image)
        self._set(where, True, image=None)
        self._core.out.effects.append(self.loads.put(str(where), load))
        if request.allocation:
            self._chores.put(str(where), RegionOperation(request.allocation))

    def _why_not_load(
        self, request: events.ReprogramRequested, region: Region, held: list[Allocation], leaving: bool
    ) -> str | None:
        where = request.region
        device = next(device for device in self.machine.node.devices if device.name == where.device)
        fits = request.image.type if request.image else device.type
        unmet_need = device.unmet_need(request.image) if request.image else None
        refusals = {
            "the device is fixed": device.fixed,
            f"the image fits {fits}, not {device.type}": bool(request.image and not device.matches_type(request.image)),
            unmet_need or "": bool(unmet_need),
            "the region has changed since it was locked": region.generation != request.generation,
            "a job holds the region": any((where.device, where.index) in allocation.regions for allocation in held),
            "the region is being loaded or inspected": self._is_changing(where),
            "its allocation is closed": request.allocation in self._unused,
            "it is stopping": leaving,
        }
        return next((refusal for refusal, applies in refusals.items() if applies), None)

    def load_ended(self, notice: effects.LoadEnded) -> list[str]:
        where, key = notice.region, str(notice.region)
        if not (load := self.loads.drop(key)):
            return []
        self._core.cause = load.cause
        self.machine.spoiled = [other for other in self.machine.spoiled if other != key] + [key] * bool(notice.error)
        if notice.error:
            self._set(where, True, image=None)
        else:
            self._set(where, True, image=load.image or notice.image, used_by=None)
        chore = self._chores.get(key)
        outcome = {"seconds": notice.seconds, "error": notice.error, "blames_image": notice.blames_image}
        self._read_back(where, **outcome, allocation=chore.allocation if chore else None)
        return self._end_chore(key)
