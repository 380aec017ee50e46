import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "tools" / "generate_docs"


@pytest.mark.parametrize("script", sorted(path.name for path in FOLDER.glob("*.py") if path.name != "pages.py"))
def test_a_generated_file_is_current(script):
    done = subprocess.run([sys.executable, FOLDER / script, "--check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
