"""The requests about workflows, with their replies. A *node* here is a vertex of a workflow's graph."""

from typing import Annotated, Literal

from pydantic import Field

from refab_common.contracts.base import (
    LEFT_OUT_IF_EMPTY,
    LEFT_OUT_IF_NONE,
    Command,
    Digest,
    Done,
    Model,
    Name,
    Query,
    Reason,
    SideEffectRequest,
    Text,
    Time,
)
from refab_common.contracts.jobs import Job, State
from refab_common.contracts.jobs.changes import SpecChanges
from refab_common.contracts.jobs.notify import ChannelNames, Occasions
from refab_common.contracts.requests.scheduler import Changed, Explanation, Progress
from refab_common.contracts.sensitive import Sensitive
from refab_common.contracts.workflows.description import Kind, Link, Rules, Source, Stage, Task
from refab_common.limits import LONGEST_WAIT_SECONDS


class AddNodes(Command[Done], wire_type="add-nodes"):
    """Uploads one part of a graph to a *draft*, which collects a graph until its workflow is started or rescued.

    A draft's parts are joined in the order of their `part` keys.
    """

    service = "workflow"
    draft: Annotated[str, Sensitive.USER_AND_ID]
    part: str
    links: tuple[Link, ...]
    """The nodes of this part, in the form in which the service stores them."""


class StartWorkflow(Command[Changed], wire_type="start-workflow"):
    """Starts a workflow from a draft that `AddNodes` has filled."""

    service = "workflow"
    id: str
    """The id that was reserved for the workflow."""
    draft: Annotated[str, Sensitive.USER_AND_ID]
    nodes: int = Field(ge=1)
    """How many nodes the draft must have, which shows that no part is missing."""
    name: Text = Field(max_length=256)
    """The name that the workflow is listed under."""
    owner: Annotated[str, Sensitive.USER]
    unix_user: Annotated[str | None, Sensitive.OMITTED] = None
    """As in `SubmitJob`. The files of its nodes are read as that user too."""
    namespace: Name = "default"
    environment: Annotated[Digest | None, Sensitive.OMITTED] = None
    rules: Rules = Rules()
    """The limits on how many nodes run at once."""
    source: Source | None = None
    """The file that the workflow came from, if it came from one."""
    hold: bool = False
    """Whether the workflow starts held."""
    notify: Occasions = ()
    """The occasions on which the owner is notified. A workflow sends one summary for all its jobs."""
    notify_via: ChannelNames = ()
    """The channels for those notifications. Without any, the default one is used."""
    never_notify: Annotated[bool, LEFT_OUT_IF_EMPTY] = False
    """Whether to ignore the notifications that the workflow's jobs ask for."""
    from_job: Annotated[str | None, LEFT_OUT_IF_NONE] = None
    """The job whose job token was sent, if one was."""


class RescueWorkflow(Command[Changed], wire_type="rescue-workflow"):
    """Runs again the nodes of a workflow that did not succeed.

    A `draft` replaces the graph. The nodes that have already succeeded are then recognised by their names.
    """

    service = "workflow"
    id: str
    key: str = Field(min_length=1, max_length=128)
    """A value that the sender makes up, which makes the request safe to send again."""
    draft: Annotated[str | None, Sensitive.USER_AND_ID] = None
    nodes: int = 0
    """With a `draft`, how many nodes it must have, which shows that no part is missing."""
    rules: Rules = Rules()
    """With a `draft`, the limits of the new graph."""
    namespaces: tuple[str, ...] | None = None
    """The namespaces in which the user who asks may now submit. None for an operator, who may use all."""
    changes: Annotated[SpecChanges | None, LEFT_OUT_IF_NONE] = None
    """New options for the jobs that run again."""
    changes_for: Annotated[str | None, LEFT_OUT_IF_NONE] = None
    """The id of a node, or of a job that a node has submitted. If it is set, only that node gets the `changes`."""
    from_job: Annotated[str | None, LEFT_OUT_IF_NONE] = None
    """The job whose job token was sent, if one was."""
    new_name: Annotated[str | None, LEFT_OUT_IF_NONE] = None
    """Renames the workflow."""
    user: Annotated[str | None, Sensitive.USER, LEFT_OUT_IF_NONE] = None
    """Who asks for those changes."""


class ChangeWorkflow(Command[Changed], wire_type="change-workflow"):
    """Cancels, holds or releases a workflow."""

    service = "workflow"
    id: str
    action: Literal["cancel", "hold", "release"]
    user: Annotated[str, Sensitive.USER]
    key: str | None = None
    """An idempotency key. If it is the key of the last change, this request is a repeat and changes nothing."""
    stop: Annotated[bool, LEFT_OUT_IF_EMPTY] = False
    """As in `ChangeJob`."""


class WorkflowView(Model):
    """A workflow as users see it."""

    id: str
    """The workflow's id. It can be used wherever a job's id can."""
    name: str
    """The name that it is listed under."""
    owner: str
    """The user who submitted it."""
    namespace: str
    """The namespace that it was submitted to."""
    submitted_at: Time
    """When the cluster accepted it."""
    ended_at: Time | None
    """When it ended. None if it has not."""
    state: State
    """Its state, in the words that are used for jobs."""
    counts: dict[State, int]
    """The number of its nodes in each state. A node that contains others is counted as those."""
    rescues: int
    """How many times it has been rescued."""
    environment: Digest | None
    """The digest of the stored variables that its jobs inherit."""
    source: Source | None
    """The file that it came from, if it came from one."""
    warnings: tuple[str, ...]
    """Warnings about the files that were read when their nodes started."""


class GraphNode(Model):
    """A node of a workflow as users see it."""

    id: str
    """The workflow's id, a dot and a number. It can be used wherever a job's id can."""
    name: str
    """The node's name, which is unique in its workflow."""
    within: str | None
    """The group that the node is a member of."""
    parents: tuple[str, ...]
    """The ids of the nodes that must succeed before this one starts."""
    kind: Kind
    """What the node runs: a job, a file, the nodes of its group, or nothing."""
    state: State
    """The node's state, in the words that are used for jobs."""
    stage: Stage
    """Which of its steps the node has reached."""
    reason: Reason | None
    """Why it is in that state, if there is something to explain."""
    jobs: tuple[str, ...]
    """The ids of the jobs of the node's latest try: the pre step, the job and the post step."""
    retry: int
    """How many times the node has been tried again."""
    category: str | None
    """The category whose limit the node counts against."""
    final: bool
    """Whether the node starts only when nothing else can, however the other nodes ended."""


class Graph(Model):
    """One page of a workflow's nodes."""

    workflow: WorkflowView | None
    """Set only on the first page."""
    nodes: tuple[GraphNode, ...]
    """Here `within` and `parents` are ids. A node with very many parents appears again with the rest of them."""
    next: str | None = None
    """Pass this as `after` for the following page. None on the last page."""


class GetGraph(Query[Graph], wire_type="get-graph"):
    service = "workflow"
    id: str
    after: str | None = Field(default=None, pattern="^[0-9]{1,10}:[0-9]{1,10}$")
    """Continues a graph. Pass the `next` of the page before."""
    limit: int = Field(default=2000, ge=0, le=2000)
    """The most nodes that the page may have."""


class Workflows(Model):
    workflows: tuple[WorkflowView, ...]
    """The workflows of this page, the oldest first."""
    next: str | None = None
    """Pass this as `after` for the following page. None on the last page."""


class ListWorkflows(Query[Workflows], wire_type="list-workflows"):
    service = "workflow"
    after: int = Field(default=0, ge=0, le=10**18)
    """Lists the workflows with ids above this. Pass the `next` of the page before."""


class Described(Model):
    """A workflow or a node in the form of a job, with the explanation of its state."""

    job: Job
    why: Explanation
    current: str | None
    """For a node, the job of its current step, or else of its last one."""
    queued_job: str | None = None
    """For a workflow or a group in which nothing runs, the queued job that `why` speaks of."""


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
    patience: float = Field(default=0, ge=0, le=LONGEST_WAIT_SECONDS)
    """For how many seconds to wait for another job, unless the workflow has settled."""


class WorkflowProgress(Progress):
    others: tuple[str, ...]
    """The ids that are neither workflows nor nodes."""


class AwaitWorkflows(Query[WorkflowProgress], wire_type="await-workflows"):
    """Is answered as soon as all the workflows or nodes have settled, or else after `patience` seconds."""

    service = "workflow"
    ids: tuple[str, ...]
    patience: float = Field(default=0, ge=0, le=LONGEST_WAIT_SECONDS)
    until_change: bool = False
    """Also answers as soon as any of the workflows changes."""


class PrepareTask(SideEffectRequest[Task], wire_type="prepare-task"):
    """Stores a job's variables on top of `environment`, looks up its image, and checks that its owner may run it.

    A *task* is one job of a node, together with the variables, image and namespace that are submitted beside it.
    """

    service = "gateway"
    owner: str
    task: Task
    environment: Digest | None
    namespace: str = "default"
    """The workflow's namespace."""
    from_job: str | None = None
    """If this job's token started or last rescued the workflow, the task gets only the rights of that token."""
    node: str | None = None
    """The name of the task's node, for the admission webhook."""
    added_priority: int = 0
    """What the priorities of its node and groups add to that of the task's job, for the admission webhook."""
