"""What is stored and what is sent, described for `snapshots.py` by the names that the JSON has.

No name of a class or a module appears in these descriptions, so code can be renamed and moved without changing them.
A line names a field by the path that leads to it, as in `scheduler tried attempts node`.
"""

import ast
import re
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from pathlib import Path

from compatibility.facts import REQUIRED, Entries, choices, default
from pydantic import BaseModel, TypeAdapter

import refab_common
from refab_common.bus.rpc import reply_type
from refab_common.contracts.base import Command, Event, Message, Notice, Query, Request, SideEffectRequest, WorkerEvent
from refab_common.contracts.jobs import Shape
from refab_common.contracts.workflows import Work
from refab_common.core import Core
from refab_common.system.retention import Retention
from refab_ops.node.enrolment import Enrolment
from refab_replay.cores import CORES, make_core
from refab_worker.staging.scratch import StagingState

SOURCE = Path(refab_common.__file__).parents[3]
MESSAGE_ROLES = {
    "worker-event": WorkerEvent,
    "event": Event,
    "notice": Notice,
    "command": Command,
    "query": (Query, SideEffectRequest),
}
"""A request with a side effect is sent and answered exactly as a query is."""


def source_files() -> dict[str, Path]:
    """The product's files, by the name of their module."""
    packages = [path for group in ("apps", "libs", "services") for path in SOURCE.glob(f"{group}/*/refab*")]
    return {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for package in sorted(packages)
        for path in sorted(package.rglob("*.py"))
    }


@cache
def _import_product() -> None:
    for name in source_files():
        if not re.search(r"__main__|\.migrations\b", name):  # These act when they are imported.
            import_module(name)


@cache
def _string_literals() -> set[str]:
    nodes = (node for path in source_files().values() for node in ast.walk(ast.parse(path.read_text())))
    return {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def new_core(name: str) -> Core:
    """With its default settings."""
    return make_core(name, {"settings": {}} | ({"policy": {}} if name == "scheduler" else {}), None)


def message_types() -> dict[str, type[Message]]:
    """By wire type. Classes that exist only to be inherited from are never sent, and are left out."""
    _import_product()
    handled = {kind for name in CORES for kind in new_core(name).handlers}
    ours = {name: kind for name, kind in Message.registry.items() if kind.__module__.startswith("refab")}
    bases = {base for kind in ours.values() for base in kind.__mro__[1:]} - handled
    return {name: kind for name, kind in ours.items() if kind not in bases and "[" not in name}


def _fields(name: str, kind: object) -> Entries:
    """Describes a type, and every field within it at any depth."""
    root = TypeAdapter(kind).json_schema(by_alias=True)

    def alternatives(schema: dict, within: tuple[str, ...]) -> Iterator[tuple[dict, tuple[str, ...]]]:
        if reference := schema.get("$ref"):
            if reference not in within:  # A type may contain itself.
                yield from alternatives(root["$defs"][reference.rpartition("/")[2]], (*within, reference))
        elif options := schema.get("anyOf") or schema.get("oneOf"):
            for option in options:
                yield from alternatives(option, within)
        else:
            yield schema, within

    def walk(path: str, schema: dict, within: tuple[str, ...], facts: list[str]) -> Entries:
        yield path, facts
        for one, inside in alternatives(schema, within):
            values = one.get("enum", [one["const"]] if "const" in one else [])
            yield path, ["time" if one.get("format") == "date-time" else one.get("type", "any"), *choices(values)]
            for field, inner in one.get("properties", {}).items():
                is_required = field in one.get("required", ())
                yield from walk(f"{path} {field}", inner, inside, [REQUIRED] if is_required else default(inner))
            # A named tuple is written as a list, so only its fields' titles show that two have changed places.
            for position, inner in enumerate(one.get("prefixItems", ()), 1):
                title = [f"is={inner['title'].lower().replace(' ', '_')}"] if "title" in inner else []
                is_required = position <= one.get("minItems", 0)
                yield from walk(f"{path} #{position}", inner, inside, title + [REQUIRED] * is_required)
            for mark, inner in (("[]", one.get("items")), ("{}", one.get("additionalProperties"))):
                if inner and isinstance(inner, dict):
                    yield from walk(f"{path}{mark}", inner, inside, [])

    return walk(name, root, (), [])


def messages() -> Entries:
    """Every event, notice, command and query. The exits in `launcher-reported` are lines of a launcher's journal."""
    for name, kind in message_types().items():
        yield name, [role for role, base in MESSAGE_ROLES.items() if issubclass(kind, base)][:1]
        yield from _fields(name, kind)
        if issubclass(kind, Request):
            yield name, [f"to={kind.service}"] if hasattr(kind, "service") else []
            yield from _fields(f"{name} ->", reply_type(kind))


def records() -> Entries:
    """Every kind of record of every core, and the other JSON that a later release has to read."""
    for name in CORES:
        for kind, stored in new_core(name).kinds.items():
            yield from _fields(f"{name} {kind}", stored.record_type)
    for literal in _string_literals():
        if re.fullmatch("runtime-[a-z]+", literal):
            yield f"runtime {literal}", []
    # A shape's id is a hash of its JSON, in which the fields have their order and those at their default are left out.
    # So a new field may stand anywhere, but the old ones must keep their order.
    hashed = list(TypeAdapter(Shape).json_schema(by_alias=True)["properties"])
    for position, field in enumerate(hashed):
        yield f"shape-id {field}", [f"after={earlier}" for earlier in hashed[:position]]
    yield from _fields("sandbox-note", StagingState)
    yield from _fields("enrolment", Enrolment)
    yield from _fields("workflow-node-work", Work)


def _subclasses(kind: type) -> Iterator[type]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)


def settings() -> Entries:
    """The environment variables, and the keys under which an export has each core's settings."""
    _import_product()
    for kind in _subclasses(BaseModel):
        if kind.__module__.startswith("refab") and kind.__name__.endswith("Settings"):
            for field, info in kind.model_fields.items():
                yield f"REFAB_{(info.alias or field).upper()}", ["setting"]
    for field in Retention._fields:
        yield f"REFAB_LOG_{field.upper()}", ["setting"]
    for literal in _string_literals():
        if re.fullmatch("REFAB_[A-Z_]*[A-Z]", literal):
            yield literal, []
    for name in CORES:
        for key in new_core(name).configuration["settings"]:
            yield f"exported {name} {key}", []
