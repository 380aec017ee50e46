"""What the accelerator answers."""

from typing import Literal

from pydantic import Field

from refab_common.contracts.base import Command, Digest, Done, Model, Query, Reason
from refab_common.contracts.image_builds import ImageBuildStatus
from refab_common.contracts.resources import Image, RegionId


class AddImage(Command[Image], wire_type="add-image"):
    """An image of the same name is replaced. Regions that hold the old one keep it until their next load."""

    service = "accelerator"
    image: Image


class Images(Model):
    images: tuple[Image, ...]
    quarantined: dict[str, Reason] = Field(default_factory=dict)
    """By the image's key."""
    builds: dict[str, ImageBuildStatus] = Field(default_factory=dict)
    """For the images that have sources, by name. One that is not built is listed in `images` without a file."""


class ListImages(Query[Images], wire_type="list-images"):
    """The catalogue, and the own images of `owner`."""

    service = "accelerator"
    owner: str | None = None


class Files(Model):
    digests: tuple[str, ...]


class FindUnusedFiles(Query[Files], wire_type="find-unused-files"):
    """Those of the files that no image has, be it in the catalogue or a user's own."""

    service = "accelerator"
    digests: tuple[Digest, ...] = Field(max_length=5000)


class ChangeImage(Command[Done], wire_type="change-image"):
    """`resume` lifts a quarantine."""

    service = "accelerator"
    image: str
    """Its name, in the catalogue or else among the user's own."""
    action: Literal["remove", "resume"]
    user: str
    own_only: bool = False


class Regions(Model):
    regions: tuple[RegionId, ...]


class ChangeRegions(Command[Regions], wire_type="change-regions"):
    """`drain` takes regions out of service, and `resume` lifts that or a quarantine. Running jobs are left alone.

    `program` loads `image` once a region is idle, also on one that is pinned or drained.
    """

    service = "accelerator"
    node: str
    device: str
    index: int | None = None
    """None means all of the device's regions."""
    action: Literal["pin", "unpin", "drain", "resume", "program"]
    image: str | None = None
    user: str
