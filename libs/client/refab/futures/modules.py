"""Finds the modules that a call imports, and the source of those that a node cannot be expected to have.

A module is *installed* if it is in the standard library or in a folder of packages, and otherwise it is the user's
*own*. The executor sends the own modules, and the node must have the installed ones.
"""

import dis
import json
import os
import sys
import sysconfig
import tokenize
from collections.abc import Iterable
from functools import lru_cache
from importlib.machinery import PathFinder
from types import CodeType, ModuleType

RUNNER_NAME = "_refab_call_runner"
RUNNER_FILE = os.path.join(os.path.dirname(__file__), "runner.py")

_STANDARD_LIBRARY = os.path.dirname(sysconfig.get_path("stdlib")) + "/python"
_PACKAGE_FOLDERS = frozenset(("site-packages", "dist-packages"))


def is_installed(path: str) -> bool:
    return path.startswith(_STANDARD_LIBRARY) or not _PACKAGE_FOLDERS.isdisjoint(path.split("/"))


@lru_cache(256)
def imports_in(code: CodeType) -> tuple[str, ...]:
    """The modules that a function's own import statements name. For `from a import b`, that is `a` and `a.b`."""
    names: list[str] = []
    instructions = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
    # The level of a relative import and the list after `import` are loaded just before the import itself.
    for level, members, instruction in zip(instructions, instructions[1:], instructions[2:], strict=False):
        if instruction.opname == "IMPORT_NAME" and level.argval == 0:
            names += [instruction.argval, *(f"{instruction.argval}.{member}" for member in members.argval or ())]
    nested = (imports_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return (*names, *(name for found in nested for name in found))


class SetupFile:
    """An executor's file `setup`, which tells an interpreter the Python version and the modules that are sent."""

    def __init__(self) -> None:
        self._examined: set[str] = {RUNNER_NAME}
        self._files = {RUNNER_NAME: RUNNER_FILE}
        """The file of each module that is sent, by the module's name."""
        self._made_from: object = None
        self._content = b""

    def content(self, imported_by_calls: Iterable[str]) -> bytes:
        """It has every own module that this process has imported or that a call imports, as it is on disk now."""
        for name in sys.modules.copy().keys() - self._examined:
            self._examine(name, _loaded_file(name))
        for name in set(imported_by_calls) - self._examined:
            self._find(name)
        path = [os.path.abspath(folder) for folder in sys.path if isinstance(folder, str) and not is_installed(folder)]
        made_from = (path, {name: _modified_at(file) for name, file in self._files.items()})
        if made_from != self._made_from:
            modules = {name: {"file": file, "source": _source(file)} for name, file in sorted(self._files.items())}
            modules |= _modules_sent_to_this_process()
            python = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"
            self._content = json.dumps(
                {"python": python, "path": path, "runner": RUNNER_NAME, "modules": modules}
            ).encode()
            self._made_from = made_from
        return self._content

    def _examine(self, name: str, file: str | None) -> None:
        self._examined.add(name)
        package = name.partition(".")[0]
        if not (file and file.endswith(".py") and os.path.isfile(file)) or package in ("__main__", "__mp_main__"):
            return
        is_refab = package == "refab" or package.startswith("refab_")  # A checkout of Refab is not the user's code.
        if package == "cloudpickle" or not (is_installed(file) or is_refab):
            self._files[name] = os.path.abspath(file)
            self._add_namespace_packages(name, os.path.abspath(file))

    def _add_namespace_packages(self, name: str, file: str) -> None:
        """A folder without `__init__.py` is sent as an empty package, unless a part of that package is installed."""
        folder = os.path.dirname(file.removesuffix("/__init__.py"))
        while name := name.rpartition(".")[0]:
            if not any(map(is_installed, getattr(sys.modules.get(name), "__path__", ()))):
                self._files.setdefault(name, f"{folder}/__init__.py")
            folder = os.path.dirname(folder)

    def _find(self, name: str) -> None:
        """Looks for a module and its packages without importing them."""
        folders = sys.path
        parts = name.split(".")
        for count in range(1, len(parts) + 1):
            # PathFinder would look a namespace package's parent up in `sys.modules`, so it gets only the last part.
            if not (spec := PathFinder.find_spec(parts[count - 1], folders)):
                break
            if (prefix := ".".join(parts[:count])) not in self._examined:
                self._examine(prefix, spec.origin)
            folders = list(spec.submodule_search_locations or ())
        self._examined.add(name)


def _modules_sent_to_this_process() -> dict[str, dict[str, str]]:
    """A call that has an executor of its own passes these on, because its node may not have their files."""
    runner = sys.modules.get(RUNNER_NAME)
    sent = getattr(runner.__loader__, "modules", {}) if runner else {}
    return {name: module for name, module in sent.items() if name != RUNNER_NAME}


def _loaded_file(name: str) -> str | None:
    module = sys.modules.get(name)
    # Asking a lazy module for an attribute would load it.
    attributes = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
    file = attributes.get("__file__")
    return file if isinstance(file, str) and attributes.get("__name__") == name else None


def _modified_at(file: str) -> int | None:
    try:
        return os.stat(file).st_mtime_ns
    except OSError:
        return None


def _source(file: str) -> str:
    if not os.path.exists(file):
        return ""
    with tokenize.open(file) as text:
        return text.read()
