"""Declares a field of `JobSpec` to be a job option, or not to be one. Every field uses one of the two functions.

    gpus: Amount = option(NUMBER, "Ask for this many whole GPUs, or for a fraction of one.", default=0)

That line gives `refab submit --gpus`, `Client.submit(gpus=...)` and the key `gpus` in YAML jobs and workflow nodes.
"""

from typing import Any, Literal, NamedTuple, get_args

from pydantic import Field

from refab_common.job_options.value_types import ValueType

Interface = Literal["command", "python", "yaml", "node"]
"""Where options are given: `refab submit` and `refab run`, `Client.submit`, a YAML job, or a YAML workflow's node."""

INTERFACES: tuple[Interface, ...] = get_args(Interface)


class Declaration(NamedTuple):
    """How an option is offered to submitters. Its field keeps it as `json_schema_extra`."""

    value: ValueType
    help: str
    """Whole sentences for `--help` and the manual. If the field is true by default, they describe `--no-KEYWORD`."""
    metavar: str | None = None
    """What stands for the value in the help, if the value type's own word is too vague."""
    keyword: str | None = None
    """The name that submitters use, if it is not the field's. It is the Python keyword and the YAML key."""
    default_text: str | None = None
    """What the help calls the default, if the field's default does not say it."""
    not_in: tuple[Interface, ...] = ()
    """The interfaces that do not offer the option."""
    own_flag: str | None = None
    """For the manual: the flag that one command defines itself, for an option that is not in "command"."""

    def __call__(self, schema: dict[str, Any]) -> None:
        """Pydantic calls this with the field's JSON schema, so the OpenAPI document explains the option too."""
        schema["description"] = f"If false: {self.help}" if schema.get("default") is True else self.help


def option(value: ValueType, help: str, metavar: str | None = None, **details: Any) -> Any:
    """Returns a pydantic field that is a job option.

    `details` are the other attributes of `Declaration`, and the arguments of `Field`, such as `default` and `ge`.
    """
    declared = {name: details.pop(name) for name in Declaration._fields if name in details}
    declaration = Declaration(value, help, metavar, **declared)
    return Field(json_schema_extra=declaration, **details)  # type: ignore[arg-type]  # It is a callable tuple.


def not_an_option(explanation: str, **details: Any) -> Any:
    """Returns a pydantic field that submitters do not set by name."""
    return option(ValueType(), explanation, not_in=INTERFACES, **details)
