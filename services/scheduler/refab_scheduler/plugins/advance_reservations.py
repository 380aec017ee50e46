"""Filters that keep other jobs off what advance reservations hold, and a reservation's own jobs on it.

`refab.plugins.Plugin` documents the methods, and class attributes such as `crowding`. Arrays have one row for each
node, and `among` marks the nodes that earlier filters have left.
"""

from collections.abc import Iterator
from itertools import compress
from math import inf

from refab.plugins import (
    AdvanceReservation,
    Change,
    Column,
    Cycle,
    Extension,
    Host,
    Mask,
    Node,
    NodeInfo,
    Placed,
    Plugin,
    Rejection,
    Shape,
    Submission,
    format_duration,
    format_time,
)

CODE = "advance-reservation"
"""Also the key in `cycle.data` of a sentence about a reservation that has ruled out some node."""

LIMITED_HOSTS = "not-booked/limited"

TYPING_SECONDS = 60
"""A suggested time limit leaves this long for acting on the advice, but at most half of the time that is left."""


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
            reservation = self._blocking_reservation(cycle.shape, host)
            where = ", ".join(_needed_devices(cycle.shape, host, reservation)) or host.node.name
            cycle.data[CODE] = f"the reservation {reservation.name} keeps it off {where}"

    def _blocking_reservation(self, shape: Shape, host: Host) -> AdvanceReservation:
        """The earliest reservation in the way, unless only a later one holds a device of a kind that the job needs."""
        in_the_way = self.cluster.reservations_in_the_way(host, shape)
        return next((one for one in in_the_way if one.nodes or _needed_devices(shape, host, one)), in_the_way[0])

    def _explain_others(self, shape: Shape, hosts: list[Host]) -> Rejection:
        """Names the reservation on the node that stays free for longest."""
        host = max(hosts, key=lambda host: self.cluster.reservations_in_the_way(host, shape)[0].free_at)
        reservation = self._blocking_reservation(shape, host)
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
        if self.cluster.now < first.evict_at and shape.rerun and not first.jobs_warned:
            advice += " or is --evictable"
        change = Change(f"--time {format_duration(limit)}", {"time_limit": limit})
        return Rejection(f"{message}, and {reason}", advice, change=change)


class NotBooked(ReservationFilter):
    """The filter that rules out the nodes on which reservations leave the job too little, even without other jobs.

    It also refuses a job that may not use the reservation that it names, and a longer limit that would run into one.
    """

    stage = 54
    lasting = True

    def admit(self, submission: Submission) -> Rejection | str | None:
        shape = submission.shape
        if not shape.reservation:
            return None
        if refusal := self.cluster.reservation_refusal(shape):
            return Rejection(refusal)
        own = self.cluster.advance_reservations[shape.reservation]
        if shape.longest > (left := own.end - max(own.start, self.cluster.now)):
            return f"the reservation {own.name} has {format_duration(left)} left, and its end will cancel the job"
        return None

    def extend(self, extension: Extension) -> Rejection | None:
        """Objects if a job would then have to be evicted for a reservation, or have another job evicted."""
        new_ends = {one.placed.number: one.ends_at for one in extension.jobs}
        for job, placed, ends_at in extension.jobs:
            if placed.shape.evictable or placed.shape.reservation:
                continue  # It leaves when a reservation needs its resources, whatever its limit is.
            host = self.cluster.host(placed.allocation.node)
            without_limit = placed.shape.model_copy(update={"time_limit": None})
            for reservation in self.cluster.reservations_in_the_way(host, without_limit):
                if ends_at > reservation.free_at and self._takes_from(reservation, host, placed, new_ends):
                    longest = int(reservation.free_at - placed.since)
                    allowed = f"a limit of up to {format_duration(longest)} would not, and " if longest > 0 else ""
                    return Rejection(
                        f"a longer limit would make job {job} run into the reservation {reservation.name}, which "
                        f"needs its place on {host.node.name} from {format_time(reservation.free_at)}",
                        f"{allowed}an operator may give more",
                    )
        return None

    def _takes_from(self, reservation: AdvanceReservation, host: Host, job: Placed, ends: dict[int, float]) -> bool:
        """Whether the job is on what the reservation holds, or the jobs that stay would use what it sets aside."""
        if reservation.holds_part_of(job.allocation):
            return True
        staying = []
        for placed in self.cluster.placed(host):
            shape = placed.shape
            ends_at = ends.get(placed.number, placed.since + (shape.time_limit or inf))
            if ends_at > reservation.free_at and not (placed.leaving or shape.evictable or shape.reservation):
                staying.append(placed.allocation)
        part = NodeInfo(self.cluster.unbooked_part(host, job.shape.model_copy(update={"time_limit": None})))
        for allocation in staying:
            part.add(allocation)
        return part.free_millicpus < 0 or part.free_memory < 0

    def filter(self, cycle: Cycle, among: Mask) -> Column | None:
        cluster, shape = self.cluster, cycle.shape
        if not (cluster.advance_reservations or shape.reservation):
            return None
        if (change := cluster.next_reservation_in_the_way(shape)) is not None:
            cycle.retry_in(change - cluster.now)  # Nodes should not be kept free for a job that can no longer use them.
        room = cycle.room.copy()
        limited = cycle.data[LIMITED_HOSTS] = []
        for host in self._restricted_hosts(shape, among):
            part = cluster.unbooked_part(host, shape)
            capacity = self._capacity(part, shape)
            is_elsewhere = shape.reservation and not self._is_on_reservation(host, shape)
            # If the whole node cannot hold the job either, the filter that knows why is left to say so.
            if is_elsewhere or capacity < self._capacity(host.node, shape):
                room[host.row] = capacity
                limited.append(host)
                if not capacity or _loses_devices(shape, host.node, part):
                    self._note(cycle, host)
        if shape.functions and limited and not shape.reservation:
            # A node without cards passes this filter. If only such nodes are left, the reservation is the real reason.
            left = compress(cluster.hosts, room)
            if not any(self._capacity(host.node, shape) for host in left):
                return room * 0
        return room

    def _is_on_reservation(self, host: Host, shape: Shape) -> bool:
        own = self.cluster.advance_reservations.get(shape.reservation or "")
        return bool(own and own.state == "active" and host.node.name in own.all_nodes and not own.failed)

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
            return self._explain_others(shape, cycle.data[LIMITED_HOSTS])
        if refusal := self.cluster.reservation_refusal(shape):
            return Rejection(refusal, code="reservation-ended")
        own = self.cluster.advance_reservations[shape.reservation]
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


def _needs_kind(shape: Shape, kind: str) -> bool:
    """Whether the job needs a device of the kind, which is `gpu` or `fpga`."""
    return bool(shape.gpus) if kind == "gpu" else bool(shape.functions) or shape.wants_whole_region


def _needed_devices(shape: Shape, host: Host, reservation: AdvanceReservation) -> list[str]:
    """The reservation's devices on the node that are of a kind which the job needs."""
    return [str(one) for one in reservation.devices if one.node == host.node.name and _needs_kind(shape, one.kind)]


def _loses_devices(shape: Shape, node: Node, part: Node) -> bool:
    """Whether the part of the node lacks some of its devices of a kind that the job needs."""
    loses_gpus = _needs_kind(shape, "gpu") and len(part.gpus) < len(node.gpus)
    return loses_gpus or (_needs_kind(shape, "fpga") and len(part.devices) < len(node.devices))
