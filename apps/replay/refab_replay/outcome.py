"""Answers questions about the state that a replay has rebuilt, as a live cluster would answer them."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, cast

from refab_common.bus.wire import read_event
from refab_common.contracts.events import JobUsageSampled
from refab_common.contracts.jobs import Job
from refab_common.contracts.requests.inventory import DeviceView
from refab_common.contracts.requests.monitor import Peak
from refab_common.contracts.requests.scheduler import ListJobs
from refab_common.errors import BadInput
from refab_inventory.domain.core import InventoryCore
from refab_inventory.domain.views import list_nodes
from refab_replay.differences import decoded
from refab_replay.engine import Replay, Replica, Stop
from refab_scheduler.adapters.memory_archive import MemoryArchive
from refab_scheduler.domain.core import SchedulerCore
from refab_scheduler.domain.queries.views import JobViews
from refab_workflow.domain.core import WorkflowCore
from refab_workflow.domain.views import WorkflowViews


def stop_after(until: int | str | None) -> Stop | None:
    """Returns the test for the end of a replay. `until` is a line's number, or a time."""
    if until is None:
        return None
    if str(until).isdecimal():
        last = int(until)
        return lambda line: line.number > last
    try:
        moment = datetime.fromisoformat(str(until)).timestamp()
    except (ValueError, OverflowError):
        raise BadInput(f"{until!r} is not a line's number or a time; write it like 1200 or 2030-01-31T08:00Z") from None
    return lambda line: line.seconds > moment


class Outcome:
    """The jobs, devices and records at the point where a replay stopped. It only reads the replay's cores."""

    def __init__(self, replay: Replay) -> None:
        self._replay = replay

    def replica(self, service: str) -> Replica:
        """Returns a service's core as the replay has rebuilt it, together with the rows of its archive."""
        if service not in self._replay.replicas:
            line = self._replay.last.number if self._replay.last else 1
            advice = "stop later, or export with --replayable or without --since"
            raise BadInput(f"{self._replay.path}:{line}: no snapshot of the {service} leads to this line; {advice}")
        return self._replay.replicas[service]

    @cached_property
    def views(self) -> JobViews:
        scheduler = self.replica("scheduler")
        return cast(SchedulerCore, scheduler.core).views(MemoryArchive(scheduler.rows))

    def job(self, id: str) -> Job:
        """Returns a job. The id may also be that of a workflow, or of one of its nodes."""
        if workflows := self._replay.replicas.get("workflow"):
            core = cast(WorkflowCore, workflows.core)
            if id.partition(".")[0] in core.workflows and (last := self._replay.last):
                return WorkflowViews(core.graphs, last.seconds).describe(id).job
        return self._with_usage([self.views.job(id)])[0]

    def jobs(self, **filters: Any) -> Iterator[Job]:
        """Yields the jobs, except those that had ended before the scheduler's first snapshot in the export."""
        after = None
        while True:
            page = self.views.page(ListJobs(**filters, after=after))
            yield from self._with_usage(page.jobs)
            if (after := page.next) is None:
                return

    @cached_property
    def _peaks(self) -> dict[tuple[str, int], Peak]:
        samples = (cast(JobUsageSampled, read_event(JobUsageSampled.type, text)) for text in self._replay.samples)
        return {
            (one.job, one.attempt): Peak(
                job=one.job, attempt=one.attempt, memory_bytes=one.peak_memory_bytes, usage=one.usage
            )
            for one in samples
        }

    def _with_usage(self, jobs: Sequence[Job]) -> tuple[Job, ...]:
        """Fills in the peaks that only usage samples know, as the gateway does."""
        # The gateway is slow to import, and most replays do not need it.
        from refab_gateway.queries.usage import lacks_its_peak, with_peaks

        lacking = [(job.id, attempt.number) for job in jobs for attempt in job.attempts if lacks_its_peak(attempt)]
        return with_peaks(jobs, [self._peaks[key] for key in lacking if key in self._peaks])

    def devices(self) -> Iterator[DeviceView]:
        node_infos = cast(InventoryCore, self.replica("inventory").core).node_infos
        after = None
        while True:
            page = list_nodes(node_infos, after)
            yield from page.devices
            if (after := page.next) is None:
                return

    def state(self) -> dict[str, dict[str, dict[str, Any]]]:
        """Returns every service's records, by kind and key."""
        return {name: decoded(replica.core.snapshot()) for name, replica in sorted(self._replay.replicas.items())}
