"""Says which jobs may use which booked resources. The scheduler and the accelerator both go by these rules."""

from collections.abc import Iterable

from refab_common.contracts.jobs import Shape
from refab_common.contracts.reservations import AdvanceReservation


class ReservationIndex:
    """The advance reservations that are not over, by name and by node. Its owner makes a new one at each change."""

    def __init__(self, reservations: Iterable[AdvanceReservation]) -> None:
        ordered = sorted(reservations, key=lambda one: (one.start, one.name))
        self.by_name = {one.name: one for one in ordered if not one.is_over}
        self.by_node: dict[str, list[AdvanceReservation]] = {}
        for reservation in self.by_name.values():
            for node in reservation.all_nodes:
                self.by_node.setdefault(node, []).append(reservation)

    def of(self, shape: Shape) -> AdvanceReservation | None:
        """The reservation that the shape names. A later one of that name may be for other users, and does not count."""
        reservation = self.by_name.get(shape.reservation or "")
        return reservation if reservation and reservation.is_for(shape) else None

    def others_on(self, node: str, shape: Shape) -> list[AdvanceReservation]:
        """The node's reservations that a job of the shape must respect, earliest first.

        A local job takes no resources, and the job of a reservation is cancelled before any later one starts.
        """
        found = [] if shape.local else self.by_node.get(node, [])
        if own := self.of(shape):
            return [other for other in found if other is not own and other.start < own.end]
        return found

    def in_the_way(self, node: str, shape: Shape, now: float) -> list[AdvanceReservation]:
        """The node's reservations whose resources a job of the shape may not use if it starts now."""
        return [other for other in self.others_on(node, shape) if now >= other.last_start_for(shape)]

    def may_use_node(self, node: str, shape: Shape, now: float) -> bool:
        """Whether a job of the shape may start on some part of the node now."""
        if shape.reservation:
            own = self.of(shape)
            return bool(own and own.state == "active" and node in own.all_nodes)
        return not any(other.nodes for other in self.in_the_way(node, shape, now))

    def may_use_device(self, node: str, device: str, shape: Shape, now: float) -> bool:
        if shape.reservation:
            own = self.of(shape)
            return bool(own and own.state == "active" and own.holds(node, device))
        return not any(other.holds(node, device) for other in self.in_the_way(node, shape, now))

    def next_change_for(self, shape: Shape, now: float) -> float | None:
        """The next time at which a reservation gets into the shape's way."""
        if shape.reservation:
            return None
        last_starts = (reservation.last_start_for(shape) for reservation in self.by_name.values())
        return min((at for at in last_starts if at > now), default=None)
