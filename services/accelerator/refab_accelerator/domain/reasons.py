"""The plan in words, for `refab why`. They name times of day, so that they stay true without being sent again."""

from collections.abc import Iterable

from refab_accelerator.domain.planner import Planner
from refab_accelerator.domain.records import Demand, Load
from refab_accelerator.domain.supply import serves
from refab_common.contracts.base import Reason, rfc3339
from refab_common.contracts.jobs import Shape
from refab_common.contracts.resources import Image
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
    for setback in planner.quarantine.setbacks.values():
        if setback.standing == "open" and any(image.key == setback.image for image in images):
            return Reason(code="load-failed", message=f"a load on {setback.region} failed: {setback.error}")
    if _could_ever_serve(needs, planner):
        return Reason(code="regions-busy", message="every region that could be reprogrammed for it is in use")
    return _no_device(needs, planner, sorted({image.type for image in images}))


def _progress(load: Load, planner: Planner) -> Reason:
    site = planner.fleet.site(load.region)
    seconds = planner.fleet.load_seconds(site) if site else None
    if site and site.jobs:
        takes = f", which takes about {format_duration(seconds)}" if seconds else ""
        then = f"{load.image.name} is then loaded{takes}" if load.image else "it is then kept for this job"
        return Reason(code="draining", message=f"{load.region} is being drained of {plural(site.jobs, 'job')}; {then}")
    if not load.image:
        return Reason(code="draining", message=f"{load.region} is being cleared for it")
    if load.error and load.stage == "due":
        return Reason(code="load-failed", message=f"a load on {load.region} failed: {load.error}")
    due = f", and should be ready at {rfc3339(load.at + seconds)[11:19]} UTC" if seconds and load.at else ""
    return Reason(code="reprogramming", message=f"{load.image.name} is being loaded on {load.region}{due}")


def _could_ever_serve(needs: Shape, planner: Planner) -> bool:
    for node, spots in planner.supply.on.items():
        kept = {spot: spot.offers for spot in spots if spot.site.device.fixed or spot.pinned}
        others = [spot for spot in spots if spot not in kept]
        if sum(needs.functions.values()) == 1:
            types = {spot.site.device.type for spot in others}
            able = serves((image for image in planner.images if image.type in types), needs)
        else:
            able = bool(planner.combine(needs, kept, others))
        if able and planner.supply.could_host(needs, node):
            return True
    return False


def _no_device(needs: Shape, planner: Planner, types: list[str]) -> Reason:
    for site in (site for device_type in types for site in planner.fleet.changeable(device_type)):
        if barred := planner.quarantine.barred(site.name):
            return Reason(code="out-of-service", message=barred.message)
        if site.region.fault or planner.quarantine.is_pinned(site.name):
            state = f"unhealthy: {site.region.fault}" if site.region.fault else "pinned to its image"
            return Reason(code="out-of-service", message=f"{site.id} is {state}")
    wanted = " and ".join(f"{count} x {name}" for name, count in needs.functions.items())
    message = f"no ready node that fits the job can be programmed to offer {wanted}"
    return Reason(code="no-device", message=f"{message}; its images fit: {', '.join(types) or 'none'}")
