"""Sample data that lives beside the checkout, because its licences keep it out of the project."""

from pathlib import Path

import pytest


def shared_path(relative: str | Path) -> Path:
    """The path under `../shared`. Skips the calling test if it is absent."""
    path = Path(__file__).resolve().parents[3] / "shared" / relative
    if not path.exists():
        pytest.skip(f"../shared/{relative} is not here", allow_module_level=True)
    return path
