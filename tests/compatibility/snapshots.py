"""The public interfaces, as lines of `NAME: FACT FACT ...`, and what a change to them means. Run it to refresh them.

Losing a line or a fact breaks someone. The one exception is `required`, which breaks someone by appearing.
"""

import argparse
import ast
import dataclasses
import inspect
import json
import re
import sys
from contextlib import suppress
from importlib import import_module
from importlib.metadata import distribution
from pathlib import Path
from typing import get_type_hints

sys.path.append(str(Path(__file__).parents[1]))

import typer
from compatibility import schemas
from compatibility.facts import REQUIRED, Entries, choices
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

FOLDER = Path(__file__).parent / "interfaces"
REFRESH = "make interfaces"

Snapshot = dict[str, list[str]]


def _default(value) -> list[str]:
    is_plain = isinstance(value, str | int | float) and value not in ("", False)
    return ["=" + json.dumps(value).replace(" ", "\\u0020")] if is_plain else []


def cli() -> Entries:
    from refab_cli.main import app

    def walk(name, command) -> Entries:
        yield name, []
        positions = [one for one in command.params if one.param_type_name == "argument"]
        for one in command.params:
            facts = ["flag" if getattr(one, "is_flag", False) else "value", *_default(one.default)]
            facts += ["many"] * (one.multiple or one.nargs == -1) + [REQUIRED] * one.required
            facts += choices(one.type_descriptor.choices or ())
            for word in [f"<{positions.index(one) + 1}>"] if one in positions else (*one.opts, *one.secondary_opts):
                yield f"{name} {word}", facts
        for word, inner in getattr(command, "commands", {}).items():
            if not inner.hidden:
                yield from walk(f"{name} {word}", inner)

    return walk("refab", typer.main.get_command(app))


def _type(schema: dict, values: list[str]) -> str:
    """An enumeration's values go in `values`, since more may be added."""
    if "$ref" in schema:
        return schema["$ref"].rpartition("/")[2]
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return "|".join(sorted({_type(option, values) for option in options}))
    values += choices(schema.get("enum", [schema["const"]] if "const" in schema else []))
    if parts := schema.get("prefixItems") or ([schema["items"]] if "items" in schema else []):
        return f"[{','.join(_type(part, values) for part in parts)}]"
    if isinstance(inner := schema.get("additionalProperties"), dict):
        return f"{{{_type(inner, values)}}}"
    return "time" if schema.get("format") == "date-time" else schema.get("type", "any")


def _models(kinds, mode: str, prefix: str, is_read: bool) -> Entries:
    """`is_read` if Refab reads what others, or its earlier releases, wrote."""
    for name, schema in models_json_schema([(kind, mode) for kind in kinds])[1]["$defs"].items():
        yield f"{prefix}{name}", []
        for field, described in schema.get("properties", {}).items():
            facts = [_type(described, values := []), *values]
            if is_read:
                facts += [REQUIRED] if field in schema.get("required", ()) else _default(described.get("default"))
            yield f"{prefix}{name} {field}", facts


def http() -> Entries:
    from refab_gateway.application import ROUTES
    from refab_gateway.http.io import BYTES, Failure
    from refab_gateway.http.routing import PREFIX

    yield "prefix", [PREFIX]
    ranks = ["anyone", "viewer", "user", "operator"]
    for route in ROUTES:
        takes = [route.input_model.__name__] if route.input_model else [BYTES] if route.takes_bytes else []
        gives = [route.response_model.__name__] if route.response_model else route.media_types
        facts = [*(f"takes={name}" for name in takes), *(f"gives={name}" for name in gives)]
        yield route.label, [f"operationId={route.unique_id}", *facts, *ranks[ranks.index(route.role) :]]
    taken = [route.input_model for route in ROUTES if route.input_model]
    given = [route.response_model for route in ROUTES if route.response_model]
    yield from _models(taken, "validation", "in ", is_read=True)
    yield from _models([Failure, *given], "serialization", "out ", is_read=False)


def events() -> Entries:
    from refab_common.contracts.catalogue import asyncapi, event_types

    document = asyncapi()
    for name, kind in event_types().items():
        yield f"event {name}", [document["channels"][name]["address"], kind.__name__]
    for field, described in document["components"]["schemas"]["CloudEvent"]["properties"].items():
        yield f"envelope {field}", [_type(described, values := []), *values]
    yield from _models(event_types().values(), "serialization", "", is_read=True)


def _signature(name: str, function, facts=()) -> Entries:
    signature = inspect.signature(function)
    gives = signature.return_annotation
    text = "" if gives is signature.empty else gives if isinstance(gives, str) else inspect.formatannotation(gives)
    # Arrays are spelt differently by each release of NumPy.
    text = "array" if "numpy" in text else re.sub(r"\w+\.|[ '\"]", "", text)
    yield name, [*facts, *([f"->{text}"] if text else [])]
    parameters = [one for one in signature.parameters.values() if one.name != "self"]
    for position, one in enumerate(parameters, 1):
        if stars := {one.VAR_POSITIONAL: "*", one.VAR_KEYWORD: "**"}.get(one.kind):
            yield f"{name} {stars}", []
        else:
            place = [] if one.kind == one.KEYWORD_ONLY else [f"#{position}"]
            yield f"{name} {one.name}", place + ([REQUIRED] if one.default is one.empty else _default(one.default))


def _class(name: str, kind: type) -> Entries:
    ours = [base for base in kind.__mro__ if base.__module__.startswith("refab")]
    # Only an exception's bases are a promise: people catch them.
    yield name, [f"is={base.__name__}" for base in kind.__mro__[1:] if issubclass(base, Exception)]
    if issubclass(kind, BaseModel):
        for field, info in kind.model_fields.items():
            yield f"{name} {field}", [REQUIRED] * info.is_required()
    elif dataclasses.is_dataclass(kind) or issubclass(kind, tuple):
        yield from ((key, facts) for key, facts in _signature(name, kind) if key != name and " _" not in key)
    elif any("__init__" in vars(base) for base in ours) and not getattr(kind, "_is_protocol", False):
        yield from _signature(f"{name} ()", kind.__init__)
    members = {member for base in ours for member in (*vars(base), *inspect.get_annotations(base))}
    for member in sorted(member for member in members if not member.startswith(("_", "model_"))):
        if inspect.isfunction(found := getattr(kind, member, None)) or inspect.ismethod(found):
            abstract = [REQUIRED] * getattr(found, "__isabstractmethod__", False)
            yield from _signature(f"{name} {member}()", found, abstract)
        else:
            yield f"{name} {member}", []


def _module(name: str) -> Entries:
    module = import_module(name)
    own = (key for key, value in vars(module).items() if getattr(value, "__module__", None) == name)
    for key in getattr(module, "__all__", None) or [key for key in own if not key.startswith("_")]:
        yield from _member(f"{name}.{key}", getattr(module, key))


def _member(path: str, value) -> Entries:
    if inspect.isclass(value) and value.__module__.startswith("refab"):
        yield from _class(path, value)
    elif inspect.isfunction(value):
        yield from _signature(f"{path}()", value)
    else:
        yield path, []


def client() -> Entries:
    return _module("refab")


def plugins() -> Entries:
    for point in distribution("refab").entry_points:
        yield f"entry-point {point.group} {point.name}", []
    for module in ("refab.plugins", "refab_devices.driver", "refab_provisioner.provider"):
        yield from _module(module)


OFFERED_MODULES = r"refab_common\.contracts\b.*|refab\.replies|refab_devices\.emulated_client"
OFFERED_NAMES = (
    "refab_common.bus.setup.Tls",
    "refab_common.bus.setup.make_secrets",
    "refab_common.tree.Ledger",
    "refab_devices.tool_driver.ToolDriver",
    "refab_simulator.cluster.MemoryCluster",
    "refab_replay.testing.replayed",
    "refab_simulator.replay.testing.replayed",
)
"""What the docs tell users to import, besides what `client` and `plugins` describe."""


def _defined_names(file: Path) -> list[str]:
    names = []
    for statement in ast.parse(file.read_text()).body:
        if isinstance(statement, ast.ClassDef | ast.FunctionDef):
            names.append(statement.name)
        elif isinstance(statement, ast.Assign):
            targets = (node for target in statement.targets for node in ast.walk(target))
            names += [node.id for node in targets if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    return [name for name in names if not name.startswith("_")]


def imports() -> Entries:
    """A name that was recorded stays for as long as it can be imported, even as an alias of one that has moved."""
    paths = {*OFFERED_NAMES, *(key.split()[0].removesuffix("()") for key in recorded(FOLDER / "imports.txt"))}
    for module, file in schemas.source_files().items():
        if re.fullmatch(OFFERED_MODULES, module):
            paths |= {f"{module}.{name}" for name in _defined_names(file)}
    found = {}
    for path in sorted(paths):
        with suppress(ImportError, AttributeError):  # The comparison then reports it as gone.
            module, _, name = path.rpartition(".")
            found[path] = getattr(import_module(module), name)
    # Users never import these two classes, but the docs have them call their methods.
    for function in (
        "refab_common.bus.setup.make_secrets",
        "refab_replay.testing.replayed",
        "refab_simulator.replay.testing.replayed",
    ):
        if function in found:
            found[f"{function}() result"] = get_type_hints(found[function])["return"]
    for path, value in found.items():
        for key, facts in _member(path, value):
            is_constructor_of_result = path.endswith(" result") and " ()" in key
            if not is_constructor_of_result:
                # A return annotation may name a private class, which is free to be renamed.
                yield key, [fact for fact in facts if not fact.startswith("->")]


INTERFACES = {
    describe.__name__: describe
    for describe in (cli, http, client, events, plugins, imports, schemas.messages, schemas.records, schemas.settings)
}


def current(interface: str) -> Snapshot:
    snapshot: Snapshot = {}
    for key, facts in INTERFACES[interface]():
        snapshot[key] = list(dict.fromkeys([*snapshot.get(key, ()), *facts]))
    return snapshot


def recorded(path: Path) -> Snapshot:
    lines = path.read_text().splitlines() if path.exists() else ()
    return {key: facts.split() for key, _, facts in (line.partition(": ") for line in lines)}


def breaks(old: Snapshot, new: Snapshot) -> list[str]:
    found = []
    for key, facts in old.items():
        if key not in new:
            parent = key.rpartition(" ")[0]
            found += [] if parent in old and parent not in new else [f"`{key}` is gone"]
        elif lost := [fact for fact in facts if fact not in (*new[key], REQUIRED)]:
            found.append(
                f"`{key}` was `{' '.join(facts)}`, and has lost `{' '.join(lost)}`: it is `{' '.join(new[key])}`"
            )
    for key, facts in new.items():
        if REQUIRED in facts and REQUIRED not in old.get(key, ()) and key.rpartition(" ")[0] in old:
            found.append(f"`{key}` is now required")
    return found


def changes(old: Snapshot, new: Snapshot) -> list[str]:
    return [key for key, facts in new.items() if key not in old or set(facts) != set(old[key])]


def refresh(folder: Path, snapshots: dict[str, Snapshot], may_break: bool) -> list[str]:
    """Returns what breaks. Unless that is allowed, nothing is then written."""
    broken = [
        f"{name}: {one}" for name, new in snapshots.items() for one in breaks(recorded(folder / f"{name}.txt"), new)
    ]
    for name, new in snapshots.items() if may_break or not broken else ():
        lines = (f"{key}: {' '.join(facts)}" if facts else key for key, facts in sorted(new.items()))
        (folder / f"{name}.txt").write_text("".join(f"{line}\n" for line in lines))
    return broken


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog=REFRESH, description="Record the public interfaces as they are now.")
    parser.add_argument("--allow-breaks", action="store_true", help="also drop or change what is recorded")
    allowed = parser.parse_args().allow_breaks
    if broken := refresh(FOLDER, {name: current(name) for name in INTERFACES}, allowed):
        print("\n".join(broken))
        if not allowed:
            sys.exit(f"Nothing was written. If no release has had these, run `{REFRESH} ARGS=--allow-breaks`.")
