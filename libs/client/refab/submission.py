"""Turns what a submitter gives into a job's spec, its image, its namespace and its environment."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from refab_common.contracts.cluster import ImageConfig
from refab_common.contracts.files import looks_like_image_file
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.policy import Namespace
from refab_common.errors import BadInput
from refab_common.job_option_table import JOB_OPTIONS
from refab_common.job_options.value_types import Word
from refab_common.system.secret_variables import without_secrets
from refab_common.validation import checked

# A job that submits another one must not pass on the variables that describe itself.
_VARIABLES_NOT_INHERITED = re.compile(r"REFAB_(JOB_ID|ARRAY_INDEX|GANG_\w+|ATTEMPT|NODE|DEVICES|LOCAL_CLUSTER|PILOT)")


def working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise BadInput("the working folder is gone, and a job would run in it; cd to one that exists") from None


def full_path(file: Word) -> str:
    """Returns an absolute path.

    It keeps `..`, because after a symbolic link that leads elsewhere than the text suggests.
    """
    return str(Path(working_folder(), os.path.expanduser(file)))


def make_spec(base: JobSpec | None = None, command: str | Iterable[Word] | None = None, **options: object) -> JobSpec:
    """Returns `base` with the command and the options applied. An option that is None changes nothing.

    The options are named as in `Client.submit`. Any other name is taken for a field of the spec.
    """
    fields = dict(base or {})
    if command is not None:
        fields["command"] = ["/bin/sh", "-c", command] if isinstance(command, str) else [str(word) for word in command]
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
    return checked(JobSpec, **fields)


def choose_namespace(given: str | None) -> str | None:
    """Returns the given namespace, or else REFAB_NAMESPACE.

    None leaves the choice to the gateway, which takes the user's first.
    """
    name = (os.environ.get("REFAB_NAMESPACE") or None) if given is None else given
    try:
        return None if name is None else checked(Namespace, name=name).name
    except BadInput as error:
        source = "REFAB_NAMESPACE" if given is None else "namespace"
        raise BadInput(source + str(error).removeprefix("name")) from None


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


def make_environment(env: Mapping[str, str] | None, export: str) -> dict[str, str]:
    """Returns the job's environment, which is `env` on top of this process's own if `export` is "all".

    Refab's secrets are never inherited.
    """
    if export not in ("all", "none"):
        raise BadInput(f"export is all or none, not {export!r}")
    inherited = without_secrets() if export == "all" else {}
    kept = {name: value for name, value in inherited.items() if name and not _VARIABLES_NOT_INHERITED.fullmatch(name)}
    return kept | dict(env or {})
