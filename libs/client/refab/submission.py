"""Turns what a submitter gives into a job's spec and its image."""

import os
import re
from collections.abc import Iterable
from math import ceil
from pathlib import Path

from refab.environment import choose_namespace as choose_namespace
from refab.environment import make_environment as make_environment
from refab.environment import working_folder as working_folder
from refab_common.contracts.cluster import ImageConfig
from refab_common.contracts.files import looks_like_image_file
from refab_common.contracts.jobs import JobSpec
from refab_common.errors import BadInput
from refab_common.job_options.value_types import Word
from refab_common.submission.job_option_table import JOB_OPTIONS
from refab_common.validation import checked


def full_path(file: Word) -> str:
    """Returns an absolute path.

    It keeps `..`, because after a symbolic link that leads elsewhere than the text suggests.
    """
    return str(Path(working_folder(), os.path.expanduser(file)))


def command_words(command: str | Iterable[Word]) -> list[str]:
    """Returns the program and its arguments. A command that is one string runs in /bin/sh."""
    if isinstance(command, str | bytes):
        return ["/bin/sh", "-c", os.fsdecode(command)]
    return [os.fsdecode(word) if isinstance(word, bytes | os.PathLike) else str(word) for word in command]


def make_spec(base: JobSpec | None = None, command: str | Iterable[Word] | None = None, **options: object) -> JobSpec:
    """Returns `base` with the command and the options applied. An option that is None changes nothing.

    The options are named as in `Client.submit`. Any other name is taken for a field of the spec.
    """
    fields = dict(base or {})
    if command is not None:
        fields["command"] = command_words(command)
    for keyword, value in options.items():
        if value is None:
            continue
        option = JOB_OPTIONS.get(keyword)
        if option and option.field:
            convert = option.declared.value.convert
            fields[option.field] = convert(value) if convert else value
        else:
            fields[keyword] = value
    if not os.path.isabs(folder := fields.get("folder", "")):
        fields["folder"] = os.path.abspath(os.path.join(working_folder(), folder))
    spec = checked(JobSpec, **fields)
    return _with_memory_of_script(spec, base, is_given=options.get("memory") is not None) if base else spec


def _with_memory_of_script(spec: JobSpec, base: JobSpec, is_given: bool) -> JobSpec:
    """A batch script's memory for each CPU or GPU follows an override of their number, unless memory is given too."""
    if not spec.tasks:
        return spec
    if is_given:
        return spec.model_copy(update={"tasks": spec.tasks.model_copy(update={"memory_per": "node"})})
    before, after = {"cpu": (base.cpus, spec.cpus), "gpu": (base.gpus, spec.gpus)}.get(spec.tasks.memory_per, (0, 0))
    if before and after:
        return spec.model_copy(update={"memory_bytes": ceil(base.memory_bytes * after / before)})
    return spec


def choose_image(spec: JobSpec, image: Word | None) -> tuple[str | dict[str, object] | None, Path | None]:
    """Returns what to tell the gateway about the image, and the file to upload if the gateway lacks it.

    A broken file raises BadInput. For a job that waits for others, the gateway is told only the path, because one of
    them may still write the file.
    """
    chosen = spec.image
    file = None
    if image is not None and spec.functions:
        raise BadInput("ask for functions, or for a whole region with an image, but not both")
    if isinstance(image, str) and not names_a_file(image):
        return image, None
    if image is not None and spec.after:
        return full_path(image), None
    if image is None and spec.image_path:
        return None, None
    if image is not None:
        from refab_devices.images import default_name, describe_own_image

        file = Path(os.path.expanduser(image))
        if not os.path.lexists(file):
            raise BadInput(f"{file}: no such file; check the path, or if another job is to write it, add --after ID")
        config = ImageConfig(name=default_name(file), type=spec.device_type, file=file)
        try:
            chosen = describe_own_image(config)
        except BadInput as error:
            lacks_type = not spec.device_type and re.search("has no type|give its `type`", str(error))
            raise BadInput(f"{error}{', or with --device-type' if lacks_type else ''}") from None
    if chosen and (file or chosen.owner):
        return chosen.model_dump(include={"file", "name", "type", "functions"}), file
    return chosen.name if chosen else None, None


def names_a_file(image: str) -> bool:
    return looks_like_image_file(image) or ("." in image and os.path.isfile(image))
