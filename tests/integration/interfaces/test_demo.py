import gzip
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest


def test_demo_tells_its_story_and_leaves_only_files(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("REFAB_DATABASE_URL", "a setting of the user's own cluster")

    demo = subprocess.run([sys.executable, "-m", "refab_cli", "demo"], capture_output=True, text=True, cwd=tmp_path)

    assert demo.returncode == 0, demo.stdout + demo.stderr
    assert demo.stdout.startswith("10 emulated FPGAs, all blank. One image: 2 x gzip + 4 x sha256.")
    turns = ["job-submitted", "allocation-failed", "device-reprogrammed", "build-requested"]
    assert sorted(turns, key=demo.stdout.index) == turns
    assert len(re.findall(r"succeeded +[0-9.]+ [KM]iB +correct", demo.stdout)) == 16
    places = {name: Path(path) for name, path in re.findall(r"(?m)^  (\w[\w ]*?)  +(/.*)$", demo.stdout)}
    logs = [path.read_bytes() for path in places["Job logs"].rglob("*") if path.is_file()]
    assert sum(b" on emulated fpga" in log for log in logs) == 16
    compressed = min(places["Results"].glob("*.gzip"))
    assert gzip.decompress(compressed.read_bytes()) == Path(sysconfig.get_path("stdlib"), compressed.stem).read_bytes()
    homes = [(process.info["environ"] or {}).get("REFAB_HOME", "") for process in psutil.process_iter(["environ"])]
    assert [home for home in homes if home.startswith(str(tmp_path))] == []
