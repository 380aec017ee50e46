"""Chooses images and regions together: for the jobs that wait, for those that would starve, and for recent demand."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby

from refab_accelerator.domain.fleet import Fleet
from refab_accelerator.domain.forecast import Forecast
from refab_accelerator.domain.quarantine import Quarantine
from refab_accelerator.domain.records import Demand, Load
from refab_accelerator.domain.settings import AcceleratorSettings
from refab_accelerator.domain.supply import PlannedRegion, Supply, admits, copies, serves, suits
from refab_common.contracts.jobs import Shape
from refab_common.contracts.resources import Image

PAYBACK = 5
"""A region serves for this many load times before it is drained again, which bounds the share lost to loading."""

OFFERED_PATIENCE = 6
"""How many times longer a job waits for a drain if its function is loaded, and only busy."""

MOST_DRAINS = 3
"""For one shape. A drain may wait for a very long job, so each doubling of the wait adds one."""

AHEAD_MARGIN = 4
"""A load that no job waits for must gain this many times what it loses."""

AHEAD_HISTORY = 50
"""How many allocations it takes before recent demand is a guide."""

RELOAD_WEIGHT = 10
"""Losing this much cover is taken to cost one more load."""

Choice = list[tuple[PlannedRegion, Image | None]]
Counted = dict[PlannedRegion, Mapping[str, int]]
Room = Callable[[Shape, str], int]


@dataclass
class Plan:
    loads: list[Load] = field(default_factory=list)
    cancelled: list[Load] = field(default_factory=list)
    awaited: dict[str, Load] = field(default_factory=dict)
    """By shape: the load that its next job waits for."""
    review_at: float = float("inf")


@dataclass(slots=True, eq=False)
class WaitingJobs:
    demand: Demand
    needs: Shape
    left: int
    """Jobs to which nothing is promised."""
    served: bool = False
    parked: list[PlannedRegion] = field(default_factory=list)
    """Kept for its next job, which waits for more than a load."""


@dataclass
class Planner:
    now: float
    settings: AcceleratorSettings
    fleet: Fleet
    supply: Supply
    images: list[Image]
    quarantine: Quarantine
    forecast: Forecast
    result: Plan = field(default_factory=Plan)

    def plan(self, demands: Iterable[Demand]) -> Plan:
        ordered = sorted(demands, key=lambda demand: (-demand.needs.priority, demand.oldest, demand.shape))
        wants = [WaitingJobs(demand, demand.needs, demand.waiting) for demand in ordered]
        # What is loaded is promised first, so that no load replaces an image that waiting jobs are about to use.
        self._promise(wants)
        singles = [want for want in wants if want.needs.functions and not want.needs.gang]
        for priority, equals in groupby(wants, lambda want: want.needs.priority):
            tier = list(equals)
            for want in filter(self._is_overtaken, tier):
                self._park(want)
            while self._load_spare([want for want in singles if want.left], priority):
                pass
            for want in tier:
                several = sum(want.needs.functions.values()) > (0 if want.needs.gang else 1)
                while want.left and several and self._load_several(want):
                    pass
        self._rescue([want for want in wants if not want.served])
        self._keep_drains_for([want for want in wants if want.served])
        for failure in self.quarantine.failures.values() if wants else ():
            self._is_past(failure.retry_at)
        return self.result

    def plan_for_forecast(self) -> None:
        """Adds loads for recent demand, on the regions that are still idle and promised to nobody."""
        if self.settings.load_ahead and sum(self.forecast.weights.values()) >= AHEAD_HISTORY:
            while self._load_ahead():
                pass

    def _is_past(self, moment: float) -> bool:
        """If it is not, the plan is made again then."""
        if moment > self.now:
            self.result.review_at = min(self.result.review_at, moment)
        return moment <= self.now

    def _promise(self, wants: list[WaitingJobs]) -> None:
        for want in wants:
            jobs, regions = self.supply.promise(want.needs, want.left) if want.left else (0, [])
            want.left -= jobs
            want.served |= any(not region.doubtful for region in regions)
            if load := next((region.load for region in regions if region.load), None):
                self.result.awaited.setdefault(want.demand.shape, load)

    def _is_overtaken(self, want: WaitingJobs) -> bool:
        """The scheduler reserves CPUs only for a job whose functions are loaded, so such a job must not lose them."""
        if want.served or self.now - want.demand.oldest < self.settings.drain_after:
            return False
        has_free = all(self.supply.free[name] for name in want.needs.functions)
        return has_free and not self.supply.is_running(want.demand.shape)

    def _park(self, want: WaitingJobs) -> list[PlannedRegion]:
        want.parked = want.parked or self.supply.promise(want.needs, want.needs.gang or 1, roomless=True)[1]
        return want.parked

    def begin(self, choice: Choice, demand: Demand | None) -> list[Load]:
        group, draining = f"{choice[0][0].current.name} {self.now}", any(region.current.jobs for region, _ in choice)
        shape, job = (demand.shape, demand.job) if demand else (None, "")
        loads = [
            Load(region.current.id, region.current.node_info.node.worker, image, shape, job, group)
            for region, image in choice
        ]
        for (region, _), load in zip(choice, loads, strict=True):
            self.supply.expect(region, load, draining)
        self.result.loads += loads
        return loads

    # What a load costs

    def _seconds(self, region: PlannedRegion) -> float:
        return self.fleet.load_seconds(region.current) or 0.0

    def _loss(self, region: PlannedRegion) -> float:
        return -self.forecast.worth({name: -count for name, count in region.free.items()}, self.supply.free)

    def _cost(self, region: PlannedRegion) -> tuple[float, bool]:
        """Below a second, differences between load times are mostly noise."""
        return max(self._seconds(region), 1) * (1 + self._loss(region) / RELOAD_WEIGHT), bool(
            region.current.reported.image
        )

    def _failed_rounds(self, region: PlannedRegion, image: Image | None) -> int:
        failure = image and self.quarantine.failure(region.current, image)
        return failure.rounds if failure else 0

    def _fits(self, region: PlannedRegion, image: Image) -> bool:
        failure = self.quarantine.failure(region.current, image)
        return region.current.device.accepts(image) and not (failure and failure.retry_at > self.now)

    def _gain(self, region: PlannedRegion, extra: Mapping[str, int], unseen: float) -> float:
        free = {name: self.supply.free[name] - region.free.get(name, 0) for name in extra}
        return self.forecast.worth(extra, free, unseen)

    # Idle regions, for jobs that wait

    def _load_spare(self, wants: list[WaitingJobs], priority: int) -> bool:
        """Makes the one load that does most for the waiting jobs, if it serves that priority. Returns whether so."""
        spare = sorted((region for region in self.supply.regions if region.is_spare), key=self._cost) if wants else []
        options = []
        for image in self.images if spare else ():
            able = [w for w in wants if all(image.functions.get(f, 0) >= n for f, n in w.needs.functions.items())]
            fitting = [region for region in spare if self._fits(region, image)] if able else []
            fitting.sort(key=lambda region: self._failed_rounds(region, image))
            if region := next((s for s in fitting if any(self.supply.room(w.needs, s.node) for w in able)), None):
                options.append((self._merit(region, image, able), region, image, able))
        if not options:
            return False
        merit, region, image, able = max(options, key=lambda option: option[0])
        if merit[0] < priority:
            return False
        self.begin([(region, image)], next(want for want in able if self.supply.room(want.needs, region.node)).demand)
        self._promise(able)
        return True

    def _merit(self, region: PlannedRegion, image: Image, wants: list[WaitingJobs]) -> tuple[float, ...]:
        left, need, priorities = dict(image.functions), 0.0, []
        for want in wants:
            asked = want.needs.functions.items()
            if jobs := min(want.left, self.supply.room(want.needs, region.node), *(left[f] // n for f, n in asked)):
                priorities.append(want.needs.priority)
                need += jobs * (max(self._seconds(region), 1) + self.now - want.demand.oldest)
                left |= {name: left[name] - jobs * count for name, count in asked}
        gain = self._gain(region, left, unseen=0) - self._loss(region)
        return priorities[0], -self._failed_rounds(region, image), need, gain, sum(left.values())

    def _load_several(self, want: WaitingJobs) -> bool:
        """For a gang, or a job whose functions no one image has."""
        if choice := self.choose_spare(want.needs, self.supply.room):
            self.begin(choice, want.demand)
            self._promise([want])
        return bool(choice)

    def choose_spare(self, needs: Shape, room: Room) -> Choice | None:
        spare = [region for region in self.supply.regions if region.is_spare]
        return (
            self.spread(needs, {region: region.free for region in self.supply.regions}, spare, room) if spare else None
        )

    # Several regions at once

    def spread(self, needs: Shape, counted: Counted, regions: list[PlannedRegion], room: Room) -> Choice | None:
        """Loads on some of the regions that serve one job or gang, with what is `counted`. None if none do."""
        chosen: dict[PlannedRegion, Image | None] = {}
        steps: list[tuple[tuple[float, ...], int, str, int, Choice]] = []
        takeable = set(regions)
        nodes = {region.node for region in (*regions, *counted)}
        rooms = {node: room(needs, node) for node in self.supply.on if node in nodes}

        def offer(at: int, node: str, members: int) -> None:
            """What it takes for the node to hold that many."""
            here = self.supply.on[node]
            if members > rooms[node]:
                return
            if needs.wants_whole_region:
                left = [
                    region for region in here if region in takeable and region not in chosen and suits(region, needs)
                ]
                step: Choice = [(min(left, key=lambda region: self._burden([(region, None)])), None)] if left else []
                enough = False
            else:
                given = {s: image.functions if (image := chosen.get(s)) else counted.get(s, {}) for s in here}
                enough = copies(needs, given.values()) >= members
                step = [] if enough else self._combine(needs, given, [s for s in here if s in takeable], members)
            if step or enough:
                heapq.heappush(steps, (self._burden(step) if step else (), at, node, members, step))

        for at, node in enumerate(rooms if sum(rooms.values()) >= (needs.gang or 1) else ()):
            offer(at, node, 1)
        for left in reversed(range(needs.gang or 1)):
            if not steps:
                return None
            _, at, node, members, step = heapq.heappop(steps)
            chosen.update(step)
            if left:
                offer(at, node, members + 1)
        return list(chosen.items())

    def _combine(self, needs: Shape, counted: Counted, regions: list[PlannedRegion], jobs: int = 1) -> Choice:
        """Loads on one node that give so many jobs their functions, with those `counted`. Empty if there are none."""

        def missing(given: Counted) -> int:
            asked = needs.functions.items()
            return sum(max(0, jobs * n - sum(has.get(f, 0) for has in given.values())) for f, n in asked)

        def size(image: Image) -> int:
            return sum(n for f, n in image.functions.items() if f in needs.functions or not needs.gang)

        images = [image for image in self.images if serves([image], needs)]
        choice: Choice = []
        while short := missing(counted):
            options = [
                ((still, self._burden([(region, image)]), -size(image)), region, image)
                for region in regions
                for image in self._images_for(region, images)
                if (still := missing(counted | {region: image.functions})) < short
            ]
            if not options:
                return []
            _, region, image = min(options, key=lambda option: option[0])
            counted, regions = counted | {region: image.functions}, [other for other in regions if other is not region]
            choice.append((region, image))
        return choice

    def _images_for(self, region: PlannedRegion, images: list[Image]) -> list[Image]:
        """The one that it holds counts too, since clearing a region gives a job all of its instances."""
        held = [region.current.reported.image] if region.current.reported.image and region.offers else []
        return held if region.pinned else held + [image for image in images if self._fits(region, image)]

    def _burden(self, choice: Choice) -> tuple[float, ...]:
        """Regions that work come first, then those that will be idle soonest, then those that will be missed least."""
        return (
            sum(self._failed_rounds(region, image) for region, image in choice),
            max(self.fleet.busy_for(region.current) for region, _ in choice),
            sum(region.current.jobs for region, _ in choice),
            sum(
                self._cost(region)[0]
                for region, image in choice
                if not region.offers or image != region.current.reported.image
            ),
        )

    # Busy regions, for jobs that would starve

    def _rescue(self, wants: list[WaitingJobs]) -> None:
        drains: defaultdict[str, list[PlannedRegion]] = defaultdict(list)
        for region in self.supply.regions:
            if region.load and region.draining and not region.load.ordered:
                drains[region.load.group].append(region)
        # An image that only waits for CPUs is kept, or two such jobs would take a region from each other for ever.
        parked = {want for want in wants if any(not s.doubtful for s in self._park(want))}
        slowest = max(map(self._seconds, self.supply.regions), default=0.0) if wants else 0.0
        needed: Counter[str] = Counter()
        for want in wants:
            offered = want in parked or self.supply.is_offered(want.needs)
            patience = (self.settings.drain_after + PAYBACK * slowest) * (OFFERED_PATIENCE if offered else 1)
            mine = (group for group, regions in list(drains.items()) if self._would_serve(regions, want.needs))
            for count in range(MOST_DRAINS):
                if not self._is_past(want.demand.since + patience * 2**count):
                    break
                if not (group := next(mine, None)):
                    if not (choice := self._choose_drain(want.needs, roomless=not offered and not count)):
                        break
                    group = self.begin(choice, want.demand)[0].group
                    if not choice[0][0].draining:
                        self.supply.promise(want.needs, want.needs.gang or 1, roomless=True)
                        self.result.awaited.setdefault(want.demand.shape, self.result.loads[-1])
                        break
                    drains[group] = [region for region, _ in choice]
                needed[group] += 1
                if load := max(drains[group], key=lambda region: region.current.jobs).load:
                    self.result.awaited.setdefault(want.demand.shape, load)
        unneeded = (region for group, regions in drains.items() if not needed[group] for region in regions)
        self.result.cancelled = [region.load for region in unneeded if region.load]

    def _keep_drains_for(self, wants: list[WaitingJobs]) -> None:
        """A drain goes on until its job has really started, even if the job is now promised other instances.

        The drain may be the very reason for that promise, because it took a region from a job that was ahead.
        Cancelling it would undo the promise, and the planner would begin and cancel it for ever.
        """
        overdue = {want.demand.shape for want in wants if self.now - want.demand.since >= self.settings.drain_after}
        self.result.cancelled = [load for load in self.result.cancelled if load.shape not in overdue]

    def _would_serve(self, regions: list[PlannedRegion], needs: Shape) -> bool:
        images = {region: region.load.image for region in regions if region.load}
        if needs.wants_whole_region:
            cleared = [region for region, image in images.items() if image is None]
            return self.spread(needs, {}, cleared, self.supply.room_if_empty) is not None
        if not serves(images.values(), needs):
            return False
        given = self._fixed(self.supply.regions if needs.gang else self.supply.on[regions[0].node])
        given |= {region: image.functions for region, image in images.items() if image}
        return self.spread(needs, given, [], self.supply.room_if_empty) is not None

    @staticmethod
    def _fixed(regions: list[PlannedRegion]) -> Counted:
        """Free instances elsewhere would be taken while a drain lasts, so only fixed devices are counted on."""
        return {region: region.offers for region in regions if region.current.device.fixed}

    def _choose_drain(self, needs: Shape, roomless: bool) -> Choice | None:
        """With `roomless`, nodes whose CPUs are in use will do if there are no others."""
        if needs.gang:
            # It needs all of its regions at one moment, which may never come if each must first pay back its load.
            takeable = [s for s in self.supply.regions if s.lockable and (s.current.jobs or not s.promised)]
            rooms = (self.supply.room, self.supply.room_if_empty)[: 1 + roomless]
            spreads = (self.spread(needs, self._fixed(self.supply.regions), takeable, room) for room in rooms)
            return next(filter(None, spreads), None)
        choices: list[tuple[bool, Choice]] = []
        for node, regions in self.supply.on.items():
            has_room = self.supply.room(needs, node) > 0
            if not (has_room or (roomless and self.supply.could_host(needs, node))):
                continue
            takeable = [region for region in regions if region.lockable and self._may_drain(region)]
            if needs.wants_whole_region:
                choices += [(has_room, [(region, None)]) for region in takeable if suits(region, needs)]
            elif sum(needs.functions.values()) == 1:
                others = [region for region in takeable if needs.functions.keys().isdisjoint(region.offers)]
                choices.append((has_room, self._combine(needs, {}, others)))
            else:
                choices.append((has_room, self._combine(needs, self._fixed(regions), takeable)))
        ranked = sorted((not has_room, self._burden(c), at) for at, (has_room, c) in enumerate(choices) if c)
        return choices[ranked[0][2]][1] if ranked else None

    def _may_drain(self, region: PlannedRegion) -> bool:
        if region.promised and not region.current.jobs:
            return False
        timing = self.fleet.timings.get(region.current.name)
        return not timing or self._is_past(timing.at + PAYBACK * timing.seconds)

    # Idle regions, for jobs that may come

    def _load_ahead(self) -> bool:
        """A region that somebody has had whole is left as it is, for their next job."""
        spare = [region for region in self.supply.regions if region.is_spare and self._is_settled(region)]
        cheapest: dict[str, PlannedRegion] = {}
        for region in sorted(spare, key=self._cost):
            cheapest.setdefault(region.current.device.type, region)
        best: tuple[float, Choice] = (0, [])
        for region in cheapest.values():
            bar = AHEAD_MARGIN * (self._loss(region) + 1)
            for image in self.images:
                if region.current.device.accepts(image) and not self._failed_rounds(region, image):
                    surplus = self._gain(region, image.functions, unseen=0) - bar
                    best = (surplus, [(region, image)]) if surplus > best[0] else best
        if best[1]:
            self.begin(best[1], None)
        return bool(best[1])

    def _is_settled(self, region: PlannedRegion) -> bool:
        reported, timing = region.current.reported, self.fleet.timings.get(region.current.name)
        if reported.used_by or (reported.image and reported.image.owner) or not admits(region.current.node_info.node):
            return False
        return not timing or self.now >= timing.at + self.settings.drain_after + PAYBACK * timing.seconds
