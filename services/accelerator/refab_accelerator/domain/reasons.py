"""Explains the plan for `refab why`. Reasons name times of day, so that they stay true without being sent again."""

from collections.abc import Iterable
from itertools import product

from refab_accelerator.domain.planner import Planner
from refab_accelerator.domain.records import Demand, Load
from refab_accelerator.domain.supply import jobs_served, offers_any
from refab_common.contracts.base import Reason, rfc3339
from refab_common.contracts.jobs import Shape
from refab_common.contracts.resources import Image
from refab_common.instances import describe, shortfall
from refab_common.units import format_duration, plural


def explain(demand: Demand, planner: Planner, catalogue: Iterable[Image]) -> Reason | None:
    """Returns why the jobs wait, or None if the scheduler's own reason already says it."""
    needs = demand.needs
    if load := planner.result.awaited.get(demand.shape):
        return _explain_load(load, planner)
    if needs.wants_whole_region or planner.supply.is_loaded(needs):
        return None
    images = [image for image in catalogue if offers_any([image], needs)]
    for name in needs.functions:
        offering = [image for image in images if name in image.functions]
        if planner.supply.offering[name]:
            continue
        if not offering:
            return Reason(code="no-image", message=f"no image offers the function {name}")
        if all(verdicts := [planner.quarantine.why_image_is_quarantined(image.key) for image in offering]):
            return verdicts[0]
    for failure in planner.quarantine.failures.values():
        if failure.standing == "open" and any(image.key == failure.image for image in images):
            return Reason(code="load-failed", message=f"a load on {failure.region} failed: {failure.error}")
    if reason := _explain_full_node(needs, planner):
        return reason
    if _could_ever_serve(needs, planner):
        message = "the regions that could be reprogrammed for it are in use, or kept for other jobs"
        return Reason(code="regions-busy", message=message)
    return _explain_no_device(needs, planner, images)


def _explain_load(load: Load, planner: Planner) -> Reason:
    region = planner.fleet.region(load.region)
    seconds = planner.fleet.load_seconds(region) if region else None
    if region and region.jobs:
        takes = f", which takes about {format_duration(seconds)}" if seconds else ""
        then = f"{load.image.name} is then loaded{takes}" if load.image else "it is then kept for this job"
        return Reason(
            code="draining", message=f"{load.region} is being drained of {plural(region.jobs, 'job')}; {then}"
        )
    if not load.image:
        return Reason(code="draining", message=f"{load.region} is being cleared for it")
    if load.error and load.stage == "due":
        return Reason(code="load-failed", message=f"a load on {load.region} failed: {load.error}")
    due = f", and should be ready at {rfc3339(load.at + seconds)[11:19]} UTC" if seconds and load.at else ""
    return Reason(code="reprogramming", message=f"{load.image.name} is being loaded on {load.region}{due}")


def _explain_full_node(needs: Shape, planner: Planner) -> Reason | None:
    """Returns a reason if idle regions would be loaded for the job, but their node has no room for it."""
    supply = planner.supply
    if not (choice := planner.chooser.choose_spare(needs, supply.room_if_empty)):
        return None
    for node, regions in supply.by_node.items():
        loaded = {region: image.functions for region, image in choice if image and region.node == node}
        usable = jobs_served(needs, [loaded.get(region, region.free) for region in regions])
        members = min(usable, supply.room_if_empty(needs, node), needs.gang or 1)
        if loaded and supply.room(needs, node) < members:
            return supply.explain_lack_of_room(needs, node, members)
    return None


def _could_ever_serve(needs: Shape, planner: Planner) -> bool:
    """Whether the regions in service could hold the job if no other job used them."""
    supply = planner.supply
    unchangeable = {region: region.offers for region in supply.regions if region.current.device.fixed or region.pinned}
    others = [region for region in supply.regions if region not in unchangeable]
    if needs.gang or sum(needs.functions.values()) > 1:
        return planner.chooser.choose(needs, unchangeable, others, supply.room_if_empty) is not None
    images = [image for image in planner.images if offers_any([image], needs)]
    hosting = (region for region in others if supply.could_host(needs, region.node))
    return any(region.current.device.accepts(image) for region in hosting for image in images)


def _explain_no_device(needs: Shape, planner: Planner, images: list[Image]) -> Reason:
    by_type = sorted(images, key=lambda image: image.type)
    accepting = [region for image in by_type for region in planner.fleet.accepting(image)]
    for region in accepting:
        if barred := planner.quarantine.why_out_of_service(region.name):
            return Reason(code="out-of-service", message=barred.message)
        if region.reported.fault or planner.quarantine.is_pinned(region.name):
            state = f"unhealthy: {region.reported.fault}" if region.reported.fault else "pinned to its image"
            return Reason(code="out-of-service", message=f"{region.id} is {state}")
    supply = planner.supply
    if not accepting:
        for image, planned in product(images, supply.regions):
            if planned.current.device.matches_type(image) and (unmet_need := planned.current.device.unmet_need(image)):
                return Reason(code="no-device", message=unmet_need)
    if reason := supply.explain_low_caps(needs, {region.id.node for region in accepting}):
        return reason
    nodes = [planner.fleet.node_infos[node].node for node in supply.by_node if supply.could_host(needs, node)]
    wanted = describe(needs.functions) + (f" for each of {needs.gang} members" if needs.gang else "")
    message = shortfall(needs, nodes, planner.images) if nodes else None
    message = message or f"no ready node that fits the job can be programmed to offer {wanted}"
    types = sorted({image.type for image in images})
    return Reason(code="no-device", message=f"{message}; its images fit: {', '.join(types) or 'none'}")
