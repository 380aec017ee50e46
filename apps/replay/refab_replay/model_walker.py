"""Walks through the JSON of a message or a record together with its model, to find the fields that are sensitive.

A field's *mark* is the member of `Sensitive` in its annotation, which says how the field is to be hidden.
"""

from dataclasses import is_dataclass
from functools import cache
from types import UnionType
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from refab_common.contracts.sensitive import Sensitive

JsonObject = dict[str, Any]


class UnknownModel(BaseModel):
    """Stands for a message or record that this release does not know. It has no fields, so all texts are scrambled."""


class ModelField(NamedTuple):
    """A field's type, and its mark if it is sensitive."""

    annotation: Any
    mark: Sensitive | None


class ModelWalker:
    """Makes a copy of a JSON value, in which a subclass has replaced the marked fields and the remaining texts.

    It works on JSON and not on validated models, so that everything else stays exactly as it was recorded.
    """

    def marked(self, mark: Sensitive, value: Any, model: Any, parent: JsonObject) -> Any:
        """Returns the replacement for a marked field that is not empty. `parent` is the object that has the field."""
        return value

    def unmarked(self, text: str) -> str:
        """Returns the replacement for a text, or for a dict's key, in a field that has no mark."""
        return text

    def walk(self, annotation: Any, value: Any) -> Any:
        if annotation is UnknownModel and not isinstance(value, dict):
            return self.marked(Sensitive.WORDS, value, annotation, {})
        if isinstance(value, str):
            return self.unmarked(value)
        if not isinstance(value, dict | list):
            return value
        model, item_type = _structure_of(annotation)
        if model and isinstance(value, dict):
            return self.walk_object(model, value)
        if model:  # A NamedTuple is stored as a list.
            return list(self.walk_object(model, dict(zip(fields_of(model), value, strict=False))).values())
        if isinstance(value, dict):
            return {self.unmarked(key): self.walk(item_type, item) for key, item in value.items()}
        return [self.walk(item_type, item) for item in value]

    def walk_object(self, model: Any, parent: JsonObject) -> JsonObject:
        copy = {}
        for name, value in parent.items():
            # Another release may have written a field that this one does not know, and it could hold anything.
            annotation, mark = fields_of(model).get(name, (Any, Sensitive.WORDS))
            copy[name] = self.marked(mark, value, model, parent) if mark and value else self.walk(annotation, value)
        return copy


def is_model(annotation: Any) -> bool:
    """Says whether this is a pydantic model, a dataclass or a NamedTuple."""
    if not isinstance(annotation, type):
        return False
    return issubclass(annotation, BaseModel) or is_dataclass(annotation) or hasattr(annotation, "_fields")


@cache
def fields_of(model: Any) -> dict[str, ModelField]:
    """Returns a model's fields by the names under which they are stored."""
    if issubclass(model, BaseModel):
        model.model_rebuild()
        declared = model.model_fields
    else:
        hints = get_type_hints(model, include_extras=True)
        declared = {name: FieldInfo.from_annotation(hint) for name, hint in hints.items()}
    fields = {}
    for name, field in declared.items():
        mark = next((item for item in field.metadata if isinstance(item, Sensitive)), None)
        fields[field.serialization_alias or name] = ModelField(field.annotation, mark)
    return fields


def _structure_of(annotation: Any) -> tuple[Any, Any]:
    """Returns the model that a JSON object or list stands for, or else None and the type of its items."""
    if is_model(annotation):
        return annotation, Any
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin in (Annotated, Union, UnionType):
        structures = map(_structure_of, arguments[:1] if origin is Annotated else arguments)
        return next((found for found in structures if found != (None, Any)), (None, Any))
    if not arguments:
        return None, Any
    return None, arguments[-1] if origin is dict else arguments[0]
