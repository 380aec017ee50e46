"""The routes for accelerator devices, their regions and the images that are loaded on them."""

from typing import Annotated, Literal

from fastapi import Path
from pydantic.json_schema import SkipJsonSchema

from refab_common.contracts.api.replies import Devices
from refab_common.contracts.base import Done
from refab_common.contracts.image_builds import AddImageSource, BuildImage, ImageBuildStatus, NewImage
from refab_common.contracts.requests.accelerator import (
    AddImage,
    ChangeImage,
    ChangeRegions,
    Images,
    ListImages,
    Regions,
)
from refab_common.contracts.resources import Image
from refab_common.errors import BadInput, Refused
from refab_gateway.admission.reviews import NewJob, review_new_jobs
from refab_gateway.http.inputs import RouteInput, fields_of
from refab_gateway.http.routing import RouteGroup
from refab_gateway.images.builds import source_of
from refab_gateway.queries.devices import list_devices
from refab_gateway.routes.parameters import CurrentBackend, CurrentCaller, NameInPath

group = RouteGroup("Devices")


@group.get("/devices", role="viewer")
async def devices(backend: CurrentBackend) -> Devices:
    """List devices and their regions."""
    return await list_devices(backend)


@fields_of(ChangeRegions, without=("user",))
class ChangeRegionsInput(RouteInput):
    """The regions, and what to do with them."""


@group.post("/regions", role="operator")
async def change_regions(body: ChangeRegionsInput, backend: CurrentBackend, caller: CurrentCaller) -> Regions:
    """Pin, unpin, drain, resume or program regions.

    Without an `index`, the action applies to all of the device's regions. Only `program` takes an `image`.
    """
    command = ChangeRegions(**dict(body), user=caller.name)
    if (command.action == "program") != bool(command.image):
        raise BadInput("the action `program`, and no other, takes an image")
    return await backend.ask(command)


@group.get("/images", role="viewer")
async def images(backend: CurrentBackend, caller: CurrentCaller) -> Images:
    """List the catalogue's images and your own."""
    return await backend.ask(ListImages(owner=caller.name))


class ImageInput(NewImage):
    """An image for the catalogue. It has a stored `file`, a `build`, or neither if it is for emulated devices."""

    owner: SkipJsonSchema[str | None] = None


@group.post("/images", role="operator")
async def add_image(body: ImageInput, backend: CurrentBackend, caller: CurrentCaller) -> Image:
    """Add an image to the catalogue.

    `file` is the digest of a file that was uploaded to `/files`. A `build` in its place describes the image's sources.
    """
    image = Image(**dict(body))
    if image.owner is not None:
        raise BadInput("an image in the catalogue has no owner; a user's own file comes with a job")
    if body.build:
        source = await source_of(backend.files, caller, image, body.build)
        build_job = NewJob(source.spec, source.owner, source.namespace, "image-build")
        (spec,) = await review_new_jobs(backend, caller, [build_job])
        return await backend.ask(AddImageSource(source=source.model_copy(update={"spec": spec})))
    if image.file and not await backend.files.claim(image.file):
        raise Refused(f"the file of image {image.name} is not in the store; upload it to /api/v1/files first")
    return await backend.ask(AddImage(image=image))


@group.post("/images/{name:path}/build", role="operator")
async def build_image(name: NameInPath, backend: CurrentBackend) -> ImageBuildStatus:
    """Build an image from its sources."""
    return await backend.ask(BuildImage(image=name))


@group.post("/images/{name:path}/{action}", role="user", refuses_job_tokens=True)
async def change_image(
    name: NameInPath,
    action: Annotated[Literal["remove", "resume"], Path(description="`resume` lifts the quarantine.")],
    backend: CurrentBackend,
    caller: CurrentCaller,
) -> Done:
    """Remove an image, or lift its quarantine.

    The action is `remove` or `resume`. A user may change only their own images.
    """
    return await backend.ask(ChangeImage(image=name, action=action, user=caller.name, own_only=not caller.is_operator))
