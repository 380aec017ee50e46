"""Unpacks the source of the first release from git's history. Run it with a program to run that program on the release.

The release runs on today's interpreter and libraries.
"""

import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

COMMIT = "d77968f"
REPOSITORY = Path(__file__).parents[2]


def is_in_history() -> bool:
    """False in a shallow clone, in an unpacked archive, and on a machine without git."""
    try:
        command = ["git", "-C", str(REPOSITORY), "cat-file", "-e", f"{COMMIT}^{{commit}}"]
        return subprocess.run(command, capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def unpack(folder: Path) -> dict[str, str]:
    """Returns the environment variables that make Python import the release instead of today's code."""
    archive = subprocess.run(["git", "-C", REPOSITORY, "archive", COMMIT], stdout=subprocess.PIPE, check=True)
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    _write_metadata(folder)
    packages = sorted(path for group in ("apps", "libs", "services") for path in (folder / group).iterdir())
    return {"PYTHONPATH": os.pathsep.join(map(str, [*packages, folder / "tests", folder]))}


def _write_metadata(folder: Path) -> None:
    """Without this, the release would look for its drivers where today's entry points say that they are."""
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    (metadata := folder / f"refab-{project['version']}.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: refab\nVersion: {project['version']}\n")
    lines = []
    for group, points in ({"console_scripts": project["scripts"]} | project["entry-points"]).items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in points.items())]
    (metadata / "entry_points.txt").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(f"Usage: {sys.argv[0]} PROGRAM.py [ARGUMENT...]")
    with tempfile.TemporaryDirectory() as name:
        sys.exit(subprocess.run([sys.executable, *sys.argv[1:]], env=os.environ | unpack(Path(name))).returncode)
