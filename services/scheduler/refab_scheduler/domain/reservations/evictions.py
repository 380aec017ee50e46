"""Evicts the jobs that would still be on an advance reservation's resources when those must be free."""

from dataclasses import dataclass

from refab_common.contracts.base import Reason
from refab_common.contracts.reservations import AdvanceReservation
from refab_common.core import Core
from refab_common.tree import millis
from refab_common.units import format_time
from refab_scheduler.domain.allocations.table import AllocationTable
from refab_scheduler.domain.attempts.outcomes import AttemptOutcomes
from refab_scheduler.domain.cluster.advance_reservations import AdvanceReservations, unused_part
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.queues import LiveAllocation
from refab_scheduler.domain.settings import SchedulerSettings

SHORTEST_GRACE_SECONDS = 5.0
"""An evicted job gets this long to stop, even if a reservation that was added at short notice must wait for it."""

WARNING_SHARE_AT_SHORT_NOTICE = 0.75
"""If too little time is left for a job's warning and the grace, the warning may take this much of it."""


@dataclass(eq=False, repr=False)
class ReservationEvictions:
    """The part that chooses whom to evict for a reservation. It has no state of its own."""

    _core: Core
    _reservations: AdvanceReservations
    _allocations: AllocationTable
    _outcomes: AttemptOutcomes
    _store: JobStore
    _settings: SchedulerSettings

    def clear(self, reservation: AdvanceReservation) -> tuple[bool, list[float]]:
        """Evicts the jobs whose time has come. Returns whether there were any, and when to call this again.

        A job with a warning signal is evicted earlier than the others, by the time of its warning.
        """
        earliest = reservation.evict_at - self._settings.longest_eviction_warning
        if self._core.now < earliest:
            return False, [earliest]
        nodes = [node for node in reservation.all_nodes if node in self._allocations.nodes.row]
        victims = [victim for node in nodes for victim in self._victims(reservation, node)]
        later = []
        for victim in victims:
            warning = self._warning_seconds(victim)
            if (due := reservation.evict_at - warning) <= self._core.now:
                self._evict(victim, reservation, warning)
            else:
                later.append(due)
        return len(later) < len(victims), later

    def _warning_seconds(self, allocation: LiveAllocation) -> float:
        """How long before SIGTERM the allocation's running job wants its warning signal, or 0 if it has none."""
        warning = self._store.submission_of(next(iter(allocation.jobs.values()))).spec.warning_signal
        return min(warning.seconds, self._settings.longest_eviction_warning) if warning else 0

    def _evict(self, allocation: LiveAllocation, reservation: AdvanceReservation, warning: float) -> None:
        """The reservation must start on time, so at short notice the warning and the grace share what is left."""
        time_left = max(SHORTEST_GRACE_SECONDS, reservation.free_at - self._core.now)
        if time_left < warning + reservation.grace:
            warning = min(warning, max(time_left - reservation.grace, time_left * WARNING_SHARE_AT_SHORT_NOTICE))
        grace = min(reservation.grace, time_left - warning)
        message = f"evicted for the reservation {reservation.name}, which starts at {format_time(reservation.start)}"
        self._outcomes.evict([allocation], Reason(code="advance-reservation", message=message), grace, warning)

    def _victims(self, reservation: AdvanceReservation, node: str) -> list[LiveAllocation]:
        """The jobs on its devices, and then others until the CPUs and memory that it sets aside are free."""
        staying = [one for one in self._allocations.on(node) if self._would_stay(one, reservation)]
        spared = self._reservations.records[reservation.name].spared_tickets
        evictable = [one for one in staying if not one.queue.shape.reservation and one.jobs.keys().isdisjoint(spared)]
        victims = [one for one in evictable if reservation.holds_part_of(one.resources)]
        staying = [one for one in staying if one not in victims]
        others = sorted((one for one in evictable if one not in victims), key=_eviction_order)
        for allocation in others:
            if self._leaves_room(reservation, node, staying):
                break
            staying.remove(allocation)
            victims.append(allocation)
        return victims

    def _would_stay(self, allocation: LiveAllocation, reservation: AdvanceReservation) -> bool:
        shape = allocation.placed.shape  # This has the limit that an update has given to the running job.
        if shape.local or allocation.placed.leaving or not allocation.jobs:
            return False  # The dispatcher gives an idle allocation no job that would be in the way.
        if own := self._reservations.index.of(shape):
            return own.end > reservation.start
        if shape.reservation:
            return False  # Its reservation is over, so it is being cancelled.
        started_at = next(iter(allocation.jobs.values())).started_at
        begins = self._core.now if started_at is None else started_at
        return not shape.time_limit or begins + shape.time_limit > reservation.free_at

    def _leaves_room(self, reservation: AdvanceReservation, node_name: str, staying: list[LiveAllocation]) -> bool:
        """Whether the node holds these allocations, and what this and its simultaneous reservations set aside."""
        node = self._allocations.nodes[node_name].node
        moment = max(self._core.now, reservation.start)
        together = [one for one in self._reservations.index.by_node[node_name] if one.start <= moment < one.end]
        cpus = sum(one.resources.cpus for one in staying)
        memory = sum(one.resources.memory_bytes for one in staying)
        for other in together:
            unused_cpus, unused_memory = unused_part(other, node, [(one.resources, one.queue.shape) for one in staying])
            cpus += unused_cpus
            memory += unused_memory
        return millis(cpus) <= millis(node.cpus) and memory <= node.memory_bytes


def _eviction_order(allocation: LiveAllocation) -> tuple[bool, bool, int, bool, float, int]:
    """Jobs that opted in go first, and those that may not run again last. Between them, the youngest loses least."""
    shape, placed = allocation.queue.shape, allocation.placed
    return not shape.evictable, not shape.rerun, shape.priority, bool(shape.gang), -placed.since, -placed.number
