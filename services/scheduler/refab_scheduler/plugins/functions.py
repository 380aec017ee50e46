"""Filters and scorers for jobs that need FPGAs.

Such a job asks either for instances of a function, which an image loaded on a region offers, or for a whole region.

`refab.plugins.Plugin` documents the methods, and class attributes such as `crowding`. Arrays have one row for each
node, and `among` marks the nodes that earlier filters have left.
"""

from itertools import compress

import numpy as np

from refab.plugins import (
    Change,
    Column,
    Cycle,
    Host,
    Mask,
    Plugin,
    Preference,
    RegionKey,
    Rejection,
    Rows,
    Scores,
    Shape,
    Submission,
    plural,
    regions_of,
    shortfall,
)
from refab_scheduler.plugins.resources import WAIT_ADVICE

Cost = tuple[float, int, float, int]
"""In order: the delay that a job adds to a region, its number of functions, its busy time, and its jobs negated."""


def _describe(shape: Shape) -> str:
    return " and ".join(name if count == 1 else f"{count} x {name}" for name, count in shape.functions.items())


class ImageUsable(Plugin):
    """Rules out every node while the job's image is quarantined, missing or not yet built."""

    code = "image-quarantined"
    stage = 19

    def filter(self, cycle: Cycle, among: Mask) -> Column | None:
        image = cycle.shape.image
        return np.zeros_like(self.cluster.ready) if image and self.cluster.image_fault(image) else None

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        fault = cycle.shape.image and self.cluster.image_fault(cycle.shape.image)
        assert fault
        if fault.code in ("no-image", "image-not-built"):
            return Rejection(fault.message, None, code=fault.code)
        return Rejection(fault.message)


class RegionOfType(Plugin):
    """For a job that wants a whole region, rules out the nodes that have no region of the right type."""

    code = "no-device"
    stage = 20

    def admit(self, submission: Submission) -> str | None:
        shape = submission.shape
        if not (shape.gang and shape.wants_whole_region and self.cluster.ready.any()):
            return None
        available = self.cluster.each(self.cluster.ready > 0, lambda host: len(host.whole_regions(shape))).sum()
        needs = f"needs {plural(shape.gang, 'whole region')}, but the nodes have {available} of that type in service"
        return f"the job {needs}; it will wait for more" if available < shape.gang else None

    def filter(self, cycle: Cycle, among: Mask) -> Column | None:
        if not cycle.shape.wants_whole_region:
            return None
        return self.cluster.each(among & (self.cluster.regions > 0), lambda host: len(host.whole_regions(cycle.shape)))

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        wanted = cycle.shape.image.type if cycle.shape.image else cycle.shape.device_type
        lack = "no ready node has a further region" if cycle.fitting else "no ready node has a region"
        return Rejection(f"{lack} of type {wanted} in service", "`refab devices` lists them")


class FunctionLoaded(Plugin):
    """Rules out the nodes on which too few instances of the job's functions are loaded."""

    code = "function-not-loaded"
    stage = 55

    def admit(self, submission: Submission) -> str | None:
        if not (shape := submission.shape).functions:
            return None
        if not shape.gang and sum(shape.functions.values()) == 1 and self.cluster.capacity.milliregions:
            # Most jobs want one instance. For those it is enough to look in the catalogue, and not at every node.
            (name,) = shape.functions
            if any(name in image.functions for image in self.cluster.images()):
                return None
        if not (ready := self.cluster.ready).any():
            return None
        nodes = (self.cluster.hosts[row].node for row in (ready * self.cluster.regions).nonzero()[0].tolist())
        needs = shortfall(shape, nodes, list(self.cluster.images()))
        return needs and f"the job {needs}; it will wait for another image or device"

    def filter(self, cycle: Cycle, among: Mask) -> Column | None:
        cycle.loadable = among
        if not (wanted := cycle.shape.functions.items()):
            return None

        def copies(host: Host) -> int:
            return min(host.offers(name) // count for name, count in wanted)

        return self.cluster.each(among & (self.cluster.regions > 0), copies)

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        return Rejection(f"no device offers {_describe(cycle.shape)} now", "it starts once an image is loaded")


class FunctionFree(Plugin):
    """Rules out the nodes on which too few instances of the job's functions are free."""

    code = "function-busy"
    stage = 60
    crowding = True

    def filter(self, cycle: Cycle, among: Mask) -> Column | None:
        shape = cycle.shape

        def copies(host: Host) -> int:
            return min(len(host.free_instances(shape, name)) // count for name, count in shape.functions.items())

        return self.cluster.each(among, copies) if shape.functions else None

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        shape = cycle.shape
        hosts = list(compress(self.cluster.hosts, among))
        loaded = sum(host.offers(name) for host in hosts for name in shape.functions)
        message = f"needs {_describe(shape)}, and too few of {plural(loaded, 'loaded instance')} are free"

        def available(host: Host) -> dict[str, int]:
            return {name: min(count, len(host.free_instances(shape, name))) for name, count in shape.functions.items()}

        best = max(hosts, key=lambda host: sum(available(host).values()))
        free = available(best)
        miss = f"{best.node.name} has {' and '.join(f'{count} x {name}' for name, count in free.items())} free"
        fewer = " ".join(f"--function {name}:{count}" for name, count in free.items())
        change = Change(fewer, {"functions": free}) if all(free.values()) else None
        return Rejection(message, WAIT_ADVICE, nearest_miss=miss, change=change)


class RegionFree(Plugin):
    """For a job that wants a whole region, rules out the nodes on which none is free."""

    code = "regions-busy"
    stage = 61
    crowding = True

    def filter(self, cycle: Cycle, among: Mask) -> Column | None:
        if not cycle.shape.wants_whole_region:
            return None
        return self.cluster.each(among, lambda host: len(host.free_regions(cycle.shape)))

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        regions = self.cluster.each(among, lambda host: len(host.whole_regions(cycle.shape))).sum()
        return Rejection(f"needs a whole region, and too few of {plural(regions, 'region')} are free", WAIT_ADVICE)


class PackRegions(Plugin):
    """Prefers the region that the job would keep busy for the least extra time.

    A region can be reprogrammed only once its last job has ended, so long jobs should share regions. Among equals, a
    job takes the region with the fewest functions, which leaves the more versatile ones to later jobs.
    """

    weight = 8

    def _costs(self, shape: Shape, host: Host) -> dict[RegionKey, Cost]:
        free = (key for name in shape.functions for key in host.free_instances(shape, name))
        left: dict[RegionKey, list[float]] = {key: [] for key in free}
        for placed in self.cluster.placed(host):
            if placed.leaving:
                continue
            for key in placed.allocation.regions & left.keys():
                left[key].append(max(0, placed.since + (placed.shape.duration or 0) - self.cluster.now))
        functions = {(device.name, region.index): len(region.offers) for device, region in regions_of(host.node)}
        costs = {}
        for key, seconds in left.items():
            busy_for = max(seconds, default=0.0)
            costs[key] = (max(0.0, (shape.duration or 0) - busy_for), functions[key], busy_for, -len(seconds))
        return costs

    def score(self, cycle: Cycle, rows: Rows) -> Scores | None:
        if not cycle.shape.functions:
            return None
        best = [min(self._costs(cycle.shape, self.cluster.hosts[row]).values()) for row in rows.tolist()]
        places = {cost: place for place, cost in enumerate(sorted(set(best)))}
        return np.array([1 / (1 + places[cost]) for cost in best])

    def pick(self, cycle: Cycle, host: Host) -> Preference | None:
        costs = self._costs(cycle.shape, host) if cycle.shape.functions else {}
        return Preference(regions=sorted(costs, key=costs.__getitem__)) if costs else None


class PreferLoaded(Plugin):
    """For a job that wants a whole region, prefers the nodes on which a free region already holds its image."""

    weight = 8

    def score(self, cycle: Cycle, rows: Rows) -> Scores | None:
        shape = cycle.shape
        if not shape.image:
            return None

        def is_loaded(host: Host) -> bool:
            regions = {(device.name, region.index): region for device, region in regions_of(host.node)}
            return any(regions[key].image == shape.image for key in host.free_regions(shape))

        return np.array([is_loaded(self.cluster.hosts[row]) for row in rows.tolist()], float)
