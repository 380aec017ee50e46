"""Works out how many CPUs, GPUs and FPGA cards an attempt holds."""

from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.resources import Allocation, Node
from refab_common.tree import WHOLE, gpu_demand
from refab_scheduler.domain.model.accounting import Amounts


def card_shares(allocation: Allocation, node: Node) -> dict[str, float]:
    """The allocation's share of each card. Regions share a card equally, and so do the instances in a region."""
    cards = {card.name: card for card in node.devices}
    shares: dict[str, float] = {}
    for held in filter(None, (*allocation.instances, allocation.whole)):
        regions = cards[held.device].regions if held.device in cards else ()
        image = next((region.image for region in regions if region.index == held.region), None)
        parts = sum(image.functions.values()) if image and held is not allocation.whole else 1
        shares[held.device] = shares.get(held.device, 0) + 1 / max(1, len(regions)) / max(1, parts)
    return shares


def estimated_amounts(spec: JobSpec, node: Node | None) -> Amounts:
    """For an attempt whose allocation is no longer known. Its node is taken to have been as it is now."""
    cards = node.devices if node else ()
    fpgas = 0.0
    if spec.wants_whole_region or spec.image_path:
        fpgas = 1 / next((len(card.regions) for card in cards if spec.can_use_region_of(card)), 1)
    else:
        images = [(len(card.regions), region.image) for card in cards for region in card.regions if region.image]
        for name, count in spec.functions.items():
            parts = (regions * sum(image.functions.values()) for regions, image in images if name in image.functions)
            fpgas += count / next(parts, count)  # If no image there has the function now, the job is charged a card.
    return Amounts(node.cpus if node and spec.exclusive else spec.cpus, _estimated_gpus(spec, node), fpgas)


def _estimated_gpus(spec: JobSpec, node: Node | None) -> float:
    """A share that was asked for by size is taken to have been on the largest GPU, or a whole GPU if none suits it."""
    if not spec.gpu_memory_bytes or spec.gpus >= 1:
        return spec.gpus
    demands = (gpu_demand(gpu, spec) for gpu in (node.gpus if node else ()))
    return min(filter(None, demands), default=WHOLE) / WHOLE
