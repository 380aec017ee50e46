"""A rescue runs the failed and cancelled jobs of a submission again, under the same ids."""

import heapq
from itertools import islice
from typing import cast

from refab_common.bus.wire import PACKED_BYTES
from refab_common.contracts.jobs import State
from refab_common.contracts.requests.scheduler import FindRescuable, RescueJobs
from refab_common.core import Core, Records
from refab_common.errors import Refused
from refab_common.indexes import Indexes
from refab_scheduler.domain.jobs.archive import Archive, job_json, submission_json
from refab_scheduler.domain.jobs.dependencies import known_endings
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.job_states import FinalState
from refab_scheduler.domain.model.jobs import JobRecord, Submission

JOBS_AT_ONCE = 1024
ROUND_SECONDS = 3600
"""How long a submission's round is remembered. No command takes that long to arrive."""
_RESCUED: tuple[State, ...] = ("failed", "cancelled")


class Rescues:
    """The two halves of a rescue: a query that reads the archive, and the command that the query returns.

    The core forgets what has ended and never reads the archive, so the command carries the archived records back in.
    Each rescue of a submission starts a new round. A command from an earlier round is stale, and does nothing.

    A *live* submission is one that is still unfinished. Only for a finished one does the command have a `body`, which
    is the submission as JSON. *Dropped* jobs were cancelled before any attempt, and so have no archived records.
    """

    def __init__(self, core: Core, store: JobStore) -> None:
        self._core = core
        self._store = store
        self._rounds = Records(core, "rescues", tuple[int, float])
        """By submission, the number of its latest round and when that began."""

    def _round(self, number: int) -> int:
        return self._rounds.get(str(number), (0, 0))[0]

    def make_command(
        self, query: FindRescuable, submission: Submission, index: int | None, archive: Archive
    ) -> RescueJobs:
        if submission.workflow:
            raise Refused(f"job {query.job} belongs to a workflow; `refab rescue {submission.workflow}` runs it again")
        if submission.spec.terminal:
            raise Refused(f"job {query.job} ran on a terminal; start another with `refab run --pty`")
        index = None if submission.spec.gang else index
        after = (submission.id, query.after if index is None else index - 1)
        rows = (archive.jobs([submission.id], after, state, JOBS_AT_ONCE) for state in _RESCUED)
        jobs: list[tuple[State, str]] = []
        size = 0
        last = None
        for row in islice(heapq.merge(*rows, key=lambda row: row.position), JOBS_AT_ONCE):
            if index in (None, row.position) and (size < PACKED_BYTES or submission.spec.gang):
                jobs.append((row.state, job_json.dump_json(row.record).decode()))
                size += len(jobs[-1][1])
                last = row.position
        is_live = str(submission.id) in self._store.submissions
        return RescueJobs(
            submission=submission.id,
            round=self._round(submission.id),
            body=None if is_live else submission_json.dump_json(submission).decode(),
            index=index,
            jobs=tuple(jobs),
            last=last if index is None else None,
            after=submission.spec.after,
            ended=known_endings(submission),
        )

    def submission_of(self, command: RescueJobs) -> Submission | None:
        """Returns None if the command is stale, or the submission has ended or been rescued since it was made."""
        live = self._store.submissions.get(str(command.submission))
        if command.round != self._round(command.submission) or (live is None) == (command.body is None):
            return None
        return live or submission_json.validate_json(command.body or "")

    def apply(self, submission: Submission, command: RescueJobs) -> int:
        """Returns how many jobs will run again."""
        dropped = submission.dropped if command.index is None else submission.dropped & Indexes.one(command.index)
        if not (dropped or command.jobs):
            return 0
        for key in [key for key, (_, at) in self._rounds.items() if at < self._core.now - ROUND_SECONDS]:
            self._rounds.drop(key)
        self._rounds.put(str(submission.id), (command.round + 1, self._core.now))
        if command.body:
            if submission.spec.uses_submit_side:  # It then reads the program and the inputs as they are now.
                submission.spec = submission.spec.model_copy(update={"stored_inputs": None})
            if submission.spec.image_path:
                submission.spec = submission.spec.model_copy(update={"image": None})
                submission.image_read = None
            self._store.reopen(submission)
        submission.broken = None
        jobs = []
        for state, body in command.jobs:
            ended = job_json.validate_json(body)
            jobs.append(JobRecord(ended.id, submission.id, ended.index, ended.attempts, state=cast(FinalState, state)))
            self._core.archive("jobs", submission=submission.id, position=ended.index, state="pending", body=body)
        self._store.revive(submission, dropped, jobs)
        return len(dropped) + len(jobs)
