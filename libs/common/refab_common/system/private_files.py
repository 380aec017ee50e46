"""Files that hold secrets."""

from pathlib import Path

from refab_common.system.atomic_files import write_atomically


def write_private(path: Path, text: str, sync: bool = False) -> None:
    write_atomically(path, text, sync=sync)
