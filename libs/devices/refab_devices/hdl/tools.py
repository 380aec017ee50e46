"""Finds which tools of the built-in recipes this machine has, and reports them as node labels."""

import hashlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from refab_devices.driver import DeviceError
from refab_devices.tools import tool_version

_TIMEOUT_SECONDS = 30
_VERSION_OPTIONS = {"iverilog": "-V", "verilator": "--version", "yosys": "-V", "nextpnr-ice40": "--version"}
_ALSO_NEEDED = {"verilator": ("g++", "make")}


def tool_labels() -> dict[str, str]:
    """Returns the version of each recipe tool on the PATH, such as `{"iverilog": "11.0"}`."""
    tools = [tool for tool in (*_VERSION_OPTIONS, "icepack") if _is_installed(tool)]
    with ThreadPoolExecutor() as pool:
        return {tool: version for tool, version in zip(tools, pool.map(_version, tools), strict=True) if version}


def _is_installed(tool: str) -> bool:
    return all(shutil.which(program) for program in (tool, *_ALSO_NEEDED.get(tool, ())))


def _version(tool: str) -> str | None:
    """Returns None if the tool cannot be run."""
    try:
        if tool in _VERSION_OPTIONS:
            return tool_version([tool, _VERSION_OPTIONS[tool]], _TIMEOUT_SECONDS)[tool]
        # icepack prints no version, so a hash of the program stands for one.
        return hashlib.sha256(Path(shutil.which(tool) or tool).read_bytes()).hexdigest()[:12]
    except (DeviceError, OSError):
        return None
