"""Reads the job options that are flags of `refab submit` and `refab run`, without importing pydantic.

`make docs` generates `flags.json` from the fields of `JobSpec`, and a test fails if it is out of date. Do not edit it.
"""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

from refab_common.job_options import value_types


class JobFlag(NamedTuple):
    """What the command needs to know of one job option."""

    keyword: str
    field: str | None
    """The field of `JobSpec`. It is None for an option that is sent beside the spec."""
    flag: str
    metavar: str | None
    value_type_name: str
    help: str

    @property
    def value_type(self) -> value_types.ValueType:
        value_type: value_types.ValueType = getattr(value_types, self.value_type_name)
        return value_type


@cache
def job_flags() -> dict[str, JobFlag]:
    """Returns the flags by their keywords, in the order of the help."""
    rows = json.loads(Path(__file__).with_name("flags.json").read_bytes())
    return {row["keyword"]: JobFlag(**row) for row in rows}
