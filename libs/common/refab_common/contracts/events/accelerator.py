"""The events that the accelerator service publishes."""

from refab_common.contracts.base import Event, Reason, WorkerEvent
from refab_common.contracts.resources import Image, RegionId


class ImageAdded(Event, wire_type="image-added"):
    """An image was added to the catalogue, or to a user's own images."""

    image: Image


class ImageRemoved(Event, wire_type="image-removed"):
    """An image was removed by an operator, or because it is a user's own and has not been used for a long time."""

    image: str
    """The image's `key`."""


class ImageQuarantined(Event, wire_type="image-quarantined"):
    """The image will not be loaded anywhere. A null reason ends its quarantine."""

    image: str
    """The image's `key`."""
    reason: Reason | None


class RegionMarked(Event, wire_type="region-marked"):
    """A region was taken out of service or put back, or was pinned or unpinned."""

    region: RegionId
    barred: Reason | None
    """Why the region is out of service, or None if it is in service."""
    pinned: bool
    """Whether an operator has said that the region must keep its image."""


class AllocationAbandoned(Event, wire_type="allocation-abandoned"):
    """A whole region could not be prepared for its job. The job is to be placed again, elsewhere if possible."""

    allocation: str
    reason: Reason


class BuildDeferred(Event, wire_type="build-deferred"):
    """Says why the functions that a shape needs are not loaded yet. A null reason withdraws the previous one.

    A *build* here is a try at placing the shape's jobs, and not an image build.
    """

    shape: str
    reason: Reason | None


class RegionLockRequested(Event, wire_type="region-lock-requested"):
    """The inventory is to stop allocating from the region, and to lock it once it is idle.

    A locked region has no jobs and gets none, so it can be reprogrammed.
    """

    region: RegionId


class RegionUnlockRequested(Event, wire_type="region-unlock-requested"):
    """The inventory may allocate from the region again."""

    region: RegionId


class ReprogramRequested(WorkerEvent, wire_type="reprogram-requested"):
    """The worker is to load an image on a region."""

    region: RegionId
    generation: int
    image: Image | None
    """None asks only for a reset. The worker also resets before a load if a job has had the whole region."""
    allocation: str | None = None
    """Set if this whole-region allocation keeps other jobs away from the region, in place of a lock."""


class DeviceReprogrammed(Event, wire_type="device-reprogrammed"):
    """An image was loaded on a region, which took `seconds`."""

    region: RegionId
    image: Image
    seconds: float


class ReprogramFailed(Event, wire_type="reprogram-failed"):
    """An image could not be loaded on a region."""

    region: RegionId
    image: str
    reason: Reason
