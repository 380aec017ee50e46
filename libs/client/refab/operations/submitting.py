"""The operations that turn commands and options into specs, store their files, and submit them."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from refab.connection import Operation, Request, call, new_key, upload, with_query
from refab.replies import StoredFile
from refab.submission import choose_image, choose_namespace, make_environment, make_spec
from refab_common.contracts.base import Reply
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.requests.accelerator import Files
from refab_common.contracts.requests.scheduler import Submitted
from refab_common.contracts.usage import Profile
from refab_common.errors import BadInput, NotFound
from refab_common.job_options.value_types import Word, is_auto
from refab_common.submission.job_option_table import options_in
from refab_common.system.listings import PathPlaceholders, StoredContent, explaining, find_inputs, pack
from refab_common.units import format_size, plural

DIGESTS_PER_CALL = 1000

_JOB_KEYWORDS = {option.keyword for option in options_in("python")}

log = logging.getLogger(__name__)


def make_specs(
    method: str, commands: Iterable[str | Iterable[Word]], given: Mapping[str, Any]
) -> Operation[list[JobSpec]]:
    """Returns a spec for each command. `method` is the name that an error gives, such as `Client.submit`."""
    # Some options are iterables, and every command needs all their values.
    options: dict[str, Any] = {
        keyword: list(value) if isinstance(value, Iterator) else value for keyword, value in given.items()
    }
    if unknown := options.keys() - _JOB_KEYWORDS:
        raise TypeError(f"{method}() got an unexpected keyword argument {min(unknown)!r}")
    if has_auto_memory := is_auto(options.get("memory")):
        del options["memory"]
    if options.get("terminal"):
        options["rerun"] = False
    specs: list[JobSpec] = []
    for command in commands:
        try:
            specs.append(make_spec(None, command, **options))
        except BadInput as error:
            raise BadInput(f"commands[{len(specs)}]: {error}" if specs else error) from None
    if not has_auto_memory:
        return specs
    # The specs differ only in their commands, so one suggestion serves all that run the same program.
    examples = {spec.command[0]: spec for spec in specs}
    sizes = {}
    for program, example in examples.items():
        sizes[program] = (yield from with_suggested_memory(example, log.info)).memory_bytes
    return [spec.model_copy(update={"memory_bytes": sizes[spec.command[0]]}) for spec in specs]


def get_usage_profile(name: str, owner: str | None = None) -> Operation[Profile]:
    return call(Profile, with_query("/usage", name=name, owner=owner))


def with_suggested_memory(spec: JobSpec, tell: Callable[[str], None]) -> Operation[JobSpec]:
    name = spec.name or PurePosixPath(spec.command[0]).name[:256]
    profile = yield from get_usage_profile(name)
    size = profile.suggested_memory_bytes or spec.memory_bytes
    basis = plural(profile.attempts, "past run") if profile.attempts else "no past run"
    tell(f"asking for {format_size(size)} of memory, with {basis} of {name} to go by")
    return spec.model_copy(update={"memory_bytes": size})


def store_inputs(spec: JobSpec, namespace: str | None = None) -> Operation[JobSpec]:
    without_placeholders = [one for one in spec.all_inputs if one.is_fixed]
    if spec.stored_inputs or spec.after or not without_placeholders:
        return spec
    content = pack(find_inputs(spec, without_placeholders, PathPlaceholders()))
    yield from store_missing(content, namespace)
    return spec.model_copy(update={"stored_inputs": content.digest})


def in_namespace(path: str, namespace: str | None) -> str:
    """Adds to an upload's path the namespace against whose limit on stored bytes it counts."""
    chosen = choose_namespace(namespace)
    return with_query(path, namespace=chosen) if chosen else path


def store_missing(content: StoredContent, namespace: str | None = None) -> Operation[None]:
    """Uploads those of the files that the store lacks, and likewise their *listing*, which names them by digest."""
    digests = [*content.files, content.digest]
    for start in range(0, len(digests), DIGESTS_PER_CALL):
        asked = {"digests": digests[start : start + DIGESTS_PER_CALL]}
        missing = yield from call(Files, in_namespace("/job-files/missing", namespace), asked)
        for digest in missing.digests:
            yield from store(digest, content.files.get(digest) or content.listing, namespace)


def store(digest: str, content: Path | bytes, namespace: str | None = None) -> Operation[None]:
    path = in_namespace("/job-files", namespace)
    if isinstance(content, bytes):
        yield Request(path, content)
        return
    with explaining("read"):
        file = content.open("rb")
    with file:
        reply = yield Request(path, file)
    if StoredFile.model_validate_json(reply).digest != digest:
        raise BadInput(f"{content} changed while it was being stored; submit again when it is finished")


def make_submission(
    spec: JobSpec,
    image: Word | None,
    namespace: str | None,
    env: Mapping[str, str] | None,
    export: str,
    key: str | None,
) -> tuple[dict[str, Any], Path | None]:
    """Returns the body of a request that submits one job or array, and the image's file if it has one."""
    (described,), image_file = describe_specs([spec], image)
    return shared_fields(namespace, env, export) | {"spec": described, "key": key or new_key()}, image_file


def describe_specs(specs: list[JobSpec], image: Word | None) -> tuple[list[dict[str, Any]], Path | None]:
    """Returns the specs, which share their image, as the gateway takes them, and the image's file if it has one."""
    left_out = {"image_path"} if image is not None else None
    choice, file = choose_image(specs[0], image)
    fields = (spec.model_dump(mode="json", exclude_defaults=True, exclude=left_out) for spec in specs)
    return [one | {"image": choice} for one in fields], file


def shared_fields(namespace: str | None, env: Mapping[str, str] | None, export: str) -> dict[str, Any]:
    return {"namespace": choose_namespace(namespace), "environment": make_environment(env, export)}


def submit(body: Mapping[str, Any], image_file: Path | None) -> Operation[Submitted]:
    return call_with_image(Submitted, "/jobs", body, image_file)


def find_submitted(body: object) -> Operation[Submitted]:
    """Learns the id of a submission whose reply was cut off, by repeating it once with its key."""
    return call(Submitted, "/jobs", body, retry_timeout=0)


def call_with_image(
    reply: type[Reply], path: str, body: Mapping[str, Any], image_file: Path | None
) -> Operation[Reply]:
    """Sends a submission, and uploads the image's file only if the gateway says that it lacks it."""
    try:
        return (yield from call(reply, path, body))
    except NotFound:
        if image_file is None:
            raise
    yield from upload(image_file, in_namespace("/files", body.get("namespace")))
    return (yield from call(reply, path, body))
