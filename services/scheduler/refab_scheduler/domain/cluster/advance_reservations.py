"""The table of advance reservations, and the part of a node that they leave to a job."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from refab_common.contracts.jobs import Shape
from refab_common.contracts.policy import DEFAULT_NAMESPACE
from refab_common.contracts.reservations import AdvanceReservation
from refab_common.contracts.resources import Allocation, Node
from refab_common.core import Core, Records
from refab_common.errors import NotFound
from refab_common.placement.reservation_index import ReservationIndex
from refab_common.tree import NodeInfo, millis
from refab_common.units import format_time
from refab_scheduler.domain.model.accounting import Booking
from refab_scheduler.domain.queues.table import QueueTable

ENDED_KEPT = 200
"""This many reservations that are over stay in the table, to be listed and to explain refusals."""

ShapedAllocations = Sequence[tuple[Allocation, Shape]]


@dataclass(slots=True)
class AdvanceReservationRecord:
    reservation: AdvanceReservation
    key: str
    """The key of the request that added it."""
    idle_since: float | None = None
    """Since when it has been active without an unfinished job."""
    spared_tickets: list[int] = field(default_factory=list)
    """The attempts whose time limits an operator has extended into it. They are not evicted for it."""
    namespace: str = DEFAULT_NAMESPACE
    """The namespace that is charged for it, unless it names one."""
    bookings: list[Booking] = field(default_factory=list)
    """What it is being charged for. `BookingAccounts` keeps them."""


class AdvanceReservations:
    """The stored advance reservations. Only the parts in `domain/reservations` change them.

    A reservation of devices also *sets aside* some CPUs and memory on their nodes, so that its jobs can run there.
    """

    def __init__(self, core: Core, queues: QueueTable) -> None:
        self._core = core
        self._queues = queues
        self.records = Records(core, "advance-reservations", AdvanceReservationRecord)

    def reindex(self) -> None:
        self.index = ReservationIndex(record.reservation for record in self.records.values())

    def save(self, reservation: AdvanceReservation, key: str | None = None, namespace: str = "") -> None:
        """Stores a changed reservation, or with the `key` and the `namespace` of its request a new one."""
        name = reservation.name
        record = self.records.get(name)
        if key is not None or record is None:
            # The jobs of an earlier reservation with this name may still be stopping, and are charged when they have.
            bookings = record.bookings if record else []
            record = AdvanceReservationRecord(reservation, key or "", namespace=namespace, bookings=bookings)
        self.records.put(name, record).reservation = reservation
        if reservation.is_over:
            over = (one.reservation for one in self.records.values() if one.reservation.is_over)
            for old in sorted(over, key=lambda one: (one.ended_at, one.name))[:-ENDED_KEPT]:
                self.records.drop(old.name)
        self.reindex()

    def spare(self, ticket: int, node: str) -> None:
        """Keeps the node's present reservations from evicting the attempt with this ticket."""
        for reservation in self.index.by_node.get(node, ()):
            self.records.put(reservation.name, self.records[reservation.name]).spared_tickets.append(ticket)

    def listed(self, ended: bool) -> tuple[AdvanceReservation, ...]:
        found = (record.reservation for record in self.records.values() if ended or not record.reservation.is_over)
        return tuple(sorted(found, key=lambda one: (one.start, one.name)))

    def find(self, name: str) -> AdvanceReservation:
        if name not in self.records:
            raise NotFound(_unknown(name))
        return self.records[name].reservation

    def refusal(self, shape: Shape) -> str | None:
        """Why the job cannot use the reservation that it names. None if it can, or if it names none."""
        if not (name := shape.reservation):
            return None
        if name not in self.records:
            return _unknown(name)
        reservation = self.records[name].reservation
        if reservation.is_over:
            return f"{describe_end(reservation)}; name another or none, which for a rescue is --reset reservation"
        if not reservation.is_for(shape):
            return f"the reservation {name} is for other users; `refab reservations list` shows who may use it"
        return None

    def allocations_on(self, node_info: NodeInfo) -> ShapedAllocations:
        """The allocations that take CPUs and memory of the node, each with its shape."""
        return [(one, self._queues.by_id[one.shape].shape) for one in node_info.allocations.values() if not one.local]

    def restricts(self, node: str, shape: Shape, wait: float = 0) -> bool:
        """Whether a job that starts after `wait` seconds may be kept from some part of the node."""
        if shape.reservation:
            return True
        return node in self.index.by_node and bool(self.index.in_the_way(node, shape, self._core.now + wait))

    def usable_part(self, node: Node, shape: Shape, sharing: ShapedAllocations, wait: float = 0) -> Node:
        """The node without what a job of the shape may not use, if the job starts after `wait` seconds.

        `sharing` are allocations on the node. Those that may use what is set aside are counted as using it, so that
        their CPUs and memory are not taken off the node twice.
        """
        index, at = self.index, self._core.now + wait
        in_the_way = index.in_the_way(node.name, shape, at)
        if not index.may_use_node(node.name, shape, at) or (in_the_way and shape.exclusive):
            return node.model_copy(update={"cpus": 0, "memory_bytes": 0, "gpus": (), "devices": ()})
        cpus, memory = node.cpus, node.memory_bytes
        for reservation in in_the_way:
            together = [other for other in in_the_way if other.start <= reservation.start < other.end]
            unused = [unused_part(other, node, sharing) for other in together]
            leaving = [one for one, its_shape in sharing if self._leaves_before(its_shape, together, at)]
            withheld_cpus = sum(amount for amount, _ in unused) - sum(one.cpus for one in leaving)
            withheld_memory = sum(amount for _, amount in unused) - sum(one.memory_bytes for one in leaving)
            cpus = min(cpus, node.cpus - withheld_cpus)
            memory = min(memory, node.memory_bytes - withheld_memory)
        # The default amounts of several reservations can add up to more than a small node has.
        own = index.of(shape)
        least_cpus, least_memory = own.set_aside_on(node) if own else (0, 0)
        usable = {
            "cpus": max(cpus, least_cpus),
            "memory_bytes": max(memory, least_memory),
            "gpus": tuple(gpu for gpu in node.gpus if index.may_use_device(node.name, gpu.name, shape, at)),
            "devices": tuple(card for card in node.devices if index.may_use_device(node.name, card.name, shape, at)),
        }
        return node.model_copy(update=usable)

    def _leaves_before(self, shape: Shape, reservations: list[AdvanceReservation], now: float) -> bool:
        """Whether a job of the shape that runs now is sure to be gone when these reservations start."""
        if own := self.index.of(shape):
            return all(own.end <= other.start for other in reservations)
        return all(now < other.last_start_for(shape) for other in reservations)

    def draft(self, node_info: NodeInfo, shape: Shape, for_planning: bool = False) -> NodeInfo:
        """A copy of the node and its allocations, without what a job of the shape may not use now.

        A planner removes allocations from the copy. `for_planning` therefore counts only the reservations' own
        allocations as using what is set aside, since the end of any other would not free that for the shape.
        """
        draft = node_info.copy()
        if self.restricts(node_info.node.name, shape):
            sharing = [one for one in self.allocations_on(node_info) if one[1].reservation or not for_planning]
            draft.describe(self.usable_part(node_info.node, shape, sharing))
        return draft

    def withholds_room(self, node_info: NodeInfo, shape: Shape) -> bool:
        """Whether the node has the CPUs, memory and GPUs for the job only if those of reservations are counted."""
        if shape.reservation or not node_info.lump_room(shape):
            return False
        return not self.draft(node_info, shape).lump_room(shape)

    def allows(self, node_info: NodeInfo, allocation: Allocation, shape: Shape, wait: float = 0) -> bool:
        """Whether an allocation that exists may start a job after `wait` seconds."""
        if not self.restricts(allocation.node, shape, wait):
            return True
        sharing = self.allocations_on(node_info)
        usable = self.usable_part(node_info.node, shape, sharing, wait)
        names = {device.name for device in usable.devices} | {gpu.name for gpu in usable.gpus}
        has_cpus = sum(millis(one.cpus) for one, _ in sharing) <= millis(usable.cpus)
        has_memory = sum(one.memory_bytes for one, _ in sharing) <= usable.memory_bytes
        return has_cpus and has_memory and names.issuperset(allocation.device_names)


def unused_part(reservation: AdvanceReservation, node: Node, allocations: ShapedAllocations) -> tuple[float, int]:
    """The CPUs and the memory that the reservation sets aside on the node, less those of its own allocations."""
    own = [allocation for allocation, shape in allocations if shape.reservation == reservation.name]
    cpus, memory = reservation.set_aside_on(node)
    return max(0, cpus - sum(one.cpus for one in own)), max(0, memory - sum(one.memory_bytes for one in own))


def describe_end(reservation: AdvanceReservation) -> str:
    how = {"ended": "ended", "released": "was released for lack of jobs", "removed": "was removed"}[reservation.state]
    return f"the reservation {reservation.name} {how} at {format_time(reservation.ended_at or 0)}"


def _unknown(name: str) -> str:
    return f"there is no reservation {name!r}; `refab reservations list` shows those that there are"
