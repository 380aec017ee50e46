"""The errors of the helpers that a program uses inside a job."""

import json
import socket
import subprocess
import sys

import pytest

from refab import BadInput, DeviceError, call_function, job_devices


@pytest.fixture
def grant(monkeypatch):
    def set_variable(address, function="crc32", **more):
        entry = {"device": "fpga0", "region": 0, "function": function, "instance": 0, "address": str(address)}
        monkeypatch.setenv("REFAB_DEVICES", json.dumps([entry | more]))

    return set_variable


def test_outside_a_job_it_says_how_to_start_one(monkeypatch):
    monkeypatch.delenv("REFAB_DEVICES", raising=False)
    with pytest.raises(BadInput, match=r"not running in a Refab job.*refab run --function"):
        call_function("crc32", b"x")


@pytest.mark.parametrize("value", ["", "7", "[{}]", '["fpga0"]'])
def test_a_damaged_variable_is_named(monkeypatch, value):
    monkeypatch.setenv("REFAB_DEVICES", value)
    with pytest.raises(BadInput, match="REFAB_DEVICES is not a list"):
        job_devices()


def test_a_function_that_the_job_did_not_ask_for(grant, tmp_path):
    grant(tmp_path / "crc32-0")
    with pytest.raises(BadInput, match="did not ask for gzip, and has only crc32; submit it with --function gzip"):
        call_function("gzip", b"x")


def test_a_real_card_is_listed_but_not_called(grant, tmp_path):
    (tmp_path / "card").touch()
    for address in ("0000:3b:00.1", str(tmp_path / "card")):
        grant(address, key_of_a_newer_worker=1)
        assert job_devices()[0].address == address
        with pytest.raises(BadInput, match=f"fpga0 is a real card.*{address}"):
            call_function("crc32", b"x")


def test_data_is_never_sent_to_a_regions_control_socket(grant, tmp_path):
    grant(tmp_path / "0-control", function=None)
    with pytest.raises(BadInput, match="whole region"):
        job_devices()[0].call(b"x")


def test_a_silent_or_vanished_instance_is_a_device_error(grant, tmp_path):
    grant(address := tmp_path / "s")
    with pytest.raises(DeviceError, match=r"crc32 on fpga0: .*reprogrammed"):
        call_function("crc32", b"x")
    with socket.socket(socket.AF_UNIX) as silent:
        silent.bind(str(address))
        silent.listen()
        with pytest.raises(DeviceError, match=r"no result within 0\.01 s"):
            call_function("crc32", b"x", timeout=0.01)


def test_it_imports_nothing_slow():
    program = (
        "import sys, refab_devices.emulated_client; from refab import call_function\n"
        "print({'pydantic', 'asyncio', 'http', 'ssl'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program]) == b"set()\n"
