"""The limits that several packages enforce. docs/reference/limits.md lists these and all the others."""

from refab_common.errors import BadInput
from refab_common.units import GIB, KIB, MIB, TIB, format_size

LARGEST_HEAD = 64 * KIB
"""The size of an HTTP request's line and headers."""
LARGEST_BODY = 8 * MIB
"""The size of an HTTP request's body."""
LONGEST_WAIT_SECONDS = 50
"""For how long one request may wait for a change. Many proxies cut a request off after a minute of silence."""
DEEPEST_VALUE = 64
"""How deeply lists and mappings may be nested in JSON or YAML."""
MOST_JOBS_IN_A_BATCH = 1000
"""The submissions in one request to `/jobs/batch`."""

LARGEST_IMAGE = 2 * GIB
"""The size of an image's file, both as it is stored and unpacked."""
LARGEST_JOB_FILE = TIB
LONGEST_PATH = 4096
"""The length of a path in a job's spec or in a listing. Linux opens no longer path."""

MOST_NODES = 1_000_000
MOST_EDGES = 5_000_000
"""These two limit the graph of one workflow."""


def check_size(what: object, size: int, largest: int, advice: str = "check that it is the right file") -> None:
    if size > largest:
        raise BadInput(f"{what} is over the limit of {format_size(largest)}; {advice}")


def check_count(what: str, count: int, most: int, advice: str) -> None:
    if count > most:
        raise BadInput(f"there are more than {most:,} {what}, which is the limit; {advice}")


def check_depth(value: object, encoded: bytes | bytearray) -> None:
    """Refuses a value that nests too deeply, so that later code can safely recurse. `encoded` is its JSON text."""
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
