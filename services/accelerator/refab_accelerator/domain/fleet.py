"""The accelerator's view of the nodes that have devices. Other nodes cost it nothing."""

from dataclasses import dataclass, field

from refab_accelerator.domain.records import Timing
from refab_common.contracts import events
from refab_common.contracts.resources import Allocation, Device, Image, Node, Region, RegionId
from refab_common.core import Core, Records, handles
from refab_common.tree import NodeInfo, RegionKey, map_regions, regions_of, with_region

READ_BACK_FIELDS = ("generation", "image", "used_by", "fault")
"""The fields of a region that a read-back sets. A read-back is a worker's report of what the region holds."""


@dataclass(slots=True, eq=False)
class FleetRegion:
    """A region as it is now, with what is allocated from it."""

    id: RegionId
    name: str
    node_info: NodeInfo
    device: Device
    reported: Region
    """Its state and image, as the inventory or the worker last reported them."""
    jobs: int = 0
    used: dict[str, int] = field(default_factory=dict)
    """The instances of each function that are in use."""
    held: bool = False
    """Whether one job has the whole region."""


class Fleet:
    """The stored nodes, their caps, allocations and load times, with an index of their regions.

    It follows the events about nodes and allocations, and the loader adds load times. The planner only reads it.
    """

    def __init__(self, core: Core) -> None:
        self._core = core
        self._nodes = Records(core, "nodes", Node)
        self._allocations = Records(core, "allocations", Allocation)
        self._claimed_at = Records(core, "claim-times", float)
        """When each allocation that uses a region was made, by its id."""
        self.timings = Records(core, "timings", Timing)
        self.caps = Records(core, "node-caps", int)
        """For each node that the scheduler's policy limits, how many jobs it may run."""

    def reindex(self) -> None:
        self.node_infos: dict[str, NodeInfo] = {}
        self.regions: dict[str, dict[RegionKey, FleetRegion]] = {}
        for node in self._nodes.values():
            self._index(node)
        for allocation in self._allocations.values():
            self.node_infos[allocation.node].add(allocation)
            self._count(allocation, 1)

    def region(self, where: RegionId) -> FleetRegion | None:
        return self.regions.get(where.node, {}).get((where.device, where.index))

    def changeable(self) -> list[FleetRegion]:
        """The regions that can be reprogrammed."""
        return [region for regions in self.regions.values() for region in regions.values() if not region.device.fixed]

    def accepting(self, image: Image) -> list[FleetRegion]:
        """The regions that could be reprogrammed with the image."""
        return [region for region in self.changeable() if region.device.accepts(image)]

    def describe(self, node: Node) -> list[FleetRegion]:
        """Stores the inventory's description of a node, and returns the regions that are new."""
        known = self.regions.get(node.name, {})
        if known and self.node_infos[node.name].node.worker == node.worker:
            # A worker's read-back can get here before the inventory has applied it, so newer content is kept.
            newer = {}
            for device, described in regions_of(node):
                key = (device.name, described.index)
                if key in known and known[key].reported.generation > described.generation:
                    newer[key] = {name: getattr(known[key].reported, name) for name in READ_BACK_FIELDS}
            if newer:
                node = map_regions(node, lambda device, region: newer.get((device, region.index), {}))
        return self._index(self._nodes.put(node.name, node))

    def forget(self, node: str) -> None:
        if self._nodes.drop(node):
            for allocation in list(self.node_infos[node].allocations):
                self.remove(allocation)
            del self.node_infos[node]
            for region in self.regions.pop(node).values():
                self.timings.drop(region.name)

    def read_back(self, report: events.RegionReadBack) -> None:
        if (node := self._nodes.get(report.region.node)) and node.worker == report.worker:
            self._index(self._nodes.put(node.name, with_region(node, report.region, **report.content)))

    def _index(self, node: Node) -> list[FleetRegion]:
        if node_info := self.node_infos.get(node.name):
            node_info.describe(node)
        else:
            node_info = self.node_infos[node.name] = NodeInfo(node)
        known = self.regions.get(node.name, {})
        new = []
        regions = self.regions[node.name] = {}
        for device, reported in regions_of(node):
            key = (device.name, reported.index)
            if region := known.get(key):
                region.device, region.reported = device, reported
            else:
                where = RegionId(node=node.name, device=device.name, index=reported.index)
                region = FleetRegion(where, str(where), node_info, device, reported)
                new.append(region)
            regions[key] = region
        if new:
            for region in regions.values():
                region.jobs = 0
                region.used = {}
                region.held = False
            for allocation in node_info.allocations.values():
                self._count(allocation, 1)
        return new

    def set_caps(self, caps: tuple[events.NodeCap, ...]) -> None:
        current = {cap.node: cap.jobs for cap in caps}
        for node in [node for node in self.caps if node not in current]:
            self.caps.drop(node)
        for node, jobs in current.items():
            if self.caps.get(node) != jobs:
                self.caps.put(node, jobs)

    @handles
    def allocation_requested(self, event: events.AllocationRequested) -> None:
        """Counts requested allocations as granted until they are refused, as the scheduler does."""
        self._add(event.allocations)

    @handles
    def allocations_adopted(self, event: events.AllocationsAdopted) -> None:
        self._add(event.allocations)

    @handles
    def allocation_refused(self, event: events.AllocationRefused) -> None:
        for allocation in event.allocations:
            self.remove(allocation)

    def _add(self, allocations: tuple[Allocation, ...]) -> None:
        """Jobs without devices count too, since they take the CPUs that a load would be made for."""
        for allocation in allocations:
            if node_info := self.node_infos.get(allocation.node):
                node_info.add(self._allocations.put(allocation.id, allocation))
                self._count(allocation, 1)
                if allocation.regions:
                    self._claimed_at.put(allocation.id, self._core.now)

    def remove(self, allocation_id: str) -> Allocation | None:
        self._claimed_at.drop(allocation_id)
        if allocation := self._allocations.drop(allocation_id):
            self.node_infos[allocation.node].remove(allocation)
            self._count(allocation, -1)
        return allocation

    def _count(self, allocation: Allocation, sign: int) -> None:
        """Adds an allocation to its regions' counts if `sign` is 1, and takes it away if `sign` is -1."""
        regions = self.regions[allocation.node]
        for region in filter(None, map(regions.get, allocation.regions)):
            region.jobs += sign
            if allocation.whole:
                region.held = sign > 0
        for instance in allocation.instances:
            if source := regions.get((instance.device, instance.region)):
                source.used[instance.function] = source.used.get(instance.function, 0) + sign

    def busy_for(self, region: FleetRegion) -> float:
        """Seconds until its jobs are expected to have ended. Infinite if one has no estimate."""
        if not region.jobs:
            return 0.0
        now = self._core.now
        longest = 0.0
        for allocation in region.node_info.allocations.values():
            if (region.id.device, region.id.index) in allocation.regions:
                duration = float("inf") if allocation.duration is None else allocation.duration
                left = self._claimed_at.get(allocation.id, now) + duration - now
                # An allocation that is past its estimate has started a further job, or the estimate was wrong.
                longest = max(longest, left if left > 0 else duration)
        return longest

    def time_load(self, region: FleetRegion, seconds: float) -> None:
        """Records how long a load took, for the region and for its type of device."""
        earlier = self.timings.get(region.name)
        self.timings.put(region.name, Timing((earlier.seconds + seconds) / 2 if earlier else seconds, self._core.now))
        self.timings.put(f"type {region.device.type}", self.timings[region.name])

    def load_seconds(self, region: FleetRegion) -> float | None:
        """The load time measured on the region, or else on another device of its type."""
        timing = self.timings.get(region.name) or self.timings.get(f"type {region.device.type}")
        return timing.seconds if timing else None
