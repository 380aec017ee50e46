"""Parse YAML into nodes, which know their lines and keep every value as the text that was written."""

import re
from pathlib import Path

import yaml

from refab_jobfiles.source import error_at, line_of, read_source

_PLAIN_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "bool", "null", "seq", "map")}
_NODE_WEIGHT = 20
_ALIAS_ALLOWANCE = 10_000_000
"""How much aliases may add to a file's weight: its characters, plus a fixed amount for each node."""


def parse_yaml(path: Path, largest: int) -> yaml.Node:
    text = read_source(path, largest)
    try:
        documents = _compose(path, text)
        if not documents:
            raise error_at(path, 1, "the file is empty; write its keys and values")
        if len(documents) > 1:
            raise error_at(path, line_of_node(documents[1]), "a second YAML document starts here; give it its own file")
        _weigh(path, documents[0], _ALIAS_ALLOWANCE + _NODE_WEIGHT * len(text), {})
    except RecursionError:
        raise error_at(path, 1, "values nest too deeply, or an alias is inside its own anchor; flatten them") from None
    return documents[0]


def line_of_node(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


def _compose(path: Path, text: str) -> list[yaml.Node]:
    try:
        loader = yaml.BaseLoader(text)  # Not the C loader, which overflows the stack on deep nesting.
    except yaml.reader.ReaderError as error:
        cause = f"the control character U+{error.character:04X} is not allowed in YAML; remove it"
        raise error_at(path, line_of(text, error.position), cause) from None
    try:
        return [node for node in iter(loader.get_node, None) if node.value != ""] if loader.check_node() else []
    except yaml.MarkedYAMLError as error:
        raise error_at(path, *_explain(error, text)) from None
    except (ValueError, OverflowError):  # PyYAML lets these through for an escape beyond Unicode.
        raise error_at(
            path, loader.line + 1, "this escape is not a character; put the value in single quotes"
        ) from None


def _weigh(path: Path, node: yaml.Node, limit: int, weights: dict[yaml.Node, int]) -> int:
    """The size of a node with its aliases expanded, found without expanding them."""
    if node not in weights:
        if node.tag not in _PLAIN_TAGS:
            raise error_at(path, line_of_node(node), f"the tag {node.tag} means nothing here; put the value in quotes")
        if isinstance(node, yaml.ScalarNode):
            weight = len(node.value)
        else:
            children = (
                [part for pair in node.value for part in pair] if isinstance(node, yaml.MappingNode) else node.value
            )
            weight = sum(_weigh(path, child, limit, weights) for child in children)
        if weight > limit:
            raise error_at(path, line_of_node(node), "aliases expand this to a huge size; use fewer of them")
        weights[node] = weight + _NODE_WEIGHT
    return weights[node]


def _explain(error: yaml.MarkedYAMLError, text: str) -> tuple[int, str]:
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
