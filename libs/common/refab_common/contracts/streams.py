"""Where a job's standard streams come from and go to."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from refab_common.contracts.base import Text, UserModel
from refab_common.contracts.sensitive import Sensitive
from refab_common.errors import BadInput
from refab_common.escaped_bytes import restore_bytes
from refab_common.job_options.declaration import option
from refab_common.job_options.value_types import CHOICE, FLAG, PATH
from refab_common.names import literal as literal

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{(?:job|node|(?:submission|index|attempt)(?::0[1-9][0-9]?)?)\}")
_SLURM_ID = re.compile(r"\{\{|\}\}|(\{slurm_id(?::0[1-9][0-9]?)?\})")


def fill_slurm_id(pattern: str, slurm_id: int) -> str:
    """Fills in `{slurm_id}` and leaves the other placeholders. The scheduler does this, so workers never see it."""
    return _SLURM_ID.sub(lambda found: found[0].format(slurm_id=slurm_id) if found[1] else found[0], pattern)


def checked_pattern_with_slurm_id(pattern: str) -> str:
    checked_pattern(fill_slurm_id(pattern, 0))
    return pattern


def checked_pattern(path: str) -> str:
    if re.search("[{}]", _PLACEHOLDER.sub("", path)):
        known = "{job}, {submission}, {index}, {index:04}, {attempt} or {node}"
        raise BadInput(f"{path!r} has an unknown placeholder; use {known}, and double a brace that is meant")
    return path


PathPattern = Annotated[Text, Field(min_length=1, max_length=4096), AfterValidator(checked_pattern)]
"""A path that is relative to the job's folder, and may contain placeholders.

For job 42.7, {job} is 42.7, {submission} is 42 and {index} is 7. A job outside an array has the index 0. There are also
{attempt} and {node}. {index:04} pads a number with zeros, and {{ is a brace.
"""
StreamPattern = Annotated[Text, Field(min_length=1, max_length=4096), AfterValidator(checked_pattern_with_slurm_id)]
"""A `PathPattern` that may also have {slurm_id} if the job's spec is `templated`, as that of a batch script is."""


class Streams(UserModel):
    """The part of a job's spec that connects its standard streams to files."""

    stdin: Annotated[StreamPattern | None, Sensitive.WORDS] = option(
        PATH, "Read the job's standard input from this file.", default=None
    )
    stdout: Annotated[StreamPattern | None, Sensitive.WORDS] = option(
        PATH, "Copy the job's standard output to this file, such as out/{job}.txt.", default=None
    )
    """A file that gets a copy of the stream, complete when the job ends."""
    stderr: Annotated[StreamPattern | None, Sensitive.WORDS] = option(
        PATH, "Copy the job's standard error to this file, which may be the same one.", default=None
    )
    """If it is stdout's file, the two are one stream, as with `2>&1`."""
    append: bool = option(FLAG, "Keep what the files for standard output and error already hold.", default=False)
    """Keep what those files hold already. A file that an array's jobs share is always kept."""
    retry_output: Literal["append", "replace"] = option(
        CHOICE, "Choose what a retry does with the output of earlier attempts.", "append|replace", default="append"
    )
    delete_logs_on_success: bool = option(FLAG, "Keep Refab's copy of the output only if the job fails.", default=False)
    """This deletes only Refab's own copy of the output. The user's files stay."""

    def for_launcher(self) -> dict[str, object]:
        """Returns the fields of this class, with the paths in the form that the operating system takes."""
        fields = {name: getattr(self, name) for name in Streams.model_fields}
        return {name: restore_bytes(value) if isinstance(value, str) else value for name, value in fields.items()}

    @staticmethod
    def of(spec: "Streams") -> "Streams | None":
        """Returns this part of a spec, or None if it names no file."""
        if spec.stdin or spec.stdout or spec.stderr:
            return Streams(**{field: getattr(spec, field) for field in Streams.model_fields})
        return None
