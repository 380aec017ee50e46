import json
import subprocess
import sys

import pytest

from support.hardware import cards
from support.hardware.xclbin import IMAGE_UUID, build_xclbin

host = cards.host
pytestmark = pytest.mark.usefixtures("host")


@pytest.fixture
def image(tmp_path):
    (tmp_path / "vadd.xclbin").write_bytes(build_xclbin(["vadd:vadd_1"]))
    return tmp_path / "vadd.xclbin"


def check(*words):
    command = [sys.executable, "-m", "refab_cli", "devices", "check", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True)


def steps(done):
    return {
        (step["subject"], step["step"]): (step["result"], step["detail"]) for step in json.loads(done.stdout)["steps"]
    }


def test_a_plain_check_tries_what_is_installed_and_changes_nothing(host):
    host.add_xrt()
    done = check("--json")
    assert done.returncode == 0
    assert steps(done)["xrt", "tools"] == ("ok", "xrt-smi 2.19.0")
    assert steps(done)["xrt-17-00.1/0", "health"] == ("ok", "no problem")
    assert [steps(done)[driver, "tools"][0] for driver in ("aws", "nvidia")] == ["skipped", "skipped"]
    assert {call[1] for call in host.calls} == {"--version", "examine"}


def test_an_image_goes_to_one_device_only(host, image):
    host.add_xrt("0000:17:00.1")
    host.add_xrt("0000:b3:00.1")
    refused = check("--image", image)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "give --device one of: xrt-17-00.1, xrt-b3-00.1" in refused.stderr
    done = check("--image", image, "--device", "xrt-b3-00.1", "--json")
    assert (done.returncode, steps(done)["xrt-b3-00.1/0", "read back"]) == (0, ("ok", IMAGE_UUID))
    assert [call[3] for call in host.calls if call[1] == "program"] == ["0000:b3:00.1"]


def test_a_failure_shows_what_the_tool_said(host, image):
    host.add_xrt()
    host.fail("busy")
    done = check("--driver", "xrt", "--image", image)
    assert done.returncode == 1
    assert "$ xrt-smi program -d 0000:17:00.1 -u " in done.stdout
    said = " ".join(done.stdout.split())
    assert "load failed xrt-smi did not load vadd (exit status 1): [XRT] ERROR: Xclbin on card is in use" in said


def test_a_driver_that_was_asked_for_must_work():
    done = check("--driver", "nvidia", "--json")
    assert (done.returncode, steps(done)["nvidia", "tools"][0]) == (1, "failed")


def test_the_devices_of_a_cluster_file(tmp_path, image):
    (tmp_path / "cluster.yaml").write_text("nodes: [{name: n, devices: [{name: a, driver: emulated, type: emu}]}]")
    done = check("--cluster", tmp_path / "cluster.yaml", "--image", image, "--json")
    assert (done.returncode, steps(done)["a/0", "load"]) == (0, ("ok", "vadd"))
