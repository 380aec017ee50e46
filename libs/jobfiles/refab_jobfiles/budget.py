"""What one job file may cost, with all that it includes. A few lines can ask for more than any machine has."""

from dataclasses import dataclass

from refab_common.limits import MOST_EDGES, MOST_NODES, check_count, check_size
from refab_common.units import GIB, MIB

LARGEST_EXPANSION = GIB
LONGEST_VALUE = MIB
DEEPEST_FILES = 30
INNER_INCLUSIONS, INNER_INCLUSIONS_EACH = 5000, 100
"""How many files the included ones may include in turn: at first, and for each one that the outermost includes."""

STEP_BYTES = 32
"""What a variable or a substitution counts for, besides its text."""

_SPLIT = "split it into several workflows"


@dataclass(slots=True)
class Budget:
    """Charged before the work is done."""

    nodes: int = 0
    edges: int = 0
    text: int = 0
    outer_inclusions: int = 0
    inner_inclusions: int = 0

    def add_nodes(self, count: int) -> None:
        self.nodes += count
        check_count("nodes or unlike jobs", self.nodes, MOST_NODES, _SPLIT)

    def add_edges(self, count: int) -> None:
        self.edges += count
        check_count("edges", self.edges, MOST_EDGES, "put an empty node between many parents and many children")

    def add_text(self, size: int) -> None:
        self.text += size
        check_size("the text that its macros, variables and includes make", self.text, LARGEST_EXPANSION, _SPLIT)

    def add_inclusion(self, is_inner: bool) -> None:
        self.outer_inclusions += not is_inner
        self.inner_inclusions += is_inner
        most = INNER_INCLUSIONS + INNER_INCLUSIONS_EACH * self.outer_inclusions
        check_count("files included by included files", self.inner_inclusions, most, "nest fewer of them")


def check_value(length: int) -> None:
    check_size("a value, with its macros and variables filled in,", length, LONGEST_VALUE, "put the text in a file")
