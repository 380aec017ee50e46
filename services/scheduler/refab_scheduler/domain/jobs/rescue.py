"""A rescue runs the failed and cancelled jobs of a submission again, under the same ids."""

import heapq
from dataclasses import replace
from itertools import groupby, islice
from typing import cast

from refab_common.bus.wire import PACKED_BYTES
from refab_common.contracts.jobs import State
from refab_common.contracts.jobs.changes import NO_CHANGES
from refab_common.contracts.jobs.start_conditions import SAME_INDEX, STARTED
from refab_common.contracts.requests.scheduler import FindRescuable, RescueJobs
from refab_common.core import Core, Records
from refab_common.errors import Refused
from refab_common.indexes import Indexes
from refab_scheduler.domain.framework import Plugins
from refab_scheduler.domain.jobs.admission import admit, check_changes, check_reviewed
from refab_scheduler.domain.jobs.archive import Archive, ArchivedJob, job_json, submission_json
from refab_scheduler.domain.jobs.attempt_history import archive_attempts
from refab_scheduler.domain.jobs.namespace_limits import NamespaceLimits
from refab_scheduler.domain.jobs.specs import same_jobs
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.job_states import FinalState
from refab_scheduler.domain.model.jobs import JobRecord, Submission, indexes_of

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

    def __init__(self, core: Core, store: JobStore, plugins: Plugins, limits: NamespaceLimits) -> None:
        self._core = core
        self._store = store
        self._plugins = plugins
        self._limits = limits
        self._rounds = Records(core, "rescues", tuple[int, float])
        """By submission, the number of its latest round and when that began."""
        self.count = 0
        """How many rescues this process has applied. A query compares it before and after it reads the archive."""

    def _round(self, number: int) -> int:
        return self._rounds.get(str(number), (0, 0))[0]

    def start_command(self, query: FindRescuable, submission: Submission, index: int | None) -> RescueJobs:
        """Returns the part of the command that depends on the core's state. `with_archived_jobs` adds the rest."""
        if submission.workflow:
            raise Refused(f"job {query.job} belongs to a workflow; `refab rescue {submission.workflow}` runs it again")
        if submission.spec.terminal:
            raise Refused(f"job {query.job} ran on a terminal; start another with `refab run --pty -- COMMAND`")
        is_live = str(submission.id) in self._store.submissions
        return RescueJobs(
            submission=submission.id,
            round=self._round(submission.id),
            body=None if is_live else submission_json.dump_json(submission).decode(),
            index=None if submission.spec.gang else index,
            jobs=(),
            last=None,
            after=submission.spec.after,
            ended=_known_endings(submission),
        )

    def submission_of(self, command: RescueJobs) -> Submission | None:
        """Returns None if the command is stale, or the submission has ended or been rescued since it was made."""
        live = self._store.submissions.get(str(command.submission))
        if command.round != self._round(command.submission) or (live is None) == (command.body is None):
            return None
        return live or submission_json.validate_json(command.body or "")

    def shorten_records(self, command: RescueJobs) -> None:
        for state, body in command.jobs:
            job = job_json.validate_json(body)
            archive_attempts(self._core, job, keep=0)
            self._core.archive("jobs", submission=job.submission, position=job.index, state=state, body=job)

    def check(self, submission: Submission, command: RescueJobs) -> tuple[str, ...]:
        """Checks the rescued jobs with their new options, if they get any, and returns the plugins' warnings."""
        changes = command.changes or NO_CHANGES
        if not (
            changes or submission.spec.reservation or submission.updated or self._limits.exist_in(submission.namespace)
        ):
            return ()
        check_changes(submission, command.index, changes)
        trial = replace(submission)
        indexes = _take_back_changes(trial, command, [job_json.validate_json(body) for _, body in command.jobs])
        groups = list(same_jobs(trial, indexes, changes))
        if indexes:
            check_reviewed(groups, command.reviewed_options)
            self._limits.check_options(submission.namespace, (same.spec for same in groups), "rescue it with")
            # A large array is rescued by several commands, and the first must find room for the jobs of all of them.
            jobs = submission.failed + submission.cancelled if command.index is None else 1
            self._limits.check_room(submission.namespace, jobs)
        # The reservation that a job names may be over by now, so such a job is checked even without new options.
        return admit(self._plugins, trial, [same for same in groups if changes or same.shape.reservation])

    def apply(self, submission: Submission, command: RescueJobs) -> int:
        """Returns how many jobs will run again."""
        dropped = _dropped(submission, command)
        if not (dropped or command.jobs):
            return 0
        self.count += 1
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
        if submission.spec.start_by is not None and submission.spec.start_by <= self._core.now:
            submission.spec = submission.spec.model_copy(update={"start_by": None})  # It would be cancelled at once.
        submission.set_cancel_reason(submission.changed_by, None)
        jobs = []
        archived = [job_json.validate_json(body) for _, body in command.jobs]
        self._set_options(submission, command, _take_back_changes(submission, command, archived))
        for ended, (state, body) in zip(archived, command.jobs, strict=True):
            job = JobRecord(ended.id, submission.id, ended.index, ended.attempts, state=cast(FinalState, state))
            job.earlier_attempts = ended.earlier_attempts
            job.earlier_checkpoint = ended.earlier_checkpoint
            jobs.append(job)
            self._core.archive("jobs", submission=submission.id, position=ended.index, state="pending", body=body)
        self._store.revive(submission, dropped, jobs)
        return len(dropped) + len(jobs)

    def _set_options(self, submission: Submission, command: RescueJobs, indexes: Indexes) -> None:
        if command.changes:
            for same in same_jobs(submission, indexes, command.changes):
                self._store.announce_update(submission, same, command.changes, command.user or submission.owner)
            self._store.specs.change_specs(submission, indexes, command.changes)
        self._store.specs.derive_shapes(submission, indexes)


def _dropped(submission: Submission, command: RescueJobs) -> Indexes:
    return submission.dropped if command.index is None else submission.dropped & Indexes.one(command.index)


def _take_back_changes(submission: Submission, command: RescueJobs, archived: list[JobRecord]) -> Indexes:
    """Gives archived jobs the updates again that they ended with. Returns the indexes of all the rescued jobs."""
    for changes, jobs in groupby(archived, lambda job: job.changes):
        if changes:
            submission.change_specs(indexes_of(jobs), changes)
    return _dropped(submission, command) | indexes_of(archived)


def with_archived_jobs(command: RescueJobs, last_index: int, is_gang: bool, archive: Archive) -> RescueJobs:
    """Adds the failed and cancelled jobs that follow `last_index`, as far as they fit in one message."""
    index = command.index
    after = (command.submission, last_index if index is None else index - 1)
    rows = (archive.jobs([command.submission], after, state, JOBS_AT_ONCE) for state in _RESCUED)
    merged = islice(heapq.merge(*rows, key=lambda row: row.position), JOBS_AT_ONCE)
    found = [row for row in merged if index in (None, row.position)]
    jobs = _as_many_as_fit(found)
    if is_gang and len(jobs) < len(found):  # A gang's members must all be rescued by one command.
        if to_shorten := _as_many_as_fit([row for row in found if row.record.attempts]):
            return command.model_copy(update={"jobs": to_shorten, "only_shortens": True})
        jobs = tuple((row.state, _as_json(replace(row.record, reason=None))) for row in found)
    last = found[len(jobs) - 1].position if jobs and index is None else None
    return command.model_copy(update={"jobs": jobs, "last": last})


def _known_endings(submission: Submission) -> dict[str, State]:
    """How the submission's targets ended, as far as the conditions that were met can tell."""
    is_unmet = submission.broken or (submission.spec.after_any and submission.awaited)
    met = set() if is_unmet else set(submission.spec.after) - set(submission.awaited)
    for id, awaited in (submission.awaited_indexes or {}).items():
        if awaited.unfinished or awaited.has_failures:
            met.discard(SAME_INDEX + id)
    # Sorted, so that `any` and `started`, which tell least, are overwritten by another condition on the same target.
    ordered = sorted(one.replace(STARTED, "any:") for one in met)
    return {one.partition(":")[2]: "failed" if one.startswith("failed:") else "succeeded" for one in ordered}


def _as_json(job: JobRecord) -> str:
    return job_json.dump_json(job).decode()


def _as_many_as_fit(rows: list[ArchivedJob]) -> tuple[tuple[State, str], ...]:
    """The state and record of the first jobs, as far as they fit in one command."""
    jobs: list[tuple[State, str]] = []
    size = 0
    for row in rows:
        if size >= PACKED_BYTES:
            break
        jobs.append((row.state, _as_json(row.record)))
        size += len(jobs[-1][1].encode())
    return tuple(jobs)
