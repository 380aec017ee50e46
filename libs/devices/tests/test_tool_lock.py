"""The lock that keeps a second tool off a device after its worker has died."""

import subprocess
import sys
import time
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest

from refab_devices import tool_lock
from refab_devices.driver import DeviceError
from support.waiting import wait_until


def crash_during(driver, script, timeout):
    """A worker dies once its tool has printed a pid. Gives that process."""
    told = driver.folder / "pid"
    words, lock = ["/bin/sh", "-c", script, str(told)], driver.folder / "tool.lock"
    call = f"import pathlib, refab_devices.tools as t; t.run_tool({words}, {timeout}, lock=pathlib.Path({str(lock)!r}))"
    with subprocess.Popen([sys.executable, "-c", call]) as worker:
        wait_until(lambda: told.exists() and told.read_text() and lock.read_text(), "the tool to start")
        worker.kill()
    return psutil.Process(int(told.read_text()))


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_a_tool_that_outlived_its_worker_is_killed_at_its_time_limit_and_no_sooner(host, drive, monkeypatch):
    driver = drive(host.add_board(), load_timeout=0.05)
    tool = crash_during(driver, 'echo $$ > "$0"; exec /bin/sleep 60', timeout=600)
    with pytest.raises(DeviceError, match="an earlier tool still runs"):
        driver.identity(0)
    assert (is_alive(tool), host.calls) == (True, [])

    monkeypatch.setattr(tool_lock, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 600))
    assert drive(host.add_board()).identity(0) is None
    wait_until(lambda: not is_alive(tool), "the tool to end")


def test_a_server_that_such_a_tool_left_behind_neither_keeps_the_device_nor_is_killed(host, drive):
    driver = drive(host.add_board())
    server = crash_during(driver, '/bin/sleep 60 & echo $! > "$0"; wait', timeout=600)
    server.parent().kill()
    assert (driver.identity(0), is_alive(server)) == (None, True)
    server.kill()
