"""The stored records of submissions, jobs and attempts.

The names of the fields are their keys in the database. A field that was renamed keeps its stored name as an alias.

`Sensitive` marks a field that a redacted export replaces or leaves out.
"""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field, fields
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Annotated, Literal, Self

from pydantic import Field, with_config
from pydantic.json_schema import SkipJsonSchema

from refab_common.contracts.base import LEFT_OUT_IF_EMPTY, LEFT_OUT_IF_NONE, Reason
from refab_common.contracts.events import JobExited
from refab_common.contracts.jobs import FIRST_SLURM_ID_OF_ARRAYS, Attempt, JobSpec, Outcome, Program, Run, job_id
from refab_common.contracts.jobs.changes import NO_CHANGES, SpecChanges
from refab_common.contracts.sensitive import Sensitive
from refab_common.contracts.usage import Usage, profile_of
from refab_common.indexes import Indexes, Positions
from refab_common.job_options.updatable import SHARED_FIELDS
from refab_scheduler.domain.model.job_states import TRANSITIONS, IllegalTransition, JobState

RequestedAction = Literal["hold", "cancel"]


@lru_cache(64)
def _program_name(path: str) -> str:
    """This is cached because parsing a path is slow, and most jobs run the same few programs."""
    return PurePosixPath(path).name[:256]


@dataclass(slots=True)
class Counters:
    """The last number of each kind that was given out, and how many jobs have ended in each state."""

    submission: int = 0
    allocation: int = 0
    ticket: int = 0
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    slurm_id: int = FIRST_SLURM_ID_OF_ARRAYS - 1


@dataclass(slots=True)
class ImageRead:
    """The progress of reading a submission's image file."""

    ticket: int | None = None
    """Identifies the read that is under way. A result with another ticket is ignored."""
    detail: Annotated[str, Sensitive.TEXT] = ""
    """What was wrong with the file when a read last failed. It quotes paths; exports redact fields of this name."""
    held: Indexes = field(default_factory=Indexes)
    """The jobs that are held because of that failure."""

    @property
    def hold_reason(self) -> Reason:
        return Reason(code="unusable-image-file", message=f"its image file cannot be used: {self.detail}")


@dataclass(frozen=True, slots=True)
class UpdatedJobs:
    """Jobs of one submission whose specs differ from the submission's in the same way."""

    indexes: Indexes
    changes: SpecChanges


@dataclass(slots=True)
class AwaitedIndexes:
    """How far the array in a condition such as `each:42` has come, among the indexes of the array that waits."""

    unfinished: Indexes = field(default_factory=Indexes)
    has_failures: bool = False


@dataclass(slots=True)
class Submission:
    """What a user submitted: one job, an array or a gang. A single job has the index 0.

    A job that no worker has had is only an index in one of the ranges here, so an array of a million jobs costs what
    one job does. Only the `JobStore` changes those ranges and the counts.
    """

    id: int
    spec: JobSpec
    environment: Annotated[str | None, Sensitive.OMITTED]
    """The digest of the submitter's environment variables in the file store."""
    owner: Annotated[str, Sensitive.USER]
    namespace: str
    shape: str
    submitted_at: float
    size: int
    waiting: Indexes = field(default_factory=Indexes)
    held: Indexes = field(default_factory=Indexes)
    dropped: Indexes = field(default_factory=Indexes)
    """The jobs that were cancelled before any attempt. They have no rows in the archive."""
    deferred: Indexes = field(default_factory=Indexes)
    """The jobs that are in no queue yet, because they wait for other jobs, a time or their image file."""
    awaited: list[str] = field(default_factory=list)
    """The conditions in `spec.after` that are not met yet."""
    broken: Reason | None = None
    """Why the scheduler cancels its jobs: one of those conditions can no longer be met, or a reservation is over."""
    workflow: str | None = None
    changed_by: Annotated[str, Sensitive.USER] = ""
    """The user who last held or cancelled some of its jobs."""
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    resized: dict[str, Indexes] = field(default_factory=dict)
    """The jobs that have another shape, after an update or an overuse, by that shape. Shapes stay listed to the end."""
    unix_user: Annotated[str | None, Sensitive.OMITTED] = None
    image_read: ImageRead | None = None
    updated: Annotated[tuple[UpdatedJobs, ...], LEFT_OUT_IF_EMPTY] = ()
    """The jobs that were updated without all the others. A job that has a row in the archive has its changes there."""
    first_slurm_id: int | None = None
    """The Slurm id of an array's first job, which the others follow. An array of the first release has none."""
    awaited_indexes: Annotated[dict[str, AwaitedIndexes] | None, LEFT_OUT_IF_NONE] = None
    """The conditions such as `each:42`, by the array's id. They are not in `awaited`."""
    drop_reasons: Annotated[list[tuple[Reason, Indexes]] | None, LEFT_OUT_IF_NONE] = None
    """The jobs in `dropped` that have another reason than `cancel_reason`."""
    delayed_retries: Annotated[list[tuple[float, Indexes]] | None, LEFT_OUT_IF_NONE] = None
    """The deferred jobs that an exit rule lets run again at a later time, with the earliest time first."""

    def changes_of(self, index: int) -> SpecChanges:
        return next((one.changes for one in self.updated if index in one.indexes), NO_CHANGES)

    def spec_of(self, index: int) -> JobSpec:
        """The spec of a job that is not in the archive. It can differ from `spec` in the `UPDATABLE_FIELDS`."""
        return self.changes_of(index).applied_to(self.spec) if self.updated else self.spec

    def split_by_changes(self, indexes: Indexes) -> Iterator[tuple[Indexes, SpecChanges]]:
        for one in self.updated:
            if part := indexes & one.indexes:
                yield part, one.changes
                indexes -= part
        if indexes:
            yield indexes, NO_CHANGES

    def change_specs(self, indexes: Indexes, changes: SpecChanges) -> None:
        """Change the specs of some jobs. The `SHARED_FIELDS` change for the whole submission."""
        self.spec = changes.only(*SHARED_FIELDS).applied_to(self.spec)
        own = changes.without(*SHARED_FIELDS)
        parts = [(part, earlier | own) for part, earlier in self.split_by_changes(indexes)]
        self.forget_changes(indexes)
        for part, together in parts:
            others = tuple(one for one in self.updated if one.changes != together)
            alike = next((one.indexes for one in self.updated if one.changes == together), Indexes())
            self.updated = (*others, UpdatedJobs(alike | part, together)) if together else others
        if len(self.updated) == 1 and len(self.updated[0].indexes) == self.size:
            self.spec = self.updated[0].changes.applied_to(self.spec)
            self.updated = ()

    def forget_changes(self, indexes: Indexes) -> None:
        rest = (UpdatedJobs(one.indexes - indexes, one.changes) for one in self.updated)
        self.updated = tuple(one for one in rest if one.indexes)

    @property
    def shapes(self) -> tuple[str, ...]:
        return self.shape, *self.resized

    def shape_of(self, index: int) -> str:
        return next((shape for shape, indexes in self.resized.items() if index in indexes), self.shape)

    def with_shape(self, indexes: Indexes, shape: str) -> Indexes:
        """Those of the indexes whose jobs have the shape."""
        if shape != self.shape:
            return indexes & self.resized[shape]
        for others in self.resized.values():
            indexes -= others
        return indexes

    def waiting_in(self, shape: str) -> Indexes:
        """The jobs that wait in the shape's queue."""
        return self.with_shape(self.waiting, shape) if self.resized else self.waiting

    @property
    def name(self) -> str:
        return self.spec.name or _program_name(self.spec.command[0])

    @property
    def indexes(self) -> Indexes:
        return all_indexes(self.spec)

    @property
    def unfinished(self) -> int:
        return self.size - self.succeeded - self.failed - self.cancelled

    def program(
        self, variables: dict[str, str], first: "JobRecord", node: str, now: float, max_processes: int | None
    ) -> Program:
        """What a worker is told to run for a batch of this submission's jobs, which begins with `first`."""
        spec = self.spec_of(first.index)
        if spec.deadline:
            spec = spec.model_copy(update={"time_limit": spec.time_limit_from(now)})
        return Program.of(
            spec.with_slurm_id(self.slurm_id(first.index)) if spec.templated else spec,
            first.id,
            first.attempt_count + 1,
            node,
            variables,
            environment=self.environment,
            checkpoint=first.checkpoint,
            profile=profile_of(self.owner, self.name),
            unix_user=self.unix_user,
            max_processes=max_processes,
        )

    @property
    def hold_reason(self) -> Reason:
        return Reason(code="held-by-user", message=f"held by {self.changed_by}")

    @property
    def cancel_reason(self) -> Reason:
        return self.broken or Reason(code="cancelled", message=f"cancelled by {self.changed_by}")

    @property
    def _positions(self) -> Positions:
        return Positions.parse(self.spec.indexes or "0")

    def slurm_id(self, index: int) -> int:
        return self.first_slurm_id + self._positions.position_of(index) if self.first_slurm_id else self.id

    def job_with_slurm_id(self, slurm_id: int) -> str | None:
        if self.first_slurm_id and 0 <= slurm_id - self.first_slurm_id < self.size:
            return self.job_id(self._positions.index_at(slurm_id - self.first_slurm_id))
        return None

    def drop_reason(self, index: int) -> Reason:
        return next((reason for reason, indexes in self.drop_reasons or () if index in indexes), self.cancel_reason)

    def set_cancel_reason(self, changed_by: str, broken: Reason | None) -> None:
        """Sets the two fields that `cancel_reason` comes from. The jobs in `dropped` keep the reason that they have."""
        if (changed_by, broken) == (self.changed_by, self.broken):
            return
        with_own_reasons = Indexes.of(part for _, indexes in self.drop_reasons or () for part in indexes.ranges)
        if earlier := self.dropped - with_own_reasons:
            self.drop_reasons = [*(self.drop_reasons or ()), (self.cancel_reason, earlier)]
        self.changed_by = changed_by
        self.broken = broken

    def in_states(self, states: Container[str], records: Iterable["JobRecord"]) -> Indexes:
        """The jobs outside the archive that users see in one of these states. `records` are those of its jobs."""
        active = [job for job in records if job.is_active]
        by_state = {
            "pending": self.waiting | self.deferred | indexes_of(job for job in active if job.state != "running"),
            "running": indexes_of(job for job in active if job.state == "running"),
            "held": self.held,
            "cancelled": self.dropped,
        }
        return Indexes.of(part for state, indexes in by_state.items() if state in states for part in indexes.ranges)

    @property
    def waits_since(self) -> float:
        """The time before its `begin` does not count as waiting, or the job would then overtake all others."""
        return max(self.submitted_at, self.spec.begin or 0)

    def job_id(self, index: int) -> str:
        """On several nodes, the member that runs the script has the id of the whole job."""
        has_index = self.spec.indexes and (index or not self.spec.spans_nodes)
        return job_id(self.id, index if has_index else None)

    @property
    def visible_size(self) -> int:
        """How many jobs users see, for whom a job on several nodes is one."""
        return 1 if self.spec.spans_nodes else self.size


@dataclass(slots=True)
class AttemptRecord:
    """One run of a job on a node."""

    node: str
    started_at: float | None = None
    ended_at: float | None = None
    outcome: Outcome | None = None
    exit_code: int | None = None
    peak_memory_bytes: int | None = None
    stdout_bytes: int | None = None
    stderr_bytes: int | None = None
    reason: Reason | None = None
    """Why it did not succeed. It is None for an attempt that did."""
    outputs: str | None = None
    """This and `checkpoint` are digests in the file store, each of a list of the files that the attempt saved."""
    checkpoint: str | None = None
    usage: Usage | None = None
    requested_memory_bytes: int | None = None
    nodes: Annotated[tuple[str, ...], LEFT_OUT_IF_EMPTY] = ()
    """For the first member of a job on several nodes, all of those nodes."""
    call_result: Annotated[str | None, LEFT_OUT_IF_NONE] = None
    """For a call of a Python function, where its result is stored. Only the job's owner is told."""
    is_accounted: bool = False
    """False for an attempt that ended under a release without accounting, which is counted from this record."""

    @classmethod
    def from_exit(cls, event: JobExited, started_at: float | None) -> Self:
        return cls(
            event.node,
            started_at,
            ended_at=event.at,
            outcome=event.outcome,
            exit_code=event.exit_code,
            peak_memory_bytes=event.peak_memory_bytes,
            stdout_bytes=event.stdout_bytes,
            stderr_bytes=event.stderr_bytes,
            usage=event.usage,
            call_result=event.call_result,
        )

    @property
    def seconds(self) -> float:
        return 0 if self.started_at is None or self.ended_at is None else max(0, self.ended_at - self.started_at)

    def view(self, number: int) -> Attempt:
        values = {name: getattr(self, name) for name in _ATTEMPT_FIELDS}
        values["outcome"] = _SHOWN_AS.get(self.outcome, self.outcome)
        return Attempt(number=number, **values)


_ATTEMPT_FIELDS = [one.name for one in fields(AttemptRecord) if one.name not in ("call_result", "is_accounted")]
_SHOWN_AS: dict[Outcome | None, Outcome] = {"process-limit": "stopped", "storage-limit": "cannot-write"}
"""Released clients and workers refuse a job with an outcome that they do not know. The reason's code stays exact."""


@with_config(serialize_by_alias=True)
@dataclass(slots=True)
class JobRecord:
    """An unfinished job that is on a worker, or has been. When the job ends, its record moves to the archive.

    Its state changes only through `move_to`. Only the `AllocationTable` changes the fields that tie it to an
    allocation: `allocation_id`, `ticket`, `started_at` and `recalled`.
    """

    id: str
    submission: int
    index: int
    attempts: list[AttemptRecord] = field(default_factory=list)
    """The latest attempts that have ended. `archive_attempts` moves older ones out of the record."""
    earlier_attempts: int = 0
    """How many attempts came before those in `attempts`."""
    earlier_checkpoint: str | None = None
    """The last checkpoint of those earlier attempts."""
    failures: int = 0
    """How many attempts count against its retries."""
    losses: int = 0
    """How many attempts were lost with their node or launcher."""
    reason: Reason | None = None
    """Why the scheduler holds it, or why it ended."""
    allocation_id: Annotated[str | None, Field(alias="slot")] = None
    ticket: int = 0
    """Identifies its current assignment. A worker's report with another ticket is out of date."""
    started_at: float | None = None
    recalled: bool = False
    """Its worker has been asked to give it back, and has not answered."""
    requested_action: Annotated[RequestedAction | None, Field(alias="wish")] = None
    """What a user asked for while the job was on a worker. It is done once the job has left the worker."""
    eviction: Reason | None = None
    """Why the scheduler is ending its attempt."""
    suspension: Reason | None = None
    """Why its worker has paused it."""
    awaits_gang: Annotated[bool, Field(alias="parked")] = False
    """The stored form of the state `awaiting-gang`."""
    next_changes: Annotated[SpecChanges | None, LEFT_OUT_IF_NONE] = None
    """What was updated while the job was on a worker. Its spec and its shape get this once it has left the worker."""
    changes: Annotated[SpecChanges | None, LEFT_OUT_IF_NONE] = None
    """Only in the archive: how the job's spec differed from its submission's when it ended."""
    accounted_until: float | None = None
    """If its attempt was running in a backup that was restored, the time up to which that attempt has been charged."""
    state: Annotated[SkipJsonSchema[JobState], Field(exclude=True)] = "new"
    """It is not stored. The `JobStore` derives it from the other fields when it loads the record."""

    def move_to(self, state: JobState) -> None:
        if state not in TRANSITIONS[self.state]:
            raise IllegalTransition(f"job {self.id} cannot go from {self.state} to {state}")
        self.state = state
        self.awaits_gang = state == "awaiting-gang"

    @property
    def is_active(self) -> bool:
        """Whether it is on a worker, or the rest of its gang is."""
        return self.state in ("assigned", "running", "awaiting-gang")

    @property
    def checkpoint(self) -> str | None:
        return next((one.checkpoint for one in reversed(self.attempts) if one.checkpoint), self.earlier_checkpoint)

    @property
    def attempt_count(self) -> int:
        """How many attempts have ended."""
        return self.earlier_attempts + len(self.attempts)

    @property
    def assignment(self) -> Run:
        """How its current attempt is named in messages to its worker."""
        return Run(ticket=self.ticket, job=self.id, attempt=self.attempt_count + 1)


def indexes_of(jobs: Iterable[JobRecord]) -> Indexes:
    return Indexes.of((job.index, job.index) for job in jobs)


def all_indexes(spec: JobSpec) -> Indexes:
    """A single job has the index 0."""
    return Indexes.parse(spec.indexes or "0")
