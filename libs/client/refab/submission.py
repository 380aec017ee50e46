"""From what a submitter types to a job's spec and environment."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from refab_common.contracts.cluster import ImageConfig
from refab_common.contracts.files import looks_like_image_file
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.policy import Namespace
from refab_common.errors import BadInput
from refab_common.system.secret_variables import without_secrets
from refab_common.units import parse_duration, parse_size
from refab_common.validation import checked, parse_attachments, parse_functions

Word = str | os.PathLike[str]
Counts = str | Iterable[str] | Mapping[str, int]

_OF_ANOTHER_JOB = re.compile(r"REFAB_(JOB_ID|ARRAY_INDEX|GANG_\w+|ATTEMPT|NODE|DEVICES|LOCAL_CLUSTER|PILOT)")


def working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise BadInput("the working folder is gone, and a job would run in it; cd to one that exists") from None


def _words(command: str | Iterable[Word]) -> list[str]:
    return ["/bin/sh", "-c", command] if isinstance(command, str) else [str(word) for word in command]


def _folder(folder: Word) -> str:
    path = os.path.expanduser(folder)
    return path if os.path.isabs(path) else os.path.abspath(os.path.join(working_folder(), path))


def full_path(file: Word) -> str:
    """Keeps `..`, which after a link leads elsewhere than the text suggests."""
    return str(Path(working_folder(), os.path.expanduser(file)))


def _counts(parse: Callable[[Iterable[str]], dict[str, int]], counts: Counts) -> dict[str, int]:
    return dict(counts) if isinstance(counts, Mapping) else parse([counts] if isinstance(counts, str) else counts)


def _array(array: str | range) -> str:
    return f"{array.start}-{array.stop - 1}:{array.step}" if isinstance(array, range) else str(array)


def _paths(paths: Word | Iterable[Word]) -> list[str]:
    return [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


_CONVERTED: dict[str, tuple[str, Callable[[Any], object]]] = {
    "command": ("command", _words),
    "folder": ("folder", _folder),
    **{stream: (stream, os.path.expanduser) for stream in ("stdin", "stdout", "stderr")},
    "memory": ("memory_bytes", parse_size),
    "function": ("functions", partial(_counts, parse_functions)),
    "attach": ("attach", partial(_counts, parse_attachments)),
    "disk": ("disk_bytes", parse_size),
    "input": ("inputs", _paths),
    "output": ("outputs", _paths),
    "checkpoint": ("checkpoint_files", _paths),
    "credential": ("credentials", lambda same: same),
    "array": ("array", _array),
    "time": ("time_limit", parse_duration),
    "cpu_burst": ("cpu_burst", parse_duration),
    "estimate": ("estimate", parse_duration),
}


def make_spec(base: JobSpec | None = None, **options: object) -> JobSpec:
    """The options are those of `Client.submit`. One that is None leaves the base's value, or the default."""
    fields = dict(base or {})
    for option, value in options.items():
        if value is not None:
            field, convert = _CONVERTED.get(option, (option, lambda same: same))
            fields[field] = convert(value)
    if "folder" not in fields:
        fields["folder"] = working_folder()
    return checked(JobSpec, **fields)


def choose_namespace(given: str | None) -> str | None:
    """None leaves it to the gateway, which takes the user's first."""
    if (name := (os.environ.get("REFAB_NAMESPACE") or None) if given is None else given) is None:
        return None
    try:
        return checked(Namespace, name=name).name
    except BadInput as error:
        source = "REFAB_NAMESPACE" if given is None else "namespace"
        raise BadInput(source + str(error).removeprefix("name")) from None


def choose_image(spec: JobSpec, image: Word | None) -> tuple[str | dict[str, object] | None, Path | None]:
    """What the gateway is to be told of the image, and the file that it may ask for. A broken file is BadInput.

    For a job that waits for others, the gateway is told only the path, because one of them may yet write the file.
    """
    chosen, file = spec.image, None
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
    if export not in ("all", "none"):
        raise BadInput(f"export is all or none, not {export!r}")
    inherited = without_secrets() if export == "all" else {}
    kept = {name: value for name, value in inherited.items() if name and not _OF_ANOTHER_JOB.fullmatch(name)}
    return kept | dict(env or {})
