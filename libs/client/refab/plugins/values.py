"""The values that the scheduler passes to plugins, and those that plugins return."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple

from refab.plugins.cluster import Column, Mask, Placed
from refab_common.contracts.jobs import JobSpec, Outcome, Shape
from refab_common.tree import RegionKey


class Submission(NamedTuple):
    """A job or an array that is being submitted. `jobs` is the number of its jobs."""

    spec: JobSpec
    shape: Shape
    jobs: int


class Started(NamedTuple):
    """An attempt that has started."""

    job: str
    shape: Shape
    node: str


class Ended(NamedTuple):
    """An attempt that has ended."""

    job: str
    shape: Shape
    node: str
    outcome: Outcome
    exit_code: int | None
    seconds: float


class ExtendedJob(NamedTuple):
    """A running job that is to get a longer time limit. `placed` still has the old one."""

    job: str
    placed: Placed
    ends_at: float
    """When it would reach the new limit. This is infinity if the limit is being removed."""


class Extension(NamedTuple):
    """The running jobs whose time limits one update would extend. They are allowed or refused together."""

    jobs: Sequence[ExtendedJob]
    submissions: Collection[int]
    """The numbers of all the jobs and arrays that the update names, which may well delay each other."""


class Change(NamedTuple):
    """A change to a job that would get it past a filter. It is offered only if the job would then start."""

    text: str
    values: Mapping[str, object]
    """New values for fields of its shape."""


@dataclass(frozen=True, slots=True)
class Rejection:
    """A plugin's reason for refusing a submission or leaving a job waiting. `refab why` shows it."""

    message: str
    advice: str | None = None
    code: str | None = None
    """The reason's code. By default it is the plugin's `code`."""
    nearest_miss: str | None = None
    """Names the node that comes closest to fitting, and what that node has."""
    ahead: str | None = None
    """The job that this one waits behind."""
    change: Change | None = None

    def __post_init__(self) -> None:
        # This is checked here, so that the error is reported against the plugin that made the rejection.
        texts = (self.advice, self.code, self.nearest_miss, self.ahead)
        if not (self.message and isinstance(self.message, str) and all(isinstance(one, str | None) for one in texts)):
            raise TypeError("a rejection needs a message, and all its fields but `change` are text")
        if self.change is not None and not (isinstance(self.change, Change) and isinstance(self.change.text, str)):
            raise TypeError("a rejection's `change` is a Change")


class Wait(NamedTuple):
    """An answer of `Plugin.permit` that delays jobs.

    The allocations are granted, but start no job until `permit` agrees. It is asked again after `seconds`.
    """

    seconds: float
    message: str


class Preference(NamedTuple):
    """Which parts of a node to take first."""

    gpus: Sequence[str] = ()
    regions: Sequence[RegionKey] = ()


@dataclass(slots=True)
class Cycle:
    """One scheduling decision: where the waiting jobs of one shape go.

    The scheduler makes it and passes it to each plugin in turn. A plugin may write to `data` and call its methods.
    """

    shape: Shape
    wanted: int = 1
    """Allocations still to be placed."""
    waited: float = 0
    """Seconds since the first of the jobs was submitted."""
    job: str | None = None
    """The id of that job."""
    due: bool = True
    """False if a plugin's `order` returned infinity for the job, which means that it can wait."""
    explaining: bool = False
    """Whether nothing will be placed, as when a user runs `refab why`. The plugin must then change nothing."""
    data: dict[str, Any] = field(default_factory=dict)
    """For plugins to pass things from one extension point to another. It ends with the cycle."""
    room: Column = field(init=False)
    """How many allocations each node could take, according to the filters before this one."""
    suitable: Mask | None = None
    """The nodes where the shape would fit if other jobs made room.

    They are those that reached the first filter with `crowding` set, which says that it objects only to other jobs.
    """
    loadable: Mask | None = None
    """The nodes that reached the filter for loaded functions. Images are loaded for the shape only there."""
    allowed: int = 2**31
    """The lowest limit that `at_most` was given."""
    fitting: int = 0
    """In `explain`: for how many of a gang's members there is room."""
    retry_after: float | None = None
    """The shortest time that `retry_in` was given."""
    watches: bool = False
    """Whether `watch` was called."""
    also_blocks: Callable[[Shape], bool] | None = None
    """A filter that stops this shape and calls `watch` may set this, to spare other shapes their cycles.

    The function is asked about later shapes of the same namespace that the filter stopped before. True means that the
    filter would still stop that shape, and also any like it with more CPUs or memory, until more jobs have ended.
    """

    def at_most(self, allocations: int) -> None:
        """Limits the number of allocations on all nodes together, as a quota does."""
        self.allowed = min(self.allowed, allocations)

    def retry_in(self, seconds: float) -> None:
        """If the shape is left waiting, try it again by then."""
        self.retry_after = min(max(0.01, float(seconds)), self.retry_after or inf)

    def watch(self) -> None:
        """If the shape is left waiting, try it again at any change, and not only when a node gains room for it."""
        self.watches = True
