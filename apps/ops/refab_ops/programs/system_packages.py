"""Unpacks a package from the system's own apt sources into a folder, without root."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from refab_common.errors import RefabError
from refab_common.system.file_locks import locked

# This turns off the system's apt hooks, because they refresh shared caches that a private download must leave alone.
_PRIVATE_APT = """
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
Acquire::Languages "none";
Acquire::Retries "2";
Debug::NoLocking "true";
"""


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "refab"


def unpack_package(name: str, cache: Path, release: str | None = None) -> Path:
    """Returns a folder with the package and those of its dependencies that are not installed. apt checks signatures.

    If `release` names another release of the system, the folder has all of the package's dependencies.
    """
    root = cache / name
    if root.exists():
        return root
    if not (shutil.which("apt-get") and shutil.which("dpkg")):
        raise RefabError("this system has no apt")
    cache.mkdir(parents=True, exist_ok=True)
    with locked(cache / f"{name}.lock"), tempfile.TemporaryDirectory(dir=cache) as scratch:
        if not root.exists():
            print(f"Unpacking the system's {name} package into {root}", file=sys.stderr)
            draft = Path(scratch, "root")
            for archive in _download(name, Path(scratch), release):
                _run("dpkg", "--extract", archive, draft)
            draft.rename(root)
    return root


def _download(name: str, scratch: Path, release: str | None) -> list[Path]:
    for folder in ("lists", "archives"):
        (scratch / folder / "partial").mkdir(parents=True)
    config = scratch / "apt.conf"
    config.write_text(_PRIVATE_APT)
    folders = (
        f"Dir::State::Lists={scratch}/lists",
        f"Dir::Cache={scratch}",
        f"Dir::Cache::Archives={scratch}/archives",
        *(_sources_of(release, scratch) if release else ()),
    )
    apt = ["apt-get", "-qq", "-c", str(config), *(word for folder in folders for word in ("-o", folder))]
    # One broken source makes the update fail, but the package may still come from another, so try it anyway.
    update = subprocess.run([*apt, "update"], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    try:
        _run(*apt, "install", "--download-only", "--reinstall", "--no-install-recommends", name)
    except RefabError as error:
        raise RefabError(f"{error}\n{update.stderr}".strip()) from None
    return sorted(scratch.glob("archives/*.deb"))


def _sources_of(release: str, scratch: Path) -> list[str]:
    """Returns the options that make apt use another release's sources, and believe that nothing is installed."""
    own = platform.freedesktop_os_release()["VERSION_CODENAME"]
    sources = scratch / "sources"
    sources.mkdir()
    for file in (*Path("/etc/apt").glob("sources.list"), *Path("/etc/apt").glob("sources.list.d/*")):
        (sources / file.name).write_text(file.read_text().replace(own, release))
    (scratch / "status").touch()
    return [
        "Dir::Etc::SourceList=/dev/null",
        f"Dir::Etc::SourceParts={sources}",
        f"Dir::State::Status={scratch}/status",
    ]


def _run(*command: str | Path) -> None:
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode:
        raise RefabError(f"{command[0]} failed: {result.stderr.strip()}")
