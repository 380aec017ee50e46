"""What the accelerator stores."""

from dataclasses import dataclass

from refab_common.contracts.base import Reason
from refab_common.contracts.jobs import Shape
from refab_common.contracts.resources import Image, RegionId


@dataclass(slots=True)
class Demand:
    """Jobs of one shape that wait for functions."""

    shape: str
    needs: Shape
    job: str
    waiting: int
    cause: str
    """The id of its allocation-failed."""
    since: float
    """When it was last given an instance, or began to wait."""
    reason: Reason | None = None


@dataclass(slots=True)
class Load:
    region: RegionId
    worker: str
    image: Image
    shape: str
    job: str
    locked: bool = False


@dataclass(slots=True)
class Setback:
    """A region whose last loads failed."""

    failures: int
    error: str
    retry_at: float
