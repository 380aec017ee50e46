"""The plan in words, for `refab why`. They name times of day, so that they stay true without being sent again."""

from collections.abc import Iterable
from itertools import product

from refab_accelerator.domain.planner import Planner
from refab_accelerator.domain.records import Demand, Load
from refab_accelerator.domain.supply import copies, serves
from refab_common.contracts.base import Reason, rfc3339
from refab_common.contracts.jobs import Shape
from refab_common.contracts.resources import Image
from refab_common.instances import describe, shortfall
from refab_common.units import format_duration, plural


def explain(demand: Demand, planner: Planner, catalogue: Iterable[Image]) -> Reason | None:
    """None if the scheduler's own reason says all."""
    needs = demand.needs
    if load := planner.result.awaited.get(demand.shape):
        return _progress(load, planner)
    if needs.wants_whole_region or planner.supply.is_offered(needs):
        return None
    images = [image for image in catalogue if serves([image], needs)]
    for name in needs.functions:
        offering = [image for image in images if name in image.functions]
        if planner.supply.offering[name]:
            continue
        if not offering:
            return Reason(code="no-image", message=f"no image offers the function {name}")
        if all(verdicts := [planner.quarantine.of_image(image.key) for image in offering]):
            return verdicts[0]
    for failure in planner.quarantine.failures.values():
        if failure.standing == "open" and any(image.key == failure.image for image in images):
            return Reason(code="load-failed", message=f"a load on {failure.region} failed: {failure.error}")
    if reason := _lack_of_room(needs, planner):
        return reason
    if _could_ever_serve(needs, planner):
        message = "the regions that could be reprogrammed for it are in use, or kept for other jobs"
        return Reason(code="regions-busy", message=message)
    return _no_device(needs, planner, images)


def _progress(load: Load, planner: Planner) -> Reason:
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


def _lack_of_room(needs: Shape, planner: Planner) -> Reason | None:
    """If idle regions would be loaded for it, were their nodes not full."""
    supply = planner.supply
    if not (choice := planner.choose_spare(needs, supply.room_if_empty)):
        return None
    for node, regions in supply.on.items():
        loaded = {region: image.functions for region, image in choice if image and region.node == node}
        usable = copies(needs, [loaded.get(region, region.free) for region in regions])
        members = min(usable, supply.room_if_empty(needs, node), needs.gang or 1)
        if loaded and supply.room(needs, node) < members:
            return supply.lack(needs, node, members)
    return None


def _could_ever_serve(needs: Shape, planner: Planner) -> bool:
    supply = planner.supply
    kept = {region: region.offers for region in supply.regions if region.current.device.fixed or region.pinned}
    others = [region for region in supply.regions if region not in kept]
    if needs.gang or sum(needs.functions.values()) > 1:
        return planner.spread(needs, kept, others, supply.room_if_empty) is not None
    images = [image for image in planner.images if serves([image], needs)]
    return any(
        any(map(region.current.device.accepts, images)) and supply.could_host(needs, region.node) for region in others
    )


def _no_device(needs: Shape, planner: Planner, images: list[Image]) -> Reason:
    for region in (
        region for image in sorted(images, key=lambda one: one.type) for region in planner.fleet.accepting(image)
    ):
        if barred := planner.quarantine.barred(region.name):
            return Reason(code="out-of-service", message=barred.message)
        if region.reported.fault or planner.quarantine.is_pinned(region.name):
            state = f"unhealthy: {region.reported.fault}" if region.reported.fault else "pinned to its image"
            return Reason(code="out-of-service", message=f"{region.id} is {state}")
    supply = planner.supply
    fitting = {region.id.node for image in images for region in planner.fleet.accepting(image)}
    if not fitting:
        for image, planned in product(images, supply.regions):
            if planned.current.device.matches_type(image) and (unmet_need := planned.current.device.unmet_need(image)):
                return Reason(code="no-device", message=unmet_need)
    if reason := supply.caps_too_low(needs, fitting):
        return reason
    nodes = [planner.fleet.node_infos[node].node for node in supply.on if supply.could_host(needs, node)]
    wanted = describe(needs.functions) + (f" for each of {needs.gang} members" if needs.gang else "")
    message = nodes and shortfall(needs, nodes, planner.images)
    message = message or f"no ready node that fits the job can be programmed to offer {wanted}"
    types = sorted({image.type for image in images})
    return Reason(code="no-device", message=f"{message}; its images fit: {', '.join(types) or 'none'}")
