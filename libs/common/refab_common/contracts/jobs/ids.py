"""Writes and reads the ids of jobs."""

import re

from refab_common.errors import BadInput

FIRST_SLURM_ID_OF_ARRAYS = 10**9
"""Slurm's tools expect an integer id for each job of an array too. Those start here, far above ordinary ids."""


def job_id(submission: int, index: int | None) -> str:
    return str(submission) if index is None else f"{submission}.{index}"


def parse_job_id(text: str) -> tuple[int, int | None]:
    """Splits an id such as `42.7` into the submission's number and the index, which is None outside an array.

    Slurm's form, `42_7`, means the same.
    """
    match = re.fullmatch(r"([0-9]{1,18})(?:[._]([0-9]{1,10}))?", text)
    if not match:
        raise BadInput(f"{text!r} is not a job id; ids look like 42, or 42.7 for a job of an array")
    return int(match[1]), None if match[2] is None else int(match[2])
