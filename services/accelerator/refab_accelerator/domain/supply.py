"""The regions as they will be once the loads under way are done, and what of them is promised to waiting jobs."""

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
from refab_common.tree import WHOLE, capacity, millis
from refab_common.units import format_size, plural

NO_CAP = 2**31


@dataclass(slots=True, eq=False)
class PlannedRegion:
    current: FleetRegion
    node: str
    offers: Mapping[str, int]
    free: dict[str, int]
    load: Load | None
    lockable: bool
    pinned: bool
    draining: bool = False
    """It, or another region of its group, waits for jobs to end. Nobody knows for how long, so it is no supply."""
    doubtful: bool = False
    """Its image has failed there before."""
    promised: bool = False

    @property
    def is_spare(self) -> bool:
        return self.lockable and not (self.current.jobs or self.promised or self.pinned)


class Supply:
    """The regions in service and the room on their nodes, from which one plan makes its promises."""

    def __init__(
        self,
        fleet: Fleet,
        loads: Mapping[str, Load],
        quarantine: Quarantine,
        demands: Iterable[Demand],
        caps: Mapping[str, int],
    ) -> None:
        self._fleet, self._quarantine, self._caps = fleet, quarantine, caps
        self._excluded = {demand.needs.id: set(demand.excluded) for demand in demands if demand.excluded}
        self.regions: list[PlannedRegion] = []
        """Of the regions in service."""
        self.on: defaultdict[str, list[PlannedRegion]] = defaultdict(list)
        self.offering: defaultdict[str, list[PlannedRegion]] = defaultdict(list)
        self.free: defaultdict[str, int] = defaultdict(int)
        self._promised_millicpus: defaultdict[str, int] = defaultdict(int)
        self._promised_jobs: defaultdict[str, int] = defaultdict(int)
        unlocked = (load for load in loads.values() if load.stage == "locking")
        draining = {load.group for load in unlocked if (region := fleet.region(load.region)) and region.jobs}
        for node, regions in fleet.regions.items():
            for region in regions.values() if fleet.node_infos[node].node.state == "ready" else ():
                if not (region.reported.fault or quarantine.barred(region.name)):
                    self._enter(region, node, loads.get(region.name), draining)

    def _enter(self, region: FleetRegion, node: str, load: Load | None, draining: set[str]) -> None:
        lockable = not (load or region.device.fixed) and region.reported.state == "ready"
        planned = PlannedRegion(region, node, {}, {}, load, lockable, self._quarantine.is_pinned(region.name))
        self.regions.append(planned)
        self.on[node].append(planned)
        if load and load.group in draining:
            planned.draining = True
        elif load:
            self.expect(planned, load)
        elif not region.held:
            self._offer(planned, region.reported.offers, region.used)

    def _offer(self, region: PlannedRegion, functions: Mapping[str, int], used: Mapping[str, int]) -> None:
        for name, count in region.free.items():
            self.free[name] -= count
            self.offering[name].remove(region)
        region.offers, region.free = functions, {}
        for name, count in functions.items():
            left = region.free[name] = max(0, count - used.get(name, 0))
            self.free[name] += left
            self.offering[name].append(region)

    def expect(self, region: PlannedRegion, load: Load, draining: bool = False) -> None:
        region.load, region.lockable, region.draining = load, False, draining
        region.doubtful = bool(load.image and self._quarantine.failure(region.current, load.image))
        self._offer(region, load.image.functions if load.image and not draining else {}, {})

    def _admits(self, node: Node, needs: Shape) -> bool:
        """The scheduler's word on a node that has just joined or changed comes a moment later, so both are asked."""
        excluded = self._excluded and node.name in self._excluded.get(needs.id, ())
        return not excluded and admits(node, needs.require, needs.tolerate)

    def room(self, needs: Shape, node: str) -> int:
        """How many more of the jobs the node has the CPUs, memory and GPUs for, within its cap."""
        node_info = self._fleet.node_infos[node]
        if not self._admits(node_info.node, needs):
            return 0
        unpromised = node_info.free_millicpus - self._promised_millicpus[node]
        return max(0, min(node_info.lump_room(needs), unpromised // millis(needs.cpus), self._below_cap(node)))

    def _below_cap(self, node: str) -> int:
        taken = len(self._fleet.node_infos[node].allocations) + self._promised_jobs[node]
        return self._caps.get(node, NO_CAP) - taken

    def could_host(self, needs: Shape, node: str) -> bool:
        """Whether the node would take the job if it were empty, functions apart."""
        node_info = self._fleet.node_infos[node]
        if self._caps.get(node) == 0 or not self._admits(node_info.node, needs):
            return False
        return node_info.lump_room(needs) > 0 or capacity(node_info.node, needs) > 0

    def room_if_empty(self, needs: Shape, node: str) -> int:
        """For the members of a gang, or for one job."""
        return self.most_jobs(needs, node) if needs.gang else int(self.could_host(needs, node))

    def most_jobs(self, needs: Shape, node: str) -> int:
        """How many of the jobs the node would run at once if it had no others, functions apart."""
        if not self.could_host(needs, node):
            return 0
        return min(capacity(self._fleet.node_infos[node].node, needs), self._caps.get(node, NO_CAP))

    def is_offered(self, needs: Shape) -> bool:
        """Whether the functions are loaded for one job or one whole gang, though they may be busy."""
        short = needs.gang or 1
        for node in dict.fromkeys(region.node for region in self.offering[next(iter(needs.functions), "")]):
            if jobs := copies(needs, [region.offers for region in self.on[node] if not region.doubtful]):
                short -= min(jobs, self.room_if_empty(needs, node))
            if short <= 0:
                return True
        return False

    def lack(self, needs: Shape, node: str, jobs: int) -> Reason:
        """What keeps the node from taking so many more of the jobs."""
        node_info = self._fleet.node_infos[node]
        if self._below_cap(node) < jobs:
            cap = plural(self._caps[node], "job")
            return Reason(
                code="node-cap", message=f"{node} has an idle region for it, but its cap of {cap} leaves no room"
            )
        cpus = max(0, node_info.free_millicpus - self._promised_millicpus[node])
        if cpus < jobs * millis(needs.cpus):
            code, asked, free = "cpus-busy", plural(jobs * needs.cpus, "CPU"), plural(cpus / WHOLE, "CPU")
        elif needs.gpus and node_info.gpu_room(needs) < jobs:
            gpus = sum(node_info.free_gpus(needs.gpu_model).values()) / WHOLE
            code, asked, free = "gpus-busy", plural(jobs * needs.gpus, "GPU"), plural(gpus, "GPU")
        else:
            asked, free = (
                f"{format_size(jobs * needs.memory_bytes)} of memory",
                format_size(max(0, node_info.free_memory)),
            )
            code = "memory-busy"
        return Reason(code=code, message=f"needs {asked} on {node}, which has an idle region for it but {free} free")

    def caps_too_low(self, needs: Shape, nodes: Collection[str]) -> Reason | None:
        """The reason, if the caps of these nodes would keep the job from them even when they are empty."""
        caps = [
            self._caps.get(node, NO_CAP) for node in nodes if self._admits(self._fleet.node_infos[node].node, needs)
        ]
        if not caps or sum(caps) >= (needs.gang or 1):
            return None
        message = f"the nodes that could be programmed for it are capped at {plural(sum(caps), 'job')} in all"
        return Reason(code="node-cap", message=f"{message}; an operator can raise their caps")

    def is_running(self, shape: str) -> bool:
        return any(
            one.shape == shape
            for node_info in self._fleet.node_infos.values()
            for one in node_info.allocations.values()
        )

    def promise(self, needs: Shape, jobs: int, *, roomless: bool = False) -> tuple[int, list[PlannedRegion]]:
        """Sets free instances or regions aside. Returns for how many jobs, and where.

        `roomless` does so also on nodes whose CPUs are in use. A gang that still needs a load gets nothing, or it would
        hold regions that it cannot use, and that another gang needs.
        """
        whole = needs.wants_whole_region
        first = next(iter(needs.functions), "")
        if not (whole or self.free[first]):
            return 0, []
        having = self._whole(needs, self.regions) if whole else [s for s in self.offering[first] if s.free[first]]
        served, used = 0, list[PlannedRegion]()
        # Busy regions first, as the scheduler fills them.
        nodes = dict.fromkeys(region.node for region in sorted(having, key=lambda region: -region.current.jobs))
        room = self.room_if_empty if roomless else self.room
        if needs.gang and not (roomless and self.is_offered(needs)):
            jobs = min(jobs, sum(min(room(needs, node), self._free_for(needs, node)) for node in nodes))
            jobs -= jobs % needs.gang
        for node in nodes:
            here = (self._promise_regions if whole else self._promise_instances)(
                needs, node, min(room(needs, node), jobs - served), used
            )
            self._promised_millicpus[node] += 0 if roomless else here * millis(needs.cpus)
            self._promised_jobs[node] += 0 if roomless else here
            if (served := served + here) == jobs:
                break
        for region in used:
            region.promised = True
        return served, used

    def _free_for(self, needs: Shape, node: str) -> int:
        regions = self.on[node]
        return (
            len(self._whole(needs, regions)) if needs.wants_whole_region else copies(needs, [s.free for s in regions])
        )

    @staticmethod
    def _whole(needs: Shape, regions: Iterable[PlannedRegion]) -> list[PlannedRegion]:
        """A region that is being cleared counts, and so does one that is about to be unlocked."""
        return [
            region
            for region in regions
            if suits(region, needs) and not (region.current.jobs or region.promised or region.draining)
            if not (region.load and region.load.image)
        ]

    def _promise_regions(self, needs: Shape, node: str, jobs: int, used: list[PlannedRegion]) -> int:
        used += (regions := self._whole(needs, self.on[node])[:jobs])
        return len(regions)

    def _promise_instances(self, needs: Shape, node: str, jobs: int, used: list[PlannedRegion]) -> int:
        regions = sorted(self.on[node], key=lambda region: -region.current.jobs)
        jobs = min(jobs, self._free_for(needs, node))
        for name, count in needs.functions.items():
            wanted = jobs * count
            self.free[name] -= wanted
            for region in regions:
                if given := min(wanted, region.free.get(name, 0)):
                    region.free[name] -= given
                    wanted -= given
                    used.append(region)
        return jobs


def admits(node: Node, require: Iterable[str] = (), tolerate: Iterable[str] = ()) -> bool:
    """A load is no use on a node that the scheduler will keep its jobs from."""
    barring = (taint for taint in node.taints if taint.effect != "prefer-no-schedule")
    tolerated = all(tolerated_for(taint, tolerate) == float("inf") for taint in barring)
    return tolerated and all(Selector.parse(text).selects(node.name, node.labels) for text in require)


def suits(region: PlannedRegion, needs: Shape) -> bool:
    """Whether a job that wants a whole region could have this one."""
    device = region.current.device
    return needs.can_use_region_of(device) and not (device.fixed or region.pinned)


def copies(needs: Shape, given: Collection[Mapping[str, int]]) -> int:
    """For how many jobs the instances of one node are enough."""
    return min(sum(has.get(name, 0) for has in given) // count for name, count in needs.functions.items())


def serves(images: Iterable[Image | None], needs: Shape) -> bool:
    offers = [image.functions for image in images if image]
    return any(name in functions for name in needs.functions for functions in offers)
