"""The limits that several parts enforce. docs/reference/limits.md lists them all, with those that have one home."""

from refab_common.errors import BadInput
from refab_common.units import GIB, KIB, MIB, TIB, format_size

LARGEST_HEAD = 64 * KIB
"""A request's line and headers."""
LARGEST_BODY = 8 * MIB
DEEPEST_VALUE = 64
"""Lists and mappings within each other, in JSON or YAML."""

LARGEST_IMAGE = 2 * GIB
"""As it is stored, and unpacked."""
LARGEST_JOB_FILE = TIB

MOST_NODES = 1_000_000
MOST_EDGES = 5_000_000


def check_size(what: object, size: int, largest: int, advice: str = "check that it is the right file") -> None:
    if size > largest:
        raise BadInput(f"{what} is over the limit of {format_size(largest)}; {advice}")


def check_count(what: str, count: int, most: int, advice: str) -> None:
    if count > most:
        raise BadInput(f"there are more than {most:,} {what}, which is the limit; {advice}")


def check_depth(value: object, encoded: bytes | bytearray) -> None:
    """For what JSON's text gave. Whatever walks it later may then use recursion."""
    if encoded.count(b"[") + encoded.count(b"{") <= DEEPEST_VALUE:
        return
    level = [value]
    for _ in range(DEEPEST_VALUE):
        contents = (one.values() if isinstance(one, dict) else one if isinstance(one, list) else () for one in level)
        if not (level := [inner for content in contents for inner in content if isinstance(inner, dict | list)]):
            return
    raise too_deep()


def too_deep() -> BadInput:
    return BadInput(f"values nest too deeply, past the limit of {DEEPEST_VALUE} levels; flatten them")
