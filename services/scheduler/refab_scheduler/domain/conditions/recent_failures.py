"""Remembers the latest failures in an array while another array that waits for it is being submitted or rescued."""

from dataclasses import dataclass, field

from refab_common.contracts import events
from refab_common.contracts.base import Done
from refab_common.contracts.jobs import parse_job_id
from refab_common.contracts.requests.scheduler import TrackArrayFailures
from refab_common.core import Core, Records, handles
from refab_common.indexes import Indexes
from refab_scheduler.domain.jobs.store import JobStore

TRACKED_SECONDS = 60


@dataclass(slots=True)
class TrackedArray:
    until: float
    unsuccessful: Indexes = field(default_factory=Indexes)


class RecentFailures:
    """The jobs that have failed or were cancelled in the arrays that the gateway has asked to have tracked.

    The gateway reads an array's earlier failures from the archive. More jobs can fail before its command arrives, and
    the core forgets a job as it ends, so without this record it could not tell those from the jobs that succeeded.
    """

    def __init__(self, core: Core, store: JobStore) -> None:
        self._core = core
        self._store = store
        self._arrays = Records(core, "tracked-array-failures", TrackedArray)

    @handles
    def track(self, command: TrackArrayFailures) -> Done:
        if command.job in self._store.submissions:
            unsuccessful = self.of(command.job)
            self._arrays.put(command.job, TrackedArray(self._core.now + TRACKED_SECONDS, unsuccessful))
        return Done()

    def of(self, array: str) -> Indexes:
        """It includes the jobs that have ended earlier in this step."""
        unsuccessful = self._arrays[array].unsuccessful if array in self._arrays else Indexes()
        for event, _ in self._core.out.events:
            if isinstance(event, events.JobFinished) and event.job.partition(".")[0] == array:
                # A job that failed may have been rescued, and have succeeded since.
                ended = finished_indexes(event)
                unsuccessful = unsuccessful - ended if event.state == "succeeded" else unsuccessful | ended
        return unsuccessful

    def update(self) -> None:
        """Runs in each step, after the last job of that step has ended."""
        for array, tracked in list(self._arrays.items()):
            if tracked.until < self._core.now or array not in self._store.submissions:
                self._arrays.drop(array)
            elif (unsuccessful := self.of(array)) != tracked.unsuccessful:
                self._arrays.put(array, TrackedArray(tracked.until, unsuccessful))


def finished_indexes(event: events.JobFinished) -> Indexes:
    return Indexes.parse(event.indexes) if event.indexes else Indexes.one(parse_job_id(event.job)[1] or 0)
