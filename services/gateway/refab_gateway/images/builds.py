"""The gateway's part in image builds: it turns stored sources into a build job, and a job's output into an image."""

import hashlib
import json
from functools import partial
from pathlib import Path

from refab_common.bus.long_operations import LongOperations
from refab_common.contracts.cluster import ImageConfig
from refab_common.contracts.files import Listing, Output
from refab_common.contracts.image_builds import ImageSource, KeepBuiltImage, KeptImage, UploadedImageBuild
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.resources import Image
from refab_common.contracts.streams import literal
from refab_common.errors import BadInput, NotFound
from refab_common.units import GIB
from refab_common.validation import checked
from refab_devices.hdl.recipes import Recipe, built_in_recipe
from refab_devices.images import describe_image
from refab_gateway.auth.callers import Caller
from refab_gateway.filestore.store import FileStore

COMMAND_MEMORY_BYTES = GIB
"""The default memory of a build that gives its own command instead of a built-in recipe."""
RECIPE_TIME_LIMIT = 3600.0


async def source_of(files: FileStore, caller: Caller, image: Image, build: UploadedImageBuild) -> ImageSource:
    """Describes the job that builds the image from its stored sources. That job will run as the caller."""
    if image.file:
        raise BadInput(f"image {image.name} has both a file and a build; give one of them")
    if not image.functions:
        raise BadInput(f"image {image.name} has no functions; list them, like functions: {{crc32: 2}}")
    paths = [entry.path for entry in (await _sources(files, build.sources)).entries if entry.digest]
    recipe = _recipe(build, paths)
    if recipe.output in paths:
        raise BadInput(f"the output {recipe.output} is among the sources, where a stale copy could pass for the result")
    spec = checked(
        JobSpec,
        name=f"image-build-{image.name}",
        command=recipe.command,
        folder="/",
        sandbox=True,
        send_program=False,
        stored_inputs=build.sources,
        outputs=[Output(source=literal(recipe.output), target="image")],
        deliver=False,
        cpus=build.cpus or recipe.cpus,
        memory_bytes=build.memory_bytes or recipe.memory_bytes,
        time_limit=build.time_limit or (RECIPE_TIME_LIMIT if build.recipe else None),
        require=[*recipe.tools, *build.require],
    )
    return ImageSource(
        image=image,
        recipe=build.recipe or "command",
        fingerprint=hashlib.sha256(json.dumps([build.sources, recipe.command, recipe.output]).encode()).hexdigest(),
        spec=spec,
        packages=recipe.tools,
        owner=caller.name,
        unix_user=caller.unix_user,
        namespace=caller.choose_namespace(None),
    )


async def _sources(files: FileStore, digest: str) -> Listing:
    """Reads the listing, a stored file with the sources' paths and digests, and checks that the store has them all."""
    advice = "upload it to /api/v1/job-files first"
    if await files.missing_job_files([digest]):
        raise NotFound(f"the listing of the sources is not in the store; {advice}")
    listing = await files.listing(digest)
    if lacking := await files.missing_job_files(entry.digest for entry in listing.entries if entry.digest):
        raise NotFound(f"the source file {lacking[0]} is not in the store; {advice}")
    return listing


def _recipe(build: UploadedImageBuild, paths: list[str]) -> Recipe:
    if build.recipe:
        return built_in_recipe(build.recipe, paths, build.top or "")
    command = ("sh", "-c", build.command) if isinstance(build.command, str) else build.command or ()
    return Recipe(command=command, output=build.output or "", tools={}, cpus=1, memory_bytes=COMMAND_MEMORY_BYTES)


async def keep_built_image(files: FileStore, operations: LongOperations, query: KeepBuiltImage) -> KeptImage:
    """Copies the output of a build job to where the files of images lie, because the files of jobs expire."""
    task = await operations.join(query.model_dump_json(), partial(_copy, files, query))
    return KeptImage(image=task.result() if task.done() else None)


async def _copy(files: FileStore, query: KeepBuiltImage) -> Image:
    entries = (await files.listing(query.outputs)).entries
    if len(entries) != 1 or not (digest := entries[0].digest):
        raise BadInput("the build's output is a folder, and an image is one file; pack it in the command")
    image = await files.examine(digest, partial(_describe, query.image))
    await files.add(files.chunks(digest))
    return image


def _describe(image: Image, file: Path) -> Image:
    """Completes the image's description from the file that was built."""
    stated = image.model_dump(include={"name", "type", "functions", "virtual_functions", "virtual_function_driver"})
    try:
        return describe_image(ImageConfig(**stated, file=file))
    except BadInput as error:
        raise BadInput(str(error).replace(f"{file}:", "the build's output").replace(file.name, "FILE")) from None
