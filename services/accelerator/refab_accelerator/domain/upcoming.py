"""Loads idle regions for the jobs that workflows are about to submit.

`needs` is the shape of such a job. The planner's *supply* is what the regions will offer once the planned loads have
ended. No load is chosen for a region that is marked there as `promised`.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from refab_accelerator.domain.planner import Planner
from refab_accelerator.domain.records import Demand
from refab_accelerator.domain.supply import PlannedRegion, can_be_taken_whole, images_offering, jobs_served
from refab_common.contracts.jobs import Shape
from refab_common.contracts.resources import Image
from refab_common.contracts.workflows import UpcomingJobsChanged
from refab_common.core import Core, Records, handles


@dataclass(slots=True)
class Expected:
    """Jobs of one shape that a workflow is about to submit. A gang counts as one job."""

    needs: Shape
    jobs: int
    loads: int = 0
    """For how many of them an image has been loaded. Each job gets one load at most. Otherwise the image would
    replace that of a stream of other jobs again whenever the stream paused."""


class Upcoming:
    """The store of the jobs that each workflow is about to submit. It also chooses the loads for them."""

    def __init__(self, core: Core) -> None:
        self._expected = Records(core, "upcoming", list[Expected])

    def __bool__(self) -> bool:
        return bool(self._expected)

    @handles
    def upcoming_jobs_changed(self, event: UpcomingJobsChanged) -> None:
        before = self._expected.drop(event.workflow) or []
        loads = {one.needs.id: one.loads for one in before}
        if event.upcoming:
            expected = [Expected(one.needs, one.jobs, loads.get(one.needs.id, 0)) for one in event.upcoming]
            self._expected.put(event.workflow, expected)

    def forget_all(self) -> None:
        for workflow in list(self._expected):
            self._expected.drop(workflow)

    def plan(self, planner: Planner, waiting: Collection[Demand]) -> None:
        """Adds loads to a plan that has already served the jobs that wait."""
        if not self._expected:
            return
        entries = [(workflow, one) for workflow, expected in self._expected.items() for one in expected]
        entries.sort(key=lambda entry: (-entry[1].needs.priority, int(entry[0])))
        reserver = _Reserver(planner)
        # What is loaded is reserved for all of them first, so that none replaces the image of another.
        unserved = [(workflow, one, reserver.reserve_up_to(one.needs, one.jobs)) for workflow, one in entries]
        # Regions that waiting jobs could use are marked as promised for now, so that no load is chosen for them.
        withheld = [region for region in planner.supply.spare_regions() if reserver.is_wanted(region, waiting)]
        for region in withheld:
            region.promised = True
        for workflow, one, jobs in unserved:
            # An image that was loaded for an earlier one may serve this one too.
            while (jobs := reserver.reserve_up_to(one.needs, jobs)) and one.loads < one.jobs:
                if not reserver.load(one.needs):
                    break
                one.loads += 1
                self._expected.put(workflow, self._expected[workflow])
        for region in withheld:
            region.promised = region in reserver.reserved


class _Reserver:
    """The record of the regions and instances that one plan has set aside for upcoming jobs.

    It counts instances, CPUs and memory that are in use as available, because a job's parents often hold the very
    ones that it will get.
    """

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._supply = planner.supply
        self._images = planner.chooser.images
        self.reserved: dict[PlannedRegion, Counter[str]] = {}
        """The number of reserved instances of each function, by region. A region reserved whole has none."""
        self._jobs_on: Counter[str] = Counter()

    def is_wanted(self, region: PlannedRegion, waiting: Collection[Demand]) -> bool:
        """Whether a job that already waits could use the region, for example once its node has CPUs free."""
        fitting = [image for image in self._images if region.current.device.accepts(image)]
        return any(
            (can_be_taken_whole(region, needs) if needs.wants_whole_region else images_offering(fitting, needs))
            and self._supply.could_host(needs, region.node)
            for needs in (demand.needs for demand in waiting)
        )

    def reserve_up_to(self, needs: Shape, jobs: int) -> int:
        """Reserves for as many of the jobs as it can, and returns how many are left."""
        while jobs and self._reserve(needs):
            jobs -= 1
        return jobs

    def _reserve(self, needs: Shape) -> bool:
        """Reserves for one job, or for all members of a gang, or else reserves nothing."""
        members = needs.gang or 1
        places: list[str] = []
        for node in self._supply.by_node:
            if len(places) < members and (held := self._jobs_served_on(node, needs)):
                places += [node] * min(held, self._room(needs, node), members - len(places))
        if len(places) < members:
            return False
        for node in places:
            self._jobs_on[node] += 1
            if needs.image:
                self._take(self._holding_image(node, needs)[0])
            for function, count in needs.functions.items():
                self._take_instances(self._supply.on_node(node, needs), function, count)
        return True

    def _jobs_served_on(self, node: str, needs: Shape) -> int:
        if needs.image:
            return len(self._holding_image(node, needs))
        return jobs_served(needs, [self._unreserved(region) for region in self._supply.on_node(node, needs)])

    def _holding_image(self, node: str, needs: Shape) -> list[PlannedRegion]:
        image = self._current_image(needs)
        unreserved = (region for region in self._supply.on_node(node, needs) if region not in self.reserved)
        regions = (region for region in unreserved if can_be_taken_whole(region, needs))
        return [region for region in regions if image and image == (region.load or region.current.reported).image]

    def _current_image(self, needs: Shape) -> Image | None:
        """The image that the job's image name stands for now. None if it is removed or quarantined."""
        return next((image for image in self._images if needs.image and image.key == needs.image.key), None)

    def _unreserved(self, region: PlannedRegion) -> Counter[str]:
        if (taken := self.reserved.get(region)) is None:
            return Counter(region.offers)
        return Counter(region.offers) - taken if taken else Counter()

    def _take(self, region: PlannedRegion) -> Counter[str]:
        region.promised = True
        return self.reserved.setdefault(region, Counter())

    def _take_instances(self, regions: list[PlannedRegion], function: str, count: int) -> None:
        for region in regions:
            if taken := min(count, self._unreserved(region)[function]):
                self._take(region)[function] += taken
                count -= taken
                # The planner would otherwise count on them for the next job, and choose no load.
                no_longer_free = min(taken, region.free[function])
                region.free[function] -= no_longer_free
                self._supply.free[function] -= no_longer_free

    def _room(self, needs: Shape, node: str) -> int:
        return max(0, self._supply.most_jobs(needs, node) - self._jobs_on[node])

    def _room_now(self, needs: Shape, node: str) -> int:
        return min(self._room(needs, node), self._supply.room(needs, node))

    def load(self, needs: Shape) -> bool:
        """Begins the loads for one job on idle regions, on a node that has room now if there is one."""
        image = self._current_image(needs)
        if needs.image and not image:
            return False
        needs = needs.model_copy(update={"image": image})
        chooser = self._planner.chooser
        choice = chooser.choose_spare(needs, self._room_now) or chooser.choose_spare(needs, self._room)
        if choice:
            self._planner.begin([(region, image or chosen) for region, chosen in choice], None)
        return bool(choice)
