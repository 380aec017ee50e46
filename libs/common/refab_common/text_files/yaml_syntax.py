"""Parses YAML into nodes, which know their lines and keep every value as the text that was written."""

import re
from pathlib import Path
from typing import Any

import yaml

from refab_common.errors import BadInput
from refab_common.limits import DEEPEST_VALUE, too_deep
from refab_common.text_files.source import error_at, line_of, read_source
from refab_common.units import MIB, format_size

_PLAIN_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "bool", "null", "seq", "map")}
_NODE_WEIGHT = 20
"""What one node counts for, in characters, when the size of a file with its aliases expanded is estimated."""
ALIAS_ALLOWANCE = 10 * MIB
"""How much aliases may add to a file's weight: its characters, plus a fixed amount for each node."""


def parse_yaml(path: Path, largest: int) -> yaml.Node:
    text = read_source(path, largest)
    if not (documents := _compose(path, text)):
        raise error_at(path, 1, "the file is empty; write its keys and values")
    if len(documents) > 1:
        raise error_at(path, line_of_node(documents[1]), "a second YAML document starts here; give it its own file")
    _ExpandedSize(path, ALIAS_ALLOWANCE + _NODE_WEIGHT * len(text)).weigh(documents[0])
    return documents[0]


def line_of_node(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


class _Loader(yaml.BaseLoader):
    """A loader with a limit on nesting. PyYAML's C loader would overflow the stack instead."""

    depth = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        if self.depth > DEEPEST_VALUE:
            raise RecursionError
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


def _compose(path: Path, text: str) -> list[yaml.Node]:
    try:
        loader = _Loader(text)
    except yaml.reader.ReaderError as error:
        cause = f"the control character U+{error.character:04X} is not allowed in YAML; remove it"
        raise error_at(path, line_of(text, error.position), cause) from None
    try:
        return [node for node in iter(loader.get_node, None) if node.value != ""] if loader.check_node() else []
    except yaml.MarkedYAMLError as error:
        raise error_at(path, *_explain(error, text)) from None
    except RecursionError:
        raise error_at(path, loader.line + 1, str(too_deep())) from None
    except (ValueError, OverflowError):  # PyYAML lets these through for an escape beyond Unicode.
        cause = "this escape is not a character; put the value in single quotes"
        raise error_at(path, loader.line + 1, cause) from None


class _ExpandedSize:
    """Finds the size and the depth of a node with its aliases expanded, without expanding them."""

    def __init__(self, path: Path, limit: int) -> None:
        self._path = path
        self._limit = limit
        self._known: dict[yaml.Node, tuple[int, int] | None] = {}

    def weigh(self, node: yaml.Node) -> tuple[int, int]:
        if node not in self._known:
            self._known[node] = None
            self._known[node] = self._measure(node)
        if (known := self._known[node]) is None:
            raise self._error(node, "an alias is inside its own anchor; remove it")
        return known

    def _measure(self, node: yaml.Node) -> tuple[int, int]:
        if node.tag not in _PLAIN_TAGS:
            raise self._error(node, f"the tag {node.tag} means nothing here; put the value in quotes")
        if isinstance(node, yaml.ScalarNode):
            return len(node.value) + _NODE_WEIGHT, 0
        children = [part for pair in node.value for part in pair] if isinstance(node, yaml.MappingNode) else node.value
        weights, depths = zip((_NODE_WEIGHT, 0), *map(self.weigh, children), strict=True)
        if sum(weights) > self._limit:
            limit = f"past the limit of {format_size(self._limit)} for this file"
            raise self._error(node, f"aliases expand this to a huge size, {limit}; use fewer of them")
        if max(depths) >= DEEPEST_VALUE:
            raise self._error(node, str(too_deep()))
        return sum(weights), max(depths) + 1

    def _error(self, node: yaml.Node, message: str) -> BadInput:
        return error_at(self._path, line_of_node(node), message)


def _explain(error: yaml.MarkedYAMLError, text: str) -> tuple[int, str]:
    """Returns the line to blame for a syntax error, and a message that says how to mend it."""
    at = error.problem_mark.index if error.problem_mark else 0
    began = error.context_mark.index if error.context_mark else at
    if text[at : at + 1] == "\t":
        return line_of(text, at), "YAML does not allow a tab here; use spaces"
    # Text pasted from a web page looks right, so only naming the character helps.
    if pasted := re.search(r"(^ *-?|:)\xa0", text[: at + 1], re.MULTILINE):
        return line_of(text, pasted.start()), "this line has a non-breaking space (U+00A0); type a plain space instead"
    cause = ", ".join(filter(None, (error.context, error.problem)))
    if line_of(text, began) != line_of(text, at):
        if at >= len(text.rstrip()) or "simple key" in cause:  # Noticed late: the mistake is where it began.
            at = began
        else:
            cause = f"{error.context} from line {line_of(text, began)}, {error.problem}"
    advice = "check the indentation, brackets and quotes, and quote any value that holds ': ' or starts with a symbol"
    return line_of(text, min(at, len(text.rstrip()))), f"broken YAML ({cause}); {advice}"
