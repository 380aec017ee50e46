"""What plugins are handed, and what they hand back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple

from refab.plugins.cluster import Column, Mask
from refab_common.contracts.jobs import JobSpec, Outcome, Shape
from refab_common.tree import RegionKey


class Submission(NamedTuple):
    spec: JobSpec
    shape: Shape
    jobs: int


class Started(NamedTuple):
    job: str
    shape: Shape
    node: str


class Ended(NamedTuple):
    """One attempt."""

    job: str
    shape: Shape
    node: str
    outcome: Outcome
    exit_code: int | None
    seconds: float


class Change(NamedTuple):
    """A change to a job that would get it past a filter. It is offered only if the job would then start."""

    text: str
    values: Mapping[str, object]
    """New values for fields of its shape."""


@dataclass(frozen=True, slots=True)
class Rejection:
    message: str
    advice: str | None = None
    code: str | None = None
    """By default, the plugin's."""
    nearest_miss: str | None = None
    ahead: str | None = None
    """The job that this one waits behind."""
    change: Change | None = None

    def __post_init__(self) -> None:
        # Checked here, where the plugin that made it still gets the blame.
        texts = (self.advice, self.code, self.nearest_miss, self.ahead)
        if not (self.message and isinstance(self.message, str) and all(isinstance(one, str | None) for one in texts)):
            raise TypeError("a rejection needs a message, and all its fields but `change` are text")
        if self.change is not None and not (isinstance(self.change, Change) and isinstance(self.change.text, str)):
            raise TypeError("a rejection's `change` is a Change")


class Wait(NamedTuple):
    """The allocations are granted, and start no job until `permit`, asked again after these seconds, agrees."""

    seconds: float
    message: str


class Preference(NamedTuple):
    """Which parts of a node to take first."""

    gpus: Sequence[str] = ()
    regions: Sequence[RegionKey] = ()


@dataclass(slots=True)
class Cycle:
    """One decision: where the waiting jobs of one shape go."""

    shape: Shape
    wanted: int = 1
    """Allocations still to be placed."""
    waited: float = 0
    """Seconds since the first of the jobs was submitted."""
    job: str | None = None
    """The id of that job."""
    due: bool = True
    """No plugin has ordered it at infinity."""
    explaining: bool = False
    """Nothing will be placed, as when a user asks why. The plugin must then change nothing."""
    data: dict[str, Any] = field(default_factory=dict)
    """For plugins to pass things from one point to another. It ends with the cycle."""
    room: Column = field(init=False)
    """What the filters before this one have left."""
    suitable: Mask | None = None
    """The nodes that reached the first crowding filter."""
    loadable: Mask | None = None
    """The nodes that reached the filter for loaded functions. Images are loaded for the shape only there."""
    allowed: int = 2**31
    """The least that `at_most` was given."""
    fitting: int = 0
    """In `explain`: for how many of a gang's members there is room."""
    retry_after: float | None = None
    watches: bool = False

    def at_most(self, allocations: int) -> None:
        """For a filter with a limit on all nodes together."""
        self.allowed = min(self.allowed, allocations)

    def retry_in(self, seconds: float) -> None:
        """If the shape is left waiting, try it again by then."""
        self.retry_after = min(max(0.01, float(seconds)), self.retry_after or inf)

    def watch(self) -> None:
        """If the shape is left waiting, try it again at any change, and not only when a node gains room for it."""
        self.watches = True
