"""Chooses images and regions together: for the jobs that wait, for those that would starve, and for recent demand."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from refab_accelerator.domain.fleet import Fleet
from refab_accelerator.domain.forecast import Forecast
from refab_accelerator.domain.quarantine import Quarantine
from refab_accelerator.domain.records import Demand, Load
from refab_accelerator.domain.settings import AcceleratorSettings
from refab_accelerator.domain.supply import Spot, Supply, admits, serves, suits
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
        while self._load_spare([want for want in wants if want.left and want.needs.functions]):
            pass
        for want in wants:
            while want.left and sum(want.needs.functions.values()) > 1 and self._load_several(want):
                pass
        self._rescue([want for want in wants if not want.served])
        if self.settings.load_ahead and sum(self.forecast.weights.values()) >= AHEAD_HISTORY:
            while self._load_ahead():
                pass
        for setback in self.quarantine.setbacks.values() if wants else ():
            self._is_past(setback.retry_at)
        return self.result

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

    def _begin(self, choice: Choice, demand: Demand | None) -> list[Load]:
        group, draining = f"{choice[0][0].site.name} {self.now}", any(spot.site.jobs for spot, _ in choice)
        shape, job = (demand.shape, demand.job) if demand else (None, "")
        loads = [Load(spot.site.id, spot.site.ledger.node.worker, image, shape, job, group) for spot, image in choice]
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
        return image.type == spot.site.device.type and not (setback and setback.retry_at > self.now)

    def _gain(self, spot: Spot, extra: Mapping[str, int], unseen: float) -> float:
        free = {name: self.supply.free[name] - spot.free.get(name, 0) for name in extra}
        return self.forecast.worth(extra, free, unseen)

    # Idle regions, for jobs that wait

    def _load_spare(self, wants: list[Want]) -> bool:
        """Makes the one load that does most for the waiting jobs. Returns whether there was any."""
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
        _, spot, image, able = max(options, key=lambda option: option[0])
        self._begin([(spot, image)], next(want for want in able if self.supply.room(want.needs, spot.node)).demand)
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
        """For a job whose functions no one image has."""
        choices = []
        for node, spots in self.supply.on.items():
            if (spare := [spot for spot in spots if spot.is_spare]) and self.supply.room(want.needs, node):
                choices.append(self.combine(want.needs, {spot: spot.free for spot in spots}, spare))
        if choice := min(filter(None, choices), key=self._burden, default=None):
            self._begin(choice, want.demand)
            self._promise([want])
        return bool(choice)

    def combine(self, needs: Shape, counted: dict[Spot, Mapping[str, int]], spots: list[Spot]) -> Choice:
        """Loads on some of the spots that give one job its functions, with those `counted`. Empty if there are none."""

        def missing(given: dict[Spot, Mapping[str, int]]) -> int:
            return sum(max(0, n - sum(has.get(f, 0) for has in given.values())) for f, n in needs.functions.items())

        images = [image for image in self.images if serves([image], needs)]
        choice: Choice = []
        while short := missing(counted):
            options = [
                ((still, self._burden([(spot, image)]), -sum(image.functions.values())), spot, image)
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
                    group = self._begin(choice, want.demand)[0].group
                    if not choice[0][0].draining:
                        self.supply.promise(want.needs, 1, roomless=True)
                        self.result.awaited.setdefault(want.demand.shape, self.result.loads[-1])
                        break
                    drains[group] = [spot for spot, _ in choice]
                needed[group] += 1
                if load := max(drains[group], key=lambda spot: spot.site.jobs).load:
                    self.result.awaited.setdefault(want.demand.shape, load)
        unneeded = (spot for group, spots in drains.items() if not needed[group] for spot in spots)
        self.result.cancelled = [spot.load for spot in unneeded if spot.load]

    def _park(self, want: Want) -> list[Spot]:
        return self.supply.promise(want.needs, 1, roomless=True)[1]

    def _would_serve(self, spots: list[Spot], needs: Shape) -> bool:
        loads = [spot.load for spot in spots if spot.load]
        if needs.wants_whole_region:
            useful = loads[0].image is None and suits(spots[0], needs)
        else:
            given: list[Mapping[str, int]] = [load.image.functions for load in loads if load.image]
            given += [spot.offers for spot in self.supply.on[spots[0].node] if spot.site.device.fixed]
            enough = all(sum(has.get(name, 0) for has in given) >= count for name, count in needs.functions.items())
            useful = enough and serves((load.image for load in loads), needs)
        return useful and self.supply.could_host(needs, spots[0].node)

    def _choose_drain(self, needs: Shape, roomless: bool) -> Choice | None:
        """With `roomless`, nodes whose CPUs are in use will do if there are no others."""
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
                choices.append((has_room, self.combine(needs, {}, others)))
            else:
                # Free instances elsewhere would be taken while the drain lasts, so only fixed devices are counted on.
                fixed = {spot: spot.offers for spot in spots if spot.site.device.fixed}
                choices.append((has_room, self.combine(needs, fixed, takeable)))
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
                if image.type == spot.site.device.type and not self._setbacks(spot, image):
                    surplus = self._gain(spot, image.functions, unseen=0) - bar
                    best = (surplus, [(spot, image)]) if surplus > best[0] else best
        if best[1]:
            self._begin(best[1], None)
        return bool(best[1])

    def _is_settled(self, spot: Spot) -> bool:
        region, timing = spot.site.region, self.fleet.timings.get(spot.site.name)
        if region.used_by or (region.image and region.image.owner) or not admits(spot.site.ledger.node):
            return False
        return not timing or self.now >= timing.at + self.settings.drain_after + PAYBACK * timing.seconds
