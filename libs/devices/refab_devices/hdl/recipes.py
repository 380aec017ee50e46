"""Defines the built-in recipes, which turn Verilog sources into an image for the `simulated` driver."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from refab_common.errors import BadInput
from refab_common.units import MIB

SUPPORT_FOLDER = Path(__file__).with_name("support")

_HDL_SUFFIXES = (".v", ".sv")
_HEADER_SUFFIXES = (".vh", ".svh")
_MAX_BYTES_OF_NAMES = 48_000
# The tools expand variables and wildcards in file names, and do not escape quotes in the files that they write.
_UNUSABLE_IN_A_NAME = re.compile(r'[\x00-\x1f"$*?\[\\`]')


@dataclass(frozen=True)
class Recipe:
    """A command that builds an image in a folder that holds its sources, and what the command needs."""

    command: tuple[str, ...]
    output: str
    """The file that the command leaves in that folder."""
    tools: dict[str, str]
    """For each label that the node must have, the Debian packages that provide it, separated by blanks."""
    memory_bytes: int
    cpus: int = 1


_ICE40_TOOLS = {"yosys": "yosys", "nextpnr-ice40": "nextpnr-ice40", "icepack": "fpga-icestorm"}
# The commands depend on the sources, so `built_in_recipe` fills them in.
_RECIPES = {
    "icarus": Recipe((), "refab-image.tar", {"iverilog": "iverilog"}, 512 * MIB),
    "verilator": Recipe((), "refab-image.tar", {"verilator": "verilator g++ make"}, 1024 * MIB),
    "ice40": Recipe((), "refab-image.bin", _ICE40_TOOLS, 1024 * MIB),
}
_SUPPORT_FILES = {
    "icarus": ("harness.v", "clock.v"),
    "verilator": ("harness.v", "main.cpp"),
    "ice40": ("1k.pcf", "8k.pcf"),
}
RECIPE_NAMES = tuple(_RECIPES)


def built_in_recipe(name: str, sources: Sequence[str], top: str) -> Recipe:
    """Returns the recipe `name` for the module `top`.

    `sources` are the relative paths of all files in the build's folder.

    The command runs as a job that cannot reach Refab's own files, so it carries the script and its support files as
    arguments. support/build.sh describes them.
    """
    if name not in _RECIPES:
        raise BadInput(f"there is no recipe {name!r}; use one of: {', '.join(RECIPE_NAMES)}")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,99}", top):
        raise BadInput(f"top must be the name of a Verilog module, such as crc32, and {top!r} is not")
    if top.startswith("refab_"):
        raise BadInput(f"module names that start with refab_ are reserved for the test harness; rename {top}")
    paths = sorted({posixpath.normpath(source) for source in sources})
    _check_paths(paths)
    hdl_files = sorted((path for path in paths if path.endswith(_HDL_SUFFIXES)), key=_compilation_order)
    if not hdl_files:
        raise BadInput(f"the {name} recipe needs at least one Verilog source, whose name ends in .v or .sv")
    include_folders = sorted({posixpath.dirname(path) or "." for path in paths if path.endswith(_HEADER_SUFFIXES)})
    data_files = [path for path in paths if not path.endswith(_HDL_SUFFIXES + _HEADER_SUFFIXES)]
    language = "systemverilog" if any(path.endswith((".sv", ".svh")) for path in paths) else "verilog"

    command = ["sh", "-c", _support_text("build.sh"), "refab-image-build", name, top, language, _RECIPES[name].output]
    command += [_one_per_line(hdl_files), _one_per_line(include_folders), _one_per_line(data_files)]
    for file_name in ("wrapper.awk", *_SUPPORT_FILES[name]):
        command += [file_name, _support_text(file_name)]
    return replace(_RECIPES[name], command=tuple(command))


def _check_paths(paths: Sequence[str]) -> None:
    for path in paths:
        if path.split("/")[0] in ("", ".."):
            raise BadInput(f"the source {path!r} lies outside the build's folder")
        if found := _UNUSABLE_IN_A_NAME.search(path):
            raise BadInput(f"HDL tools cannot read a file with {found[0]!r} in its name; rename {path!r}")
    if sum(len(path.encode(errors="replace")) + 3 for path in paths) > _MAX_BYTES_OF_NAMES:
        raise BadInput(f"{len(paths)} sources are too many for a built-in recipe; list only those the design needs")


def _compilation_order(path: str) -> tuple[bool, str]:
    """A SystemVerilog package must be compiled before its users, and by convention has `pkg` in its file's name."""
    return "pkg" not in posixpath.basename(path), path


def _one_per_line(paths: Sequence[str]) -> str:
    """A name that a tool could take for an option, such as `-x.v`, is given as `./-x.v`."""
    return "\n".join(path if re.match(r"[\w.]", path) else f"./{path}" for path in paths)


def _support_text(name: str) -> str:
    return (SUPPORT_FOLDER / name).read_text()
