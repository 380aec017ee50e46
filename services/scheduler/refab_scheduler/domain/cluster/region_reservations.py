"""Short-lived rules about which shape may use which accelerator region."""

from collections.abc import Callable
from dataclasses import dataclass

from refab_common.contracts.jobs import Shape
from refab_common.contracts.resources import Allocation, RegionId
from refab_common.core import Core, Records
from refab_common.tree import RegionKey
from refab_scheduler.domain.model.pending import PendingWork


@dataclass(slots=True)
class RegionReservation:
    """A freshly loaded region is reserved for the shape that it was loaded for."""

    region: RegionId
    shape: str
    until: float
    avoided: bool = False
    """Reverses the rule: the region has just failed the shape's job, so that shape alone may not use it."""


class RegionReservations:
    """The reservations that are in force. A freshly loaded region is reserved for `seconds` at most."""

    def __init__(self, core: Core, pending: PendingWork, seconds: float) -> None:
        self._core = core
        self._pending = pending
        self._seconds = seconds
        self.by_key = Records(core, "keeps", RegionReservation)  # The stored kind keeps an older name.

    def reserve(self, region: RegionId, shape: str) -> None:
        self.by_key.put(str(region), RegionReservation(region, shape, self._core.now + self._seconds))

    def avoid(self, allocation: Allocation, seconds: float) -> None:
        """If the allocation is for a whole region, keep its shape out of that region for a while."""
        if whole := allocation.whole:
            region = RegionId(node=allocation.node, device=whole.device, index=whole.region)
            reservation = RegionReservation(region, allocation.shape, self._core.now + seconds, avoided=True)
            self.by_key.put(f"{region} {allocation.shape}", reservation)

    def end_where(self, is_over: Callable[[RegionReservation], object], frees_room: bool = True) -> None:
        """End the reservations that `is_over` picks. With `frees_room`, waiting jobs are then tried on their nodes."""
        for key, reservation in list(self.by_key.items()):
            if is_over(reservation):
                self.by_key.drop(key)
                if frees_room:
                    self._pending.freed_nodes.add(reservation.region.node)

    def closed_to(self, node: str, shape: Shape) -> set[RegionKey]:
        """The node's regions that are reserved for other shapes, or that this shape must avoid."""
        regions = (one.region for one in self.by_key.values() if (one.shape == shape.id) == one.avoided)
        return {(region.device, region.index) for region in regions if region.node == node}
