"""Running again, under the same id, those jobs of a submission that failed or were cancelled."""

import heapq
from itertools import islice
from typing import TYPE_CHECKING

from refab_common.bus.wire import PACKED_BYTES
from refab_common.contracts.jobs import Shape, State
from refab_common.contracts.requests.scheduler import FindRescuable, RescueJobs
from refab_common.core import Core, Records
from refab_common.errors import Refused
from refab_common.indexes import Indexes
from refab_scheduler.domain.jobs.dependencies import endings_seen
from refab_scheduler.domain.jobs.store import JobStore, submission_json, tried_json
from refab_scheduler.domain.model.jobs import REVIVED, Submission

if TYPE_CHECKING:
    from refab_scheduler.domain.queries.views import Archive

JOBS_AT_ONCE = 1024
ROUND_SECONDS = 3600
"""No command is on its way for so long."""
_RESCUED: tuple[State, ...] = ("failed", "cancelled")


class Rescues:
    def __init__(self, core: Core, store: JobStore) -> None:
        self._core, self._book = core, store
        self._rounds = Records(core, "rescues", tuple[int, float])
        """By submission, with the time of the latest. A command that was made before that one is stale."""

    def _round(self, number: int) -> int:
        return self._rounds.get(str(number), (0, 0))[0]

    def find(self, query: FindRescuable, submission: Submission, index: int | None, archive: "Archive") -> RescueJobs:
        """The core forgets what has ended, so the command brings it back from the archive."""
        if submission.workflow:
            raise Refused(f"job {query.job} belongs to a workflow; `refab rescue {submission.workflow}` runs it again")
        if submission.spec.terminal:
            raise Refused(f"job {query.job} ran on a terminal; start another with `refab run --pty`")
        index = None if submission.spec.gang else index
        after = (submission.id, query.after if index is None else index - 1)
        rows = (archive.jobs([submission.id], after, state, JOBS_AT_ONCE) for state in _RESCUED)
        jobs, size, last = list[tuple[State, str]](), 0, None
        for row in islice(heapq.merge(*rows, key=lambda row: row.position), JOBS_AT_ONCE):
            if index in (None, row.position) and (size < PACKED_BYTES or submission.spec.gang):
                jobs.append((row.state, tried_json.dump_json(row.job).decode()))
                size, last = size + len(jobs[-1][1]), row.position
        is_live = str(submission.id) in self._book.submissions
        return RescueJobs(
            submission=submission.id,
            round=self._round(submission.id),
            body=None if is_live else submission_json.dump_json(submission).decode(),
            index=index,
            jobs=tuple(jobs),
            last=last if index is None else None,
            after=submission.spec.after,
            ended=endings_seen(submission),
        )

    def subject(self, command: RescueJobs) -> Submission | None:
        """None if the command is stale."""
        live = self._book.submissions.get(str(command.submission))
        if command.round != self._round(command.submission) or (live is None) == (command.body is None):
            return None
        return live or submission_json.validate_json(command.body or "")

    def revive(self, submission: Submission, command: RescueJobs) -> int:
        untried = submission.dropped if command.index is None else submission.dropped & Indexes.one(command.index)
        if not (untried or command.jobs):
            return 0
        store, number = self._book, submission.id
        for key in [key for key, (_, at) in self._rounds.items() if at < self._core.now - ROUND_SECONDS]:
            self._rounds.drop(key)
        self._rounds.put(str(number), (command.round + 1, self._core.now))
        if command.body:
            if submission.spec.uses_submit_side:  # It then reads the program and the inputs as they are now.
                submission.spec = submission.spec.model_copy(update={"stored_inputs": None})
            if submission.spec.image_path:
                submission.spec, submission.image_read = submission.spec.model_copy(update={"image": None}), None
            shape = Shape.of(submission.spec, submission.owner, submission.namespace)
            submission.shape, submission.resized = shape.id, {}
            store.enter(submission, shape)
            store.archive(submission, REVIVED)
        submission.dropped -= untried
        submission.broken = None
        ended: dict[State, int] = {"failed": 0, "cancelled": len(untried)}
        indexes = list(untried.ranges)
        for state, body in command.jobs:
            job = tried_json.validate_json(body)
            store.tried_of[number][job.index] = job
            job.failures, job.losses, job.reason, job.wish = 0, 0, None, None
            store.tried.put(job.id, job)
            self._core.archive("jobs", submission=number, position=job.index, state="pending", body=body)
            ended[state] += 1
            indexes.append((job.index, job.index))
        for tally in (submission, store.count()):
            for state, count in ended.items():
                setattr(tally, state, getattr(tally, state) - count)
        store.request_build(submission, Indexes.of(indexes))
        return sum(ended.values())
