"""The main loop on real input: Verilog goes in, and data comes back computed by it."""

import shutil
import subprocess
import sys
from pathlib import Path

from support.cluster import LocalCluster
from support.waiting import wait_until

EXAMPLES = Path(__file__).resolve().parents[2] / "examples" / "hdl"

CLUSTER = "nodes: [{name: n1, cpus: 2, memory: 4G, devices: [{name: sim0, driver: simulated, type: sim}]}]"
IMAGES = (
    "images: [{name: crc, type: sim, functions: {crc32: 2}, build: {recipe: icarus, sources: crc32.v, top: crc32}}]"
)


def test_the_demo_builds_two_designs_and_one_replaces_the_other(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("COLUMNS", "200")
    demo = subprocess.run([sys.executable, "-m", "refab_cli.demo.hdl", EXAMPLES], capture_output=True, text=True)

    assert demo.returncode == 0, demo.stdout + demo.stderr
    assert demo.stdout.startswith("1 simulated region and 2 designs")
    words = iter(demo.stdout.split())
    assert all(
        turn in words for turn in ["allocation-failed", "image-built", "device-reprogrammed", "build-requested"] * 2
    )
    assert demo.stdout.count("the same as Python's result") == 2
    stored = tmp_path.glob("refab-demo-*/home/data/gateway/files/uploads/*")
    assert sum(b"\x7e\xaa\x99\x7e" in file.read_bytes()[:256] for file in stored) == 1  # The iCE40 sync word.


def test_a_syntax_error_is_shown_with_its_line_and_the_whole_run_replays(tmp_path):
    design = shutil.copytree(EXAMPLES, tmp_path / "design")
    (design / "images.yaml").write_text(IMAGES)
    correct = (design / "crc32.v").read_text()
    (design / "crc32.v").write_text(correct.replace("endmodule", "assign = ;\nendmodule"))
    line = correct[: correct.index("endmodule")].count("\n") + 1

    with LocalCluster(tmp_path / "home", CLUSTER) as lab:
        lab.refab("images", "add", design / "images.yaml")
        job = lab.client.submit([sys.executable, "check.py", "crc32", "check.py"], function="crc32", folder=design).id
        wait_until(lambda: lab.client.why(job).code == "image-build-failed", "the build to fail")
        assert f"crc32.v:{line}: syntax error" in lab.refab("why", job).stdout

        (design / "crc32.v").write_text(correct)
        lab.refab("images", "add", design / "images.yaml")
        lab.kill("accelerator")
        assert lab.client.wait(job, timeout=300).jobs["succeeded"] == 1
        assert b"the same as Python's result" in lab.client.logs(job)
        assert [one.state for one in lab.client.jobs() if one.name == "image-build-crc"] == ["failed", "succeeded"]
        (export := tmp_path / "events.jsonl").write_text(lab.refab("events", "export").stdout)

    lab.refab("events", "replay", "--verify", export)
