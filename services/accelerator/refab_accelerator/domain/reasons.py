"""Explains the plan for `refab why`. Reasons name times of day, so that they stay true without being sent again.

A *demand* is the waiting jobs of one shape, and `needs` is that shape. The *supply* is what the regions will offer once
the planned loads have ended. A node's *cap* is the most jobs that the scheduler's policy lets it run.
"""

from collections.abc import Iterable
from itertools import product

from refab_accelerator.domain.choices import LoadChooser
from refab_accelerator.domain.fleet import Fleet
from refab_accelerator.domain.planner import Planner
from refab_accelerator.domain.records import Demand, Load
from refab_accelerator.domain.supply import Supply, admits, images_offering, jobs_served
from refab_common.contracts.base import Reason, rfc3339
from refab_common.contracts.jobs import Shape
from refab_common.contracts.resources import Image
from refab_common.placement.instances import describe, shortfall
from refab_common.units import format_duration, plural


def explain(demand: Demand, planner: Planner, catalogue: Iterable[Image]) -> Reason | None:
    """Returns why the jobs wait, or None if the scheduler's own reason already says it."""
    needs = demand.needs
    if load := planner.result.awaited.get(demand.shape):
        return _explain_load(load, planner.supply.fleet)
    if needs.wants_whole_region or planner.supply.is_loaded(needs):
        return None
    images = images_offering(catalogue, needs)
    for name in needs.functions:
        offering = [image for image in images if name in image.functions]
        if planner.supply.offering[name]:
            continue
        if not offering:
            return Reason(code="no-image", message=f"no image offers the function {name}")
        if all(verdicts := [planner.supply.quarantine.why_image_is_quarantined(image.key) for image in offering]):
            return verdicts[0]
    for failure in planner.supply.quarantine.failures.values():
        if failure.standing == "open" and any(image.key == failure.image for image in images):
            return Reason(code="load-failed", message=f"a load on {failure.region} failed: {failure.error}")
    if reason := _explain_full_node(needs, planner.chooser):
        return reason
    if _could_ever_serve(needs, planner.chooser):
        message = "the regions that could be reprogrammed for it are in use, or kept for other jobs"
        return Reason(code="regions-busy", message=message)
    if len(planner.supply.booked.usable(needs, planner.supply.regions)) < len(planner.supply.regions):
        return None  # The scheduler names the advance reservation that is in the way.
    return _explain_set_aside(demand, planner.supply, images) or _explain_no_device(needs, planner.chooser, images)


def _explain_set_aside(demand: Demand, supply: Supply, images: list[Image]) -> Reason | None:
    """Returns a reason if a node could be programmed for the job, but a reservation needs what is free there."""
    needs = demand.needs
    for node in demand.excluded:
        if not any(region.current.device.accepts(image) for region in supply.by_node.get(node, ()) for image in images):
            continue
        node_info = supply.fleet.node_infos[node]
        suits = admits(node_info.node, needs.require, needs.tolerate) and node_info.lump_room(needs)
        if suits and (in_the_way := supply.booked.index.in_the_way(node, needs, supply.booked.now)):
            first = in_the_way[0]
            message = f"the reservation {first.name} needs what is free on {node} {first.describe_span()}"
            return Reason(code="advance-reservation", message=message)
    return None


def _explain_load(load: Load, fleet: Fleet) -> Reason:
    region = fleet.region(load.region)
    seconds = fleet.load_seconds(region) if region else None
    if region and region.jobs:
        takes = f", which takes about {format_duration(seconds)}" if seconds else ""
        then = f"{load.image.name} is then loaded{takes}" if load.image else "it is then kept for this job"
        message = f"{load.region} is being drained of {plural(region.jobs, 'job')}; {then}"
        return Reason(code="draining", message=message)
    if not load.image:
        return Reason(code="draining", message=f"{load.region} is being cleared for it")
    if load.error and load.stage == "due":
        return Reason(code="load-failed", message=f"a load on {load.region} failed: {load.error}")
    due = f", and should be ready at {rfc3339(load.at + seconds)[11:19]} UTC" if seconds and load.at else ""
    return Reason(code="reprogramming", message=f"{load.image.name} is being loaded on {load.region}{due}")


def _explain_full_node(needs: Shape, chooser: LoadChooser) -> Reason | None:
    """Returns a reason if idle regions would be loaded for the job, but their node has no room for it."""
    supply = chooser.supply
    if not (choice := chooser.choose_spare(needs, supply.room_if_empty)):
        return None
    for node, regions in supply.by_node.items():
        loaded = {region: image.functions for region, image in choice if image and region.node == node}
        usable = jobs_served(needs, [loaded.get(region, region.free) for region in regions])
        members = min(usable, supply.room_if_empty(needs, node), needs.gang or 1)
        if loaded and supply.room(needs, node) < members:
            return supply.explain_lack_of_room(needs, node, members)
    return None


def _could_ever_serve(needs: Shape, chooser: LoadChooser) -> bool:
    """Whether the regions in service could hold the job if no other job used them."""
    supply = chooser.supply
    unchangeable = {region: region.offers for region in supply.regions if region.current.device.fixed or region.pinned}
    others = [region for region in supply.booked.usable(needs, supply.regions) if region not in unchangeable]
    if needs.gang or sum(needs.functions.values()) > 1:
        return chooser.choose(needs, unchangeable, others, supply.room_if_empty) is not None
    images = images_offering(chooser.images, needs)
    hosting = (region for region in others if supply.could_host(needs, region.node))
    return any(region.current.device.accepts(image) for region in hosting for image in images)


def _explain_no_device(needs: Shape, chooser: LoadChooser, images: list[Image]) -> Reason:
    supply = chooser.supply
    by_type = sorted(images, key=lambda image: image.type)
    accepting = [region for image in by_type for region in supply.fleet.accepting(image)]
    for region in accepting:
        if barred := supply.quarantine.why_out_of_service(region.name):
            return Reason(code="out-of-service", message=barred.message)
        if region.reported.fault or supply.quarantine.is_pinned(region.name):
            state = f"unhealthy: {region.reported.fault}" if region.reported.fault else "pinned to its image"
            return Reason(code="out-of-service", message=f"{region.id} is {state}")
    if not accepting:
        for image, planned in product(images, supply.regions):
            if planned.current.device.matches_type(image) and (unmet_need := planned.current.device.unmet_need(image)):
                return Reason(code="no-device", message=unmet_need)
    if reason := supply.explain_low_caps(needs, {region.id.node for region in accepting}):
        return reason
    nodes = [supply.fleet.node_infos[node].node for node in supply.by_node if supply.could_host(needs, node)]
    wanted = describe(needs.functions) + (f" for each of {needs.gang} members" if needs.gang else "")
    message = shortfall(needs, nodes, chooser.images) if nodes else None
    message = message or f"no ready node that fits the job can be programmed to offer {wanted}"
    types = sorted({image.type for image in images})
    return Reason(code="no-device", message=f"{message}; its images fit: {', '.join(types) or 'none'}")
