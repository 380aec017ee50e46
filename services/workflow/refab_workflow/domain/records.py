"""What the workflow service stores. A graph is stored as the parts that it came in."""

from dataclasses import dataclass, field

from refab_common.contracts.base import Reason
from refab_common.contracts.jobs import State
from refab_common.contracts.workflows import Link, Rules, Source, Stage


@dataclass(slots=True)
class Workflow:
    id: str
    name: str
    owner: str
    namespace: str
    environment: str | None
    source: Source | None
    submitted_at: float
    ended_at: float | None = None
    held_by: str | None = None
    epoch: int = 0
    """Counts holds, releases and cancels, so that a report from before one is recognised."""
    rescues: int = 0
    rescue_key: str = ""
    last_change: tuple[str, int] = ("", 0)
    """Its action and key, and how many jobs it concerned."""
    numbers: int = 0
    """How many nodes it has ever had."""
    starts: dict[str, float] = field(default_factory=dict)
    """When each submit delay last let a node through."""
    warnings: list[str] = field(default_factory=list)
    unix_user: str | None = None
    is_restored: bool = False
    """It comes from a backup, and the scheduler holds its new jobs until somebody releases it."""


@dataclass(slots=True)
class Part:
    links: tuple[Link, ...]
    at: float


@dataclass(slots=True)
class Plan:
    """The graph of a workflow, or of the file that one of its nodes has read."""

    draft: str
    numbers: list[int]
    """Of its nodes, in their order. A node keeps its number when the graph is replaced."""
    rules: Rules


@dataclass(slots=True)
class Progress:
    """Of a node. One that has never started has no record."""

    stage: Stage = "waiting"
    retry: int = 0
    steps: int = 0
    """Counts the jobs and readings that it has asked for."""
    job_state: State | None = None
    """Of the job of its present step."""
    jobs: list[int] = field(default_factory=list)
    earlier: int = 0
    """How many of those belong to tries that were repeated."""
    exit_code: int | None = None
    reason: Reason | None = None
    aborted: Reason | None = None
    closing: bool = False
    """The final nodes inside it have been let go."""
