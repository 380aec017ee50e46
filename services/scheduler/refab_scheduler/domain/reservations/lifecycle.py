"""Takes each advance reservation through its states, and replaces those of its devices that fail."""

from dataclasses import dataclass

from refab_common.contracts import reservations as contracts
from refab_common.contracts.base import Reason
from refab_common.contracts.reservations import AdvanceReservation, BookedDevice, ReservationSpec, ReservationState
from refab_common.contracts.resources import Node
from refab_common.core import Core, Records, handles
from refab_common.errors import NotFound
from refab_common.indexes import Indexes
from refab_common.units import format_duration
from refab_scheduler.domain.accounting.bookings import BookingAccounts
from refab_scheduler.domain.allocations.table import AllocationTable
from refab_scheduler.domain.attempts.actions import JobActions
from refab_scheduler.domain.cluster.advance_reservations import AdvanceReservations, describe_end
from refab_scheduler.domain.cluster.image_catalogue import ImageCatalogue
from refab_scheduler.domain.cluster.namespaces import Namespaces
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.jobs import Submission
from refab_scheduler.domain.model.pending import PendingWork
from refab_scheduler.domain.queues.table import QueueTable
from refab_scheduler.domain.reservations.evictions import ReservationEvictions
from refab_scheduler.domain.reservations.selection import ResourceSelector


@dataclass(eq=False, repr=False)
class ReservationLifecycle:
    """The part that changes advance reservations as time passes and as nodes change, and publishes each change.

    A reservation is `scheduled` until other jobs must have left, `preparing` while its image is loaded, and `active`
    from its start. When it is over, its jobs are cancelled, so every job that waits names a reservation that exists.
    """

    _core: Core
    _reservations: AdvanceReservations
    _evictions: ReservationEvictions
    _node_records: Records[Node]
    _catalogue: ImageCatalogue
    _namespaces: Namespaces
    _queues: QueueTable
    _store: JobStore
    _allocations: AllocationTable
    _actions: JobActions
    _pending: PendingWork
    _bookings: BookingAccounts

    def reindex(self) -> None:
        self.next_deadline: float | None = None
        self._needs_review = True

    def note_node_change(self, node: str) -> None:
        """Has this step check the reservations, if one is on the node or could use another device."""
        index = self._reservations.index
        if node in index.by_node or any(map(_lacks_a_device, index.by_name.values())):
            self._needs_review = True

    def selector(self, spec: ReservationSpec) -> ResourceSelector:
        namespace = self._namespaces.by_name.get(spec.namespace or "")
        image = self._catalogue.images.get(spec.image or "")
        require = namespace.require if namespace else ()
        return ResourceSelector(
            spec, self._node_records, self._allocations.nodes, self._reservations.index, image, require
        )

    def review(self) -> None:
        """Runs in each step, before jobs are placed."""
        if not self._reservations.index.by_name:
            self.next_deadline = None
            return
        if self._use_may_have_changed():
            self._needs_review = True
        now = self._core.now
        if not (self._needs_review or (self.next_deadline is not None and self.next_deadline <= now)):
            return
        for name in list(self._reservations.index.by_name):
            self._advance(name)
        for name in list(self._reservations.index.by_name):
            self._replace_failed_devices(self._reservations.find(name))
        deadlines = []
        for name in list(self._reservations.index.by_name):
            deadlines += self._evict_jobs(self._reservations.find(name))
        deadlines += [at for one in self._reservations.index.by_name.values() for at in self._deadlines(one)]
        self.next_deadline = min((at for at in deadlines if at > now), default=None)
        self._needs_review = False

    def _use_may_have_changed(self) -> bool:
        """Whether this step may have given a reservation its first unfinished job, or taken its last."""
        for queue in self._pending.queues.values():
            record = self._reservations.records.get(queue.shape.reservation or "")
            if record and bool(queue.unfinished) != (record.idle_since is None):
                return True
        # A queue counts a submission until that ends, even if an update has moved all of its jobs to other shapes.
        changed = (self._store.submissions.get(key) for kind, key in self._core.out.records if kind == "submissions")
        for submission in (one for one in changed if one and one.resized):
            for name in {self._queues.by_id[shape].shape.reservation for shape in submission.shapes}:
                record = self._reservations.records.get(name or "")
                if record and bool(self._jobs_in(submission, record.reservation)) != (record.idle_since is None):
                    return True
        return False

    def _is_used(self, reservation: AdvanceReservation) -> bool:
        """It looks at the queues first, because there can be far more submissions."""
        queues = [queue for queue in self._queues.by_id.values() if queue.shape.reservation == reservation.name]
        if any(queue.waiting or any(one.jobs for one in queue.allocations.values()) for queue in queues):
            return True
        return bool(queues) and any(self._jobs_in(one, reservation) for one in self._store.submissions.values())

    def _jobs_in(self, submission: Submission, reservation: AdvanceReservation) -> Indexes:
        """The unfinished jobs that name the reservation. An update may have given it to only some of an array's."""
        indexes = Indexes()
        for shape in submission.shapes:
            if self._queues.by_id[shape].shape.reservation == reservation.name:
                indexes |= submission.with_shape(self._store.unfinished_indexes(submission), shape)
        return indexes

    def _evict_jobs(self, reservation: AdvanceReservation) -> list[float]:
        """Returns the times of later evictions."""
        has_evicted, later = self._evictions.clear(reservation)
        if has_evicted and self._core.now < reservation.evict_at and not reservation.jobs_warned:
            # Otherwise an evictable job that exits after its warning would start again in the same place.
            message = "jobs that are in its way are being warned of their eviction"
            self._change(reservation, "jobs-warned", message, jobs_warned=True)
        return later

    def _deadlines(self, reservation: AdvanceReservation) -> list[float]:
        deadlines = [reservation.evict_at, reservation.free_at, reservation.start, reservation.end]
        if (idle_since := self._reservations.records[reservation.name].idle_since) is not None:
            deadlines.append(idle_since + reservation.release_after)
        return deadlines

    # States

    def _advance(self, name: str) -> None:
        reservation, now = self._reservations.find(name), self._core.now
        if reservation.state != "active" and reservation.start <= now:
            started_at = max(reservation.start, reservation.added_at)
            reservation = self._change(reservation, "started", "it has started", state="active", started_at=started_at)
        elif reservation.state == "scheduled" and reservation.free_at <= now:
            reservation = self._change(reservation, "preparing", "its image is being loaded", state="preparing")
        if reservation.end <= now:
            self.end(reservation, "ended")
        elif reservation.state == "active":
            self._release_if_unused(reservation)

    def _release_if_unused(self, reservation: AdvanceReservation) -> None:
        name = reservation.name
        record = self._reservations.records[name]
        is_used = self._is_used(reservation)
        if is_used != (record.idle_since is None):
            self._reservations.records.put(name, record).idle_since = None if is_used else self._core.now
        if record.idle_since is not None and record.idle_since + reservation.release_after <= self._core.now:
            self.end(reservation, "released")

    def add(self, reservation: AdvanceReservation, key: str, namespace: str) -> AdvanceReservation:
        self._reservations.save(reservation, key, namespace)
        self._core.emit(contracts.ReservationAdded(reservation=reservation))
        self._reconsider_jobs(reservation)
        self._advance(reservation.name)
        return self._reservations.find(reservation.name)

    def end(self, reservation: AdvanceReservation, state: ReservationState) -> AdvanceReservation:
        ended_at = min(self._core.now, reservation.end)
        ended = _with(reservation, state=state, ended_at=ended_at)
        self._bookings.update(ended, ended_at)
        self._reservations.save(ended)
        self._core.emit(contracts.ReservationEnded(reservation=ended))
        reason = Reason(code="reservation-ended", message=describe_end(ended))
        for submission in list(self._store.submissions.values()):
            if indexes := self._jobs_in(submission, ended):
                self._actions.cancel(submission, indexes, submission.changed_by, reason)
        self._reconsider_jobs(ended)
        return ended

    def _change(self, old: AdvanceReservation, code: str, message: str, **values: object) -> AdvanceReservation:
        new = _with(old, **values)
        self._reservations.save(new)
        self._bookings.update(new, (new.started_at or 0) if code == "started" else self._core.now)
        self._core.emit(contracts.ReservationChanged(reservation=new, reason=Reason(code=code, message=message)))
        self._reconsider_jobs(old, new)
        return new

    def _reconsider_jobs(self, *reservations: AdvanceReservation) -> None:
        """Has waiting jobs tried again, and the dispatcher check whether the nodes' allocations may take more jobs."""
        nodes = self._allocations.nodes
        for name in (name for one in reservations for name in one.all_nodes if name in nodes.row):
            nodes.mark_changed(name)
            self._pending.allocations |= {allocation.id: allocation for allocation in self._allocations.on(name)}
        self._pending.retry_all = True
        self._needs_review = True

    @handles
    def load_estimated(self, event: contracts.ReservationLoadEstimated) -> None:
        reservation = self._reservations.index.by_name.get(event.name)
        if reservation and reservation.state == "scheduled" and reservation.load_seconds != event.seconds:
            message = f"its image is to be loaded {format_duration(event.seconds)} before the start"
            self._change(reservation, "load-estimated", message, load_seconds=event.seconds)

    # Failures

    @handles
    def load_failed(self, event: contracts.ReservationLoadFailed) -> None:
        if reservation := self._reservations.index.by_name.get(event.name):
            message = f"its image does not load on {event.device}"
            self._change(reservation, "load-failed", message, unloadable=(*reservation.unloadable, event.device))

    def _replace_failed_devices(self, reservation: AdvanceReservation) -> None:
        selector = self.selector(reservation.spec)
        start, end = max(self._core.now, reservation.start), reservation.end
        devices = list(reservation.devices)
        notes = []
        failed = [
            name
            for name in reservation.nodes
            if name not in selector.nodes or selector.node_problem(selector.nodes[name], end)
        ]
        for position, device in enumerate(reservation.devices):
            kept = devices[:position] + devices[position + 1 :]
            original = self._original(reservation, position, selector)
            problem = selector.problem(device, end)
            if original and original != device and selector.is_available(original, kept, start, end):
                devices[position] = original
                notes.append(f"{original} is in service again, and replaces {device}")
            elif problem or str(device) in reservation.unloadable:
                if replacement := selector.replacement(device, kept, start, end, reservation.unloadable):
                    devices[position] = replacement
                    notes.append(f"{replacement} replaces {device}, because {problem or 'the image does not load'}")
                elif problem:
                    failed.append(str(device))
        if tuple(failed) != reservation.failed:
            notes.append(f"nothing can replace {', '.join(failed)}" if failed else "all of it is in service")
        if notes:
            self._change(reservation, "devices-changed", "; ".join(notes), devices=tuple(devices), failed=tuple(failed))

    def _original(
        self, reservation: AdvanceReservation, position: int, selector: ResourceSelector
    ) -> BookedDevice | None:
        """The device that was asked for by name, as long as the reservation can go back to it without any eviction."""
        if not reservation.spec.devices or reservation.evict_at <= self._core.now:
            return None
        try:
            return selector.find(reservation.spec.devices[position])
        except NotFound:
            return None


def _lacks_a_device(reservation: AdvanceReservation) -> bool:
    named = reservation.spec.devices
    is_replaced = bool(named) and named != tuple(map(str, reservation.devices))
    return bool(reservation.failed or reservation.unloadable or is_replaced)


def _with(reservation: AdvanceReservation, **values: object) -> AdvanceReservation:
    """A changed copy. It is validated, which rounds its times as they are rounded in the database and in events."""
    return AdvanceReservation.model_validate(dict(reservation) | values)
