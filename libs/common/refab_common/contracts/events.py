"""Every event, grouped by who publishes it."""

from typing import Any

from refab_common.contracts.base import Event, Model, Reason, Time, WorkerEvent
from refab_common.contracts.files import Results
from refab_common.contracts.jobs import JobSpec, Outcome, Program, Run, Shape, State, Stream
from refab_common.contracts.policy import Namespace
from refab_common.contracts.resources import Allocation, Image, Node, RegionId
from refab_common.contracts.usage import Resource, Usage

# The scheduler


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


# The inventory


class NodeChanged(Event, wire_type="node-changed"):
    """A node's whole tree, after any change to it."""

    node: Node


class NodeRemoved(Event, wire_type="node-removed"):
    """It has stopped, and its allocations are released."""

    node: str


class NodeReportRequested(WorkerEvent, wire_type="node-report-requested"):
    """An unreachable node was heard again, and offers nothing until it has reported."""


class AllocationGranted(Event, wire_type="allocation-granted"):
    allocations: tuple[Allocation, ...]


class AllocationRefused(Event, wire_type="allocation-refused"):
    allocations: tuple[str, ...]
    reason: Reason


class AllocationReleased(Event, wire_type="allocation-released"):
    allocation: str


class RegionLocked(Event, wire_type="region-locked"):
    """None of the region's functions is allocated, and none will be until it is unlocked."""

    region: RegionId
    worker: str
    generation: int


class RegionLockRefused(Event, wire_type="region-lock-refused"):
    region: RegionId
    reason: Reason


# The accelerator


class ImageAdded(Event, wire_type="image-added"):
    image: Image


class ImageRemoved(Event, wire_type="image-removed"):
    """By an operator, or because it is a user's own and has gone unused."""

    image: str
    """Its key."""


class ImageQuarantined(Event, wire_type="image-quarantined"):
    """The image is not loaded anywhere. A null reason lifts that."""

    image: str
    """Its key."""
    reason: Reason | None


class RegionMarked(Event, wire_type="region-marked"):
    region: RegionId
    barred: Reason | None
    pinned: bool


class AllocationAbandoned(Event, wire_type="allocation-abandoned"):
    """A whole region could not be prepared. Its job is to be placed again, elsewhere if that is possible."""

    allocation: str
    reason: Reason


class BuildDeferred(Event, wire_type="build-deferred"):
    """Why a shape's functions are not there yet. The reason is null once the accelerator has nothing to add."""

    shape: str
    reason: Reason | None


class RegionLockRequested(Event, wire_type="region-lock-requested"):
    """Stop allocating from the region, and lock it once it is idle."""

    region: RegionId


class RegionUnlockRequested(Event, wire_type="region-unlock-requested"):
    region: RegionId


class ReprogramRequested(WorkerEvent, wire_type="reprogram-requested"):
    region: RegionId
    generation: int
    image: Image | None
    """None asks only for a reset. The worker also resets before a load if somebody has had the whole region."""
    allocation: str | None = None
    """Set if a whole-region allocation, and not a lock, keeps others away."""


class DeviceReprogrammed(Event, wire_type="device-reprogrammed"):
    region: RegionId
    image: Image
    seconds: float


class ReprogramFailed(Event, wire_type="reprogram-failed"):
    region: RegionId
    image: str
    reason: Reason


# Workers


class NodeReported(Event, wire_type="node-reported"):
    """What a node has, with its regions as they were read back."""

    node: Node


class Work(Model):
    allocation: Allocation
    runs: tuple[Run, ...]
    started: tuple[int, ...]
    """By ticket, as are the suspended."""
    suspended: dict[int, Resource]


class WorkReported(Event, wire_type="work-reported"):
    """Every allocation that the worker has, with the jobs that it runs or has queued."""

    node: str
    worker: str
    restore: str
    work: tuple[Work, ...]


class NodeLeaving(Event, wire_type="node-leaving"):
    node: str
    worker: str


class RegionReadBack(Event, wire_type="region-read-back"):
    """What a region holds, most often after a load was tried or refused."""

    region: RegionId
    worker: str
    generation: int
    image: Image | None
    used_by: str | None = None
    fault: str | None = None
    requested: bool = True
    """False if it answers no request: a health check, or the look after a whole-region job, found a change."""
    seconds: float = 0
    error: str | None = None
    blames_image: bool = False
    """The driver knows that the image is at fault. Otherwise either it or the region may be."""
    refused: bool = False
    """The worker did not try the load, so `error` says nothing about the image or the region."""
    allocation: str | None = None
    """The whole-region allocation that the load was for or, if unrequested, whose job has just taken the region."""

    @property
    def content(self) -> dict[str, Any]:
        """The fields of the region that its worker knows best."""
        return {"generation": self.generation, "image": self.image, "used_by": self.used_by, "fault": self.fault}


class JobStarted(Event, wire_type="job-started"):
    job: str
    attempt: int
    ticket: int
    node: str
    at: Time


class JobUsageSampled(Event, wire_type="job-usage-sampled"):
    job: str
    attempt: int
    node: str
    at: Time
    memory_bytes: int
    """The most since the last sample."""
    peak_memory_bytes: int
    usage: Usage | None = None
    age: float = 0
    """Seconds since the attempt started."""
    final: bool = False
    profile: str | None = None
    """Set on a final sample that shows what jobs of its owner and name need."""


class JobSuspended(Event, wire_type="job-suspended"):
    """It went beyond its request, and its processes are stopped until it is released or cancelled."""

    job: str
    ticket: int
    node: str
    resource: Resource
    peak_memory_bytes: int


class JobExited(Event, wire_type="job-exited"):
    job: str
    attempt: int
    ticket: int
    node: str
    at: Time
    outcome: Outcome
    exit_code: int | None = None
    detail: str | None = None
    peak_memory_bytes: int | None = None
    stdout_bytes: int | None = None
    stderr_bytes: int | None = None
    results: Results | None = None
    usage: Usage | None = None


class JobsReturned(Event, wire_type="jobs-returned"):
    """These jobs did not start here and never will."""

    node: str
    runs: tuple[Run, ...]
    unusable: bool = False
    """Set when their allocation can run no job at all, and should be closed."""


class AllocationClosed(Event, wire_type="allocation-closed"):
    """No process of the allocation remains."""

    allocation: str


# Every service


class InputSetAside(Event, wire_type="input-set-aside"):
    """An input made a service's step raise. It waits for an operator to retry or discard it."""

    input: str
    error: str


class LocalInput(Model):
    id: str
    type: str
    data: dict[str, Any]


class StepRecorded(Event, wire_type="step-recorded"):
    """All that is needed to run a step again. The step's time is the event's."""

    settings: str
    inputs: tuple[str | LocalInput, ...]
    """In the order taken: events by id, and commands, timers and results in full."""
    outputs: tuple[str, str] | None
    """The ids of its first and last event. Those between are numbered without a gap."""
    at: Time | None = None
    """The time of a step that changed nothing, whose record waited for that of a later one."""
    raised: str | None = None
    """The error that made the step void."""


class CoreRestored(Event, wire_type="core-restored"):
    """A service has rebuilt its state from its records: at its start, for a snapshot, or after a step raised."""

    core: str
    configuration: dict[str, Any]
    away: float | None = None
    """Set at a start: for how many seconds no process had led the service."""
    parts: int | None = None
    """Set for a snapshot: how many `state-recorded` follow."""


class StateRecorded(Event, wire_type="state-recorded"):
    """A part of a snapshot."""

    records: dict[str, dict[str, str]]
    """As JSON, by kind and key. A long one goes on in the next part."""
