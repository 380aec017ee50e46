"""Describes workflows, and defines the events and requests of the workflow service.

A workflow is a graph. In this module a *node* is always a vertex of that graph, and never a machine.
"""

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
"""Stands in a subject where a machine's name would, so that the workflow service reads only the events meant for it.

No machine's name starts with `+`. The name must not contain `@`, at which NATS 2.9 cuts a subject that passes between
servers.
"""

NodeName = Annotated[Text, Field(pattern=r"^[^\s]{1,512}$")]
Folder = Annotated[Text, Field(pattern="^/", max_length=4096)]
Kind = Literal["job", "file", "group", "noop"]
KnownBy = Literal["name", "item", "both"]
Stage = Literal["waiting", "pre", "reading", "job", "open", "post", "succeeded", "failed", "cancelled"]
"""What a node is doing. It is `reading` while its file is read, and `open` while the nodes inside it run."""


class Task(UserModel):
    """One job of a node: its spec, and the things that are submitted beside a spec."""

    spec: JobSpec
    env: dict[str, str] = Field(default_factory=dict)
    export: Literal["all", "none"] = "all"
    image: Text | None = None
    """A name in the catalogue, or the path of a file that is read when the job becomes ready."""
    namespace: Name | None = None
    environment: Digest | None = None
    """The gateway stores `env` and puts the digest here instead, so that no variable's value gets into an event."""

    @property
    def needs_preparing(self) -> bool:
        """Whether the gateway has to handle the task before it is submitted. See `PrepareTask`."""
        return bool(self.env or self.image or self.namespace or self.spec.stored_inputs)


class NodeFile(UserModel):
    """A job file or a workflow file, which is read each time that its node starts."""

    path: Folder
    folder: Folder
    variables: dict[Text, Text] = Field(default_factory=dict)
    overrides: dict[Text, Text] = Field(default_factory=dict)
    """Variables that override the file's own."""
    text: Text | None = None
    """A submit description that was written inside the workflow's file. `path` is then that file."""
    line: int = Field(default=1, ge=1, le=10**8)
    """The line on which `text` began."""
    is_workflow: bool = False
    """The file is known to be a workflow, so an earlier node may write it, and may leave it empty."""


class Work(UserModel):
    """What a node runs: an optional `pre` step, a job or a file, and an optional `post` step."""

    job: Task | None = None
    file: NodeFile | None = None
    pre: Task | None = None
    post: Task | None = None
    """Runs whether or not the job succeeded. Its exit status becomes the node's."""
    retries: int = Field(default=0, ge=0, le=1_000_000)
    """How often the node is tried again after a failure. Each retry repeats all of its steps."""
    unless_exit: int | None = None
    """The node is not tried again after this exit status."""
    pre_skip: int | None = None
    """If `pre` exits with this status, the other steps are skipped and the node has succeeded."""
    abort_on: int | None = None
    """This exit status stops the workflow that the node is in."""

    def unprepared(self) -> dict[str, Task]:
        """Returns the steps that the gateway has to prepare, by name."""
        steps = {"pre": self.pre, "job": self.job, "post": self.post}
        return {step: task for step, task in steps.items() if task and task.needs_preparing}


class Node(Work):
    """One node of a workflow. If it has neither a job nor a file, it is a group of the nodes that are `within` it."""

    name: NodeName
    parents: tuple[NodeName, ...] = ()
    within: NodeName | None = None
    category: Text | None = None
    priority: int = Field(default=0, ge=-(10**8), le=10**8)
    final: bool = False
    """A final node starts when nothing else can, however the other nodes ended."""
    done: bool = False
    """The node counts as succeeded without running."""
    item: str = Field(default="", pattern="^[0-9a-f]{0,16}$")
    """For a job of a submit file, a digest of its item in the `queue` statement, or else of its command."""
    known_by: KnownBy = "name"
    """What must stay the same for a rescue or a retry to recognise this as a job that has already succeeded."""

    @model_validator(mode="after")
    def _does_one_thing(self) -> Self:
        if self.job and self.file:
            raise BadInput("a node has a job or a file, but not both")
        return self


class Limit(UserModel):
    """Limits how many nodes run at once, and how quickly they start."""

    max_jobs: int | None = Field(default=None, ge=1)
    submit_delay: Duration = 0.0
    """Seconds from the start of one node to that of the next."""


class Rules(Limit):
    """The limits of a whole workflow, and those of its categories and groups."""

    categories: dict[Text, Limit] = Field(default_factory=dict)
    groups: dict[Text, Limit] = Field(default_factory=dict)
    """The limit on all the nodes within a group, by the group's name."""


@dataclass(frozen=True, slots=True)
class Link:
    """A node as the workflow service stores it: its place in the graph, and its `Work` as JSON until that is needed.

    A node with very many parents takes several links. The later ones repeat its name, have no kind, and add parents.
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
    """The scheduler is to run one step of a workflow's node as a job."""

    workflow: str
    ticket: str
    """Identifies the step. It is made of the node's number and the step's number."""
    epoch: int
    spec: JobSpec
    environment: Digest | None
    owner: str
    unix_user: str | None = None
    namespace: str
    id: str | None = None
    """An id that was reserved for the job."""


class WorkflowChanged(Event, wire_type="workflow-changed"):
    """A workflow was cancelled, held or released, and the scheduler is to do the same to its jobs."""

    workflow: str
    action: Literal["cancel", "hold", "release"]
    user: str
    epoch: int | None = None
    tickets: tuple[str, ...] | None = None
    """Set if only the jobs with these tickets are meant."""


class WorkflowStarted(Event, wire_type="workflow-started"):
    """A workflow was submitted, or is being rescued."""

    workflow: str
    name: str
    owner: str
    nodes: int
    rescue: bool = False


class WorkflowNodeFinished(Event, wire_type="workflow-node-finished"):
    """A node has ended without succeeding. There is no such event for a node that succeeds."""

    workflow: str
    node: str
    state: State
    reason: Reason | None = None


class WorkflowFinished(Event, wire_type="workflow-finished"):
    """A workflow has succeeded, failed or been cancelled."""

    workflow: str
    state: State


class UpcomingJobs(Model):
    needs: Shape
    jobs: int


class UpcomingJobsChanged(Event, wire_type="upcoming-jobs-changed"):
    """Lists the jobs that a workflow will soon submit and that need functions or an image of the catalogue.

    These are the jobs of the nodes whose unfinished parents are all running. The list replaces the workflow's previous
    one, so an empty list withdraws them all.
    """

    workflow: str
    upcoming: tuple[UpcomingJobs, ...]


class NodeJobChanged(WorkerEvent, wire_type="node-job-changed"):
    """The scheduler reports on the job of a workflow's node. A job that it refused has failed, and has no id."""

    node: str = WORKFLOW_TARGET
    worker: str = ""
    workflow: str
    ticket: str
    epoch: int
    """The `epoch` of the last `workflow-changed` that held or released this job."""
    job: str | None
    state: State
    exit_code: int | None = None
    reason: Reason | None = None


# Requests


class AddNodes(Command[Done], wire_type="add-nodes"):
    """Uploads one part of a graph to a *draft*. A draft's parts are joined in the order of their `part` keys."""

    service = "workflow"
    draft: str
    part: str
    links: tuple[Link, ...]


class StartWorkflow(Command[Changed], wire_type="start-workflow"):
    """Starts a workflow from a draft that `AddNodes` has filled."""

    service = "workflow"
    id: str
    draft: str
    nodes: int = Field(ge=1)
    """How many nodes the draft must have, which shows that no part is missing."""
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
    """Runs again the nodes of a workflow that did not succeed.

    A `draft` replaces the graph. The nodes that have already succeeded are then recognised by their names.
    """

    service = "workflow"
    id: str
    key: str = Field(min_length=1, max_length=128)
    draft: str | None = None
    nodes: int = 0
    rules: Rules = Rules()
    namespaces: tuple[str, ...] | None = None
    """The namespaces in which the user who asks may now submit. None for an operator, who may use all."""


class ChangeWorkflow(Command[Changed], wire_type="change-workflow"):
    """Cancels, holds or releases a workflow."""

    service = "workflow"
    id: str
    action: Literal["cancel", "hold", "release"]
    user: str
    key: str | None = None
    """An idempotency key. If it is the key of the last change, this request is a repeat and changes nothing."""


class WorkflowView(Model):
    """A workflow as users see it."""

    id: str
    name: str
    owner: str
    namespace: str
    submitted_at: Time
    ended_at: Time | None
    state: State
    counts: dict[State, int]
    """The number of its nodes in each state. A node that contains others is counted as those."""
    rescues: int
    environment: Digest | None
    source: Source | None
    warnings: tuple[str, ...]
    """Warnings about the files that were read when their nodes started."""


class GraphNode(Model):
    """A node of a workflow as users see it."""

    id: str
    """The workflow's id, a dot and a number. It can be used wherever a job's id can."""
    name: str
    within: str | None
    parents: tuple[str, ...]
    kind: Kind
    state: State
    stage: Stage
    reason: Reason | None
    jobs: tuple[str, ...]
    """The ids of the jobs of the node's latest try: the pre step, the job and the post step."""
    retry: int
    category: str | None
    final: bool


class Graph(Model):
    """One page of a workflow's nodes."""

    workflow: WorkflowView | None
    """Set only on the first page."""
    nodes: tuple[GraphNode, ...]
    """Here `within` and `parents` are ids. A node with very many parents appears again with the rest of them."""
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
    """A workflow or a node in the form of a job, with the explanation of its state."""

    job: Job
    why: Explanation
    current: str | None
    """For a node, the job of its current step, or else of its last one."""


class Describe(Query[Described], wire_type="describe"):
    """Describes a workflow or a node as if it were a job."""

    service = "workflow"
    id: str


class Members(Model):
    """One page of the jobs that belong to a workflow or a node."""

    jobs: tuple[str, ...]
    """Their ids, in order."""
    unstarted: tuple[Job, ...] = ()
    """The nodes that have no job yet. They come after all those that have one."""
    more: bool = False
    settled: bool = False
    """Whether the workflow has ended or is held."""


class ListMembers(Query[Members], wire_type="list-members"):
    """Lists the jobs that belong to a workflow or a node."""

    service = "workflow"
    id: str
    after: str | None = None
    """Continues after this job's id without its index, or after this unstarted node's id."""
    earlier: bool = False
    """Also lists the jobs of earlier tries."""
    limit: int = Field(default=200, ge=1, le=1000)
    patience: float = Field(default=0, ge=0, le=2)
    """For how many seconds to wait for another job, unless the workflow has settled."""


class WorkflowProgress(Progress):
    others: tuple[str, ...]
    """The ids that are neither workflows nor nodes."""


class AwaitWorkflows(Query[WorkflowProgress], wire_type="await-workflows"):
    """Is answered as soon as all the workflows or nodes have settled, or else after `patience` seconds."""

    service = "workflow"
    ids: tuple[str, ...]
    patience: float = Field(default=0, ge=0, le=2)


class PrepareTask(SideEffectRequest[Task], wire_type="prepare-task"):
    """Stores a job's variables on top of `environment`, looks up its image, and checks that its owner may run it."""

    service = "gateway"
    owner: str
    task: Task
    environment: Digest | None
