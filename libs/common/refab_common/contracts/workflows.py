"""Workflows: what their submitters describe, and what the workflow service says and is asked."""

from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from refab_common.contracts.base import (
    Command,
    Digest,
    Done,
    Duration,
    Event,
    Model,
    Name,
    Query,
    Reason,
    SideEffectRequest,
    Text,
    Time,
    UserModel,
    WorkerEvent,
)
from refab_common.contracts.jobs import Job, JobSpec, Shape, State
from refab_common.contracts.requests.scheduler import Changed, Explanation, Progress
from refab_common.errors import BadInput

WORKFLOW_TARGET = "+workflow"
"""In the place of a node in a subject, so that the service never has to read the events of plain jobs.

No node's name starts so. It must have no @, at which NATS 2.9 cuts a subject that passes between servers.
"""

NodeName = Annotated[Text, Field(pattern=r"^[^\s]{1,512}$")]
Folder = Annotated[Text, Field(pattern="^/", max_length=4096)]
Kind = Literal["job", "file", "group", "noop"]
KnownBy = Literal["name", "item", "both"]
Stage = Literal["waiting", "pre", "reading", "job", "open", "post", "succeeded", "failed", "cancelled"]
"""A node is `open` while the nodes inside it run."""


class Task(UserModel):
    """A job, with what goes beside its spec."""

    spec: JobSpec
    env: dict[str, str] = Field(default_factory=dict)
    export: Literal["all", "none"] = "all"
    image: Text | None = None
    """A name in the catalogue, or the path of a file that is read when the job becomes ready."""
    namespace: Name | None = None
    environment: Digest | None = None
    """The gateway puts it in the place of `env`, so that no variable's value gets into an event."""

    @property
    def needs_preparing(self) -> bool:
        return bool(self.env or self.image or self.namespace or self.spec.stored_inputs)


class NodeFile(UserModel):
    """A job file or a workflow, which is read each time that its node starts."""

    path: Folder
    folder: Folder
    variables: dict[Text, Text] = Field(default_factory=dict)
    overrides: dict[Text, Text] = Field(default_factory=dict)
    """Variables that win over the file's own."""
    text: Text | None = None
    """A submit description that stood in the workflow's file, which is then `path`."""
    line: int = Field(default=1, ge=1, le=10**8)
    """Where `text` began."""
    is_workflow: bool = False
    """It is known to be one, so an earlier node may write it, and may leave it empty."""


class Work(UserModel):
    job: Task | None = None
    file: NodeFile | None = None
    pre: Task | None = None
    post: Task | None = None
    """It runs whether or not the job succeeded, and its exit status is the node's."""
    retries: int = Field(default=0, ge=0, le=1_000_000)
    """Of all its steps together."""
    unless_exit: int | None = None
    """No retry follows this exit status."""
    pre_skip: int | None = None
    """If `pre` exits with this, the node has succeeded."""
    abort_on: int | None = None
    """This exit status stops the workflow that the node is in."""

    def unprepared(self) -> dict[str, Task]:
        """The steps that need something of the gateway."""
        steps = {"pre": self.pre, "job": self.job, "post": self.post}
        return {step: task for step, task in steps.items() if task and task.needs_preparing}


class Node(Work):
    """With neither a job nor a file, it stands for the nodes that are `within` it, if any."""

    name: NodeName
    parents: tuple[NodeName, ...] = ()
    within: NodeName | None = None
    category: Text | None = None
    priority: int = Field(default=0, ge=-(10**8), le=10**8)
    final: bool = False
    """It starts when nothing else can, however the others ended."""
    done: bool = False
    item: str = Field(default="", pattern="^[0-9a-f]{0,16}$")
    """For a job of a submit file: a digest of its item, or of its command if it has none."""
    known_by: KnownBy = "name"
    """What must stay the same for a rescue or a retry to take it for the job that has succeeded."""

    @model_validator(mode="after")
    def _does_one_thing(self) -> Self:
        if self.job and self.file:
            raise BadInput("a node has a job or a file, but not both")
        return self


class Limit(UserModel):
    max_jobs: int | None = Field(default=None, ge=1)
    submit_delay: Duration = 0.0
    """Seconds from the start of one node to that of the next."""


class Rules(Limit):
    categories: dict[Text, Limit] = Field(default_factory=dict)
    groups: dict[Text, Limit] = Field(default_factory=dict)
    """For all the nodes within one."""


@dataclass(frozen=True, slots=True)
class Link:
    """A node as the service holds it: its place in the graph, and its `Work` as JSON until that is needed.

    A name that comes again, with no kind, adds to the node's parents.
    """

    name: str
    parents: tuple[str, ...] = ()
    kind: Kind | None = None
    work: str = ""
    within: str | None = None
    category: str | None = None
    priority: int = 0
    final: bool = False
    done: bool = False
    item: str = ""
    known_by: KnownBy = "name"


class Source(UserModel):
    """The file that a workflow came from, so that a rescue can read it again."""

    path: Folder
    folder: Folder
    variables: dict[Text, Text] = Field(default_factory=dict)


# Events


class NodeJobRequested(Event, wire_type="node-job-requested"):
    workflow: str
    ticket: str
    """The node's number, and that of this step of it."""
    epoch: int
    spec: JobSpec
    environment: Digest | None
    owner: str
    unix_user: str | None = None
    namespace: str
    id: str | None = None
    """One that was reserved for it."""


class WorkflowChanged(Event, wire_type="workflow-changed"):
    """The same is to be done to all its jobs."""

    workflow: str
    action: Literal["cancel", "hold", "release"]
    user: str
    epoch: int | None = None
    tickets: tuple[str, ...] | None = None
    """Set if it is only these."""


class WorkflowStarted(Event, wire_type="workflow-started"):
    workflow: str
    name: str
    owner: str
    nodes: int
    rescue: bool = False


class WorkflowNodeFinished(Event, wire_type="workflow-node-finished"):
    """Only for one that did not succeed."""

    workflow: str
    node: str
    state: State
    reason: Reason | None = None


class WorkflowFinished(Event, wire_type="workflow-finished"):
    workflow: str
    state: State


class UpcomingJobs(Model):
    needs: Shape
    jobs: int


class UpcomingJobsChanged(Event, wire_type="upcoming-jobs-changed"):
    """The jobs that need functions or a catalogue image, of the nodes whose unfinished parents are all running.

    It replaces the workflow's previous list, so an empty one withdraws them all.
    """

    workflow: str
    upcoming: tuple[UpcomingJobs, ...]


class NodeJobChanged(WorkerEvent, wire_type="node-job-changed"):
    """From the scheduler. A job that it refused has failed, and has no id."""

    node: str = WORKFLOW_TARGET
    worker: str = ""
    workflow: str
    ticket: str
    epoch: int
    """That of the last hold or release that the job has had."""
    job: str | None
    state: State
    exit_code: int | None = None
    reason: Reason | None = None


# Requests


class AddNodes(Command[Done], wire_type="add-nodes"):
    """One part of a graph. The parts of a draft are joined in the order of their keys."""

    service = "workflow"
    draft: str
    part: str
    links: tuple[Link, ...]


class StartWorkflow(Command[Changed], wire_type="start-workflow"):
    service = "workflow"
    id: str
    draft: str
    nodes: int = Field(ge=1)
    """How many the draft must have."""
    name: Text = Field(max_length=256)
    owner: str
    unix_user: str | None = None
    """As in `SubmitJob`. The files of its nodes are read as that user too."""
    namespace: Name = "default"
    environment: Digest | None = None
    rules: Rules = Rules()
    source: Source | None = None
    hold: bool = False


class RescueWorkflow(Command[Changed], wire_type="rescue-workflow"):
    """With a draft, that replaces the graph. Nodes that have succeeded are known by their names."""

    service = "workflow"
    id: str
    key: str = Field(min_length=1, max_length=128)
    draft: str | None = None
    nodes: int = 0
    rules: Rules = Rules()
    namespaces: tuple[str, ...] | None = None
    """Where the user who asks may submit now. None for an operator."""


class ChangeWorkflow(Command[Changed], wire_type="change-workflow"):
    service = "workflow"
    id: str
    action: Literal["cancel", "hold", "release"]
    user: str
    key: str | None = None
    """If it is that of the last change, this one is a repeat."""


class WorkflowView(Model):
    id: str
    name: str
    owner: str
    namespace: str
    submitted_at: Time
    ended_at: Time | None
    state: State
    counts: dict[State, int]
    """Its nodes by state. One that holds others counts as those."""
    rescues: int
    environment: Digest | None
    source: Source | None
    warnings: tuple[str, ...]
    """About the files that were read as their nodes started."""


class GraphNode(Model):
    id: str
    """The workflow's id, a dot and a number. It serves wherever a job's id does."""
    name: str
    within: str | None
    parents: tuple[str, ...]
    kind: Kind
    state: State
    stage: Stage
    reason: Reason | None
    jobs: tuple[str, ...]
    """Those of its latest try: the pre step, the job and the post step."""
    retry: int
    category: str | None
    final: bool


class Graph(Model):
    workflow: WorkflowView | None
    """On the first page."""
    nodes: tuple[GraphNode, ...]
    """`within` and `parents` are ids. A node with very many parents comes again with the rest of them."""
    next: str | None = None


class GetGraph(Query[Graph], wire_type="get-graph"):
    service = "workflow"
    id: str
    after: str | None = Field(default=None, pattern="^[0-9]{1,10}:[0-9]{1,10}$")
    limit: int = Field(default=2000, ge=0, le=2000)


class Workflows(Model):
    workflows: tuple[WorkflowView, ...]
    next: str | None = None


class ListWorkflows(Query[Workflows], wire_type="list-workflows"):
    service = "workflow"
    after: int = Field(default=0, ge=0, le=10**18)


class Described(Model):
    job: Job
    why: Explanation
    current: str | None
    """For a node: the job of its present step, or of its last."""


class Describe(Query[Described], wire_type="describe"):
    """A workflow, or a node, as if it were a job."""

    service = "workflow"
    id: str


class Members(Model):
    jobs: tuple[str, ...]
    """In order."""
    unstarted: tuple[Job, ...] = ()
    """Nodes that have no job. They come after all that have."""
    more: bool = False
    settled: bool = False


class ListMembers(Query[Members], wire_type="list-members"):
    service = "workflow"
    id: str
    after: str | None = None
    """A job's id without its index, or an unstarted node's id."""
    earlier: bool = False
    """Also the jobs of tries that have been repeated."""
    limit: int = Field(default=200, ge=1, le=1000)
    patience: float = Field(default=0, ge=0, le=2)
    """Wait so long for another job, unless the workflow has settled."""


class WorkflowProgress(Progress):
    others: tuple[str, ...]
    """The ids that are neither workflows nor nodes."""


class AwaitWorkflows(Query[WorkflowProgress], wire_type="await-workflows"):
    service = "workflow"
    ids: tuple[str, ...]
    patience: float = Field(default=0, ge=0, le=2)


class PrepareTask(SideEffectRequest[Task], wire_type="prepare-task"):
    """Stores a job's variables on top of `environment`, looks up its image, and checks that its owner may run it."""

    service = "gateway"
    owner: str
    task: Task
    environment: Digest | None
