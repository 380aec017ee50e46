"""Reads and writes the two kinds of list in Slurm's options and variables: hosts, and a number for each node."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby

from refab_common.errors import BadInput


def expand_hosts(text: str) -> Iterator[str]:
    """Yields each host name in a list such as `rack[1-2]n[01-03,7],m1`."""
    for pattern in re.finditer(r"(?:[^\s,\[]|\[[^\]]*+\]?)++", text):
        yield from _expand_pattern(pattern[0])


def _expand_pattern(pattern: str) -> Iterator[str]:
    before, has_range, rest = pattern.partition("[")
    if not has_range:
        yield pattern
        return
    ranges, is_closed, after = rest.partition("]")
    for part in ranges.split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9})?)?", part)
        if not (match and is_closed) or after.count("[") > 8:
            raise BadInput(f"{pattern[:60]!r} is not a list of hosts; write it like n[01-03,7],m1")
        if not (numbers := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise BadInput(f"the range {part} must count upwards")
        yield from (f"{before}{number:0{len(match[1])}}{end}" for number in numbers for end in _expand_pattern(after))


def format_node_counts(counts: Iterable[int]) -> str:
    """Writes a number for each node as in SLURM_TASKS_PER_NODE. For example, 2, 2, 2 and 1 become `2(x3),1`."""
    runs = ((count, len(list(run))) for count, run in groupby(counts))
    return ",".join(f"{count}(x{length})" if length > 1 else str(count) for count, length in runs)
