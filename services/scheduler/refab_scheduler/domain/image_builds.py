"""The scheduler's part in image builds: it tells the accelerator what becomes of their jobs."""

from dataclasses import asdict, dataclass

from refab_common.contracts import events
from refab_common.contracts.base import Reason
from refab_common.contracts.image_builds import ImageBuildJobChanged
from refab_common.contracts.jobs import Attempt
from refab_common.core import Core, Records
from refab_scheduler.domain.records import Tried


@dataclass(slots=True)
class BuildJob:
    build: str


class ImageBuildJobs:
    """The unfinished jobs that build images. The accelerator follows them without reading every job's events."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._jobs = Records(core, "image-build-jobs", BuildJob)

    def add(self, build: str, job: str) -> None:
        self._jobs.put(job, BuildJob(build))
        self._core.emit(ImageBuildJobChanged(build=build, job=job, state="pending"))

    def refuse(self, build: str, reason: Reason) -> None:
        self._core.emit(ImageBuildJobChanged(build=build, job=None, state="failed", reason=reason))

    def job_of(self, build: str) -> str | None:
        return next((job for job, known in self._jobs.items() if known.build == build), None)

    def report(self) -> None:
        """Runs at the end of a step, and passes on what that step's events say about build jobs."""
        if not self._jobs:
            return
        for event, _ in list(self._core.out.events):
            if not isinstance(event, events.JobHeld | events.JobReleased | events.JobFinished):
                continue
            if not (known := self._jobs.get(event.job)):
                continue
            change = ImageBuildJobChanged(build=known.build, job=event.job, state="pending")
            if isinstance(event, events.JobHeld):
                change = change.model_copy(update={"state": "held", "reason": event.reason})
            elif isinstance(event, events.JobFinished):
                ending = {"state": event.state, "reason": event.reason, "attempt": self._last_attempt(event.job)}
                change = change.model_copy(update=ending)
                self._jobs.drop(event.job)
            self._core.emit(change)

    def _last_attempt(self, job: str) -> Attempt | None:
        """Of a job that ended in this step, and whose record is therefore among the rows for the archive."""
        for row in self._core.out.rows.get("jobs", ()):
            record: Tried = row["body"]
            if record.id == job and record.attempts:
                return Attempt(number=len(record.attempts), **asdict(record.attempts[-1]))
        return None
