"""Describes a workflow as it is submitted. A *node* here is a vertex of a workflow's graph."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from refab_common.contracts.base import (
    Digest,
    Duration,
    Name,
    Text,
    UserModel,
)
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.sensitive import Sensitive
from refab_common.errors import BadInput

MOST_PRIORITY = 10**9
"""A job's priority is cut to this, and to its negative, after those of its node and groups have been added."""

NodeName = Annotated[Text, Field(pattern=r"^[^\s]{1,512}$")]
Folder = Annotated[Text, Field(pattern="^/", max_length=4096)]
Kind = Literal["job", "file", "group", "noop"]
"""What a node runs: a job, a file that is read when it starts, the nodes of its group, or nothing (`noop`)."""
KnownBy = Literal["name", "item", "both"]
"""Whether a node is recognised by its `name`, by its `item`, or only if both are unchanged."""
Stage = Literal["waiting", "pre", "reading", "job", "open", "post", "succeeded", "failed", "cancelled"]
"""What a node is doing. It is `reading` while its file is read, and `open` while the nodes inside it run."""


class Task(UserModel):
    """One job of a node: its spec, and the things that are submitted beside a spec."""

    spec: JobSpec
    """What the job runs, and what it asks for."""
    env: Annotated[dict[Text, Text], Sensitive.VARIABLES] = Field(default_factory=dict)
    """Variables that the job gets on top of those that it inherits."""
    export: Literal["all", "none"] = "all"
    """Whether the job inherits the environment of the workflow's submitter."""
    image: Annotated[Text | None, Sensitive.WORDS] = None
    """A name in the catalogue, or the path of a file that is read when the job becomes ready."""
    namespace: Name | None = None
    """The job's namespace, if it is not the workflow's."""
    environment: Annotated[Digest | None, Sensitive.OMITTED] = None
    """The gateway stores `env` and puts the digest here instead, so that no variable's value gets into an event."""

    @property
    def needs_preparing(self) -> bool:
        """Whether the gateway has to handle the task before it is submitted. See `PrepareTask`."""
        if self.export == "none":  # It still needs an environment, for its submitter's umask and limits.
            return True
        return bool(self.env or self.image or self.namespace or self.spec.stored_inputs or self.spec.slurm_names)


class NodeFile(UserModel):
    """A job file or a workflow file, which is read each time that its node starts."""

    path: Annotated[Folder, Sensitive.WORDS]
    """Where the file is."""
    folder: Annotated[Folder, Sensitive.WORDS]
    """The folder at which the file's relative paths start."""
    variables: Annotated[dict[Text, Text], Sensitive.VARIABLES] = Field(default_factory=dict)
    """The variables with which the file is read."""
    overrides: Annotated[dict[Text, Text], Sensitive.VARIABLES] = Field(default_factory=dict)
    """Variables that override the file's own."""
    text: Annotated[Text | None, Sensitive.TEXT] = None
    """A submit description that was written inside the workflow's file. `path` is then that file."""
    line: int = Field(default=1, ge=1, le=10**8)
    """The line on which `text` began."""
    is_workflow: bool = False
    """The file is known to be a workflow, so an earlier node may write it, and may leave it empty."""


class Work(UserModel):
    """What a node runs: an optional `pre` step, a job or a file, and an optional `post` step."""

    job: Task | None = None
    """The job that the node runs."""
    file: NodeFile | None = None
    """A job file or a workflow file that the node runs in place of a `job`."""
    pre: Task | None = None
    """A step that runs before the job or file."""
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

    def tasks(self) -> dict[str, Task]:
        """Returns the steps that it has, by name."""
        steps = {"pre": self.pre, "job": self.job, "post": self.post}
        return {step: task for step, task in steps.items() if task}

    def unprepared(self) -> dict[str, Task]:
        """Returns the steps that the gateway has to prepare, by name."""
        return {step: task for step, task in self.tasks().items() if task.needs_preparing}


class Node(Work):
    """One node of a workflow. If it has neither a job nor a file, it is a group of the nodes that are `within` it."""

    name: NodeName
    """The node's name, which is unique in its workflow."""
    parents: tuple[NodeName, ...] = ()
    """The names of the nodes that must succeed before this one starts."""
    within: NodeName | None = None
    """The name of the group that this node is a member of."""
    category: Text | None = None
    """Nodes of one category share a limit in `Rules.categories`."""
    priority: int = Field(default=0, ge=-(10**8), le=10**8)
    """Of the nodes that are ready, those with a higher priority start first."""
    final: bool = False
    """A final node starts when nothing else can, however the other nodes ended."""
    done: bool = False
    """The node counts as succeeded without running."""
    item: str = Field(default="", pattern="^[0-9a-f]{0,16}$")
    """For a job of an HTCondor submit file, a hash of its item in the `queue` statement, or else of its command."""
    known_by: KnownBy = "name"
    """What must stay the same for a rescue or a retry to recognise this as a job that has already succeeded."""

    @model_validator(mode="after")
    def _does_one_thing(self) -> Self:
        if self.job and self.file:
            raise BadInput("a node has a job or a file, but not both")
        return self


def extreme_priorities(nodes: Iterable[Node]) -> dict[str, int]:
    """Returns the highest and the lowest priority other than 0 among the groups, by name. There can be many others."""
    ranked = sorted((node.priority, node.name) for node in nodes if node.priority and not (node.job or node.file))
    return {name: priority for priority, name in ranked[-1:] + ranked[:1]}


class Limit(UserModel):
    """Limits how many nodes run at once, and how quickly they start."""

    max_jobs: int | None = Field(default=None, ge=1)
    """The most nodes that may run at once. None for no limit."""
    submit_delay: Duration = 0.0
    """Seconds from the start of one node to that of the next."""


class Rules(Limit):
    """The limits of a whole workflow, and those of its categories and groups."""

    categories: dict[Text, Limit] = Field(default_factory=dict)
    """The limits of each category, by its name."""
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
    work: Annotated[str, Sensitive.NESTED] = ""
    within: str | None = None
    category: str | None = None
    priority: int = 0
    final: bool = False
    done: bool = False
    item: str = ""
    known_by: KnownBy = "name"


class Source(UserModel):
    """The file that a workflow came from, so that a rescue can read it again."""

    path: Annotated[Folder, Sensitive.WORDS]
    """Where the file is."""
    folder: Annotated[Folder, Sensitive.WORDS]
    """The folder at which the file's relative paths start."""
    variables: Annotated[dict[Text, Text], Sensitive.VARIABLES] = Field(default_factory=dict)
    """The variables with which the file was read."""
