"""What a replay has rebuilt, as a live cluster would show it."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, cast

from refab_common.contracts.jobs import Job
from refab_common.contracts.requests import DeviceView, ListJobs
from refab_common.errors import BadInput
from refab_inventory.domain.core import InventoryCore
from refab_inventory.domain.views import list_nodes
from refab_scheduler.domain.core import SchedulerCore
from refab_scheduler.domain.views import Views
from refab_simulator.cluster import MemoryArchive
from refab_simulator.replay.differences import decoded
from refab_simulator.replay.engine import Replay, Replica, Stop


def stop_after(until: int | str | None) -> Stop | None:
    """`until` is a line's number, or a time."""
    if until is None:
        return None
    if str(until).isdecimal():
        last = int(until)
        return lambda line: line.number > last
    try:
        moment = datetime.fromisoformat(str(until)).timestamp()
    except (ValueError, OverflowError):
        raise BadInput(f"{until!r} is not a line's number or a time; write it like 1200 or 2030-01-31T08:00Z") from None
    return lambda line: datetime.fromisoformat(line.event["time"]).timestamp() > moment


class Outcome:
    def __init__(self, replay: Replay) -> None:
        self._replay = replay

    def replica(self, service: str) -> Replica:
        if service not in self._replay.replicas:
            line = self._replay.last.number if self._replay.last else 1
            advice = "stop later, or export with --replayable or without --since"
            raise BadInput(f"{self._replay.path}:{line}: no snapshot of the {service} leads to this line; {advice}")
        return self._replay.replicas[service]

    @property
    def views(self) -> Views:
        scheduler = self.replica("scheduler")
        return Views(cast(SchedulerCore, scheduler.core), MemoryArchive(scheduler.rows))

    def job(self, id: str) -> Job:
        return self._with_peak(self.views.job(id))

    def jobs(self, **filters: Any) -> Iterator[Job]:
        """Those that ended before the scheduler's snapshot are not among them."""
        views, after = self.views, None
        while True:
            page = views.page(ListJobs(**filters, after=after))
            yield from map(self._with_peak, page.jobs)
            if (after := page.next) is None:
                return

    def _with_peak(self, job: Job) -> Job:
        if job.state != "running" or not job.attempts:
            return job
        peak = {"peak_memory_bytes": self._replay.peaks.get((job.id, job.attempts[-1].number))}
        return job.model_copy(
            update=peak | {"attempts": (*job.attempts[:-1], job.attempts[-1].model_copy(update=peak))}
        )

    def devices(self) -> Iterator[DeviceView]:
        ledgers, after = cast(InventoryCore, self.replica("inventory").core).ledgers, None
        while True:
            page = list_nodes(ledgers, after)
            yield from page.devices
            if (after := page.next) is None:
                return

    def state(self) -> dict[str, dict[str, dict[str, Any]]]:
        """Every service's records, by kind and key."""
        return {name: decoded(replica.core.snapshot()) for name, replica in sorted(self._replay.replicas.items())}
