"""Validates what users type, and rewords pydantic's errors for them."""

import re
import reprlib
from collections.abc import Iterable
from typing import Annotated, TypeVar

from pydantic import AfterValidator, BaseModel, Field, ValidationError
from pydantic_core import ErrorDetails

from refab_common.errors import BadInput
from refab_common.names import LARGEST_COUNT, checked_name
from refab_common.names import parse_attachments as parse_attachments
from refab_common.names import parse_functions as parse_functions

Checked = TypeVar("Checked", bound=BaseModel)
Errors = ValidationError | list[ErrorDetails]
"""What pydantic has raised, or the list that its method `errors` returns."""

_MOST_ERRORS = 5
_EXPECTED = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a number",
    "bool": "true or false",
    "string": "text",
    "path": "a path",
    "list": "a list",
    "tuple": "a list",
    "dict": "a mapping of keys to values",
    "model": "a mapping of keys to values",
}
# pydantic adds these to a location to name a member of a union, or the key of a mapping.
_NOT_KEYS = ("int", "float", "[key]")


Name = Annotated[str, AfterValidator(checked_name)]
FunctionCounts = dict[Name, Annotated[int, Field(ge=1, le=LARGEST_COUNT)]]
"""A number of instances for each function, by name."""


def checked(kind: type[Checked], /, **fields: object) -> Checked:
    """Makes a model from the fields, or raises BadInput with a message for users."""
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise BadInput(describe_errors(error)) from None


def describe_errors(errors: Errors) -> str:
    """Returns one line that names each wrong field and says what is wrong with it."""
    problems = [f"{format_location(at)}: {cause}" if at else cause for at, cause in find_causes(errors).items()]
    if len(problems) > _MOST_ERRORS:
        problems[_MOST_ERRORS:] = [f"and {len(problems) - _MOST_ERRORS} more"]
    return "; ".join(problems)


def find_causes(errors: Errors) -> dict[tuple[int | str, ...], str]:
    """Returns what is wrong with each value, by the keys and indexes that lead to that value."""
    causes: dict[tuple[int | str, ...], str] = {}
    with_errors_inside: set[tuple[int | str, ...]] = set()
    for detail in errors if isinstance(errors, list) else errors.errors(include_url=False):
        at = detail["loc"]
        at = at[:-1] if at and at[-1] in _NOT_KEYS else at
        # A list whose only item is wrong is also reported as too short.
        if detail["type"] != "too_short" or at not in with_errors_inside:
            causes[at] = _describe_error(detail)
            with_errors_inside.update(at[:length] for length in range(len(at) + 1))
    return causes


def format_location(at: Iterable[int | str]) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in at).removeprefix(".")


def _describe_error(detail: ErrorDetails) -> str:
    kind = detail["type"]
    given = reprlib.repr(detail["input"])
    if kind == "value_error":
        return detail["msg"].removeprefix("Value error, ")
    if kind == "missing":
        return "is missing; add it"
    if kind == "extra_forbidden":
        return "is not a known key; remove it or check its spelling"
    if kind == "too_short":
        return "must not be empty"
    if kind == "too_long":
        return f"has more than {detail['ctx']['max_length']:,} items, which is the limit"
    if kind.endswith(("_type", "_parsing", "_from_float", "_number")) and kind.split("_")[0] in _EXPECTED:
        return f"must be {_EXPECTED[kind.split('_')[0]]}, not {given}"
    cause = re.sub(r"^\w+ should", "must", detail["msg"])
    cause = cause.replace("greater than or equal to", "at least").replace("less than or equal to", "at most")
    return f"{cause}, not {given}" if cause.startswith("must") else cause
