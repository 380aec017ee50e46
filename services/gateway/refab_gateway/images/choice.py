"""Finds the image that a job asks for. Its description comes from the catalogue or its file, never from the user."""

from difflib import get_close_matches
from functools import partial
from pathlib import Path

from refab_common.contracts.api.replies import OwnFile
from refab_common.contracts.cluster import ImageConfig
from refab_common.contracts.files import looks_like_image_file
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.requests.accelerator import AddImage, Images, ListImages
from refab_common.contracts.resources import Image
from refab_common.errors import BadInput, NotFound, Refused
from refab_common.validation import checked
from refab_devices.images import describe_image
from refab_gateway.auth.callers import Caller
from refab_gateway.backend import Backend
from refab_gateway.http.inputs import check_keys

MOST_NAMES_IN_A_HINT = 8


async def with_image(
    backend: Backend, caller: Caller, spec: JobSpec, choice: object, may_be_path: bool = False
) -> JobSpec:
    """Gives the spec with the image that the submitter chose.

    `choice` is a name in the catalogue, or describes an uploaded file, which becomes the user's own image. For a job
    that waits for others it may also be a path, which the submit side reads when the job becomes ready.
    """
    if not isinstance(choice, str | dict):
        raise BadInput('spec.image: must be a name in the catalogue, or {"file": SHA256} for an uploaded file')
    known = await backend.ask(ListImages(owner=caller.name))
    if isinstance(choice, str):
        is_listed = any(image.name == choice and not image.owner for image in known.images)
        if may_be_path and looks_like_image_file(choice) and not is_listed:
            check_allows_own_images(backend)
            return checked(JobSpec, **dict(spec) | {"image_path": choice})
        image = _from_catalogue(known, choice)
    else:
        check_keys(OwnFile, choice.keys())
        image = await _from_upload(backend, caller, known, checked(OwnFile, **choice), spec.device_type)
    if reason := known.quarantined.get(image.key):
        advice = f"`refab images resume {image.name}` lets it be loaded again"
        raise Refused(f"{reason.message}; {advice}")
    spec = checked(JobSpec, **dict(spec) | {"image": image})
    if image.owner:
        await backend.ask(AddImage(image=image))
    return spec


def check_allows_own_images(backend: Backend) -> None:
    if not backend.allows_own_images:
        raise Refused(
            "this cluster does not take users' own image files; "
            "use one from `refab images list`, or ask an operator to add yours"
        )


def check_image_path(backend: Backend, spec: JobSpec, choice: object) -> None:
    """Checks the `image_path` of a spec as it was submitted. `choice` is the image that was given beside it, if any."""
    if spec.image_path:
        check_allows_own_images(backend)
        if choice is not None:
            raise BadInput("give an image or an image_path, but not both")


def _from_catalogue(known: Images, name: str) -> Image:
    catalogue = {image.name: image for image in known.images if not image.owner}
    if name in catalogue:
        return catalogue[name]
    if "/" in name:
        raise NotFound(
            f"spec.image: {name!r} is a path, and the gateway does not read your files; upload the file to "
            '/api/v1/files and give {"file": SHA256}, or give the path as spec.image_path for the submit side to read'
        )
    if near := get_close_matches(name, catalogue):
        hint = f"did you mean {' or '.join(map(repr, near))}?"
    elif len(catalogue) > MOST_NAMES_IN_A_HINT:
        hint = "`refab images list` shows what it has."
    else:
        hint = f"it has {', '.join(catalogue) or 'none'}."
    raise NotFound(f"the catalogue has no image {name!r}; {hint} For a file of your own, give its path, like ./FILE")


async def _from_upload(backend: Backend, caller: Caller, known: Images, own: OwnFile, device_type: str | None) -> Image:
    check_allows_own_images(backend)
    is_known = any(image.file == own.file for image in known.images if image.owner)
    may_use = is_known or not await backend.file_ownership.not_uploaded_by(caller, [own.file])
    # Claiming the file keeps the periodic cleanup from removing it before its image is added.
    if not (may_use and await backend.files.claim(own.file)):
        raise NotFound(f"the file of image {own.name} is not in the store; upload it to /api/v1/files first")
    # A renamed copy of a known file keeps the first name. It is then the same image, and need not be loaded again.
    name = next((image.name for image in known.images if image.owner and image.file == own.file), own.name)
    config = ImageConfig(name=name, type=device_type or own.type, functions=own.functions)
    async with backend.image_checks[caller.name]:
        image = await backend.files.examine(own.file, partial(_describe, config))
    return image.model_copy(update={"owner": caller.name})


def _describe(config: ImageConfig, file: Path) -> Image:
    try:
        return describe_image(config.model_copy(update={"file": file}), need_functions=False)
    except BadInput as error:
        raise BadInput(str(error).replace(str(file), "the uploaded file").replace(file.name, "FILE")) from None
