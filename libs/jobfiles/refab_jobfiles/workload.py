"""A workload for the simulator: JSON Lines, one job each."""

import json
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError

from refab_common.contracts.base import Amount, Name, Text, UserModel
from refab_common.errors import BadInput
from refab_common.validation import describe_errors
from refab_jobfiles.source import error_at, read_source

_EXAMPLE = '{"id": "1", "submit": 0, "runtime": 5, "function": "gzip"}'

Seconds = Annotated[float, Field(ge=0, le=10**9)]


class WorkloadJob(UserModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    id: Annotated[Text, Field(min_length=1), BeforeValidator(lambda id: str(id) if type(id) is int else id)]
    submit: float = Field(ge=0, le=10**10)
    """Seconds from any origin, such as 1970."""
    runtime: Seconds
    estimate: Seconds | None = None
    cpus: Amount = Field(default=1, gt=0)
    function: Name | None = None


def read_workload(path: Path) -> list[WorkloadJob]:
    """In the file's order, which need not be that of submission."""
    jobs = []
    line_of_id: dict[str, int] = {}
    for number, line in enumerate(read_source(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            job = _read_job(line)
        except BadInput as error:
            raise error_at(path, number, str(error)) from None
        if (first := line_of_id.setdefault(job.id, number)) != number:
            raise error_at(path, number, f"the id {job.id!r} is already used on line {first}; change one of them")
        jobs.append(job)
    if not jobs:
        raise error_at(path, 1, f"there are no jobs; write one on each line, like {_EXAMPLE}")
    return jobs


def _read_job(line: str) -> WorkloadJob:
    try:
        fields = json.loads(line, object_pairs_hook=_without_repeats)
    except BadInput:
        raise
    except (ValueError, RecursionError) as error:
        where = f" at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
        raise BadInput(f"this is not valid JSON{where}; write one whole job on each line, like {_EXAMPLE}") from None
    if not isinstance(fields, dict):
        raise BadInput(f"this is not a JSON object; write one job on each line, like {_EXAMPLE}")
    try:
        return WorkloadJob.model_validate(fields)
    except ValidationError as error:
        raise BadInput(describe_errors(error)) from None


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields: dict[str, object] = {}
    for key, value in pairs:
        if key in fields:
            raise BadInput(f"{key} is given twice; remove one")
        fields[key] = value
    return fields
