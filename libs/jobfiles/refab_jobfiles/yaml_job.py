"""Reads a YAML job, whose keys are the job options."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, create_model

from refab_common.contracts.base import Name, Text, UserModel
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.workflows import Task
from refab_common.errors import BadInput
from refab_common.submission.job_option_table import JobOption, options_in
from refab_common.system.unix_users import expand_home
from refab_common.text_files.source import error_at
from refab_common.text_files.yaml_file import YamlFile
from refab_common.units import parse_size
from refab_common.validation import find_causes

AUTO_IN_A_NODE = "auto is for a job or array that is submitted alone; `refab usage --name NODE` suggests a size"
"""The error for `memory: auto` in a workflow's node. That value asks for the memory that past runs suggest."""

_KEY_OF_FIELD = {option.field: option.keyword for option in options_in("yaml") if option.field}


def command_words(command: object) -> object:
    """Returns the words of a `command`. One string runs in /bin/sh."""
    if not isinstance(command, str):
        return command
    return ["/bin/sh", "-c", command] if command.strip() else []


def _size_or_auto(value: Any) -> int | str:
    return "auto" if str(value).lower() == "auto" else parse_size(value)


def _variables(value: object) -> object:
    """Reads `env`, which is a mapping or a list of NAME=VALUE."""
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


_VariableName = Annotated[Text, AfterValidator(_variable_name)]


class _SpecialKeys(UserModel):
    """The keys that need more than the table of options says. JobSpec checks the others, and has their defaults."""

    command: Annotated[list[str], BeforeValidator(command_words)]
    name: str | None = None
    memory: Annotated[int | Literal["auto"], BeforeValidator(_size_or_auto)] | None = None
    namespace: Name | None = None
    image: Text | None = Field(default=None, min_length=1)
    folder: Text = ""
    env: Annotated[dict[_VariableName, Text], BeforeValidator(_variables)] = Field(default_factory=dict)
    export: Annotated[Literal["all", "none"], BeforeValidator(lambda value: str(value).lower())] = "all"
    """Whether the job inherits the submitter's environment variables."""


def _key_type(option: JobOption) -> Any:
    convert = option.declared.value.convert_yaml
    return Annotated[Any, BeforeValidator(convert)] if convert else Any


_OTHER_KEYS: dict[str, Any] = {
    option.keyword: (_key_type(option), None)
    for option in options_in("yaml")
    if option.keyword not in _SpecialKeys.model_fields
}
JobKeys = create_model("JobKeys", __base__=_SpecialKeys, **_OTHER_KEYS)


def make_task(file: YamlFile, keys: Any, folder: Path) -> Task:
    """Makes a job from the `JobKeys` of a file or a node. The key `folder` is relative to the submitter's `folder`."""
    _check_selectors_are_not_split(file)
    if keys.image and keys.function:
        raise file.error(("image",), "ask for functions, or for a whole region with an image, but not both")
    # A node lacks some of a job's keys.
    given = {field: getattr(keys, key, None) for field, key in _KEY_OF_FIELD.items()}
    given |= {"command": keys.command, "folder": str((folder / expand_home(keys.folder)).absolute())}
    if keys.memory == "auto":
        del given["memory_bytes"]
    try:
        spec = JobSpec.model_validate({field: value for field, value in given.items() if value is not None})
    except ValidationError as error:
        raise _error_with_line(file, error) from None
    return Task(spec=spec, env=keys.env, export=keys.export, image=keys.image, namespace=keys.namespace)


def _error_with_line(file: YamlFile, error: ValidationError) -> BadInput:
    location, cause = next(iter(find_causes(error).items()))
    if location:
        return file.error((_KEY_OF_FIELD.get(str(location[0]), location[0]), *location[1:]), cause)
    # A check of the whole spec has no location, so the line is that of the first key that its message mentions.
    positions = {key: cause.lower().find(key.replace("_", " ")) for key in JobKeys.model_fields}
    mentioned = sorted((key for key in positions if positions[key] >= 0), key=lambda key: positions[key])
    return error_at(file.path, file.line(tuple(mentioned[:1])), cause)


def _check_selectors_are_not_split(file: YamlFile) -> None:
    """Refuses `[zone=a,b]`. YAML reads that as zone=a and a trait b, for which the job would wait for ever."""
    for key in ("require", "prefer"):
        for left, right in file.split_at_commas(key):
            if "=" in left and not set(right) & set("=<>"):
                advice = f'write "{left},{right}" in quotes for one, or put a space after the comma for two'
                raise file.error((key,), f"{left},{right} could be one selector or two; {advice}")
