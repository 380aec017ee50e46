"""Turns the options of a batch script that choose among nodes into selectors."""

import os
import re
import textwrap
from functools import partial
from pathlib import Path

from refab_common.errors import BadInput
from refab_common.slurm.lists import expand_hosts
from refab_common.text_files.source import read_source
from refab_jobfiles.context import Problems
from refab_jobfiles.sbatch.options import SbatchOptions

LONGEST_HOST_LIST = 1024
"""The characters of one selector. Excluded hosts can be spread over several selectors."""
LONGEST_EXCLUSION = 16 * LONGEST_HOST_LIST

_TRAIT = r"[\w.+-]+"
_ALTERNATIVES = rf"{_TRAIT}(?:\|{_TRAIT})*"
_PART = rf"(?:{_TRAIT}|\({_ALTERNATIVES}\))"


def parse_constraint(text: str) -> list[str]:
    """Returns `a` and `b|c` for `a&(b|c)`. Slurm reads a mixture without parentheses in an order that few expect."""
    if not re.fullmatch(rf"|{_ALTERNATIVES}|\[{_ALTERNATIVES}\]|{_PART}(?:[&,]{_PART})*", text):
        raise BadInput(f"{text!r} is not supported; write traits like a&b, a|b or a&(b|c), with no counts of nodes")
    return [part.strip("()[]") for part in re.split("[&,]", text) if part]


def read_selectors(options: SbatchOptions, folder: Path, problems: Problems) -> list[str]:
    """Returns the selectors that the job's nodes must match."""

    def hosts(option: str, limit: int, text: str) -> list[str]:
        """Returns the hosts in lists that each fit one selector. A value with a slash names a file of hosts."""
        if "/" in text or option == "nodefile":
            problems.expect(options.place(option), "list of hosts", path := folder / text)
            text = re.sub("#.*", "", read_source(path)) if os.path.exists(path) else ""
        names = []
        length = -1
        for name in expand_hosts(text):
            length += len(name) + 1
            if length > limit:
                raise BadInput(f"written out, it is over the limit of {limit} characters; use a trait")
            names.append(name)
        lines = textwrap.wrap(" ".join(names), LONGEST_HOST_LIST, break_long_words=False, break_on_hyphens=False)
        return [line.replace(" ", ",") for line in lines]

    if selectors := options.get("constraint", parse_constraint) or []:
        options.warn("constraint", f"it runs only on nodes that have the traits {options.given['constraint'][0]}")
    for option, sign, limit in (
        ("nodefile" if "nodefile" in options.given else "nodelist", "node=", LONGEST_HOST_LIST),
        ("exclude", "node!=", LONGEST_EXCLUSION),
    ):
        selectors += [sign + line for line in options.get(option, partial(hosts, option, limit)) or ()]
    return selectors
