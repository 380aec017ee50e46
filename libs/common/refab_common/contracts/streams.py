"""Where a job's standard streams come from and go to."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from refab_common.contracts.base import Text, UserModel
from refab_common.errors import BadInput

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{(?:job|node|(?:submission|index|attempt)(?::0[1-9][0-9]?)?)\}")


def checked_pattern(path: str) -> str:
    if re.search("[{}]", _PLACEHOLDER.sub("", path)):
        known = "{job}, {submission}, {index}, {index:04}, {attempt} or {node}"
        raise BadInput(f"{path!r} has an unknown placeholder; use {known}, and double a brace that is meant")
    return path


def literal(path: str) -> str:
    """The pattern that names just this path."""
    return path.replace("{", "{{").replace("}", "}}")


PathPattern = Annotated[Text, Field(min_length=1, max_length=4096), AfterValidator(checked_pattern)]
"""Relative to the job's folder. For job 42.7, {job} is 42.7, {submission} 42 and {index} 7; a lone job's index is 0.

There are also {attempt} and {node}. {index:04} pads a number with zeros, and {{ is a brace.
"""


class Streams(UserModel):
    stdin: PathPattern | None = None
    stdout: PathPattern | None = None
    """A file that gets a copy of the stream, complete when the job ends."""
    stderr: PathPattern | None = None
    """If it is stdout's file, the two are one stream, as with `2>&1`."""
    append: bool = False
    """Keep what those files hold already. A file that an array's jobs share is always kept."""
    retry_output: Literal["append", "replace"] = "append"
    """What a further attempt does with the output of those before it."""
    delete_logs_on_success: bool = False
    """Refab's own copy. The user's files stay."""

    @staticmethod
    def of(spec: "Streams") -> "Streams | None":
        """This part of a spec, if it names a file."""
        if spec.stdin or spec.stdout or spec.stderr:
            return Streams(**{field: getattr(spec, field) for field in Streams.model_fields})
        return None
