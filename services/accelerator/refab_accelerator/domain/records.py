"""What the accelerator stores."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from refab_common.contracts.base import Reason
from refab_common.contracts.jobs import Shape
from refab_common.contracts.resources import Image, RegionId
from refab_common.contracts.sensitive import Sensitive


@dataclass(slots=True)
class Demand:
    """Jobs of one shape that wait for functions, or for whole regions."""

    shape: str
    needs: Shape
    job: str
    waiting: int
    cause: str
    """The id of its allocation-failed."""
    since: float
    """When it was last served, or began to wait."""
    oldest: float = 0
    """When `job` was submitted."""
    reason: Reason | None = None
    excluded: tuple[str, ...] = ()


@dataclass(slots=True)
class Load:
    """A change to a region, under a lock or under a whole-region allocation."""

    region: RegionId
    worker: str
    image: Image | None
    """None is a reset or, for a shape, only the clearing of the region."""
    shape: str | None = None
    job: str = ""
    group: str = ""
    """Loads of one group give a job its functions together, so their regions are unlocked together."""
    allocation: str | None = None
    ordered: bool = False
    """By an operator."""
    stage: Literal["locking", "due", "sent", "done"] = "locking"
    at: float = 0
    """When it is due, or was sent."""
    failures: int = 0
    error: Annotated[str | None, Sensitive.MESSAGE] = None


@dataclass(slots=True)
class Timing:
    """A region's loads that worked."""

    seconds: float
    at: float
    """When the latest ended."""


@dataclass(slots=True)
class LoadFailure:
    """An image that did not load on a region, even when it was tried again."""

    region: RegionId
    image: str
    """Its key."""
    trusted: bool
    """Whether its failure says something about the region. Anyone can bring a broken file."""
    rounds: int = 0
    error: Annotated[str, Sensitive.MESSAGE] = ""
    retry_at: float = 0
    standing: Literal["open", "judged", "region-works"] = "open"


@dataclass(slots=True)
class Mark:
    """What operators and the quarantine have said of a region."""

    region: RegionId
    drained: Reason | None = None
    pinned: bool = False


@dataclass(slots=True)
class Sentence:
    """A quarantine. It is remembered once it has ended, until a load works or an operator lifts it."""

    reason: Reason | None
    until: float
    count: int
    region: RegionId | None = None
    """None for an image."""


@dataclass(slots=True)
class OwnUse:
    since: float
    shapes: list[str] = field(default_factory=list)
    """Those with unfinished jobs that bring the image."""
