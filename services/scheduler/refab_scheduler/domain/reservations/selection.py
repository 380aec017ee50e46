"""Chooses the nodes and devices of an advance reservation, and the replacements for devices that fail."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import ceil

from refab_common.contracts.matching import CORDONED, DRAINING, Selector
from refab_common.contracts.reservations import AdvanceReservation, BookedDevice, ReservationSpec
from refab_common.contracts.resources import Device, Image, Node
from refab_common.errors import NotFound, Refused
from refab_common.placement.reservation_index import ReservationIndex
from refab_common.tree import is_model, millis
from refab_common.units import format_size, format_time, plural
from refab_scheduler.domain.cluster.node_cache import NodeCache


class Overlap(Exception):
    """Other reservations hold what is asked for, so another time may do."""


@dataclass
class ResourceSelector:
    """One search for a reservation's resources. It changes nothing."""

    spec: ReservationSpec
    nodes: Mapping[str, Node]
    cache: NodeCache
    """It has the nodes' allocations, but also keeps nodes that have been removed."""
    index: ReservationIndex
    image: Image | None
    require: Sequence[str]
    """The selectors that the reservation's namespace adds to all its jobs."""

    def select(self) -> tuple[BookedDevice, ...]:
        """Returns the devices to book. If they or the nodes are taken, the error names the next free time."""
        try:
            return self._select_at(self.spec.start)
        except Overlap as overlap:
            raise Refused(f"{overlap}; the next free time is {format_time(self._next_free_time())}") from None

    def _next_free_time(self) -> int:
        # Rounded up, because the message shows whole seconds.
        ends = sorted({ceil(other.end) for other in self.index.by_name.values() if other.end > self.spec.start})
        for start in ends[:-1]:
            try:
                self._select_at(start)
            except Overlap:
                continue
            return start
        self._select_at(ends[-1])  # No reservation is in the way then, so this raises any error that no time cures.
        return ends[-1]

    def _select_at(self, start: float) -> tuple[BookedDevice, ...]:
        end = start + self.spec.duration
        if self.spec.nodes:
            self._check_nodes(start, end)
            return ()
        if self.spec.devices:
            return self._named_devices(start, end)
        return self._devices_of_type(start, end)

    def _check_nodes(self, start: float, end: float) -> None:
        nodes = [self._node(name) for name in self.spec.nodes]
        for node in nodes:
            if problem := self.node_problem(node, end):
                raise Refused(f"{node.name} cannot be booked, because it {problem}")
        if self.image and not any(self._takes_image(card) for node in nodes for card in node.devices):
            raise Refused(f"none of the cards of those nodes can hold the image {self.image.name}")
        for node in nodes:
            if others := self._others_on(node.name, start, end):
                raise Overlap(f"the reservation {others[0].name} is on {node.name} {others[0].describe_span()}")

    def _named_devices(self, start: float, end: float) -> tuple[BookedDevice, ...]:
        devices = [self.find(name) for name in self.spec.devices]
        for device in devices:
            if problem := self.problem(device, end) or self._image_problem(device):
                raise Refused(f"{device} cannot be booked, because {problem}")
        if self.image and all(device.kind == "gpu" for device in devices):
            raise Refused("an image is for FPGA cards, and these devices are GPUs")
        for position, device in enumerate(devices):
            if not self._has_room(device, devices[:position], []):
                raise Refused(self._lack_of_room(device))
        for position, device in enumerate(devices):
            if conflict := self._conflict(device, devices[:position], start, end):
                raise Overlap(conflict)
        return tuple(devices)

    def _devices_of_type(self, start: float, end: float) -> tuple[BookedDevice, ...]:
        wanted, count = self.spec.device_type, self.spec.count or 1
        every = list(self._all_devices())
        of_type = [one for one in every if one.kind == "fpga" and one.type == wanted]
        of_type = of_type or [one for one in every if one.kind == "gpu" and is_model(one.type, wanted)]
        if not of_type:
            types = ", ".join(sorted({one.type for one in every})[:8]) or "none"
            raise NotFound(f"no node has a device of type {wanted}; the types are: {types}")
        if self.image and of_type[0].kind == "gpu":
            raise Refused("an image is for FPGA cards, and these devices are GPUs")
        problems = {str(one): self.problem(one, end) or self._image_problem(one) for one in of_type}
        usable = [one for one in of_type if not problems[str(one)]]
        if len(usable) < count:
            why = next((f"; {name} is left out, because {text}" for name, text in problems.items() if text), "")
            raise Refused(f"the cluster has {plural(len(usable), 'device')} of type {wanted} to book, not {count}{why}")
        chosen: list[BookedDevice] = []
        conflicts = []
        for device in sorted(usable, key=self._cost):
            if not self._has_room(device, chosen, []):
                continue
            if conflict := self._conflict(device, chosen, start, end):
                conflicts.append(conflict)
                continue
            chosen.append(device)
            if len(chosen) == count:
                return tuple(chosen)
        if not conflicts:
            raise Refused(self._lack_of_room(next(one for one in usable if one not in chosen)))
        raise Overlap(f"only {len(chosen)} of the {plural(count, 'device')} can be booked then: {conflicts[0]}")

    def replacement(
        self, device: BookedDevice, kept: Sequence[BookedDevice], start: float, end: float, avoided: Sequence[str]
    ) -> BookedDevice | None:
        """Another device of the same type that the reservation could hold beside those that it has `kept`."""
        alike = (one for one in self._all_devices() if (one.kind, one.type) == (device.kind, device.type))
        candidates = sorted((one for one in alike if str(one) not in avoided), key=self._cost)
        return next((one for one in candidates if self.is_available(one, kept, start, end)), None)

    def is_available(self, device: BookedDevice, kept: Sequence[BookedDevice], start: float, end: float) -> bool:
        if device in kept or self.problem(device, end) or self._image_problem(device):
            return False
        return not self._conflict(device, kept, start, end)

    def _cost(self, device: BookedDevice) -> tuple[bool, bool, bool, str, str]:
        """Prefers nodes that any job may use, then nodes that stay, and then devices that have no job to evict.

        A node with an end is usually a pool's, and leaves even earlier if it is idle.
        """
        node_info = self.cache[device.node]
        is_busy = any(device.name in one.device_names for one in node_info.allocations.values())
        return bool(node_info.node.taints), node_info.node.ends_at is not None, is_busy, device.node, device.name

    # What exists, and what is in service

    def _node(self, name: str) -> Node:
        if name not in self.nodes:
            raise NotFound(f"there is no node {name}; `refab nodes` lists them")
        return self.nodes[name]

    def find(self, name: str) -> BookedDevice:
        node = self._node(name.partition("/")[0])
        if device := next((one for one in _devices_of(node) if str(one) == name), None):
            return device
        names = ", ".join(one.name for one in _devices_of(node)) or "none"
        raise NotFound(f"there is no device {name}; the devices of {node.name} are: {names}")

    def _all_devices(self) -> Iterator[BookedDevice]:
        return (device for node in self.nodes.values() for device in _devices_of(node))

    def node_problem(self, node: Node, end: float) -> str | None:
        """What keeps the node from serving the reservation, as words that follow its name."""
        if node.state != "ready":
            return f"is {node.state}"
        if taint := next((taint for taint in node.taints if taint.key in (CORDONED, DRAINING)), None):
            return f"is {taint.key}"
        if node.ends_at is not None and node.ends_at < end:
            return f"leaves the cluster at {format_time(node.ends_at)}"
        if not all(Selector.parse(text).selects(node.name, node.labels) for text in self.require):
            return f"lacks the namespace's required {' and '.join(self.require)}"
        return None

    def problem(self, device: BookedDevice, end: float) -> str | None:
        """Why the device is out of service, or None if it works."""
        if device.node not in self.nodes:
            return "its node has been removed"
        node = self.nodes[device.node]
        if problem := self.node_problem(node, end):
            return f"its node {problem}"
        if device not in _devices_of(node):
            return "its node no longer has it"
        if device.kind == "gpu":
            return "it is unhealthy" if any(gpu.fault for gpu in node.gpus if gpu.name == device.name) else None
        for region in self._card(device).regions:
            if region.barred or region.fault:
                return f"it is {region.barred.code if region.barred else 'unhealthy'}"
        return None

    def _card(self, device: BookedDevice) -> Device:
        return next(card for card in self.nodes[device.node].devices if card.name == device.name)

    def _image_problem(self, device: BookedDevice) -> str | None:
        if self.image and device.kind == "fpga" and not self._takes_image(self._card(device)):
            return f"it is of the wrong type for the image {self.image.name}, or is fixed or pinned to another"
        return None

    def _takes_image(self, card: Device) -> bool:
        unchangeable = (region for region in card.regions if card.fixed or region.pinned)
        return bool(self.image and card.accepts(self.image) and all(one.image == self.image for one in unchangeable))

    # What other reservations hold

    def _others_on(self, node: str, start: float, end: float) -> list[AdvanceReservation]:
        on_node = self.index.by_node.get(node, [])
        return [one for one in on_node if one.name != self.spec.name and one.overlaps(start, end)]

    def _conflict(self, device: BookedDevice, chosen: Sequence[BookedDevice], start: float, end: float) -> str | None:
        others = self._others_on(device.node, start, end)
        for other in others:
            if other.holds(device.node, device.name):
                return f"the reservation {other.name} holds {device} {other.describe_span()}"
        for moment in (start, *(other.start for other in others if other.start > start)):
            together = [other for other in others if other.start <= moment < other.end]
            if not self._has_room(device, chosen, together):
                return f"other reservations have set aside too much of the CPUs or memory of {device.node}"
        return None

    def _has_room(self, device: BookedDevice, chosen: Sequence[BookedDevice], others: list[AdvanceReservation]) -> bool:
        """Whether the node has the CPUs and memory for one more device. Default amounts never cause a refusal."""
        node = self.nodes[device.node]
        count = 1 + sum(one.node == node.name for one in chosen)
        cpus, memory = self.spec.set_aside_per_device(node)
        taken = [other.set_aside_on(node) for other in others]
        if self.spec.cpus and millis(count * cpus + sum(one[0] for one in taken)) > millis(node.cpus):
            return False
        return not self.spec.memory_bytes or count * memory + sum(one[1] for one in taken) <= node.memory_bytes

    def _lack_of_room(self, device: BookedDevice) -> str:
        node = self.nodes[device.node]
        size = f"{plural(node.cpus, 'CPU')} and {format_size(node.memory_bytes)} of memory"
        return f"{node.name} has only {size} for its devices; lower --cpus or --memory, which count for each device"


def _devices_of(node: Node) -> list[BookedDevice]:
    cards = [BookedDevice(node=node.name, name=card.name, kind="fpga", type=card.type) for card in node.devices]
    return cards + [BookedDevice(node=node.name, name=gpu.name, kind="gpu", type=gpu.model) for gpu in node.gpus]
