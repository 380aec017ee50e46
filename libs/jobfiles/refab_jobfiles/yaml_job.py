"""A YAML job, whose keys are the options of `refab submit`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, create_model

from refab_common.contracts.base import Duration, Model, Name, Text, UserModel
from refab_common.contracts.jobs import JobSpec
from refab_common.errors import BadInput
from refab_common.system.unix_users import expand_home
from refab_common.text_files.source import error_at
from refab_common.text_files.yaml_file import YamlFile
from refab_common.units import parse_size
from refab_common.validation import find_causes, parse_attachments, parse_functions

Export = Literal["all", "none"]

AUTO_IN_A_NODE = "auto is for a job or array that is submitted alone; `refab usage --name NODE` suggests a size"

_KEY_OF_FIELD = {"memory_bytes": "memory", "functions": "function", "time_limit": "time", "disk_bytes": "disk"}
_KEY_OF_FIELD |= {"inputs": "input", "outputs": "output", "checkpoint_files": "checkpoint", "credentials": "credential"}


class JobFile(Model):
    spec: JobSpec
    env: dict[str, str]
    export: Export
    image: str | None = None
    """A name in the catalogue or a file, as `--image` takes it."""
    namespace: str | None = None


def command_words(command: object) -> object:
    if not isinstance(command, str):
        return command
    return ["/bin/sh", "-c", command] if command.strip() else []


def _size_or_auto(value: Any) -> int | str:
    return "auto" if str(value).lower() == "auto" else parse_size(value)


def _counted(value: object) -> list[str]:
    words = []
    for item in value if isinstance(value, list) else [value]:
        words += [f"{name}:{count}" for name, count in item.items()] if isinstance(item, dict) else [str(item)]
    return words


def _variables(value: object) -> object:
    if isinstance(value, dict):
        return value
    variables = {}
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, str) or "=" not in item:
            raise BadInput(f"{item!r} is not a variable; write NAME=VALUE, or a mapping of names to values")
        name, _, text = item.partition("=")
        variables[name] = text
    return variables


def _variable_name(name: str) -> str:
    if not name or "=" in name:
        raise BadInput(f"{name!r} cannot name a variable; write NAME: VALUE")
    return name


class _ConvertedKeys(UserModel):
    """What differs from JobSpec is converted here. JobSpec checks the rest, and has the defaults."""

    command: Annotated[list[str], BeforeValidator(command_words)]
    name: str | None = None
    memory: Annotated[int | Literal["auto"], BeforeValidator(_size_or_auto)] | None = None
    function: Annotated[dict[str, int], BeforeValidator(lambda value: parse_functions(_counted(value)))] | None = None
    attach: Annotated[dict[str, int], BeforeValidator(lambda value: parse_attachments(_counted(value)))] | None = None
    disk: Annotated[int, BeforeValidator(parse_size)] | None = None
    input: Any = None
    output: Any = None
    checkpoint: Any = None
    credential: Any = None
    namespace: Name | None = None
    image: Text | None = Field(default=None, min_length=1)
    time: Duration | None = None
    estimate: Duration | None = None
    cpu_burst: Duration | None = None
    folder: Text = ""
    env: Annotated[dict[Annotated[Text, AfterValidator(_variable_name)], Text], BeforeValidator(_variables)] = Field(
        default_factory=dict
    )
    export: Annotated[Export, BeforeValidator(lambda value: str(value).lower())] = "all"


_NOT_PLAIN = {*_ConvertedKeys.model_fields, *_KEY_OF_FIELD}
_NOT_PLAIN |= {"terminal", "stored_inputs", "variables", "templated", "image_path"}
_PLAIN_KEYS: dict[str, Any] = {field: (Any, None) for field in JobSpec.model_fields if field not in _NOT_PLAIN}
JobKeys = create_model("JobKeys", __base__=_ConvertedKeys, **_PLAIN_KEYS)


def read_job(path: Path, folder: Path) -> JobFile:
    """`folder` is the submitter's: the job runs there, or in the file's `folder`, which is relative to it."""
    file = YamlFile(path)
    return make_job(file, file.read(JobKeys), folder)


def make_job(file: YamlFile, keys: Any, folder: Path) -> JobFile:
    _check_selectors_are_whole(file)
    given = {field: getattr(keys, _KEY_OF_FIELD.get(field, field), None) for field in JobSpec.model_fields}
    if given.pop("image") and keys.function:
        raise file.error(("image",), "ask for functions, or for a whole region with an image, but not both")
    if keys.memory == "auto":
        del given["memory_bytes"]
    given["folder"] = str((folder / expand_home(keys.folder)).absolute())
    try:
        spec = JobSpec.model_validate({field: value for field, value in given.items() if value is not None})
    except ValidationError as error:
        at, cause = next(iter(find_causes(error).items()))
        if at:
            raise file.error((_KEY_OF_FIELD.get(str(at[0]), at[0]), *at[1:]), cause) from None
        # A check of the whole spec has no location, but its message names the key.
        named = [key for key in JobKeys.model_fields if _spoken(key) in cause.lower()]
        first = sorted(named, key=lambda key: cause.lower().index(_spoken(key)))[:1]
        raise error_at(file.path, file.line(tuple(first)), cause) from None
    return JobFile(spec=spec, env=keys.env, export=keys.export, image=keys.image, namespace=keys.namespace)


def _check_selectors_are_whole(file: YamlFile) -> None:
    """YAML reads `[zone=a,b]` as zone=a and the trait b, for which a job would wait in vain."""
    for key in ("require", "prefer"):
        for left, right in file.split_at_commas(key):
            if "=" in left and not set(right) & set("=<>"):
                advice = f'write "{left},{right}" in quotes for one, or put a space after the comma for two'
                raise file.error((key,), f"{left},{right} could be one selector or two; {advice}")


def _spoken(key: str) -> str:
    return key.replace("_", " ")
