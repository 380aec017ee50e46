"""Plays the part of a node's FPGAs in simulated time, with the same faults as the emulated driver."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from refab_common.contracts.base import Message
from refab_common.contracts.cluster import DeviceConfig
from refab_common.contracts.resources import Allocation, Image, Node, RegionId
from refab_common.tree import RegionKey, map_regions, regions_of
from refab_simulator.schedule import Load
from refab_simulator.violation import Violation
from refab_worker.domain import effects, notices


class CardsWorld(Protocol):
    """What the cards need from the simulated cluster: its time, its timers, its bus and its list of loads."""

    now: float
    loads: list[Load]

    def later(self, seconds: float, action: Callable[[], None]) -> None: ...

    def tell(self, name: str, message: Message) -> None: ...


class SimulatedCards:
    """The FPGAs of one simulated node. It owns what each region really holds, whatever the worker believes.

    Tests may change its public fields to inject faults. It raises a `Violation` on an unsafe load or start.
    """

    def __init__(self, world: CardsWorld, node: Node, devices: Sequence[DeviceConfig]) -> None:
        self._world = world
        self._node = node
        self._devices = {device.name: device for device in devices}
        self._notify = partial(world.tell, f"worker:{node.name}")
        self.content: dict[RegionKey, Image | None] = {(d.name, r.index): r.image for d, r in regions_of(node)}
        self.faults: dict[RegionKey, str] = {}
        self.failures_left = {device.name: device.fail_loads for device in devices}
        self.hangs_left = {device.name: device.hang_loads for device in devices}
        self.broken_images: set[str] = set()
        """The images whose loads fail, with an error that blames the image."""
        self.resets: list[RegionKey] = []
        self._leftovers: dict[RegionKey, str | None] = {}
        """The user whose data is on each region. None means that a job was cut short there, so nobody may use it."""
        self._loading: dict[RegionKey, Load] = {}

    def probe(self) -> Node:
        """Returns the node with what its regions really hold, as a starting worker would find it."""

        def found(key: RegionKey) -> dict[str, object]:
            return {"image": self.content[key], "fault": self.faults.get(key)}

        return map_regions(self._node, lambda device, region: found((device, region.index)))

    def check(self, believed: Node) -> None:
        """One round of health checks, given the node as the worker believes it to be."""
        for device, region in regions_of(believed):
            key = (device.name, region.index)
            where = RegionId(node=believed.name, device=device.name, index=region.index)
            found = region.image if self.content[key] == region.image else None
            fault = self.faults.get(key)
            self._notify(notices.RegionChecked(region=where, generation=region.generation, image=found, fault=fault))

    def interrupt(self) -> None:
        """Abandons the loads under way, as happens when the worker dies."""
        self._loading.clear()

    # Jobs

    def start(self, job: str, allocation: Allocation, others: list[Allocation], loads: Image | None) -> None:
        """Checks that a job can safely start beside the `others` that are running, and lets it load its image.

        An allocation's `whole` is set if its job has a region to itself.
        """
        mine, whole = allocation.regions, allocation.whole
        if any(mine & other.regions for other in others if whole or other.whole):
            raise Violation(f"job {job} shares a region that is one job's alone")
        if mine & self._loading.keys():
            raise Violation(f"job {job} starts during a load")
        if any(key in self._leftovers and not (whole and self._leftovers[key] == whole.owner) for key in mine):
            raise Violation(f"job {job} starts on what another job left behind")
        taken = [(i.device, i.region, i.function, i.instance) for held in (allocation, *others) for i in held.instances]
        if len(set(taken)) < len(taken):
            raise Violation(f"job {job} was given an instance that is in use")
        for wanted in allocation.instances:
            image = self.content[wanted.device, wanted.region]
            if not image or image.owner or image.functions.get(wanted.function, 0) <= wanted.instance:
                raise Violation(f"job {job} was given {wanted.function}, which is not loaded")
        if whole:
            key = (whole.device, whole.region)
            if self._devices[whole.device].fixed or whole.image not in (None, self.content[key]):
                raise Violation(f"job {job} starts on a fixed device, or on the wrong image")
            self._leftovers[key] = whole.owner
            self.content[key] = loads or self.content[key]

    def cut_short(self, allocation: Allocation) -> None:
        """Notes that a job was ended early, so that a region which it had to itself must be reset."""
        if whole := allocation.whole:
            self._leftovers[whole.device, whole.region] = None

    def inspect(self, effect: effects.InspectRegion, busy: list[Allocation]) -> None:
        key = self._begin_operation(effect.region, effect.reset, busy)
        found = effect.expected if self.content[key] == effect.expected else None
        self._notify(notices.RegionInspected(region=effect.region, image=found, fault=self.faults.get(key)))

    def _begin_operation(self, where: RegionId, reset: bool, busy: list[Allocation]) -> RegionKey:
        key = (where.device, where.index)
        if any(key in allocation.regions for allocation in busy):
            raise Violation(f"{where} was loaded or reset under a running job")
        if self._devices[where.device].fixed or key in self._loading:
            raise Violation(f"{where} is fixed, or is being loaded already")
        if reset:
            self.resets.append(key)
            self._leftovers.pop(key, None)
            self.content[key] = None
        return key

    # Loads

    def load(self, effect: effects.LoadImage, busy: list[Allocation]) -> None:
        where, image = effect.region, effect.image
        key = self._begin_operation(where, effect.reset, busy)
        device = self._devices[where.device]
        if image is None:
            self._notify(notices.LoadEnded(region=where, image=None, seconds=0))
            return
        if device.type != image.type:
            raise Violation(f"{image.name} does not fit {where}")
        seconds, error = self._result_of_load(device, image)
        self.content[key] = None
        load = self._loading[key] = Load(where, image.name, self._world.now, self._world.now + seconds, bool(error))
        self._world.loads.append(load)

        def done() -> None:
            if self._loading.get(key) is load:
                del self._loading[key]
                found = self.content[key] = None if error else image
                blame = bool(error) and image.name in self.broken_images
                ended = notices.LoadEnded(region=where, image=found, seconds=seconds, error=error, blames_image=blame)
                self._notify(ended)

        self._world.later(seconds, done)

    def _result_of_load(self, device: DeviceConfig, image: Image) -> tuple[float, str | None]:
        """How long the load takes, and why it then fails."""
        if device.load_time > device.load_timeout or _use_one(self.hangs_left, device.name):
            return device.load_timeout, "the emulated load did not end in time"
        rejected = image.name in device.reject_images or image.name in self.broken_images
        failed = rejected or _use_one(self.failures_left, device.name)
        return device.load_time, "the emulated load failed" if failed else None


def _use_one(left: dict[str, int], device: str) -> bool:
    """Whether the device has an injected fault left. If so, this call uses it up."""
    if due := left[device] > 0:
        left[device] -= 1
    return due
