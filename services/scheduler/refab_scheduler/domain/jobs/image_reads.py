"""The image files that are read when their jobs become ready, so that an earlier job can write them."""

from dataclasses import dataclass, replace
from typing import Annotated

from refab.plugins import Submission as PluginSubmission
from refab_common.contracts.base import Notice
from refab_common.contracts.image_files import JobImageRead
from refab_common.contracts.jobs import JobSpec, Shape
from refab_common.contracts.jobs.changes import check_changed_spec
from refab_common.contracts.resources import Image
from refab_common.contracts.sensitive import Sensitive
from refab_common.core import Core
from refab_common.errors import BadInput, Refused
from refab_scheduler.domain.framework import Plugins
from refab_scheduler.domain.jobs.specs import same_jobs
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.jobs import ImageRead, Submission


@dataclass(frozen=True, slots=True)
class ReadImageFile:
    """The effect that reads a submission's image file. It is answered with an `ImageFileRead`."""

    job: str
    ticket: int
    """The number of this read, by which the result of an earlier one is told apart."""
    spec: JobSpec
    owner: str
    unix_user: str | None


class ImageFileRead(Notice, wire_type="image-file-read"):
    """The result of a `ReadImageFile`: the image, or else what is wrong with the file."""

    job: str
    ticket: int
    image: Image | None = None
    error: Annotated[str, Sensitive.MESSAGE] = ""


@dataclass(eq=False, repr=False)
class ImageReads:
    """The part of the scheduler that gets a submission its image from the file in `spec.image_path`.

    Until the submission has its image, its jobs stay deferred. They are in no queue, so none can start without it.
    One read serves all the jobs of an array. If it fails, the jobs are held, and a release starts another read.
    """

    _core: Core
    _store: JobStore
    _plugins: Plugins

    def start(self, submission: Submission) -> None:
        """Start a read, unless one is under way."""
        read = submission.image_read = submission.image_read or ImageRead()
        if read.ticket is None:
            self._store.counters_to_change().ticket += 1
            read.ticket = self._store.counters.ticket
            self._store.save(submission)
            self._request_read(submission, read.ticket)

    def repeat_unfinished(self) -> None:
        """After a restart, ask again for the reads that were under way."""
        for submission in self._store.submissions.values():
            if submission.image_read and submission.image_read.ticket is not None:
                self._request_read(submission, submission.image_read.ticket)

    def _request_read(self, submission: Submission, ticket: int) -> None:
        effect = ReadImageFile(str(submission.id), ticket, submission.spec, submission.owner, submission.unix_user)
        self._core.out.effects.append(effect)

    def is_under_way(self, job: str, ticket: int) -> bool:
        submission = self._store.submissions.get(job)
        return bool(submission and submission.image_read and submission.image_read.ticket == ticket)

    def finish(self, result: ImageFileRead) -> None:
        if not self.is_under_way(result.job, result.ticket):
            return
        submission = self._store.submissions[result.job]
        read = submission.image_read
        assert read
        read.ticket = None
        self._store.save(submission)
        if submission.awaited or not submission.deferred:
            return  # It was held, or a rescue has it wait for other jobs. The file is read again once it is ready.
        error = self._set_image(submission, result.image) if result.image else result.error
        if error:
            read.detail = error
            read.held |= self._store.hold(submission, submission.deferred, read.hold_reason)

    def _set_image(self, submission: Submission, image: Image) -> str | None:
        """Give the submission its image. Returns the refusal of an admission plugin, which has not seen it before."""
        spec = submission.spec.model_copy(update={"image": image})
        shape = Shape.of(spec, submission.owner, submission.namespace)
        try:
            for same in same_jobs(replace(submission, spec=spec), submission.deferred | submission.held):
                check_changed_spec(spec, same.spec)
                self._plugins.admit(PluginSubmission(same.spec, same.shape, len(same.indexes)))
        except (BadInput, Refused) as refusal:
            return str(refusal)
        submission.spec = spec
        self._core.emit(JobImageRead(job=str(submission.id), shape=shape.id, needs=shape))
        self._store.specs.reshape(submission, shape)
        self._store.deferred_to_check[submission.id] = submission
        return None
