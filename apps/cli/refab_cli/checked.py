"""Models made from command-line options."""

from typing import TypeVar

from pydantic import BaseModel, ValidationError

from refab_common.errors import BadInput
from refab_common.validation import describe_errors

Checked = TypeVar("Checked", bound=BaseModel)


def checked(kind: type[Checked], **fields: object) -> Checked:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise BadInput(describe_errors(error)) from None
