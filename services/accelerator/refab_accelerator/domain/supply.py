"""The regions as they will be once the loads under way are done, and what of them is promised to waiting jobs.

`needs` is the shape of some waiting jobs. A node's *cap* is the most jobs that the scheduler's policy lets it run. Its
`lump_room` is how many such jobs fit in its free resources, apart from FPGAs.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from refab_accelerator.domain.fleet import Fleet, FleetRegion
from refab_accelerator.domain.quarantine import Quarantine
from refab_accelerator.domain.records import Demand, Load
from refab_common.contracts.base import Reason
from refab_common.contracts.jobs import Shape
from refab_common.contracts.matching import Selector, tolerated_for
from refab_common.contracts.resources import Image, Node
from refab_common.core import Records
from refab_common.placement.reservation_index import ReservationIndex
from refab_common.tree import WHOLE, capacity, millis
from refab_common.units import format_size, plural

NO_CAP = 2**31


@dataclass(slots=True, eq=False)
class PlannedRegion:
    """A region as one plan sees it: with the image that it will hold, less the instances promised to waiting jobs."""

    current: FleetRegion
    node: str
    offers: Mapping[str, int]
    """The instances of each function that it will have."""
    free: dict[str, int]
    """Those of them that are neither in use nor promised."""
    load: Load | None
    lockable: bool
    """Whether a load could begin on it: it is ready, is not fixed, and has no load yet."""
    pinned: bool
    draining: bool = False
    """It, or another region of its group, waits for jobs to end. Nobody knows for how long, so it offers nothing."""
    failed_before: bool = False
    """The image that is being loaded has failed there before."""
    promised: bool = False

    @property
    def is_spare(self) -> bool:
        return self.lockable and not (self.current.jobs or self.promised or self.pinned)

    @property
    def is_drainable(self) -> bool:
        """An idle region that is promised to a waiting job is never taken from it."""
        return self.lockable and (self.current.jobs > 0 or not self.promised)


@dataclass(frozen=True, slots=True)
class BookedRegions:
    """What advance reservations allow at the time of one plan."""

    index: ReservationIndex
    now: float

    def allows(self, needs: Shape, region: PlannedRegion) -> bool:
        if not (needs.reservation or region.node in self.index.by_node):
            return True
        return self.index.may_use_device(region.node, region.current.id.device, needs, self.now)

    def usable(self, needs: Shape, regions: list[PlannedRegion]) -> list[PlannedRegion]:
        """Those of the regions on which such a job could start now."""
        if not (needs.reservation or self.index.by_name):
            return regions
        return [region for region in regions if self.allows(needs, region)]

    def is_due(self, region: PlannedRegion) -> bool:
        """Whether the region is being cleared for a reservation or is held by one, so that nothing is loaded ahead."""
        on_node = self.index.by_node.get(region.node, ())
        return any(one.evict_at <= self.now and one.holds(region.node, region.current.id.device) for one in on_node)


class Supply:
    """The regions in service and the room on their nodes, as one plan sees them.

    The planner changes it as it promises instances and begins loads, so that nothing is counted twice. It is built
    anew for each plan, and nothing in it is stored.
    """

    def __init__(
        self,
        fleet: Fleet,
        loads: Records[Load],
        quarantine: Quarantine,
        demands: Iterable[Demand],
        booked: BookedRegions,
    ) -> None:
        self.booked = booked
        self.fleet = fleet
        self.quarantine = quarantine
        self._excluded = {demand.needs.id: set(demand.excluded) for demand in demands if demand.excluded}
        self.regions: list[PlannedRegion] = []
        self.by_node: defaultdict[str, list[PlannedRegion]] = defaultdict(list)
        self.offering: defaultdict[str, list[PlannedRegion]] = defaultdict(list)
        """The regions that offer each function."""
        self.free: defaultdict[str, int] = defaultdict(int)
        """The free instances of each function, on all regions."""
        self._promised_millicpus: defaultdict[str, int] = defaultdict(int)
        self._promised_jobs: defaultdict[str, int] = defaultdict(int)
        unlocked = (load for load in loads.values() if load.stage == "locking")
        draining = {load.group for load in unlocked if (region := fleet.region(load.region)) and region.jobs}
        for node, regions in fleet.regions.items():
            if fleet.node_infos[node].node.state != "ready":
                continue
            for region in regions.values():
                if not (region.reported.fault or quarantine.why_out_of_service(region.name)):
                    self._add(region, node, loads.get(region.name), draining)

    def _add(self, region: FleetRegion, node: str, load: Load | None, draining: set[str]) -> None:
        lockable = not (load or region.device.fixed) and region.reported.state == "ready"
        planned = PlannedRegion(region, node, {}, {}, load, lockable, self.quarantine.is_pinned(region.name))
        self.regions.append(planned)
        self.by_node[node].append(planned)
        if load and load.group in draining:
            planned.draining = True
        elif load:
            self.expect(planned, load)
        elif not region.held:
            self._set_offers(planned, region.reported.offers, region.used)

    def _set_offers(self, region: PlannedRegion, functions: Mapping[str, int], used: Mapping[str, int]) -> None:
        for name, count in region.free.items():
            self.free[name] -= count
            self.offering[name].remove(region)
        region.offers, region.free = functions, {}
        for name, count in functions.items():
            region.free[name] = max(0, count - used.get(name, 0))
            self.free[name] += region.free[name]
            self.offering[name].append(region)

    def expect(self, region: PlannedRegion, load: Load, draining: bool = False) -> None:
        """Counts the region as holding the load's image, unless it must be drained first."""
        region.load = load
        region.lockable = False
        region.draining = draining
        region.failed_before = bool(load.image and self.quarantine.failure(region.current, load.image))
        self._set_offers(region, load.image.functions if load.image and not draining else {}, {})

    def spare_regions(self) -> list[PlannedRegion]:
        return [region for region in self.regions if region.is_spare]

    def on_node(self, node: str, needs: Shape) -> list[PlannedRegion]:
        """The node's regions, without those that advance reservations keep from such a job."""
        return self.booked.usable(needs, self.by_node[node])

    def _admits(self, node: Node, needs: Shape) -> bool:
        """The scheduler's list of excluded nodes lags behind a change of a node, so the node is checked too."""
        excluded = self._excluded and node.name in self._excluded.get(needs.id, ())
        return not excluded and admits(node, needs.require, needs.tolerate)

    def room(self, needs: Shape, node: str) -> int:
        """How many more of the jobs the node has the CPUs, memory and GPUs for, within its cap."""
        node_info = self.fleet.node_infos[node]
        if not self._admits(node_info.node, needs) or (needs.exclusive and self._promised_jobs[node]):
            return 0
        unpromised = node_info.free_millicpus - self._promised_millicpus[node]
        room = max(0, min(node_info.lump_room(needs), unpromised // millis(needs.cpus), self._below_cap(node)))
        return min(room, 1) if needs.one_per_node else room

    def _below_cap(self, node: str) -> int:
        taken = len(self.fleet.node_infos[node].allocations) + self._promised_jobs[node]
        return self.fleet.caps.get(node, NO_CAP) - taken

    def could_host(self, needs: Shape, node: str) -> bool:
        """Whether the node would take the job if it were empty, functions apart."""
        node_info = self.fleet.node_infos[node]
        if self.fleet.caps.get(node) == 0 or not self._admits(node_info.node, needs):
            return False
        return node_info.lump_room(needs) > 0 or capacity(node_info.node, needs) > 0

    def room_if_empty(self, needs: Shape, node: str) -> int:
        """How many members of the gang would fit on the empty node. For a single job, it is 1 or 0."""
        return self.most_jobs(needs, node) if needs.gang else int(self.could_host(needs, node))

    def most_jobs(self, needs: Shape, node: str) -> int:
        """How many of the jobs the node would run at once if it had no others, functions apart."""
        if not self.could_host(needs, node):
            return 0
        most = 1 if needs.one_per_node else capacity(self.fleet.node_infos[node].node, needs)
        return min(most, self.fleet.caps.get(node, NO_CAP))

    def loaded_for(self, needs: Shape) -> int:
        """For how many of the jobs there are instances on all nodes together, busy ones included."""
        return min(
            sum(region.offers[name] for region in self.booked.usable(needs, self.offering[name])) // count
            for name, count in needs.functions.items()
        )

    def is_loaded(self, needs: Shape) -> bool:
        """Whether the functions are loaded for one job or one whole gang, though they may be busy."""
        missing = needs.gang or 1
        for node in dict.fromkeys(region.node for region in self.offering[next(iter(needs.functions), "")]):
            loaded = [region.offers for region in self.on_node(node, needs) if not region.failed_before]
            if jobs := jobs_served(needs, loaded):
                missing -= min(jobs, self.room_if_empty(needs, node))
            if missing <= 0:
                return True
        return False

    def explain_lack_of_room(self, needs: Shape, node: str, jobs: int) -> Reason:
        """What keeps the node from taking so many more of the jobs."""
        node_info = self.fleet.node_infos[node]
        if self._below_cap(node) < jobs:
            cap = plural(self.fleet.caps[node], "job")
            message = f"{node} has an idle region for it, but its cap of {cap} leaves no room"
            return Reason(code="node-cap", message=message)
        if needs.exclusive:
            return Reason(code="no-empty-node", message=f"{node} has an idle region for it, but it needs a whole node")
        cpus = max(0, node_info.free_millicpus - self._promised_millicpus[node])
        if cpus < jobs * millis(needs.cpus):
            code = "cpus-busy"
            asked, free = plural(jobs * needs.cpus, "CPU"), plural(cpus / WHOLE, "CPU")
        elif needs.gpus and node_info.gpu_room(needs) < jobs:
            gpus = sum(node_info.free_gpus(needs.gpu_model).values()) / WHOLE
            code = "gpus-busy"
            asked, free = plural(jobs * needs.gpus, "GPU"), plural(gpus, "GPU")
        else:
            code = "memory-busy"
            asked = f"{format_size(jobs * needs.memory_bytes)} of memory"
            free = format_size(max(0, node_info.free_memory))
        return Reason(code=code, message=f"needs {asked} on {node}, which has an idle region for it but {free} free")

    def explain_low_caps(self, needs: Shape, nodes: Collection[str]) -> Reason | None:
        """The reason, if the caps of these nodes would keep the job from them even when they are empty."""
        admitting = [node for node in nodes if self._admits(self.fleet.node_infos[node].node, needs)]
        caps = [self.fleet.caps.get(node, NO_CAP) for node in admitting]
        if not caps or sum(caps) >= (needs.gang or 1):
            return None
        message = f"the nodes that could be programmed for it are capped at {plural(sum(caps), 'job')} in all"
        return Reason(code="node-cap", message=f"{message}; an operator can raise their caps")

    def is_running(self, shape: str) -> bool:
        allocations = (one for info in self.fleet.node_infos.values() for one in info.allocations.values())
        return any(allocation.shape == shape for allocation in allocations)

    def promise(self, needs: Shape, jobs: int, *, on_full_nodes: bool = False) -> tuple[int, list[PlannedRegion]]:
        """Sets free instances or regions aside. Returns for how many jobs, and where.

        With `on_full_nodes`, it does so even on nodes whose CPUs are in use. A gang that still needs a load gets
        nothing, or it would hold regions that it cannot use, and that another gang needs.
        """
        if needs.wants_whole_region:
            candidates = _free_whole_regions(needs, self.regions)
        else:
            function = next(iter(needs.functions), "")
            if not self.free[function]:
                return 0, []
            candidates = [region for region in self.offering[function] if region.free[function]]
        nodes = dict.fromkeys(region.node for region in _busiest_first(self.booked.usable(needs, candidates)))
        room = self.room_if_empty if on_full_nodes else self.room
        if needs.gang and not (on_full_nodes and self.is_loaded(needs)):
            jobs = min(jobs, sum(min(room(needs, node), self._free_for(needs, node)) for node in nodes))
            jobs -= jobs % needs.gang
        served = 0
        used: list[PlannedRegion] = []
        for node in nodes:
            here = min(jobs - served, room(needs, node), self._free_for(needs, node))
            used += self._take(needs, node, here)
            if not on_full_nodes:
                cpus = self.fleet.node_infos[node].node.cpus if needs.exclusive else needs.cpus
                self._promised_millicpus[node] += here * millis(cpus)
                self._promised_jobs[node] += here
            served += here
            if served == jobs:
                break
        for region in used:
            region.promised = True
        return served, used

    def _free_for(self, needs: Shape, node: str) -> int:
        """For how many of the jobs the node has free instances or regions."""
        if needs.wants_whole_region:
            return len(_free_whole_regions(needs, self.on_node(node, needs)))
        return jobs_served(needs, [region.free for region in self.on_node(node, needs)])

    def _take(self, needs: Shape, node: str, jobs: int) -> list[PlannedRegion]:
        """Takes what so many jobs need from the node's free instances, and returns the regions that they will use."""
        if needs.wants_whole_region:
            return _free_whole_regions(needs, self.on_node(node, needs))[:jobs]
        used = []
        for name, count in needs.functions.items():
            wanted = jobs * count
            self.free[name] -= wanted
            for region in _busiest_first(self.on_node(node, needs)):
                if taken := min(wanted, region.free.get(name, 0)):
                    region.free[name] -= taken
                    wanted -= taken
                    used.append(region)
        return used


def _busiest_first(regions: Iterable[PlannedRegion]) -> list[PlannedRegion]:
    """The scheduler also fills busy regions before idle ones."""
    return sorted(regions, key=lambda region: -region.current.jobs)


def _free_whole_regions(needs: Shape, regions: Iterable[PlannedRegion]) -> list[PlannedRegion]:
    """A region that is being cleared counts, and so does one that is about to be unlocked."""
    free = (region for region in regions if not (region.current.jobs or region.promised or region.draining))
    return [region for region in free if can_be_taken_whole(region, needs) and not (region.load and region.load.image)]


def admits(node: Node, require: Iterable[str] = (), tolerate: Iterable[str] = ()) -> bool:
    """Whether the node's taints and labels let such a job stay there. A load on any other node is no use."""
    barring = (taint for taint in node.taints if taint.effect != "prefer-no-schedule")
    tolerated = all(tolerated_for(taint, tolerate) == float("inf") for taint in barring)
    return tolerated and all(Selector.parse(text).selects(node.name, node.labels) for text in require)


def can_be_taken_whole(region: PlannedRegion, needs: Shape) -> bool:
    """Whether a job that wants a whole region could have this one."""
    device = region.current.device
    return needs.can_use_region_of(device) and not (device.fixed or region.pinned)


def jobs_served(needs: Shape, instances: Collection[Mapping[str, int]]) -> int:
    """For how many jobs the instances of one node are enough."""
    return min(sum(one.get(name, 0) for one in instances) // count for name, count in needs.functions.items())


def images_offering(images: Iterable[Image | None], needs: Shape) -> list[Image]:
    """Those of the images that have one of the functions that the job needs."""
    return [image for image in images if image and not needs.functions.keys().isdisjoint(image.functions)]
