"""Reads a YAML file into a pydantic model, with errors that name the line.

The model decides what a value means, and YAML does not. So `no`, `010` and `1:30:00` reach it as they were written.
"""

from collections.abc import Callable, Collection, Iterator
from difflib import get_close_matches
from itertools import pairwise
from pathlib import Path
from typing import TypeVar, get_args

import yaml
from pydantic import BaseModel, ValidationError

from refab_common.errors import BadInput
from refab_common.text_files.source import LARGEST_FILE, error_at
from refab_common.text_files.yaml_syntax import line_of_node, parse_yaml
from refab_common.validation import find_causes, format_location

Location = tuple[int | str, ...]
"""The keys and indexes that lead from the top of a file to a value."""
M = TypeVar("M", bound=BaseModel)

_SPELLINGS_OF_NULL = ("", "~", "null", "Null", "NULL")


class YamlFile:
    """A parsed YAML file, or a part of one. It remembers the line of each value that `read` has converted."""

    def __init__(self, path: Path, largest: int = LARGEST_FILE, root: yaml.Node | None = None) -> None:
        self.path = path
        self._root = root or parse_yaml(path, largest)
        self._fill: Callable[[str], str] = str
        self._shallow: Collection[str] = ()
        self._lines: dict[Location, int] = {(): line_of_node(self._root)}

    def keys(self) -> Collection[str]:
        return self._top_level()

    def _top_level(self) -> dict[str, tuple[int, yaml.Node]]:
        return self._entries(self._root, fold_case=True) if isinstance(self._root, yaml.MappingNode) else {}

    def _section(self, key: str) -> dict[str, tuple[int, yaml.Node]]:
        """Returns the mapping under a top-level key. If that is not a mapping, `read` will say what is wrong."""
        _, node = self._top_level().get(key, (0, None))
        return self._entries(node, fold_case=False) if isinstance(node, yaml.MappingNode) else {}

    def plain(self, key: str) -> dict[str, str]:
        """Returns the scalar values in the mapping under a top-level key."""
        return {name: node.value for name, (_, node) in self._section(key).items() if isinstance(node.value, str)}

    def parts(self, key: str) -> Iterator[tuple[str, "YamlFile"]]:
        """Yields each value in the mapping under a top-level key, as a file that can be read on its own."""
        for name, (line, node) in self._section(key).items():
            part = YamlFile(self.path, root=node)
            part._lines[()] = line
            yield name, part

    def read(self, model: type[M], fill: Callable[[str], str] = str, shallow: Collection[str] = ()) -> M:
        """Validates the file against the model.

        `fill` is applied to every scalar first. The mappings under the `shallow` keys are skipped, and left for
        `parts`.
        """
        self._fill = fill
        self._shallow = shallow
        if not isinstance(self._root, yaml.MappingNode):
            raise self.error((), f"expected `key: value` lines; the keys are {', '.join(model.model_fields)}")
        try:
            return model.model_validate(self._convert(self._root, model, ()))
        except ValidationError as error:
            at, cause = min(find_causes(error).items(), key=lambda item: self.line(item[0]))
            raise self.error(at, cause) from None

    def line(self, at: Location) -> int:
        """Returns the line of the value, or of the nearest enclosing value that the file has."""
        return self._lines.get(at) or self.line(at[:-1])

    def error(self, at: Location, message: str) -> BadInput:
        return error_at(self.path, self.line(at), f"{format_location(at)}: {message}" if at else message)

    def split_at_commas(self, key: str) -> list[tuple[str, str]]:
        """Finds the unquoted pairs such as `[a,b]` in a top-level list, which may be meant as one value `a,b`."""
        _, node = self._top_level().get(key, (0, None))
        return [
            (left.value, right.value)
            for left, right in pairwise(node.value if isinstance(node, yaml.SequenceNode) else ())
            if all(isinstance(item, yaml.ScalarNode) and not item.style for item in (left, right))
            and left.end_mark.index + 1 == right.start_mark.index
        ]

    def _convert(self, node: yaml.Node, model: type[BaseModel] | None, at: Location) -> object:
        """Returns plain data. `model` describes this mapping or this list's items. Without one, any key is allowed."""
        if isinstance(node, yaml.SequenceNode):
            self._lines |= {(*at, index): line_of_node(item) for index, item in enumerate(node.value)}
            return [self._convert(item, model, (*at, index)) for index, item in enumerate(node.value)]
        if not isinstance(node, yaml.MappingNode):
            try:
                return self._fill(node.value)
            except BadInput as error:
                raise self.error(at, str(error)) from None
        data: dict[str, object] = {}
        if len(at) == 1 and at[0] in self._shallow:
            return data
        for key, (line, value) in self._entries(node, fold_case=model is not None).items():
            self._lines[(*at, key)] = line
            if model is None:
                data[key] = self._convert(value, None, (*at, key))
            elif key not in model.model_fields:
                raise error_at(self.path, line, f"unknown key {key!r}; {suggest(key, model.model_fields)}")
            elif not (isinstance(value, yaml.ScalarNode) and not value.style and value.value in _SPELLINGS_OF_NULL):
                data[key] = self._convert(value, _model_in(model.model_fields[key].annotation), (*at, key))
        return data

    def _entries(self, node: yaml.MappingNode, fold_case: bool) -> dict[str, tuple[int, yaml.Node]]:
        """Returns the line and the value of each key, including the keys that `<<` merges in."""
        own: dict[str, tuple[int, yaml.Node]] = {}
        for key_node, value in node.value:
            line = line_of_node(key_node)
            if not isinstance(key_node, yaml.ScalarNode):
                raise error_at(self.path, line, "a key must be text; put it, or the value it is part of, in quotes")
            key = key_node.value.lower() if fold_case else key_node.value
            if key in own:
                raise error_at(self.path, line, f"the key {key!r} is already on line {own[key][0]}; keep only one")
            own[key] = (line, value)
        if "<<" not in own:
            return own
        line, merged = own.pop("<<")
        inherited: dict[str, tuple[int, yaml.Node]] = {}
        for source in reversed(merged.value) if isinstance(merged, yaml.SequenceNode) else [merged]:
            if not isinstance(source, yaml.MappingNode):
                raise error_at(self.path, line, "only mappings can be merged; write it like <<: *anchor")
            inherited |= self._entries(source, fold_case)
        return inherited | own


def suggest(word: str, known: Collection[str]) -> str:
    close = get_close_matches(word, known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"use one of: {', '.join(known)}"


def _model_in(annotation: object) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)
