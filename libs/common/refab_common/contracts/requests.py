"""Every command and query, with its reply, grouped by the service that answers it."""

from typing import Any, Literal

from pydantic import Field

from refab_common.contracts.base import Command, Digest, Done, Model, Name, Query, Reason, Text, Time
from refab_common.contracts.jobs import Job, JobSpec, State, Stream
from refab_common.contracts.matching import Taint
from refab_common.contracts.output import Gap
from refab_common.contracts.policy import Namespace
from refab_common.contracts.resources import Image, NodeState, RegionId
from refab_common.contracts.usage import Profile, Series, Usage

# The scheduler


class Submitted(Model):
    id: str
    jobs: int
    warnings: tuple[str, ...] = ()


class SubmitJob(Command[Submitted]):
    service = "scheduler"
    spec: JobSpec
    environment: Digest | None = None
    """A JSON object of variables, in the file store."""
    owner: str
    namespace: Name = "default"
    key: str = Field(min_length=1, max_length=128)
    """Sending the same key again within an hour gives the same job."""
    id: str | None = None
    """One that was reserved for it."""
    ended: dict[str, State] = Field(default_factory=dict)
    """How those of the jobs in `spec.after` that have ended did so."""


class Reserved(Model):
    id: str


class ReserveId(Command[Reserved]):
    """For a workflow, or a job that has to know its id beforehand. With `claim`, it only checks an earlier one."""

    service = "scheduler"
    owner: str
    namespace: Name = "default"
    claim: str | None = None


class Rescued(Model):
    jobs: int
    is_stale: bool = False
    """The submission has changed since the command was made. Find it anew."""


class RescueJobs(Command[Rescued]):
    """As `FindRescuable` made it, with `ended` brought up to date for the conditions in `after`."""

    service = "scheduler"
    submission: int
    round: int
    body: str | None
    index: int | None
    jobs: tuple[tuple[State, str], ...]
    last: int | None
    """Where to go on looking."""
    after: tuple[str, ...]
    ended: dict[str, State] = Field(default_factory=dict)


class FindRescuable(Query[RescueJobs]):
    service = "scheduler"
    job: str
    after: int = -1


class Changed(Model):
    id: str
    jobs: int


class ChangeJob(Command[Changed]):
    """Refused if none of the id's jobs is in a state that the action applies to."""

    service = "scheduler"
    job: str
    action: Literal["cancel", "hold", "release"]
    user: str


class GetJob(Query[Job]):
    service = "scheduler"
    job: str


class JobPage(Model):
    jobs: tuple[Job, ...]
    next: str | None = None
    """Pass it as `after` for more. A page can be empty and still have a next."""


class ListJobs(Query[JobPage]):
    """Jobs in the order of their ids. With `fold`, an array is one entry."""

    service = "scheduler"
    job: str | None = None
    state: State | None = None
    user: str | None = None
    namespace: str | None = None
    name: str | None = None
    since: Time | None = None
    fold: bool = False
    tried: bool = False
    """Only jobs that have been on a worker."""
    among: tuple[int, ...] | None = Field(default=None, max_length=1000)
    """Only these jobs and arrays."""
    after: str | None = None
    limit: int = Field(default=500, ge=1, le=1000)


class Counts(Model):
    jobs: dict[State, int]
    """Has every state, with 0 where there is none."""


class CountJobs(Query[Counts]):
    service = "scheduler"


class ExpiredJobs(Model):
    submissions: tuple[int, ...]


class FindExpiredJobs(Query[ExpiredJobs]):
    """Those of the jobs and arrays whose records have expired."""

    service = "scheduler"
    submissions: tuple[int, ...] = Field(max_length=5000)


class Progress(Counts):
    settled: bool
    """Whether every job has ended or is held."""


class AwaitJobs(Query[Progress]):
    """Answered as soon as the jobs have settled, or after `patience` seconds."""

    service = "scheduler"
    jobs: tuple[str, ...] = Field(min_length=1, max_length=50_000)
    patience: float = Field(default=0, ge=0, le=2)


class Explanation(Reason):
    id: str
    state: State
    advice: str | None = None
    """What would change it."""
    nodes: dict[str, int] = Field(default_factory=dict)
    """For a pending job: how many nodes each reason rules out."""
    nearest_miss: str | None = None
    """The node that comes closest, and what it lacks."""
    ahead: str | None = None
    """The job that it waits behind."""
    jobs_ahead: int = 0
    """How many of its own kind are before it."""
    expected_start: Time | None = None
    change: str | None = None
    """The smallest change that would let it run now."""
    pools: dict[str, Reason] = Field(default_factory=dict)
    """How each pool fares whose workers could run it. The code is `ready`, or names the pool's trouble."""


class ExplainJob(Query[Explanation]):
    service = "scheduler"
    job: str


class NamespaceView(Namespace):
    cpus: int | float
    memory_bytes: int
    gpus: int | float
    jobs: int
    """What is allocated now, as are the three above."""
    waiting: int


class Namespaces(Model):
    namespaces: tuple[NamespaceView, ...]


class ListNamespaces(Query[Namespaces]):
    service = "scheduler"


class SetNamespace(Command[Namespace]):
    """Makes it, or replaces all that was said of it. Running jobs are left alone."""

    service = "scheduler"
    namespace: Namespace


class RemoveNamespace(Command[Done]):
    """Refused while it has unfinished jobs. Removing `default` only lifts its limits."""

    service = "scheduler"
    name: str


class PolicyView(Model):
    points: dict[str, tuple[str, ...]]
    """The plugins at each point, in order."""
    weights: dict[str, float]
    options: dict[str, dict[str, Any]]


class GetPolicy(Query[PolicyView]):
    service = "scheduler"


# The inventory


class Use(Model):
    total: int | float
    used: int | float


class NodeView(Model):
    name: str
    state: NodeState
    cpus: Use
    memory_bytes: Use
    gpus: Use
    labels: dict[str, str]
    devices: int
    gpu_models: tuple[str, ...] = ()
    isolation: str | None = None
    taints: tuple[Taint, ...] = ()


class RegionView(Model):
    index: int
    image: str | None
    state: Literal["blank", "ready", "draining", "loading", "offline", "held", "drained", "quarantined", "unhealthy"]
    """A region is `held` while one job has the whole of it."""
    functions: dict[str, Use]
    reason: str | None = None
    pinned: bool = False


class DeviceView(Model):
    node: str
    name: str
    driver: str
    type: str
    fixed: bool
    regions: tuple[RegionView, ...]


class NodePage(Model):
    nodes: tuple[NodeView, ...]
    devices: tuple[DeviceView, ...]
    next: str | None = None


class ListNodes(Query[NodePage]):
    """Nodes in the order of their names, with their devices."""

    service = "inventory"
    after: str | None = None


class ChangeNode(Command[NodeView]):
    """An operator's taints and labels outlast the node's workers, and win over its cluster file.

    To cordon is to add `cordoned:no-schedule`; to drain, `draining:no-execute`. A taint replaces one of its key.
    """

    service = "inventory"
    node: str
    taint: tuple[Taint, ...] = ()
    untaint: tuple[str, ...] = ()
    """Keys."""
    labels: dict[Text, Text | None] = Field(default_factory=dict)
    """None removes one."""


# The accelerator


class AddImage(Command[Image]):
    """An image of the same name is replaced. Regions that hold the old one keep it until their next load."""

    service = "accelerator"
    image: Image


class Images(Model):
    images: tuple[Image, ...]
    quarantined: dict[str, Reason] = Field(default_factory=dict)
    """By the image's key."""


class ListImages(Query[Images]):
    """The catalogue, and the own images of `owner`."""

    service = "accelerator"
    owner: str | None = None


class Files(Model):
    digests: tuple[str, ...]


class FindUnusedFiles(Query[Files]):
    """Those of the files that no image has, be it in the catalogue or a user's own."""

    service = "accelerator"
    digests: tuple[Digest, ...] = Field(max_length=5000)


class ChangeImage(Command[Done]):
    """`resume` lifts a quarantine."""

    service = "accelerator"
    image: str
    """Its name, in the catalogue or else among the user's own."""
    action: Literal["remove", "resume"]
    user: str


class Regions(Model):
    regions: tuple[RegionId, ...]


class ChangeRegions(Command[Regions]):
    """`drain` takes regions out of service, and `resume` lifts that or a quarantine. Running jobs are left alone.

    `program` loads `image` once a region is idle, also on one that is pinned or drained.
    """

    service = "accelerator"
    node: str
    device: str
    index: int | None = None
    """None means all of the device's regions."""
    action: Literal["pin", "unpin", "drain", "resume", "program"]
    image: str | None = None
    user: str


# The monitor


class Peak(Model):
    job: str
    attempt: int
    memory_bytes: int
    usage: Usage | None = None


class Peaks(Model):
    peaks: tuple[Peak, ...]


class GetPeaks(Query[Peaks]):
    """The last that was heard of attempts that are running or were lost, given as job id and attempt number."""

    service = "monitor"
    attempts: tuple[tuple[str, int], ...] = ()


class GetSeries(Query[Series]):
    service = "monitor"
    job: str
    attempt: int = Field(ge=1, lt=2**31)


class GetProfile(Query[Profile]):
    service = "monitor"
    owner: Text
    name: Text = Field(max_length=256)


MOST_OUTPUT_BYTES = 640 * 1024
"""As base64, this fits in a message."""


class OutputChunk(Model):
    model_config = Model.model_config | {"ser_json_bytes": "base64", "val_json_bytes": "base64"}

    data: bytes
    gap: Gap | None = None
    """In place of data, if the offset lies in one."""
    length: int
    """How far the monitor has had the stream."""
    path: str
    """The live file, on the monitor's machine."""


class ReadOutput(Query[OutputChunk]):
    """Up to `size` bytes from `offset`. If there is nothing yet, waits up to `patience` seconds for some."""

    service = "monitor"
    job: str
    attempt: int = Field(ge=1)
    stream: Stream
    offset: int = Field(default=0, ge=0)
    size: int = Field(default=MOST_OUTPUT_BYTES, ge=0, le=MOST_OUTPUT_BYTES)
    patience: float = Field(default=0, ge=0, le=2)


# The gateway


class FileChunk(Model):
    model_config = OutputChunk.model_config

    data: bytes
    size: int


class ReadFile(Query[FileChunk]):
    """Up to 512 KiB of a stored file, for a worker."""

    service = "gateway"
    digest: Digest
    offset: int = Field(default=0, ge=0)


# A worker. The sender names it: `worker:NODE`.


class TerminalChunk(Model):
    model_config = OutputChunk.model_config

    data: bytes
    offset: int
    """Where `data` begins. It is past the offset asked for if the worker no longer has those bytes."""
    ended: bool = False
    """The job has ended, and its logs have whatever is still unread."""


class ReadTerminal(Query[TerminalChunk]):
    """What a job's terminal shows, without the detour through the monitor. Waits up to `patience` seconds for some."""

    job: str
    offset: int = Field(default=0, ge=0)
    patience: float = Field(default=0, ge=0, le=2)


class WriteTerminal(Query[Done]):
    """Keys, a new size, or both. It is no command: what people type is never stored."""

    model_config = OutputChunk.model_config

    job: str
    offset: int = Field(default=0, ge=0)
    """How many bytes were typed before these, so that a repeated request types nothing twice."""
    data: bytes = Field(default=b"", max_length=65_536)
    size: tuple[int, int] | None = None
    """Rows and columns."""


# Every service that has a core. The sender names it: `scheduler`, or `worker:NODE`.


class BadEvent(Model):
    id: str
    type: str
    data: str
    error: str
    at: Time


class BadEvents(Model):
    events: tuple[BadEvent, ...]


class ListSetAside(Query[BadEvents]):
    pass


class ResolveSetAside(Command[Done]):
    input: str
    action: Literal["retry", "discard"]
