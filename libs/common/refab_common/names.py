"""Checks names, and reads names with counts. `refab submit` needs these, so pydantic is not imported here."""

import re
from collections.abc import Iterable

from refab_common.errors import BadInput

TOKEN_PREFIX = "refab_"
"""A user's token consists of this prefix, the token's id, an underscore and its secret."""
LARGEST_COUNT = 1024
"""How many instances of one function or attached resource can be named."""

TORCH_VARIABLES = (
    *("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE", "NODE_RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "GLOO_SOCKET_IFNAME",
)
"""The variables that a member of a gang gets for PyTorch and `torchrun`."""


def checked_name(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.+-]{0,127}", value):
        raise BadInput(f"{value!r} is not a name; use up to 128 letters, digits and _ . + -")
    return value


def parse_attachments(values: Iterable[str]) -> dict[str, int]:
    return _parse_counts(values, "attachment", "an attachment; write NAME or NAME:COUNT, like volume:2")


def parse_functions(values: Iterable[str]) -> dict[str, int]:
    return _parse_counts(values, "function", "a function; write NAME or NAME:COUNT, like gzip or sha256:2")


def _parse_counts(values: Iterable[str], noun: str, expected: str) -> dict[str, int]:
    """Reads words such as `gzip` and `sha256:2`. The counts of a repeated name add up."""
    counts: dict[str, int] = {}
    for value in values:
        match = re.fullmatch(r"\s*+([^:\s]++)\s*+(?::\s*([0-9]{1,9})\s*)?", value)
        if not match:
            raise BadInput(f"{value!r} is not {expected}")
        counts[match[1]] = counts.get(match[1], 0) + int(match[2] or 1)
    problems = []
    for name, count in counts.items():
        try:
            checked_name(name)
            _check_count(count)
        except BadInput as error:
            problems.append(f"{name}: {error}")
    if problems:
        raise BadInput(f"{noun} {'; '.join(problems)}")
    return counts


def _check_count(count: int) -> None:
    if count < 1:
        raise BadInput(f"must be at least 1, not {count}")
    if count > LARGEST_COUNT:
        raise BadInput(f"must be at most {LARGEST_COUNT}, not {count}")


def literal(path: str) -> str:
    """Returns the pattern that matches exactly this path, by doubling its braces."""
    return path.replace("{", "{{").replace("}", "}}")
