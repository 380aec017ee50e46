"""The events that the scheduler publishes."""

from refab_common.contracts.base import Event, Model, Reason, Time, WorkerEvent
from refab_common.contracts.jobs import JobSpec, Program, Run, Shape, State, Stream
from refab_common.contracts.policy import Namespace
from refab_common.contracts.resources import Allocation, Image, RegionId


class JobSubmitted(Event, wire_type="job-submitted"):
    """A job or an array was accepted."""

    job: str
    jobs: int
    owner: str
    shape: str
    spec: JobSpec


class BuildRequested(Event, wire_type="build-requested"):
    """A shape's jobs are to be placed. The accelerator's rebuild names the region that it loaded for them."""

    shape: str
    job: str
    rebuild: bool = False
    region: RegionId | None = None


class AllocationRequested(Event, wire_type="allocation-requested"):
    """A claim, to be granted whole or not at all."""

    allocations: tuple[Allocation, ...]


class NodeCap(Model):
    """The most jobs that the scheduler's policy lets a node run at once."""

    node: str
    jobs: int


class AllocationFailed(Event, wire_type="allocation-failed"):
    """No node can take a shape now. `job` is the first in its queue."""

    shape: str
    job: str
    needs: Shape
    waiting: int
    since: Time
    """When `job` was submitted."""
    reason: Reason
    excluded: tuple[str, ...] = ()
    """If it needs regions: the nodes that have some, and that a filter keeps it from whatever they hold."""
    caps: tuple[NodeCap, ...] = ()
    """If it needs regions: the caps of all the nodes that have regions and a cap."""


class DemandChanged(Event, wire_type="demand-changed"):
    """The number of a shape's jobs that found no place. It is 0 when the last has left."""

    shape: str
    job: str | None
    needs: Shape
    waiting: int
    since: Time | None = None
    excluded: tuple[str, ...] = ()
    caps: tuple[NodeCap, ...] = ()


class OwnImageUseChanged(Event, wire_type="own-image-use-changed"):
    """Whether a shape still has unfinished jobs, held ones too, that bring this file."""

    shape: str
    image: Image
    in_use: bool


class Batch(Model):
    program: Program
    runs: tuple[Run, ...]


class JobsAssigned(WorkerEvent, wire_type="jobs-assigned"):
    """Jobs join the end of an allocation's queue."""

    allocation: Allocation
    batches: tuple[Batch, ...]


class JobsRecallRequested(WorkerEvent, wire_type="jobs-recall-requested"):
    """Return these jobs if they have not started. With `stop`, end those that have."""

    allocation: str
    runs: tuple[Run, ...]
    stop: bool = False
    grace: float | None = None
    """Seconds between SIGTERM and SIGKILL, if not the worker's own."""


class JobResumeRequested(WorkerEvent, wire_type="job-resume-requested"):
    """A suspended job goes on, and is only warned of that overuse from now on."""

    job: str
    allocation: str
    ticket: int


class AllocationCloseRequested(WorkerEvent, wire_type="allocation-close-requested"):
    """The allocation gets no more jobs, and any that it still has are to be ended."""

    allocation: str


class JobEvictionRequested(Event, wire_type="job-eviction-requested"):
    """The attempt is being ended for a cause that is not the job's, and costs it no retry."""

    job: str
    reason: Reason


class PluginRaised(Event, wire_type="plugin-raised"):
    """Published at most once a minute for each plugin and point."""

    plugin: str
    point: str
    error: str


class NamespaceChanged(Event, wire_type="namespace-changed"):
    name: str
    namespace: Namespace | None


class JobRequeued(Event, wire_type="job-requeued"):
    """An attempt ended, and the job waits for another."""

    job: str
    reason: Reason


class JobHeld(Event, wire_type="job-held"):
    job: str
    indexes: str | None = None
    """Set when `job` is an array: which of its jobs."""
    reason: Reason


class JobReleased(Event, wire_type="job-released"):
    job: str
    indexes: str | None = None


class JobFinished(Event, wire_type="job-finished"):
    job: str
    indexes: str | None = None
    state: State
    exit_code: int | None = None
    reason: Reason | None = None


class OutputDiscarded(Event, wire_type="output-discarded"):
    """By the job's options, an attempt's output is to be deleted."""

    job: str
    attempt: int
    lengths: dict[Stream, int | None]
    reason: Reason


class WorkerDismissed(WorkerEvent, wire_type="worker-dismissed"):
    """The worker may exit: its results are committed, or another worker has taken its node's name."""

    replaced: bool = False


class WorkReportRequested(WorkerEvent, wire_type="work-report-requested"):
    """The cluster was restored from a backup, and does not know what the worker runs."""

    restore: str


class AllocationsAdopted(Event, wire_type="allocations-adopted"):
    """They have outlived a restore, and count again without a new grant."""

    allocations: tuple[Allocation, ...]
