"""The scheduler's part in image builds: it tells the accelerator what becomes of their jobs."""

from dataclasses import dataclass

from refab_common.contracts import events
from refab_common.contracts.base import Reason
from refab_common.contracts.image_builds import ImageBuildJobChanged
from refab_common.contracts.jobs import Attempt, State
from refab_common.core import Core, Records
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.jobs import JobRecord


@dataclass(slots=True)
class BuildJob:
    build: str
    """The id of the image build that the job runs."""
    state: State = "pending"
    """What the accelerator was last told."""


class ImageBuildJobs:
    """The unfinished jobs that build images. The accelerator follows them without reading every job's events."""

    def __init__(self, core: Core, store: JobStore) -> None:
        self._core = core
        self._store = store
        self._jobs = Records(core, "image-build-jobs", BuildJob)

    def add(self, build: str, job: str) -> None:
        self._jobs.put(job, BuildJob(build))
        self._core.emit(ImageBuildJobChanged(build=build, job=job, state="pending"))

    def refuse(self, build: str, reason: Reason) -> None:
        self._core.emit(ImageBuildJobChanged(build=build, job=None, state="failed", reason=reason))

    def job_of(self, build: str) -> str | None:
        return next((job for job, known in self._jobs.items() if known.build == build), None)

    def report(self) -> None:
        """Runs at the end of a step, and tells the accelerator of each build job whose state has changed."""
        if not self._jobs:
            return
        hold_reasons = {}
        for event, _ in list(self._core.out.events):
            if isinstance(event, events.JobHeld):
                hold_reasons[event.job] = event.reason
            elif isinstance(event, events.JobFinished) and (ended := self._jobs.drop(event.job)):
                attempt = self._last_attempt(event.job)
                ending = event.model_dump(include={"job", "state", "reason"})
                self._core.emit(ImageBuildJobChanged(build=ended.build, attempt=attempt, **ending))
        for job, known in sorted(self._jobs.items()):
            submission = self._store.submissions[job]
            state: State = "held" if submission.held else "pending" if submission.waiting else "running"
            if state != known.state:
                self._jobs.put(job, BuildJob(known.build, state))
                reason = hold_reasons.get(job)
                self._core.emit(ImageBuildJobChanged(build=known.build, job=job, state=state, reason=reason))

    def _last_attempt(self, job: str) -> Attempt | None:
        """The job has ended in this step, so its record is among the step's rows for the archive."""
        for row in self._core.out.rows.get("jobs", ()):
            record: JobRecord = row["body"]
            if record.id == job and record.attempts:
                return record.attempts[-1].view(record.attempt_count)
        return None
