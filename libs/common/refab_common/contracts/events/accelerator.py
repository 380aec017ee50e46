"""The events that the accelerator service publishes."""

from refab_common.contracts.base import Event, Reason, WorkerEvent
from refab_common.contracts.resources import Image, RegionId


class ImageAdded(Event, wire_type="image-added"):
    image: Image


class ImageRemoved(Event, wire_type="image-removed"):
    """By an operator, or because it is a user's own and has gone unused."""

    image: str
    """Its key."""


class ImageQuarantined(Event, wire_type="image-quarantined"):
    """The image is not loaded anywhere. A null reason lifts that."""

    image: str
    """Its key."""
    reason: Reason | None


class RegionMarked(Event, wire_type="region-marked"):
    region: RegionId
    barred: Reason | None
    pinned: bool


class AllocationAbandoned(Event, wire_type="allocation-abandoned"):
    """A whole region could not be prepared. Its job is to be placed again, elsewhere if that is possible."""

    allocation: str
    reason: Reason


class BuildDeferred(Event, wire_type="build-deferred"):
    """Why a shape's functions are not there yet. The reason is null once the accelerator has nothing to add."""

    shape: str
    reason: Reason | None


class RegionLockRequested(Event, wire_type="region-lock-requested"):
    """Stop allocating from the region, and lock it once it is idle."""

    region: RegionId


class RegionUnlockRequested(Event, wire_type="region-unlock-requested"):
    region: RegionId


class ReprogramRequested(WorkerEvent, wire_type="reprogram-requested"):
    region: RegionId
    generation: int
    image: Image | None
    """None asks only for a reset. The worker also resets before a load if somebody has had the whole region."""
    allocation: str | None = None
    """Set if a whole-region allocation, and not a lock, keeps others away."""


class DeviceReprogrammed(Event, wire_type="device-reprogrammed"):
    region: RegionId
    image: Image
    seconds: float


class ReprogramFailed(Event, wire_type="reprogram-failed"):
    region: RegionId
    image: str
    reason: Reason
