"""Fit arithmetic: what is free on a node, how much of a request it can take, and whether a claim still fits."""

import re
from collections.abc import Callable, Container, Iterator, Sequence
from functools import lru_cache

from refab_common.contracts.base import Reason
from refab_common.contracts.jobs import Resources, Shape
from refab_common.contracts.resources import Allocation, Device, GpuShare, Instance, Node, Region, RegionId, WholeRegion

RegionKey = tuple[str, int]
"""A device's name and a region's index."""

WHOLE = 1000
LOCAL_JOBS = 16


def millis(amount: float) -> int:
    return round(amount * WHOLE)


@lru_cache(4096)
def is_model(model: str, wanted: str | None) -> bool:
    """`A10` names `NVIDIA A10` and `A10G`, but not `A100`. Choices are joined by `|`."""
    choices = "|".join(re.escape(choice.strip()) for choice in (wanted or "").split("|") if choice.strip())
    return not choices or bool(re.search(rf"(?<![a-z0-9])(?:{choices})(?!(?<=[0-9])[0-9])", model, re.IGNORECASE))


def regions_of(node: Node) -> Iterator[tuple[Device, Region]]:
    return ((device, region) for device in node.devices for region in device.regions)


def map_regions(node: Node, changes: Callable[[str, Region], dict[str, object]]) -> Node:
    devices = []
    for device in node.devices:
        regions = tuple(region.model_copy(update=changes(device.name, region)) for region in device.regions)
        devices.append(device.model_copy(update={"regions": regions}))
    return node.model_copy(update={"devices": tuple(devices)})


def with_region(node: Node, where: RegionId, **values: object) -> Node:
    key = (where.device, where.index)
    return map_regions(node, lambda device, region: values if (device, region.index) == key else {})


def capacity(node: Node, needs: Resources) -> int:
    """How many such requests the node holds when it is empty, functions apart."""
    return NodeInfo(node).lump_room(needs)


class NodeInfo:
    """A node, and the sum of what is allocated on it."""

    def __init__(self, node: Node) -> None:
        self._millicpus = self._memory = 0
        self.gpu_millis: dict[str, int] = {}
        self.taken: dict[RegionKey, set[tuple[str, int]]] = {}
        self.held: dict[RegionKey, Allocation] = {}
        """Regions that one job has whole."""
        self.allocations: dict[str, Allocation] = {}
        self.most_allocations = 2**31
        self.describe(node)

    def describe(self, node: Node) -> None:
        self.node = node
        self.total_millicpus = millis(node.cpus)
        self.regions = {(device.name, region.index): region for device, region in regions_of(node)}
        self._programmable = {device.name: device for device in node.devices if not device.fixed}
        self.types = {name: device.type for name, device in self._programmable.items()}
        """Of the devices that may be reprogrammed."""

    def copy(self) -> "NodeInfo":
        twin = object.__new__(NodeInfo)
        twin.__dict__ = self.__dict__ | {
            name: getattr(self, name).copy() for name in ("gpu_millis", "held", "allocations")
        }
        twin.taken = {key: set(instances) for key, instances in self.taken.items()}
        return twin

    @property
    def free_millicpus(self) -> int:
        return self.total_millicpus - self._millicpus

    @property
    def free_memory(self) -> int:
        return self.node.memory_bytes - self._memory

    def add(self, allocation: Allocation) -> None:
        self.allocations[allocation.id] = allocation
        self._count(allocation, 1)
        if whole := allocation.whole:
            self.held[whole.device, whole.region] = allocation
        for held in allocation.instances:
            self.taken.setdefault((held.device, held.region), set()).add((held.function, held.instance))

    def remove(self, allocation: Allocation) -> None:
        del self.allocations[allocation.id]
        self._count(allocation, -1)
        if whole := allocation.whole:
            self.held.pop((whole.device, whole.region), None)
        for held in allocation.instances:
            self.taken[held.device, held.region].discard((held.function, held.instance))

    def _count(self, allocation: Allocation, sign: int) -> None:
        if allocation.local:
            return
        self._millicpus += sign * millis(allocation.cpus)
        self._memory += sign * allocation.memory_bytes
        for part in allocation.gpus:
            self.gpu_millis[part.gpu] = self.gpu_millis.get(part.gpu, 0) + sign * millis(part.share)

    def is_idle(self, region: RegionKey) -> bool:
        return not (self.taken.get(region) or region in self.held)

    def lump_room(self, needs: Resources) -> int:
        if needs.local:
            return max(0, LOCAL_JOBS - sum(allocation.local for allocation in self.allocations.values()))
        if (room := (self.total_millicpus - self._millicpus) // round(needs.cpus * WHOLE)) <= 0:
            return 0  # The usual answer on a busy node, and asked for very often.
        room = min(room, self.free_memory // needs.memory_bytes, self.most_allocations - len(self.allocations))
        return max(0, min(room, self.gpu_room(needs)) if needs.gpus else room)

    def gpu_room(self, needs: Resources) -> int:
        shares = sum(free // min(millis(needs.gpus), WHOLE) for free in self.free_gpus(needs.gpu_model).values())
        return shares // max(1, int(needs.gpus))

    def function_room(self, needs: Resources, barred: Container[RegionKey] = ()) -> int:
        return min(len(self.free_instances(name, barred)) // count for name, count in needs.functions.items())

    def room(self, needs: Resources, barred: Container[RegionKey] = ()) -> int:
        """How many more such requests it can take."""
        room = self.lump_room(needs)
        if room and needs.functions:
            return min(room, self.function_room(needs, barred))
        return min(room, len(self.free_regions(needs, barred))) if room and needs.wants_whole_region else room

    def fits(self, needs: Resources, barred: Container[RegionKey] = ()) -> bool:
        return self.room(needs, barred) > 0

    def carve(
        self,
        id: str,
        shape: Shape,
        barred: Container[RegionKey] = (),
        gpus: Container[str] = (),
        regions: Sequence[RegionKey] = (),
    ) -> Allocation:
        """An allocation from what is free, of the named GPUs and regions first. It is not added."""
        return Allocation(
            id=id,
            shape=shape.id,
            node=self.node.name,
            worker=self.node.worker,
            cpus=shape.cpus,
            memory_bytes=shape.memory_bytes,
            gpus=self.pick_gpus(shape, gpus) if shape.gpus else (),
            instances=self.pick_instances(shape, barred, regions) if shape.functions else (),
            whole=self._pick_region(shape, barred, regions) if shape.wants_whole_region else None,
            duration=shape.duration,
            local=shape.local,
        )

    def _pick_region(
        self, shape: Shape, barred: Container[RegionKey], liked: Sequence[RegionKey]
    ) -> WholeRegion | None:
        """One that needs no load; or else the one whose content is missed least."""

        def cost(whole: WholeRegion) -> tuple[bool, ...]:
            region = self.regions[key := (whole.device, whole.region)]
            return key not in liked, not whole.is_prepared(region), bool(region.offers), region.image is not None

        free = self.free_regions(shape, barred)
        wholes = (WholeRegion(device=name, region=at, owner=shape.owner, image=shape.image) for name, at in free)
        return min(wholes, key=cost, default=None)

    def fits_without(self, needs: Resources, allocations: list[Allocation]) -> bool:
        for allocation in allocations:
            self.remove(allocation)
        fits = self.fits(needs)
        for allocation in allocations:
            self.add(allocation)
        return fits

    def offers(self, function: str) -> int:
        """Instances in loaded images, busy ones too."""
        return sum(
            region.offers.get(function, 0)
            for key, region in self.regions.items()
            if not (region.state == "locked" or region.barred or region.fault or key in self.held)
        )

    def free_instances(self, function: str, barred: Container[RegionKey] = ()) -> list[tuple[RegionKey, int]]:
        """Those of the busiest regions come first, so that the others stay free to be reprogrammed."""
        free = [
            (key, number)
            for key, region in self.regions.items()
            if (count := region.offers.get(function)) and region.in_service
            if key not in barred and key not in self.held
            for number in range(count)
            if (function, number) not in self.taken.get(key, ())
        ]
        return sorted(free, key=lambda instance: -len(self.taken.get(instance[0], ())))

    def pick_instances(
        self, needs: Resources, barred: Container[RegionKey] = (), preferred: Sequence[RegionKey] = ()
    ) -> tuple[Instance, ...]:
        def liking(instance: tuple[RegionKey, int]) -> int:
            return preferred.index(instance[0]) if instance[0] in preferred else len(preferred)

        return tuple(
            Instance(device=key[0], region=key[1], generation=self.regions[key].generation, function=name, instance=at)
            for name, count in needs.functions.items()
            for key, at in sorted(self.free_instances(name, barred), key=liking)[:count]
        )

    def whole_regions(self, needs: Resources) -> list[RegionKey]:
        """Those that a job could have whole, busy ones too. It may load what it likes, so none is fixed or pinned."""
        suitable = {name for name, device in self._programmable.items() if needs.can_use_region_of(device)}
        return [
            key
            for key, region in self.regions.items()
            if key[0] in suitable and not (region.pinned or region.barred or region.fault)
        ]

    def free_regions(self, needs: Resources, barred: Container[RegionKey] = ()) -> list[RegionKey]:
        ready = (key for key in self.whole_regions(needs) if self.regions[key].state == "ready")
        return [key for key in ready if self.is_idle(key) and key not in barred]

    def pick_gpus(self, needs: Resources, preferred: Container[str] = ()) -> tuple[GpuShare, ...]:
        """The fullest that fit, so that whole GPUs stay whole."""
        share, free = min(needs.gpus, 1), self.free_gpus(needs.gpu_model)
        fitting = [name for name in free if free[name] >= millis(share)]
        fitting.sort(key=lambda name: (name not in preferred, free[name]))
        return tuple(GpuShare(gpu=name, share=share) for name in fitting[: max(1, int(needs.gpus))])

    def free_gpus(self, model: str | None = None) -> dict[str, int]:
        """The free thousandths of each GPU that works."""
        usable = (gpu.name for gpu in self.node.gpus if not gpu.fault and is_model(gpu.model, model))
        return {name: WHOLE - self.gpu_millis.get(name, 0) for name in usable}

    def obstacle(self, claim: Allocation) -> Reason | None:
        """Why the allocation cannot be added."""
        name = self.node.name
        if self.node.state != "ready" or self.node.worker != claim.worker:
            return Reason(code="node-not-ready", message=f"{name} is not ready, or has a new worker")
        if not claim.local and (millis(claim.cpus) > self.free_millicpus or claim.memory_bytes > self.free_memory):
            return Reason(code="node-full", message=f"{name} has too few CPUs or too little memory free")
        if any(millis(part.share) > self.free_gpus().get(part.gpu, 0) for part in claim.gpus):
            return Reason(code="gpus-busy", message=f"a GPU of {name} is taken")
        if whole := claim.whole:
            device_type = None if whole.image else self.types.get(whole.device, "-")
            needs = Resources(image=whole.image, device_type=device_type)
            if (whole.device, whole.region) not in self.free_regions(needs):
                return Reason(code="regions-busy", message=f"{name}/{whole.device}/{whole.region} is taken or gone")
        for wanted in claim.instances:
            key = (wanted.device, wanted.region)
            region = self.regions.get(key)
            current = region is not None and region.generation == wanted.generation
            if not current or (key, wanted.instance) not in self.free_instances(wanted.function):
                where = f"{name}/{wanted.device}/{wanted.region}"
                return Reason(code="function-busy", message=f"{wanted.function} on {where} is taken or gone")
        return None


# Programs written for the first release import this name.
Ledger = NodeInfo
