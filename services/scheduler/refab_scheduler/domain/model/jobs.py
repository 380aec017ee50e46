"""What the scheduler stores."""

from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Literal

from refab_common.contracts.base import Reason
from refab_common.contracts.jobs import JobSpec, Outcome, Program, Run, Shape, job_id
from refab_common.contracts.resources import Allocation, RegionId
from refab_common.contracts.streams import Streams
from refab_common.contracts.usage import Usage, profile_of, unusual_overuse
from refab_common.indexes import Indexes

REVIVED = 2.0**62
"""The end time in the archive's row of a submission that is live again. The rows of its live jobs say `pending`."""


@dataclass(slots=True)
class Counters:
    submission: int = 0
    allocation: int = 0
    ticket: int = 0
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0


@dataclass(slots=True)
class ImageRead:
    """How the reading of a submission's image file stands."""

    ticket: int | None = None
    """Of the read that is under way. A result with another ticket is ignored."""
    detail: str = ""
    """What was wrong with the file when a read last failed. It quotes paths; exports redact fields of this name."""
    held: Indexes = field(default_factory=Indexes)
    """The jobs that are held because of that."""

    @property
    def hold_reason(self) -> Reason:
        return Reason(code="unusable-image-file", message=f"its image file cannot be used: {self.detail}")


@dataclass(slots=True)
class Submission:
    """A job or an array. A lone job is index 0. Jobs that no worker has had are only ranges here."""

    id: int
    spec: JobSpec
    environment: str | None
    owner: str
    namespace: str
    shape: str
    submitted_at: float
    size: int
    waiting: Indexes = field(default_factory=Indexes)
    held: Indexes = field(default_factory=Indexes)
    dropped: Indexes = field(default_factory=Indexes)
    """Cancelled before any attempt."""
    deferred: Indexes = field(default_factory=Indexes)
    """Kept out of the queue by the spec's throttle, by the conditions in `awaited`, or by an unread image file."""
    awaited: list[str] = field(default_factory=list)
    broken: Reason | None = None
    """The condition that can no longer be met."""
    workflow: str | None = None
    changed_by: str = ""
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    resized: dict[str, Indexes] = field(default_factory=dict)
    """The unfinished jobs that have been given more memory, by their new shape. Shapes stay listed to the end."""
    unix_user: str | None = None
    image_read: ImageRead | None = None

    @property
    def shapes(self) -> tuple[str, ...]:
        return self.shape, *self.resized

    def shape_of(self, index: int) -> str:
        return next((shape for shape, indexes in self.resized.items() if index in indexes), self.shape)

    def among(self, indexes: Indexes, shape: str) -> Indexes:
        """Those of the indexes that have the shape."""
        if shape != self.shape:
            return indexes & self.resized[shape]
        for others in self.resized.values():
            indexes -= others
        return indexes

    def waiting_as(self, shape: str) -> Indexes:
        return self.among(self.waiting, shape) if self.resized else self.waiting

    @property
    def name(self) -> str:
        return self.spec.name or PurePosixPath(self.spec.command[0]).name[:256]

    @property
    def indexes(self) -> Indexes:
        return Indexes.parse(self.spec.indexes or "0")

    @property
    def unfinished(self) -> int:
        return self.size - self.succeeded - self.failed - self.cancelled

    def program(self, variables: dict[str, str], first: "Tried", node: str) -> Program:
        spec = self.spec.filled(first.id, len(first.attempts) + 1, node)
        return Program(
            command=spec.command,
            folder=spec.folder,
            environment=self.environment,
            time_limit=spec.time_limit,
            terminal=spec.terminal,
            variables=spec.variables | variables,
            staged=self.spec if spec.is_staged else None,
            checkpoint=first.checkpoint,
            streams=Streams.of(spec),
            overuse=unusual_overuse(spec),
            profile=profile_of(self.owner, self.name),
            unix_user=self.unix_user,
        )

    @property
    def hold_reason(self) -> Reason:
        return Reason(code="held-by-user", message=f"held by {self.changed_by}")

    @property
    def cancel_reason(self) -> Reason:
        return self.broken or Reason(code="cancelled", message=f"cancelled by {self.changed_by}")

    def job_id(self, index: int) -> str:
        return job_id(self.id, index if self.spec.indexes else None)


@dataclass(slots=True)
class Try:
    node: str
    started_at: float | None = None
    ended_at: float | None = None
    outcome: Outcome | None = None
    exit_code: int | None = None
    peak_memory_bytes: int | None = None
    stdout_bytes: int | None = None
    stderr_bytes: int | None = None
    reason: Reason | None = None
    outputs: str | None = None
    checkpoint: str | None = None
    usage: Usage | None = None
    requested_memory_bytes: int | None = None

    @property
    def seconds(self) -> float:
        return 0 if self.started_at is None or self.ended_at is None else max(0, self.ended_at - self.started_at)


@dataclass(slots=True)
class Tried:
    """An unfinished job that is on a worker, or has been."""

    id: str
    submission: int
    index: int
    attempts: list[Try] = field(default_factory=list)
    """Those that have ended."""
    failures: int = 0
    losses: int = 0
    reason: Reason | None = None
    """Why it is held, if not by a user's word; or why it ended."""
    slot: str | None = None
    ticket: int = 0
    started_at: float | None = None
    recalled: bool = False
    wish: Literal["hold", "cancel"] | None = None
    eviction: Reason | None = None
    """Why its attempt is being ended."""
    suspension: Reason | None = None
    parked: bool = False
    """Its attempt has ended, and those of other members of its gang have not."""

    @property
    def checkpoint(self) -> str | None:
        return next((attempt.checkpoint for attempt in reversed(self.attempts) if attempt.checkpoint), None)

    @property
    def run(self) -> Run:
        return Run(ticket=self.ticket, job=self.id, attempt=len(self.attempts) + 1)


@dataclass(slots=True)
class Slot:
    """An allocation, from its proposal to its release."""

    allocation: Allocation
    state: Literal["proposed", "open", "closing"] = "proposed"
    served: int = 0
    since: float = 0
    """When its latest job started, or else when it was proposed."""
    proposed_at: float = 0
    retired: bool = False
    """It gets no more jobs."""
    evicted: bool = False
    gate: str | None = None
    """What a plugin said when it had the first job wait for its permit."""


@dataclass(slots=True)
class Line:
    """What lasts of a shape's queue."""

    shape: Shape
    cause: str
    """The id of the input behind its latest build."""
    failure: str | None = None
    """The code in its last allocation-failed, while that still holds."""
    demand: int = 0
    excluded: tuple[str, ...] = ()
    deferred: Reason | None = None
    runtime: float | None = None
    """A moving average of its jobs' run times."""
    served_at: float = 0
    clearing: list[str] = field(default_factory=list)
    """The nodes on which evictions are making way for it."""


@dataclass(slots=True)
class Keep:
    """A freshly loaded region is kept for the shape that it was loaded for."""

    region: RegionId
    shape: str
    until: float
    avoided: bool = False
    """The other way round: the shape's image failed there, so it alone stays away."""


@dataclass(slots=True)
class Receipt:
    submission: int
    jobs: int
    at: float
    warnings: tuple[str, ...] = ()
