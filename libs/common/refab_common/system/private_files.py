"""Files that hold secrets."""

import os
from pathlib import Path


def write_private(path: Path, text: str, sync: bool = False) -> None:
    """Only the owner can read the file, and a reader sees the old text or the new, never a part."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w", encoding="utf-8") as file:
        file.write(text)
        if sync:
            file.flush()
            os.fsync(file.fileno())
    draft.replace(path)
