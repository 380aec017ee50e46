"""Limits the work that reading one job file can cause, together with everything that it includes.

A few lines of macros or includes can expand to more than any machine can hold.
"""

from dataclasses import dataclass

from refab_common.limits import MOST_EDGES, MOST_NODES, check_count, check_size
from refab_common.units import GIB, MIB

LARGEST_EXPANSION = GIB
LONGEST_VALUE = MIB
DEEPEST_FILES = 30
"""How many levels deep files may include each other."""
INNER_INCLUSIONS = 5000
"""How many files may be included by files that are themselves included."""
INNER_INCLUSIONS_EACH = 100
"""That limit grows by this much for each file that the top-level file includes directly."""

STEP_BYTES = 32
"""Each variable or substitution is charged this much on top of its text, so that empty ones are not free."""

_SPLIT_ADVICE = "split it into several workflows"


@dataclass(slots=True)
class Budget:
    """A running count of what a file has expanded to.

    Readers add to it before they do the work, and it raises BadInput at a limit.
    """

    nodes: int = 0
    edges: int = 0
    text: int = 0
    outer_inclusions: int = 0
    inner_inclusions: int = 0

    def add_nodes(self, count: int) -> None:
        self.nodes += count
        check_count("nodes or unlike jobs", self.nodes, MOST_NODES, _SPLIT_ADVICE)

    def add_edges(self, count: int) -> None:
        self.edges += count
        check_count("edges", self.edges, MOST_EDGES, "put an empty node between many parents and many children")

    def add_text(self, size: int) -> None:
        self.text += size
        check_size("the text that its macros, variables and includes make", self.text, LARGEST_EXPANSION, _SPLIT_ADVICE)

    def add_inclusion(self, is_inner: bool) -> None:
        """Counts one included file. It is *inner* if the file that includes it is itself included, and else *outer*."""
        if is_inner:
            self.inner_inclusions += 1
        else:
            self.outer_inclusions += 1
        most = INNER_INCLUSIONS + INNER_INCLUSIONS_EACH * self.outer_inclusions
        check_count("files included by included files", self.inner_inclusions, most, "nest fewer of them")


def check_value(length: int) -> None:
    check_size("a value, with its macros and variables filled in,", length, LONGEST_VALUE, "put the text in a file")
