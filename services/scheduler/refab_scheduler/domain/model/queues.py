"""A shape's queue and the allocations that serve it, each with the record that is stored of it."""

from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, with_config

from refab.plugins import Mask, Placed, Rejection
from refab_common.contracts.base import LEFT_OUT_IF_NONE, Reason
from refab_common.contracts.jobs import Shape
from refab_common.contracts.resources import Allocation
from refab_scheduler.domain.model.jobs import JobRecord, Submission

Rank = tuple[float, ...]
"""A place in the order of waiting jobs: the ordering plugins' values, then the submission's id. Lower goes first."""


class Obstacle(NamedTuple):
    """What stopped the last cycle that tried to place a queue's jobs.

    A cycle is one run of the plugins for one shape. `code` is the code of the plugin that stopped it.
    """

    code: str
    crowding: bool = False
    """Other jobs are in the way, so their end could help."""
    suitable: Mask | None = None
    """The nodes where the jobs would fit if others made room."""
    lasting: bool = False
    """Freed resources do not help."""
    watches: bool = False
    """A plugin asked for another cycle whenever any resources are freed, or a blocked job goes."""
    veto: Rejection | None = None
    """A plugin's refusal after the filters, which running the filters again would not show."""


NO_OBSTACLE = Obstacle("")


@dataclass(frozen=True, slots=True)
class ChangedLimit:
    """The time limit that the attempt with this ticket was given after its assignment. None is no limit."""

    ticket: int
    time_limit: float | None


@with_config(serialize_by_alias=True)
@dataclass(slots=True)
class AllocationRecord:
    """What is stored of an allocation, from its proposal to its release. Only the `AllocationTable` changes it."""

    allocation: Allocation
    state: Literal["proposed", "open", "closing"] = "proposed"
    served: int = 0
    """How many jobs it has been given."""
    since: float = 0
    """When its latest job started, or else when it was proposed."""
    proposed_at: float = 0
    retired: bool = False
    """It gets no more jobs."""
    evicted: bool = False
    """Its jobs are being ended."""
    permit_message: Annotated[str | None, Field(alias="gate")] = None
    """Set while a `permit` plugin makes its first job wait. It is what the plugin said."""
    changed_limit: Annotated[ChangedLimit | None, LEFT_OUT_IF_NONE] = None
    launcher_features: Annotated[tuple[str, ...] | None, LEFT_OUT_IF_NONE] = None
    """Set if its worker has been upgraded since it was made. Its launcher still has only these features."""
    card_shares: dict[str, float] | None = None
    """Its share of each FPGA card, for accounting. It is kept because a node that fails may lose its images."""


@dataclass(slots=True, eq=False)
class LiveAllocation:
    """A share of one node that runs jobs of one shape, one after another. Only the `AllocationTable` changes it."""

    id: str
    resources: Allocation
    record: AllocationRecord
    queue: "Queue"
    jobs: dict[int, JobRecord] = field(default_factory=dict)
    """Its jobs by ticket. The first is running or about to. The others are prefetched: they wait on the worker."""
    slow: bool = False
    """Its worker returned prefetched jobs, so it gets no others until its running job has ended."""
    last_submission: int = 0
    """The id of the submission whose jobs it was last given."""

    @property
    def charged_shape(self) -> Shape:
        """Its shape as quotas and fair share count it.

        That of an exclusive job has its node's CPUs and memory, and a request for GPU memory has become a share.
        """
        if not (self.queue.shape.exclusive or self.queue.shape.gpu_memory_bytes):
            return self.queue.shape
        sizes: dict[str, object] = {"cpus": self.resources.cpus, "memory_bytes": self.resources.memory_bytes}
        if self.queue.shape.gpu_memory_bytes:
            gpus = sum(part.share for part in self.resources.gpus)
            sizes |= {"gpus": gpus, "gpu_memory_bytes": None, "gpu_share_is_by_size": False}
        return self.queue.shape.model_copy(update=sizes | {"id": self.queue.id})

    @property
    def placed(self) -> Placed:
        """The allocation as plugins see it."""
        record = self.record
        is_done = bool(record.served or record.retired) and not self.jobs
        leaving = record.evicted or record.state == "closing" or is_done
        shape = self.charged_shape
        if record.changed_limit and record.changed_limit.ticket in self.jobs:
            # Plugins count allocations by their shape's id, so the copy keeps that.
            shape = shape.model_copy(update={"time_limit": record.changed_limit.time_limit, "id": shape.id})
        return Placed(self.resources, shape, record.since, leaving, int(self.id[1:]))

    def recallable(self) -> list[JobRecord]:
        return [job for job in list(self.jobs.values())[1:] if job.state == "assigned" and not job.recalled]


@dataclass(slots=True)
class QueueRecord:
    """What is stored of a shape's queue."""

    shape: Shape
    cause: str
    """The id of the input that last added jobs or loaded a region for it. Its events name that as their cause."""
    failure: str | None = None
    """The kind of obstacle in its last `allocation-failed` event, while jobs are still without a place."""
    demand: int = 0
    """The number of jobs without a place, as last announced."""
    excluded: tuple[str, ...] = ()
    """The nodes on which loading an image would not help it, as last announced."""
    deferred: Reason | None = None
    """Why the accelerator has put off loading an image for it."""
    runtime: float | None = None
    """A moving average of its jobs' run times."""
    served_at: float = 0
    """When it last gave a job to an allocation."""
    clearing: list[str] = field(default_factory=list)
    """The nodes on which evictions are making room for it."""


@dataclass(slots=True, eq=False)
class Queue:
    """The waiting jobs of one shape, and the allocations that serve them.

    All but `record` is derived when the scheduler loads its state. Each group of fields has one owner.
    """

    id: str
    shape: Shape
    record: QueueRecord

    # The QueueTable keeps these.
    number: int = 0
    """Queues are numbered in the order of their making."""
    submissions: list[Submission] = field(default_factory=list)
    """Those with waiting jobs, oldest first."""
    waiting: int = 0
    unfinished: int = 0
    """How many unfinished submissions have this shape, held ones included."""

    # The AllocationTable keeps these.
    allocations: dict[str, LiveAllocation] = field(default_factory=dict)
    idle: dict[str, LiveAllocation] = field(default_factory=dict)
    """The allocations that are proposed or open, and have no job."""
    prefetching: dict[str, LiveAllocation] = field(default_factory=dict)
    """The allocations that have more than one job."""
    prefetched: int = 0
    """How many jobs wait on workers behind another."""
    recalling: int = 0
    """How many jobs workers have been asked to give back."""

    # The Dispatcher keeps this. An allocation that is removed leaves it too.
    underfilled: dict[str, LiveAllocation] = field(default_factory=dict)
    """The busy allocations that may have room to prefetch more jobs."""

    # The QueueOrder keeps these. The ranks are forgotten whenever the waiting jobs change.
    ranks: dict[int, Rank] = field(default_factory=dict)
    """A cache of ranks, by submission."""
    blocked_rank: Rank = ()
    """The rank of its first job that found no place. It is empty while there is no such job."""
    sort_key: tuple[Rank, int] = ((), 0)
    """Its place among the blocked queues: `blocked_rank`, and a number that orders queues of equal rank."""

    # The SchedulingPass keeps these.
    unschedulable: bool = False
    """No node had room in the last cycle, and nothing since then could have made any."""
    obstacle: Obstacle = NO_OBSTACLE

    @property
    def unplaced(self) -> int:
        """How many waiting jobs have no idle allocation to go to."""
        count = self.waiting - len(self.idle)
        return count if count > 0 else 0

    @property
    def tie_breaker(self) -> int:
        """Orders queues of equal rank, which hold jobs of one array. Their ids would change in a redacted export."""
        if not self.submissions:
            return 0
        return self.submissions[self.first_unplaced()[0] if self.idle else 0].shapes.index(self.id)

    def first_unplaced(self) -> tuple[int, int]:
        """The position of the first submission that has unplaced jobs, and how many it has."""
        count = -len(self.idle)
        for position, submission in enumerate(self.submissions):
            count += len(submission.waiting_in(self.id))
            if count > 0:
                return position, count
        return -1, 0

    def head(self) -> tuple[str, float]:
        """The id of the first job or gang, and since when it has waited."""
        submission = self.submissions[0]
        first = submission.waiting_in(self.id).ranges[0][0]
        return str(submission.id) if submission.spec.gang else submission.job_id(first), submission.waits_since
