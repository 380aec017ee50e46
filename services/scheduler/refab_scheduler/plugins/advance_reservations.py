"""Filters that keep other jobs off what advance reservations hold, and a reservation's own jobs on it.

`refab.plugins.Plugin` documents the methods, and class attributes such as `crowding`. Arrays have one row for each
node, and `among` marks the nodes that earlier filters have left.
"""

from collections.abc import Iterator
from itertools import compress

from refab.plugins import (
    AdvanceReservation,
    Change,
    Column,
    Cycle,
    Host,
    Mask,
    Node,
    NodeInfo,
    Plugin,
    Rejection,
    Shape,
    format_duration,
    format_time,
)

CODE = "advance-reservation"
"""Also the key in `cycle.data` of a sentence about a reservation that has ruled out some node."""

TYPING_SECONDS = 60
"""A suggested time limit leaves this long for acting on the advice, or half of the time that is left if that is less."""


class ReservationFilter(Plugin):
    """The base class of the two filters. It finds the nodes that concern a shape, and explains a reservation."""

    code = CODE

    def _restricted_hosts(self, shape: Shape, among: Mask) -> Iterator[Host]:
        """The nodes of which the shape may use only a part, or nothing."""
        if shape.reservation:
            return compress(self.cluster.hosts, among)
        hosts = (host for host in self.cluster.booked_hosts() if among[host.row])
        return (host for host in hosts if self.cluster.reservations_in_the_way(host, shape))

    def _note(self, cycle: Cycle, host: Host) -> None:
        """Remembers a node that this filter has ruled out. Another filter may rule out the last one."""
        if cycle.explaining and CODE not in cycle.data and not cycle.shape.reservation:
            reservation = self._culprit(cycle.shape, host)
            cycle.data[CODE] = f"the reservation {reservation.name} keeps it off {host.node.name}"

    def _culprit(self, shape: Shape, host: Host) -> AdvanceReservation:
        """The earliest reservation in the way, unless only a later one holds a device of a kind that the job needs."""
        in_the_way = self.cluster.reservations_in_the_way(host, shape)
        needs = {"gpu": bool(shape.gpus), "fpga": bool(shape.functions) or shape.wants_whole_region}
        on_devices = (one for one in in_the_way if one.nodes or any(needs[device.kind] for device in one.devices))
        return next(on_devices, in_the_way[0])

    def _explain_others(self, shape: Shape, hosts: list[Host]) -> Rejection:
        """Names the reservation on the node that stays free for longest."""
        host = max(hosts, key=lambda host: self.cluster.reservations_in_the_way(host, shape)[0].free_at)
        reservation = self._culprit(shape, host)
        node = host.node.name
        devices = ", ".join(device.name for device in reservation.devices if device.node == node)
        held = f"{devices} and some CPUs and memory of {node}" if devices else node
        message = f"the reservation {reservation.name} holds {held} {reservation.describe_span()}"
        if shape.reservation:
            return Rejection(message, "it starts when other jobs on that node end")
        first = self.cluster.reservations_in_the_way(host, shape)[0]
        if first.state == "active" and first.is_for(shape):
            change = Change(f"--reservation {first.name}", {"reservation": first.name})
            return Rejection(message, "the job may use that reservation if it names it", change=change)
        left = first.free_at - self.cluster.now
        limit = int(left - min(TYPING_SECONDS, left / 2))
        if limit < 2:
            return Rejection(message, "it can start there once the reservation is over")
        reason = "its time limit is too long" if shape.time_limit else "it has no time limit"
        advice = f"it can start there after the reservation, or before if it ends by {format_time(first.free_at)}"
        if self.cluster.now < first.evict_at and shape.rerun:
            advice += " or is --evictable"
        change = Change(f"--time {format_duration(limit)}", {"time_limit": limit})
        return Rejection(f"{message}, and {reason}", advice, change=change)


class NotBooked(ReservationFilter):
    """Rules out the nodes on which reservations leave the job too little, even if no other job were there."""

    stage = 54
    lasting = True

    def filter(self, cycle: Cycle, among: Mask) -> Column | None:
        cluster, shape = self.cluster, cycle.shape
        if not (cluster.advance_reservations or shape.reservation):
            return None
        if (change := cluster.next_reservation_in_the_way(shape)) is not None:
            cycle.retry_in(change - cluster.now)  # Nodes should not be kept free for a job that can no longer use them.
        room = cycle.room.copy()
        ruled_out = []
        for host in self._restricted_hosts(shape, among):
            usable = self._capacity(cluster.unbooked_part(host, shape), shape)
            # If the whole node cannot hold the job either, the filter that knows why is left to say so.
            if shape.reservation or usable < self._capacity(host.node, shape):
                room[host.row] = usable
                ruled_out.append(host)
        cycle.data["booked hosts"] = ruled_out
        if closed := [host for host in ruled_out if not room[host.row]]:
            self._note(cycle, closed[0])
            if shape.functions and not any(self._capacity(host.node, shape) for host in compress(cluster.hosts, room)):
                return room * 0  # No image could be loaded on the other nodes, so the reservation is the real reason.
        return room

    def _capacity(self, node: Node, shape: Shape) -> int:
        """How many such jobs the empty node would hold, given the best images."""
        if not node.cpus:
            return 0
        empty = NodeInfo(node)
        room = empty.lump_room(shape)
        if shape.wants_whole_region:
            return min(room, len(empty.whole_regions(shape)))
        for name, count in shape.functions.items():
            images = [image for image in self.cluster.images() if name in image.functions]
            instances = 0
            for device in node.devices:
                loadable = (image.functions[name] for image in images if device.accepts(image) and not device.fixed)
                most = max(loadable, default=0)
                for region in device.regions:
                    if not (region.barred or region.fault):
                        instances += max(region.offers.get(name, 0), 0 if region.pinned else most)
            room = min(room, instances // count)
        return room

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        shape = cycle.shape
        if not shape.reservation:
            return self._explain_others(shape, cycle.data["booked hosts"])
        own = self.cluster.advance_reservations.get(shape.reservation)
        if not own:
            return Rejection(f"its reservation {shape.reservation} is over", code="reservation-ended")
        if own.state != "active":
            message = f"its reservation {own.name} starts at {format_time(own.start)}"
            return Rejection(message, "it starts then", code="reservation-not-started")
        if own.failed:
            message = f"its reservation {own.name} holds {', '.join(own.failed)}, which is out of service"
            return Rejection(message, "it starts once that is back, or is replaced", code="reservation-out-of-service")
        message = f"it does not fit on the nodes and devices of its reservation {own.name}"
        advice = "`refab reservations list` shows what that holds, and `refab images list` what its cards can offer"
        change = Change("no --reservation", {"reservation": None})
        return Rejection(message, advice, code="not-in-reservation", change=change)

    def expected_start(self, cycle: Cycle) -> float | None:
        own = self.cluster.advance_reservations.get(cycle.shape.reservation or "")
        return own.start if own and own.state != "active" else None


class UnbookedRoom(ReservationFilter):
    """Limits each node to the jobs that fit in what is free there and that reservations leave to them."""

    stage = 66
    crowding = True

    def filter(self, cycle: Cycle, among: Mask) -> Column | None:
        if not self.cluster.advance_reservations:
            return None
        room = cycle.room.copy()
        for host in self._restricted_hosts(cycle.shape, among):
            room[host.row] = self.cluster.unbooked_room(host, cycle.shape)
            if not room[host.row]:
                self._note(cycle, host)
        return room

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        shape = cycle.shape
        if not shape.reservation:
            return self._explain_others(shape, list(self._restricted_hosts(shape, among)))
        # The code lets the accelerator's reason take this one's place, when an image is being loaded for the job.
        code = (
            "function-busy" if shape.functions else "regions-busy" if shape.wants_whole_region else "reservation-busy"
        )
        message = f"its reservation {shape.reservation} has too little free for it"
        return Rejection(message, "it starts when running jobs end", code=code)
