"""The image files that are read when their jobs become ready, so that an earlier job can write them."""

from dataclasses import dataclass

from refab.plugins import Submission as Applicant
from refab_common.contracts.base import Notice
from refab_common.contracts.image_files import JobImageRead
from refab_common.contracts.jobs import JobSpec, Shape
from refab_common.contracts.resources import Image
from refab_common.core import Core
from refab_common.errors import Refused
from refab_scheduler.domain.framework import Plugins
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.jobs import ImageRead, Submission


@dataclass(frozen=True, slots=True)
class ReadImageFile:
    """The effect that reads a submission's image file. It is answered with an `ImageFileRead`."""

    job: str
    ticket: int
    spec: JobSpec
    owner: str
    unix_user: str | None


class ImageFileRead(Notice, wire_type="image-file-read"):
    """The result of a `ReadImageFile`: the image, or else what is wrong with the file."""

    job: str
    ticket: int
    image: Image | None = None
    error: str = ""


class ImageReads:
    """The part of the scheduler that gets a submission its image from the file in `spec.image_path`.

    Until the submission has its image, its jobs stay deferred. They are in no queue, so none can start without it.
    One read serves all the jobs of an array. If it fails, the jobs are held, and a release starts another read.
    """

    def __init__(self, core: Core, store: JobStore, plugins: Plugins) -> None:
        self._core, self._book, self._plugins = core, store, plugins

    def start(self, submission: Submission) -> None:
        """Start a read, unless one is under way."""
        read = submission.image_read = submission.image_read or ImageRead()
        if read.ticket is None:
            self._book.count().ticket += 1
            read.ticket = self._book.counters.ticket
            self._book.save(submission)
            self._order(submission, read.ticket)

    def repeat_unfinished(self) -> None:
        for submission in self._book.submissions.values():
            if submission.image_read and submission.image_read.ticket is not None:
                self._order(submission, submission.image_read.ticket)

    def _order(self, submission: Submission, ticket: int) -> None:
        order = ReadImageFile(str(submission.id), ticket, submission.spec, submission.owner, submission.unix_user)
        self._core.out.effects.append(order)

    def is_under_way(self, job: str, ticket: int) -> bool:
        submission = self._book.submissions.get(job)
        return bool(submission and submission.image_read and submission.image_read.ticket == ticket)

    def finish(self, result: ImageFileRead) -> None:
        if not self.is_under_way(result.job, result.ticket):
            return
        submission = self._book.submissions[result.job]
        assert submission.image_read
        read, submission.image_read.ticket = submission.image_read, None
        self._book.save(submission)
        if submission.awaited or not submission.deferred:
            return  # It was held or rescued meanwhile, and the file is read again once it is ready.
        if error := self._take(submission, result.image) if result.image else result.error:
            jobs = self._book.dequeue(submission, submission.deferred)
            read.detail, read.held = error, read.held | jobs
            self._book.hold(submission, jobs, read.hold_reason)

    def _take(self, submission: Submission, image: Image) -> str | None:
        """Give the submission its image. Returns the refusal of an admission plugin, which has not seen it before."""
        spec = submission.spec.model_copy(update={"image": image})
        shape = Shape.of(spec, submission.owner, submission.namespace)
        try:
            self._plugins.admit(Applicant(spec, shape, submission.unfinished))
        except Refused as refusal:
            return str(refusal)
        submission.spec = spec
        self._core.emit(JobImageRead(job=str(submission.id), shape=shape.id, needs=shape))
        self._book.reshape(submission, shape)
        self._book.gated[submission.id] = submission
        return None
