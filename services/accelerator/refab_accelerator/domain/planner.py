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
from refab_accelerator.domain.supply import Spot, Supply, admits, copies, serves, suits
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

Choice = list[tuple[Spot, Image | None]]
Counted = dict[Spot, Mapping[str, int]]
Room = Callable[[Shape, str], int]


@dataclass
class Plan:
    loads: list[Load] = field(default_factory=list)
    cancelled: list[Load] = field(default_factory=list)
    awaited: dict[str, Load] = field(default_factory=dict)
    """By shape: the load that its next job waits for."""
    review_at: float = float("inf")


@dataclass(slots=True, eq=False)
class Want:
    demand: Demand
    needs: Shape
    left: int
    """Jobs to which nothing is promised."""
    served: bool = False
    parked: list[Spot] = field(default_factory=list)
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
        wants = [Want(demand, demand.needs, demand.waiting) for demand in ordered]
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
        for setback in self.quarantine.setbacks.values() if wants else ():
            self._is_past(setback.retry_at)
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

    def _promise(self, wants: list[Want]) -> None:
        for want in wants:
            jobs, spots = self.supply.promise(want.needs, want.left) if want.left else (0, [])
            want.left -= jobs
            want.served |= any(not spot.doubtful for spot in spots)
            if load := next((spot.load for spot in spots if spot.load), None):
                self.result.awaited.setdefault(want.demand.shape, load)

    def _is_overtaken(self, want: Want) -> bool:
        """The scheduler reserves CPUs only for a job whose functions are loaded, so such a job must not lose them."""
        if want.served or self.now - want.demand.oldest < self.settings.drain_after:
            return False
        has_free = all(self.supply.free[name] for name in want.needs.functions)
        return has_free and not self.supply.is_running(want.demand.shape)

    def _park(self, want: Want) -> list[Spot]:
        want.parked = want.parked or self.supply.promise(want.needs, want.needs.gang or 1, roomless=True)[1]
        return want.parked

    def begin(self, choice: Choice, demand: Demand | None) -> list[Load]:
        group, draining = f"{choice[0][0].site.name} {self.now}", any(spot.site.jobs for spot, _ in choice)
        shape, job = (demand.shape, demand.job) if demand else (None, "")
        loads = [
            Load(spot.site.id, spot.site.node_info.node.worker, image, shape, job, group) for spot, image in choice
        ]
        for (spot, _), load in zip(choice, loads, strict=True):
            self.supply.expect(spot, load, draining)
        self.result.loads += loads
        return loads

    # What a load costs

    def _seconds(self, spot: Spot) -> float:
        return self.fleet.load_seconds(spot.site) or 0.0

    def _loss(self, spot: Spot) -> float:
        return -self.forecast.worth({name: -count for name, count in spot.free.items()}, self.supply.free)

    def _cost(self, spot: Spot) -> tuple[float, bool]:
        """Below a second, differences between load times are mostly noise."""
        return max(self._seconds(spot), 1) * (1 + self._loss(spot) / RELOAD_WEIGHT), bool(spot.site.region.image)

    def _setbacks(self, spot: Spot, image: Image | None) -> int:
        setback = image and self.quarantine.setback(spot.site, image)
        return setback.rounds if setback else 0

    def _fits(self, spot: Spot, image: Image) -> bool:
        setback = self.quarantine.setback(spot.site, image)
        return spot.site.device.accepts(image) and not (setback and setback.retry_at > self.now)

    def _gain(self, spot: Spot, extra: Mapping[str, int], unseen: float) -> float:
        free = {name: self.supply.free[name] - spot.free.get(name, 0) for name in extra}
        return self.forecast.worth(extra, free, unseen)

    # Idle regions, for jobs that wait

    def _load_spare(self, wants: list[Want], priority: int) -> bool:
        """Makes the one load that does most for the waiting jobs, if it serves that priority. Returns whether so."""
        spare = sorted((spot for spot in self.supply.spots if spot.is_spare), key=self._cost) if wants else []
        options = []
        for image in self.images if spare else ():
            able = [w for w in wants if all(image.functions.get(f, 0) >= n for f, n in w.needs.functions.items())]
            fitting = [spot for spot in spare if self._fits(spot, image)] if able else []
            fitting.sort(key=lambda spot: self._setbacks(spot, image))
            if spot := next((s for s in fitting if any(self.supply.room(w.needs, s.node) for w in able)), None):
                options.append((self._merit(spot, image, able), spot, image, able))
        if not options:
            return False
        merit, spot, image, able = max(options, key=lambda option: option[0])
        if merit[0] < priority:
            return False
        self.begin([(spot, image)], next(want for want in able if self.supply.room(want.needs, spot.node)).demand)
        self._promise(able)
        return True

    def _merit(self, spot: Spot, image: Image, wants: list[Want]) -> tuple[float, ...]:
        left, need, priorities = dict(image.functions), 0.0, []
        for want in wants:
            asked = want.needs.functions.items()
            if jobs := min(want.left, self.supply.room(want.needs, spot.node), *(left[f] // n for f, n in asked)):
                priorities.append(want.needs.priority)
                need += jobs * (max(self._seconds(spot), 1) + self.now - want.demand.oldest)
                left |= {name: left[name] - jobs * count for name, count in asked}
        gain = self._gain(spot, left, unseen=0) - self._loss(spot)
        return priorities[0], -self._setbacks(spot, image), need, gain, sum(left.values())

    def _load_several(self, want: Want) -> bool:
        """For a gang, or a job whose functions no one image has."""
        if choice := self.choose_spare(want.needs, self.supply.room):
            self.begin(choice, want.demand)
            self._promise([want])
        return bool(choice)

    def choose_spare(self, needs: Shape, room: Room) -> Choice | None:
        spare = [spot for spot in self.supply.spots if spot.is_spare]
        return self.spread(needs, {spot: spot.free for spot in self.supply.spots}, spare, room) if spare else None

    # Several regions at once

    def spread(self, needs: Shape, counted: Counted, spots: list[Spot], room: Room) -> Choice | None:
        """Loads on some of the spots that serve one job or one whole gang, with what is `counted`. None if none do."""
        chosen: dict[Spot, Image | None] = {}
        steps: list[tuple[tuple[float, ...], int, str, int, Choice]] = []
        takeable = set(spots)
        nodes = {spot.node for spot in (*spots, *counted)}
        rooms = {node: room(needs, node) for node in self.supply.on if node in nodes}

        def offer(at: int, node: str, members: int) -> None:
            """What it takes for the node to hold that many."""
            here = self.supply.on[node]
            if members > rooms[node]:
                return
            if needs.wants_whole_region:
                left = [spot for spot in here if spot in takeable and spot not in chosen and suits(spot, needs)]
                step: Choice = [(min(left, key=lambda spot: self._burden([(spot, None)])), None)] if left else []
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

    def _combine(self, needs: Shape, counted: Counted, spots: list[Spot], jobs: int = 1) -> Choice:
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
                ((still, self._burden([(spot, image)]), -size(image)), spot, image)
                for spot in spots
                for image in self._images_for(spot, images)
                if (still := missing(counted | {spot: image.functions})) < short
            ]
            if not options:
                return []
            _, spot, image = min(options, key=lambda option: option[0])
            counted, spots = counted | {spot: image.functions}, [other for other in spots if other is not spot]
            choice.append((spot, image))
        return choice

    def _images_for(self, spot: Spot, images: list[Image]) -> list[Image]:
        """The one that it holds counts too, since clearing a region gives a job all of its instances."""
        held = [spot.site.region.image] if spot.site.region.image and spot.offers else []
        return held if spot.pinned else held + [image for image in images if self._fits(spot, image)]

    def _burden(self, choice: Choice) -> tuple[float, ...]:
        """Regions that work come first, then those that will be idle soonest, then those that will be missed least."""
        return (
            sum(self._setbacks(spot, image) for spot, image in choice),
            max(self.fleet.busy_for(spot.site) for spot, _ in choice),
            sum(spot.site.jobs for spot, _ in choice),
            sum(self._cost(spot)[0] for spot, image in choice if not spot.offers or image != spot.site.region.image),
        )

    # Busy regions, for jobs that would starve

    def _rescue(self, wants: list[Want]) -> None:
        drains: defaultdict[str, list[Spot]] = defaultdict(list)
        for spot in self.supply.spots:
            if spot.load and spot.draining and not spot.load.ordered:
                drains[spot.load.group].append(spot)
        # An image that only waits for CPUs is kept, or two such jobs would take a region from each other for ever.
        parked = {want for want in wants if any(not s.doubtful for s in self._park(want))}
        slowest = max(map(self._seconds, self.supply.spots), default=0.0) if wants else 0.0
        needed: Counter[str] = Counter()
        for want in wants:
            offered = want in parked or self.supply.is_offered(want.needs)
            patience = (self.settings.drain_after + PAYBACK * slowest) * (OFFERED_PATIENCE if offered else 1)
            mine = (group for group, spots in list(drains.items()) if self._would_serve(spots, want.needs))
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
                    drains[group] = [spot for spot, _ in choice]
                needed[group] += 1
                if load := max(drains[group], key=lambda spot: spot.site.jobs).load:
                    self.result.awaited.setdefault(want.demand.shape, load)
        unneeded = (spot for group, spots in drains.items() if not needed[group] for spot in spots)
        self.result.cancelled = [spot.load for spot in unneeded if spot.load]

    def _keep_drains_for(self, wants: list[Want]) -> None:
        """A drain goes on until its job has really started, even if the job is now promised other instances.

        The drain may be the very reason for that promise, because it took a region from a job that was ahead.
        Cancelling it would undo the promise, and the planner would begin and cancel it for ever.
        """
        overdue = {want.demand.shape for want in wants if self.now - want.demand.since >= self.settings.drain_after}
        self.result.cancelled = [load for load in self.result.cancelled if load.shape not in overdue]

    def _would_serve(self, spots: list[Spot], needs: Shape) -> bool:
        images = {spot: spot.load.image for spot in spots if spot.load}
        if needs.wants_whole_region:
            cleared = [spot for spot, image in images.items() if image is None]
            return self.spread(needs, {}, cleared, self.supply.room_if_empty) is not None
        if not serves(images.values(), needs):
            return False
        given = self._fixed(self.supply.spots if needs.gang else self.supply.on[spots[0].node])
        given |= {spot: image.functions for spot, image in images.items() if image}
        return self.spread(needs, given, [], self.supply.room_if_empty) is not None

    @staticmethod
    def _fixed(spots: list[Spot]) -> Counted:
        """Free instances elsewhere would be taken while a drain lasts, so only fixed devices are counted on."""
        return {spot: spot.offers for spot in spots if spot.site.device.fixed}

    def _choose_drain(self, needs: Shape, roomless: bool) -> Choice | None:
        """With `roomless`, nodes whose CPUs are in use will do if there are no others."""
        if needs.gang:
            # It needs all of its regions at one moment, which may never come if each must first pay back its load.
            takeable = [s for s in self.supply.spots if s.lockable and (s.site.jobs or not s.promised)]
            rooms = (self.supply.room, self.supply.room_if_empty)[: 1 + roomless]
            spreads = (self.spread(needs, self._fixed(self.supply.spots), takeable, room) for room in rooms)
            return next(filter(None, spreads), None)
        choices: list[tuple[bool, Choice]] = []
        for node, spots in self.supply.on.items():
            has_room = self.supply.room(needs, node) > 0
            if not (has_room or (roomless and self.supply.could_host(needs, node))):
                continue
            takeable = [spot for spot in spots if spot.lockable and self._may_drain(spot)]
            if needs.wants_whole_region:
                choices += [(has_room, [(spot, None)]) for spot in takeable if suits(spot, needs)]
            elif sum(needs.functions.values()) == 1:
                others = [spot for spot in takeable if needs.functions.keys().isdisjoint(spot.offers)]
                choices.append((has_room, self._combine(needs, {}, others)))
            else:
                choices.append((has_room, self._combine(needs, self._fixed(spots), takeable)))
        ranked = sorted((not has_room, self._burden(c), at) for at, (has_room, c) in enumerate(choices) if c)
        return choices[ranked[0][2]][1] if ranked else None

    def _may_drain(self, spot: Spot) -> bool:
        if spot.promised and not spot.site.jobs:
            return False
        timing = self.fleet.timings.get(spot.site.name)
        return not timing or self._is_past(timing.at + PAYBACK * timing.seconds)

    # Idle regions, for jobs that may come

    def _load_ahead(self) -> bool:
        """A region that somebody has had whole is left as it is, for their next job."""
        spare = [spot for spot in self.supply.spots if spot.is_spare and self._is_settled(spot)]
        cheapest: dict[str, Spot] = {}
        for spot in sorted(spare, key=self._cost):
            cheapest.setdefault(spot.site.device.type, spot)
        best: tuple[float, Choice] = (0, [])
        for spot in cheapest.values():
            bar = AHEAD_MARGIN * (self._loss(spot) + 1)
            for image in self.images:
                if spot.site.device.accepts(image) and not self._setbacks(spot, image):
                    surplus = self._gain(spot, image.functions, unseen=0) - bar
                    best = (surplus, [(spot, image)]) if surplus > best[0] else best
        if best[1]:
            self.begin(best[1], None)
        return bool(best[1])

    def _is_settled(self, spot: Spot) -> bool:
        region, timing = spot.site.region, self.fleet.timings.get(spot.site.name)
        if region.used_by or (region.image and region.image.owner) or not admits(spot.site.node_info.node):
            return False
        return not timing or self.now >= timing.at + self.settings.drain_after + PAYBACK * timing.seconds
