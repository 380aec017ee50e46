"""Charges advance reservations for what they hold and their own jobs do not use."""

from collections.abc import Iterator
from dataclasses import dataclass

from refab_common.contracts.reservations import AdvanceReservation
from refab_common.contracts.resources import Node
from refab_common.core import Core, Records
from refab_scheduler.domain.cluster.advance_reservations import AdvanceReservations
from refab_scheduler.domain.model.accounting import NEVER, Amounts, Booking, Entry, EntryBatch
from refab_scheduler.domain.queues.table import QueueTable


def write_entry(core: Core, entry: Entry) -> None:
    if rows := core.out.rows.get("accounting_inbox"):
        rows[0]["body"].entries.append(entry)
    else:
        core.archive("accounting_inbox", id=entry.id, body=EntryBatch([entry]))


@dataclass(eq=False, repr=False)
class BookingAccounts:
    """The part that keeps the `bookings` of each reservation's record, and writes an entry for each when it ends."""

    _core: Core
    _reservations: AdvanceReservations
    _nodes: Records[Node]
    _queues: QueueTable

    def update(self, reservation: AdvanceReservation, at: float) -> None:
        """Brings the bookings up to date with a reservation that has changed at that time."""
        name, spec = reservation.name, reservation.spec
        record = self._reservations.records[name]
        held = self._held_by(reservation)
        before = len(record.bookings)
        has_ended_one = False
        for booking in record.bookings:
            if booking.until is None and held.pop((booking.node, booking.device), None) is None:
                booking.until = max(at, booking.since)
                write_entry(self._core, _entry_of_booking(name, booking, booking.until))
                has_ended_one = True
        owner = spec.users[0] if len(spec.users) == 1 else reservation.owner
        for (node, device), amounts in held.items():
            record.bookings.append(Booking(owner, spec.namespace or record.namespace, node, device, *amounts, at))
        if has_ended_one or len(record.bookings) > before:
            # A booking that has ended is needed only until the attempts that ran on it have been charged.
            if not any(queue.allocations for queue in self._queues.by_id.values() if queue.shape.reservation == name):
                record.bookings = [booking for booking in record.bookings if booking.until is None]
            self._reservations.records.put(name, record)

    def _held_by(self, reservation: AdvanceReservation) -> dict[tuple[str, str | None], Amounts]:
        """By node and device. What is out of service is left out."""
        held: dict[tuple[str, str | None], Amounts] = {}
        if reservation.state != "active":
            return held
        for name in reservation.nodes:
            if (node := self._nodes.get(name)) and name not in reservation.failed:
                held[name, None] = Amounts(node.cpus, len(node.gpus), len(node.devices))
        for device in reservation.devices:
            if str(device) not in reservation.failed:
                held[device.node, device.name] = Amounts(gpus=1) if device.kind == "gpu" else Amounts(fpgas=1)
        return held

    def used_by(self, attempt: Entry, reservation: str, devices: dict[str, Amounts]) -> Iterator[Entry]:
        """The entries that take an attempt off the reservation's charge. `devices` has the attempt's share of each."""
        record = self._reservations.records.get(reservation)
        for booking in record.bookings if record else ():
            used = devices.get(booking.device) if booking.device else Amounts(attempt.cpus, attempt.gpus, attempt.fpgas)
            since, until = max(booking.since, attempt.started_at), min(booking.until or NEVER, attempt.ended_at)
            if used and booking.node == attempt.node and since < until:
                entry = _entry_of_booking(reservation, booking, until)
                entry = entry._replace(id=f"{entry.id}/{attempt.id}", started_at=since)
                yield entry._replace(cpus=-used.cpus, gpus=-used.gpus, fpgas=-used.fpgas)

    def unwritten(self, now: float) -> Iterator[Entry]:
        for name, reservation in self._reservations.index.by_name.items():
            for booking in self._reservations.records[name].bookings:
                if booking.until is None:
                    yield _entry_of_booking(name, booking, max(booking.since, min(now, reservation.end)))


def _entry_of_booking(reservation: str, booking: Booking, until: float) -> Entry:
    name = f"reservation:{reservation}"
    id = f"{name}/{booking.node}/{booking.device}/{booking.since}"
    who = (booking.owner, booking.namespace, name, booking.node)
    return Entry(id, *who, booking.since, until, booking.cpus, booking.gpus, booking.fpgas, is_booking=True)
