"""Decides which regions are loaded or drained, for the jobs that wait and for recent demand.

A *demand* is the waiting jobs of one shape, and `needs` is that shape. To *promise* instances is to set them aside for
such jobs in this plan. A *spare* region has no job, is not pinned to its image, and is not promised. A node's *room* is
how many more of the jobs its CPUs, memory and GPUs allow. The *forecast value* of free instances says how useful they
are likely to be, judging by recent demand.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from refab_accelerator.domain.choices import Choice, Instances, LoadChooser, whole_region_choices
from refab_accelerator.domain.records import Demand, Load
from refab_accelerator.domain.settings import AcceleratorSettings
from refab_accelerator.domain.supply import (
    PlannedRegion,
    admits,
    images_offering,
    jobs_served,
)
from refab_common.contracts.jobs import Shape
from refab_common.contracts.resources import Image

SERVICE_LOAD_TIMES = 5
"""A region serves for this many load times before it is drained again, which bounds the share lost to loading."""

LOADED_DELAY_FACTOR = 6
"""How many times longer a job waits for a drain if its function is loaded, and only busy."""

MAX_DRAINS_PER_SHAPE = 3
"""A drain may have to wait for a very long job, so each doubling of the wait adds another, up to this many."""

LOAD_AHEAD_MARGIN = 4
"""A load that no job waits for must gain this many times the forecast value that it loses."""

LOAD_AHEAD_MIN_HISTORY = 50
"""How many allocations the forecast must have seen before regions are loaded for it."""

Drains = defaultdict[str, list[PlannedRegion]]
"""The regions that are being drained, by the group of their loads."""


@dataclass
class Plan:
    """The planner's result: the loads to begin and to cancel, and when to plan again."""

    loads: list[Load] = field(default_factory=list)
    cancelled: list[Load] = field(default_factory=list)
    awaited: dict[str, Load] = field(default_factory=dict)
    """By shape: the load that its next job waits for."""
    review_at: float = float("inf")


@dataclass(slots=True, eq=False)
class WaitingJobs:
    """The waiting jobs of one shape, with what this plan has done for them so far."""

    demand: Demand
    needs: Shape
    unserved: int
    """How many of them have been promised nothing."""
    any_served: bool = False
    """Whether some of them have been promised a region on which its image has not failed before."""
    kept: list[PlannedRegion] = field(default_factory=list)
    """The regions kept for the next job while it waits for CPUs, memory or GPUs."""


class LoadRank(NamedTuple):
    """How good a load on a spare region is. The fields are compared in order, and higher is better."""

    priority: int
    reliability: int
    """The number of times that the image has failed on the region, negated."""
    weighted_jobs: float
    forecast_gain: float
    extra_instances: int


class Planner:
    """The maker of one plan. The core creates a new one each time that demand or a region has changed.

    It promises loaded instances to waiting jobs, loads spare regions for the rest, and drains busy regions for jobs
    that have waited too long. It changes only its own `Supply` and `Plan`, and the `Loader` carries the plan out.
    docs/internals/planning.md explains the rules.
    """

    def __init__(self, settings: AcceleratorSettings, chooser: LoadChooser) -> None:
        self.settings = settings
        self.chooser = chooser
        self.supply = chooser.supply
        self.now = chooser.now
        self.result = Plan()

    def plan(self, demands: Iterable[Demand]) -> Plan:
        ordered = sorted(demands, key=lambda demand: (-demand.needs.priority, demand.oldest, demand.shape))
        queues = [WaitingJobs(demand, demand.needs, demand.waiting) for demand in ordered]
        # What is loaded is promised first, so that no load replaces an image that waiting jobs are about to use.
        self._promise(queues)
        single_jobs = [queue for queue in queues if queue.needs.functions and not queue.needs.gang]
        for priority, group in groupby(queues, lambda queue: queue.needs.priority):
            same_priority = list(group)
            for queue in filter(self._waits_only_for_room, same_priority):
                self._keep_regions(queue)
            while self._load_best_image([queue for queue in single_jobs if queue.unserved], priority):
                pass
            for queue in same_priority:
                instances = sum(queue.needs.functions.values())
                may_need_several = instances > 1 or (instances and queue.needs.gang)
                while may_need_several and queue.unserved and self._load_several(queue):
                    pass
        self._plan_drains([queue for queue in queues if not queue.any_served])
        self._keep_drains_for([queue for queue in queues if queue.any_served])
        if queues:
            for failure in self.supply.quarantine.failures.values():
                self._is_due(failure.retry_at)
        return self.result

    def plan_for_forecast(self) -> None:
        """Adds loads for recent demand, on the regions that are still idle and promised to nobody."""
        if sum(self.chooser.forecast.weights.values()) >= LOAD_AHEAD_MIN_HISTORY:
            while self._load_ahead():
                pass

    def begin(self, choice: Choice, demand: Demand | None) -> Load:
        """Adds the loads to the plan as one group, whose regions will be unlocked together. Returns the last."""
        group = f"{choice[0][0].current.name} {self.now}"
        draining = any(region.current.jobs for region, _ in choice)
        shape, job = (demand.shape, demand.job) if demand else (None, "")
        for region, image in choice:
            load = Load(region.current.id, region.current.node_info.node.worker, image, shape, job, group)
            self.supply.expect(region, load, draining)
            self.result.loads.append(load)
        return load

    def _is_due(self, moment: float) -> bool:
        """Returns whether the moment has come. If it has not, the plan will be made again then."""
        if moment > self.now:
            self.result.review_at = min(self.result.review_at, moment)
        return moment <= self.now

    # Instances that are loaded or being loaded

    def _promise(self, queues: list[WaitingJobs]) -> None:
        for queue in queues:
            if not queue.unserved:
                continue
            jobs, regions = self.supply.promise(queue.needs, queue.unserved)
            queue.unserved -= jobs
            queue.any_served |= any(not region.failed_before for region in regions)
            if load := next((region.load for region in regions if region.load), None):
                self.result.awaited.setdefault(queue.demand.shape, load)

    def _waits_only_for_room(self, queue: WaitingJobs) -> bool:
        """The scheduler reserves CPUs only for a job whose functions are loaded, so such a job must not lose them."""
        if queue.any_served or self.now - queue.demand.oldest < self.settings.drain_after:
            return False
        has_free_instances = all(self.supply.free[name] for name in queue.needs.functions)
        return has_free_instances and not self.supply.is_running(queue.demand.shape)

    def _keep_regions(self, queue: WaitingJobs) -> list[PlannedRegion]:
        """Promises free instances to the next job even if their node has no room for it yet."""
        if not queue.kept:
            _, queue.kept = self.supply.promise(queue.needs, queue.needs.gang or 1, on_full_nodes=True)
        return queue.kept

    # Loads on spare regions

    def _load_best_image(self, queues: list[WaitingJobs], priority: int) -> bool:
        """Begins the one load that does most for the waiting jobs, if it serves that priority. Returns whether so."""
        if not queues:
            return False
        spare = sorted(self.supply.spare_regions(), key=self.chooser.replacement_cost)
        options = []
        for image in self.chooser.images if spare else ():
            served = [queue for queue in queues if jobs_served(queue.needs, [image.functions])]
            if served and (region := self._region_for(image, served, spare)):
                options.append((self._rank(region, image, served), region, image, served))
        if not options:
            return False
        rank, region, image, served = max(options, key=lambda option: option[0])
        if rank.priority < priority:
            return False
        first = next(queue for queue in served if self._room_on(region, queue))
        self.begin([(region, image)], first.demand)
        self._promise(served)
        return True

    def _region_for(self, image: Image, queues: list[WaitingJobs], spare: list[PlannedRegion]) -> PlannedRegion | None:
        """The first region that takes the image and whose node has room. Those where it has failed come last."""
        loadable = [region for region in spare if self.chooser.can_load(region, image)]
        for region in sorted(loadable, key=lambda region: self.chooser.failed_rounds(region, image)):
            if any(self._room_on(region, queue) for queue in queues):
                return region
        return None

    def _room_on(self, region: PlannedRegion, queue: WaitingJobs) -> int:
        """How many of the jobs the region's node has room for, or 0 if an advance reservation keeps them off it."""
        return self.supply.room(queue.needs, region.node) if self.supply.booked.allows(queue.needs, region) else 0

    def _rank(self, region: PlannedRegion, image: Image, queues: list[WaitingJobs]) -> LoadRank:
        """Hands the image's instances out to the queues in order, and adds up the weights of the jobs served.

        A job weighs its wait plus the load time. It weighs less for each loaded instance that it could use, because
        the more there are, the sooner one of them will come free without a load.
        """
        chooser = self.chooser
        extra = dict(image.functions)
        weighted_jobs = 0.0
        priorities = []
        for queue in queues:
            needs = queue.needs
            if jobs := min(queue.unserved, self._room_on(region, queue), jobs_served(needs, [extra])):
                priorities.append(needs.priority)
                wait = max(chooser.load_seconds(region), 1) + self.now - queue.demand.oldest
                weighted_jobs += jobs * wait / (1 + self.supply.loaded_for(needs))
                for name, count in needs.functions.items():
                    extra[name] -= jobs * count
        gain = chooser.value_gained(region, extra) - chooser.value_lost(region)
        return LoadRank(priorities[0], -chooser.failed_rounds(region, image), weighted_jobs, gain, sum(extra.values()))

    def _load_several(self, queue: WaitingJobs) -> bool:
        """Begins the loads for a gang, or for a job whose functions no one image has. Returns whether it could."""
        if choice := self.chooser.choose_spare(queue.needs, self.supply.room):
            self.begin(choice, queue.demand)
            self._promise([queue])
        return bool(choice)

    # Drains of busy regions

    def _plan_drains(self, queues: list[WaitingJobs]) -> None:
        """Begins the drains that are due for these queues, and cancels those that none of them needs."""
        drains: Drains = defaultdict(list)
        for region in self.supply.regions:
            if region.load and region.draining and not region.load.ordered:
                drains[region.load.group].append(region)
        needed: set[str] = set()
        if queues:
            # Without this, two jobs that wait for CPUs would take a region from each other for ever.
            keeping = {queue for queue in queues if any(not r.failed_before for r in self._keep_regions(queue))}
            slowest_load = max(map(self.chooser.load_seconds, self.supply.regions), default=0.0)
            delay = self.settings.drain_after + SERVICE_LOAD_TIMES * slowest_load
            for queue in queues:
                is_loaded = queue in keeping or self.supply.is_loaded(queue.needs)
                needed.update(self._drain_for(queue, drains, delay, is_loaded))
        unneeded = (region for group, regions in drains.items() if group not in needed for region in regions)
        self.result.cancelled = [region.load for region in unneeded if region.load]

    def _drain_for(self, queue: WaitingJobs, drains: Drains, delay: float, is_loaded: bool) -> list[str]:
        """Returns the groups of the drains that the queue needs by now. It adds those that it begins to `drains`."""
        needs, demand = queue.needs, queue.demand
        if is_loaded:
            delay *= LOADED_DELAY_FACTOR
        under_way = (group for group, regions in list(drains.items()) if self._would_serve(regions, needs))
        groups = []
        for number in range(MAX_DRAINS_PER_SHAPE):
            if not self._is_due(demand.since + delay * 2**number):
                break
            if not (group := next(under_way, None)):
                if not (choice := self._choose_drain(needs, on_full_nodes=number == 0 and not is_loaded)):
                    break
                last = self.begin(choice, demand)
                if not any(region.draining for region, _ in choice):  # They were idle, so this is a plain load.
                    self.supply.promise(needs, needs.gang or 1, on_full_nodes=True)
                    self.result.awaited.setdefault(demand.shape, last)
                    break
                group = last.group
                drains[group] = [region for region, _ in choice]
            groups.append(group)
            if load := max(drains[group], key=lambda region: region.current.jobs).load:
                self.result.awaited.setdefault(demand.shape, load)
        return groups

    def _keep_drains_for(self, queues: list[WaitingJobs]) -> None:
        """A drain goes on until its job has really started, even if the job is now promised other instances.

        The drain may be the very reason for that promise, because it took a region from a job that was ahead.
        Cancelling it would undo the promise, and the planner would begin and cancel it for ever.
        """
        demands = (queue.demand for queue in queues)
        overdue = {demand.shape for demand in demands if self.now - demand.since >= self.settings.drain_after}
        self.result.cancelled = [load for load in self.result.cancelled if load.shape not in overdue]

    def _would_serve(self, drained: list[PlannedRegion], needs: Shape) -> bool:
        """Whether one job or gang could start once these regions have been drained and loaded."""
        images = {region: region.load.image for region in self.supply.booked.usable(needs, drained) if region.load}
        if needs.wants_whole_region:
            cleared = [region for region, image in images.items() if image is None]
            return self.chooser.choose(needs, {}, cleared, self.supply.room_if_empty) is not None
        if not images_offering(images.values(), needs):
            return False
        instances = _fixed_instances(self.supply.regions if needs.gang else self.supply.by_node[drained[0].node])
        instances |= {region: image.functions for region, image in images.items() if image}
        return self.chooser.choose(needs, instances, [], self.supply.room_if_empty) is not None

    def _choose_drain(self, needs: Shape, on_full_nodes: bool) -> Choice | None:
        """With `on_full_nodes`, a node that has no room for the job now will do if there is no other."""
        if needs.gang:
            return self._choose_gang_drain(needs, on_full_nodes)
        with_room: list[Choice] = []
        without_room: list[Choice] = []
        for node in self.supply.by_node:
            regions = self.supply.on_node(node, needs)
            if self.supply.room(needs, node):
                with_room += filter(None, self._drains_on_node(needs, regions))
            elif on_full_nodes and self.supply.could_host(needs, node):
                without_room += filter(None, self._drains_on_node(needs, regions))
        return min(with_room or without_room, key=self.chooser.cost, default=None)

    def _choose_gang_drain(self, needs: Shape, on_full_nodes: bool) -> Choice | None:
        """A gang needs all of its regions at one moment, so it does not wait until each has served long enough."""
        candidates = [region for region in self.supply.regions if region.is_drainable]
        fixed = _fixed_instances(self.supply.regions)
        choice = self.chooser.choose(needs, fixed, candidates, self.supply.room)
        if not choice and on_full_nodes:
            return self.chooser.choose(needs, fixed, candidates, self.supply.room_if_empty)
        return choice

    def _drains_on_node(self, needs: Shape, regions: list[PlannedRegion]) -> Sequence[Choice | None]:
        candidates = [region for region in regions if region.is_drainable and self._has_served_long_enough(region)]
        if needs.wants_whole_region:
            return whole_region_choices(needs, candidates)
        if sum(needs.functions.values()) == 1:
            others = [region for region in candidates if needs.functions.keys().isdisjoint(region.offers)]
            return [self.chooser.choose_on_node(needs, {}, others)]
        return [self.chooser.choose_on_node(needs, _fixed_instances(regions), candidates)]

    def _has_served_long_enough(self, region: PlannedRegion) -> bool:
        timing = self.supply.fleet.timings.get(region.current.name)
        return not timing or self._is_due(timing.at + SERVICE_LOAD_TIMES * timing.seconds)

    # Loads for jobs that may come

    def _load_ahead(self) -> bool:
        """Begins the load that adds most forecast value, if any adds enough. Returns whether so."""
        chooser = self.chooser
        cheapest_of_type: dict[str, PlannedRegion] = {}
        for region in sorted(filter(self._may_load_ahead, self.supply.spare_regions()), key=chooser.replacement_cost):
            cheapest_of_type.setdefault(region.current.device.type, region)
        best: Choice = []
        best_surplus = 0.0
        for region in cheapest_of_type.values():
            threshold = LOAD_AHEAD_MARGIN * (chooser.value_lost(region) + 1)
            for image in self.chooser.images:
                if region.current.device.accepts(image) and not chooser.failed_rounds(region, image):
                    surplus = chooser.value_gained(region, image.functions) - threshold
                    if surplus > best_surplus:
                        best, best_surplus = [(region, image)], surplus
        if best:
            self.begin(best, None)
        return bool(best)

    def _may_load_ahead(self, region: PlannedRegion) -> bool:
        """A region that a user has had whole is left as it is for their next job, and so is one loaded lately."""
        reported = region.current.reported
        if reported.used_by or (reported.image and reported.image.owner) or not admits(region.current.node_info.node):
            return False
        if self.supply.booked.is_due(region):
            return False
        timing = self.supply.fleet.timings.get(region.current.name)
        return not timing or self.now >= timing.at + self.settings.drain_after + SERVICE_LOAD_TIMES * timing.seconds


def _fixed_instances(regions: list[PlannedRegion]) -> Instances:
    """Other jobs would take the free instances elsewhere while a drain lasts, so a drain counts only on these."""
    return {region: region.offers for region in regions if region.current.device.fixed}
