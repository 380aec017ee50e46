"""Compares possible loads, and finds the set of loads that serves one job or one gang.

`needs` is the shape of the job. The *supply* is what the regions will offer once the planned loads have ended. A
*spare* region has no job, is not pinned to its image, and is not promised to a waiting job. The *forecast value* of
free instances says how useful they are likely to be, judging by recent demand.
"""

import heapq
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from refab_accelerator.domain.forecast import Forecast
from refab_accelerator.domain.supply import PlannedRegion, Supply, can_be_taken_whole, images_offering, jobs_served
from refab_common.contracts.jobs import Shape
from refab_common.contracts.resources import Image

VALUE_PER_RELOAD = 10
"""Replacing an image that has this forecast value is assumed to cost one more load later."""

Choice = list[tuple[PlannedRegion, Image | None]]
"""Regions, each with the image to load there. None means that the region is only cleared of jobs."""

Instances = dict[PlannedRegion, Mapping[str, int]]
"""For each region, how many instances of each function may be counted on."""

Room = Callable[[Shape, str], int]
"""Says how many jobs of a shape fit on a node, apart from their functions."""


@dataclass
class LoadChooser:
    """The cost model of one plan, and the search for the cheapest loads. It reads the supply and never changes it."""

    now: float
    supply: Supply
    images: list[Image]
    """The shared images that are not quarantined."""
    forecast: Forecast

    # What a load costs and gains

    def load_seconds(self, region: PlannedRegion) -> float:
        return self.supply.fleet.load_seconds(region.current) or 0.0

    def value_lost(self, region: PlannedRegion) -> float:
        """The forecast value of the free instances that a load on the region would remove."""
        removed = {name: -count for name, count in region.free.items()}
        return -self.forecast.value(removed, self.supply.free)

    def value_gained(self, region: PlannedRegion, instances: Mapping[str, int]) -> float:
        """The forecast value of having these free instances on the region, in place of those that it has."""
        free_elsewhere = {name: self.supply.free[name] - region.free.get(name, 0) for name in instances}
        return self.forecast.value(instances, free_elsewhere, unseen_weight=0)

    def replacement_cost(self, region: PlannedRegion) -> tuple[float, bool]:
        """A sort key: the seconds of this load and of those that it may cause later. A blank region wins a tie."""
        seconds = max(self.load_seconds(region), 1)  # Below a second, differences are mostly noise.
        return seconds * (1 + self.value_lost(region) / VALUE_PER_RELOAD), bool(region.current.reported.image)

    def failed_rounds(self, region: PlannedRegion, image: Image | None) -> int:
        """How often the image has failed on the region. A load and its immediate retries count as one round."""
        failure = self.supply.quarantine.failure(region.current, image) if image else None
        return failure.rounds if failure else 0

    def can_load(self, region: PlannedRegion, image: Image) -> bool:
        failure = self.supply.quarantine.failure(region.current, image)
        return region.current.device.accepts(image) and not (failure and failure.retry_at > self.now)

    def cost(self, choice: Choice) -> tuple[float, ...]:
        """A sort key: regions where loads work, then those that will be idle soonest, then those missed least."""
        changed = [region for region, image in choice if not region.offers or image != region.current.reported.image]
        return (
            sum(self.failed_rounds(region, image) for region, image in choice),
            max(self.supply.fleet.busy_for(region.current) for region, _ in choice),
            sum(region.current.jobs for region, _ in choice),
            sum(self.replacement_cost(region)[0] for region in changed),
        )

    # The loads for one job or one gang

    def choose_spare(self, needs: Shape, room: Room) -> Choice | None:
        """Chooses among the spare regions, and counts on the free instances of the others."""
        if not (spare := self.supply.spare_regions()):
            return None
        return self.choose(needs, {region: region.free for region in self.supply.regions}, spare, room)

    def choose(self, needs: Shape, existing: Instances, candidates: list[PlannedRegion], room: Room) -> Choice | None:
        """Returns loads on the candidates that, with the existing instances, serve one job or one whole gang.

        It places one member at a time, on the node where that member costs least. The result is empty if no load is
        needed, and None if no loads are enough.
        """
        members = needs.gang or 1
        candidates = self.supply.booked.usable(needs, candidates)
        involved = {region.node for region in (*candidates, *existing)}
        rooms = {node: room(needs, node) for node in self.supply.by_node if node in involved}
        if sum(rooms.values()) < members:
            return None
        allowed = set(candidates)
        chosen: dict[PlannedRegion, Image | None] = {}
        heap: list[tuple[tuple[float, ...], int, str, int, Choice]] = []

        def consider(position: int, node: str, count: int) -> None:
            """Pushes the further loads that the node needs to hold `count` members, if it can hold them."""
            if count > rooms[node]:
                return
            regions = self.supply.on_node(node, needs)
            here = [region for region in regions if region in allowed]
            if needs.wants_whole_region:
                choices = whole_region_choices(needs, [region for region in here if region not in chosen])
                loads = min(choices, key=self.cost, default=None)
            else:
                instances = {r: image.functions if (image := chosen.get(r)) else existing.get(r, {}) for r in regions}
                loads = self.choose_on_node(needs, instances, here, count)
            if loads is not None:
                heapq.heappush(heap, (self.cost(loads) if loads else (), position, node, count, loads))

        for position, node in enumerate(rooms):
            consider(position, node, 1)
        for placed in range(1, members + 1):
            if not heap:
                return None
            _, position, node, count, loads = heapq.heappop(heap)
            chosen.update(loads)
            if placed < members:
                consider(position, node, count + 1)
        return list(chosen.items())

    def choose_on_node(
        self, needs: Shape, existing: Instances, candidates: list[PlannedRegion], jobs: int = 1
    ) -> Choice | None:
        """Like `choose`, for this many jobs on one node. Each step takes the load that leaves least missing."""
        if jobs_served(needs, existing.values()) >= jobs:
            return []

        def missing(instances: Instances) -> int:
            return sum(
                max(0, jobs * count - sum(functions.get(name, 0) for functions in instances.values()))
                for name, count in needs.functions.items()
            )

        def size(image: Image) -> int:
            return sum(count for name, count in image.functions.items() if name in needs.functions or not needs.gang)

        images = images_offering(self.images, needs)
        choice: Choice = []
        while missing_before := missing(existing):
            options = []
            for region in candidates:
                for image in self._images_for(region, images):
                    missing_after = missing(existing | {region: image.functions})
                    if missing_after < missing_before:
                        options.append(((missing_after, self.cost([(region, image)]), -size(image)), region, image))
            if not options:
                return None
            _, region, image = min(options, key=lambda option: option[0])
            choice.append((region, image))
            existing = existing | {region: image.functions}
            candidates = [other for other in candidates if other is not region]
        return choice

    def _images_for(self, region: PlannedRegion, images: list[Image]) -> list[Image]:
        """The image that it holds counts too, since clearing a region frees all of its instances."""
        held = [region.current.reported.image] if region.current.reported.image and region.offers else []
        if region.pinned:
            return held
        return held + [image for image in images if self.can_load(region, image)]


def whole_region_choices(needs: Shape, candidates: list[PlannedRegion]) -> list[Choice]:
    """One choice for each candidate that a job which wants a whole region could have."""
    return [[(region, None)] for region in candidates if can_be_taken_whole(region, needs)]
