from pathlib import Path

import pytest

from refab_jobfiles.context import ReadContext
from refab_jobfiles.reading import read_with_node_files


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Writes `files`, and reads the text as a file whose name says nothing of its kind."""
    monkeypatch.chdir(tmp_path)

    def read(text, files=None, **context):
        for name, content in {"given": text, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_with_node_files(
            Path("given"), ReadContext(tmp_path, tmp_path, {"HOME": "/h", "USER": "ada"}, **context)
        )

    return read
