import gzip
import hashlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from refab_common.contracts.cluster import DeviceConfig
from refab_common.contracts.resources import Image
from refab_common.errors import BadInput
from refab_common.units import MIB
from refab_devices.driver import DeviceError, Driver, driver_names, open_driver
from refab_devices.drivers import emulated
from refab_devices.emulated_client import call, instance_address, load

MIXED = Image(name="mixed", type="emu", functions={"gzip": 2, "sha256": 1, "other": 1})
HASHER = Image(name="hasher", type="emu", functions={"sha256": 1})
CONFIG = DeviceConfig(name="fpga0", driver="emulated", type="emu", regions=4)

Opener = Callable[..., Driver]


@pytest.fixture
def folder(tmp_path: Path) -> Path:
    return tmp_path / ("long" * 40)


@pytest.fixture
def open_device(folder: Path) -> Iterator[Opener]:
    drivers: list[Driver] = []

    def opener(**settings: object) -> Driver:
        drivers.append(open_driver(CONFIG.model_copy(update=settings), folder))
        return drivers[-1]

    yield opener
    for driver in drivers:
        driver.close()
    wait_until(lambda: not processes(folder))


@pytest.fixture
def driver(open_device: Opener) -> Driver:
    driver = open_device()
    driver.load(0, MIXED, None)
    return driver


def processes(folder: Path) -> list[psutil.Process]:
    everyone = psutil.process_iter(["cmdline"])
    return [one for one in everyone if any(word.startswith(f"{folder}/") for word in one.info["cmdline"] or ())]


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def connect(address: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    return connection


def read_all(connection: socket.socket) -> bytes:
    return b"".join(iter(lambda: connection.recv(MIB), b""))


def load_in_a_worker_that_is_killed(folder: Path) -> None:
    script = f"""
import os, pathlib
from refab_common.contracts.cluster import DeviceConfig
from refab_common.contracts.resources import Image
from refab_devices.driver import open_driver
open_driver({CONFIG!r}, pathlib.Path({str(folder)!r})).load(0, {MIXED!r}, None)
os.killpg(0, 9)
"""
    # Capturing also shows that the region's process keeps none of the worker's pipes open.
    worker = subprocess.run([sys.executable, "-c", script], capture_output=True, start_new_session=True)
    assert worker.returncode == -signal.SIGKILL, worker.stderr


def test_an_unknown_driver_is_refused_with_the_known_ones(open_device: Opener) -> None:
    assert "emulated" in driver_names()
    with pytest.raises(BadInput, match=r"unknown driver 'emu'; use one of: .*emulated"):
        open_device(driver="emu")


@pytest.mark.parametrize("size", [0, 1, 2, 1 << 18, 20 * MIB])
def test_functions_really_compute(driver: Driver, size: int) -> None:
    data = os.urandom(size)
    assert gzip.decompress(call(driver.address(0, "gzip", 1), data)) == data
    assert call(driver.address(0, "sha256", 0), data).decode() == hashlib.sha256(data).hexdigest()
    assert call(driver.address(0, "other", 0), data) == data


def test_a_second_caller_fails_and_the_first_is_unharmed(driver: Driver) -> None:
    with connect(driver.address(0, "gzip", 0)) as first:
        first.sendall(b"a")
        with pytest.raises(ConnectionError, match="another caller"):
            call(driver.address(0, "gzip", 0), b"intruder")
        assert gzip.decompress(call(driver.address(0, "gzip", 1), b"neighbour")) == b"neighbour"
        first.sendall(b"b")
        first.shutdown(socket.SHUT_WR)
        assert gzip.decompress(read_all(first)) == b"ab"


def test_callers_in_a_row_are_served_even_after_one_gives_up(driver: Driver) -> None:
    address = driver.address(0, "other", 0)
    for number in range(300):
        assert call(address, b"%d" % number) == b"%d" % number
        with connect(address) as quitter:
            quitter.sendall(b"x" * (number % 3))


def test_reprogramming_closes_sockets_and_fails_calls_under_way(driver: Driver) -> None:
    with connect(driver.address(0, "other", 0)) as reading, connect(driver.address(0, "sha256", 0)) as writing:
        reading.sendall(bytes(4 * MIB))
        reading.shutdown(socket.SHUT_WR)
        assert reading.recv(1) == b"\0"
        driver.load(0, HASHER, None)
        with pytest.raises(ConnectionResetError):
            read_all(reading)
        with pytest.raises(BrokenPipeError):
            writing.sendall(b"late")
    with pytest.raises(ConnectionError):
        call(driver.address(0, "gzip", 0), b"gone")
    assert (driver.holds(0, HASHER), driver.holds(0, MIXED)) == (True, False)


def test_identity_covers_content_and_not_only_the_name(driver: Driver) -> None:
    assert driver.holds(0, MIXED.model_copy(update={"functions": dict(reversed(MIXED.functions.items()))}))
    assert not driver.holds(0, MIXED.model_copy(update={"functions": {"gzip": 3}}))
    assert not driver.holds(0, MIXED.model_copy(update={"file": "0" * 64}))
    assert not driver.holds(1, MIXED)


def test_a_region_outlives_its_worker_and_the_next_one_takes_it_over(folder: Path, open_device: Opener) -> None:
    load_in_a_worker_that_is_killed(folder)
    driver = open_device()
    assert driver.holds(0, MIXED)
    [orphan] = processes(folder)
    driver.preload(0, MIXED, None)
    assert processes(folder) == [orphan]
    assert call(driver.address(0, "other", 0), b"still here") == b"still here"
    driver.load(0, HASHER, None)
    assert driver.holds(0, HASHER)
    assert orphan not in processes(folder)


def test_close_ends_an_adopted_region(folder: Path, open_device: Opener) -> None:
    load_in_a_worker_that_is_killed(folder)
    open_device().close()
    assert processes(folder) == []


def test_close_leaves_no_zombie_and_no_sockets(driver: Driver, folder: Path) -> None:
    [process] = processes(folder)
    driver.close()
    assert not process.is_running()
    assert not Path(driver.address(0, "gzip", 0)).parent.exists()


def test_a_region_ends_when_its_folder_is_deleted(driver: Driver, folder: Path) -> None:
    [process] = processes(folder)
    shutil.rmtree(folder)
    wait_until(lambda: not process.is_running())
    assert not Path(driver.address(0, "gzip", 0)).parent.exists()


def test_a_region_whose_process_died_is_blank_and_can_be_loaded(driver: Driver, folder: Path) -> None:
    [process] = processes(folder)
    process.kill()
    wait_until(lambda: not process.is_running())
    assert not driver.holds(0, MIXED)
    driver.load(0, MIXED, None)
    assert driver.holds(0, MIXED)


def test_an_adopted_region_that_hangs_fails_the_load(
    driver: Driver, folder: Path, open_device: Opener, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(emulated, "REGION_TIMEOUT_SECONDS", 0.05)
    processes(folder)[0].suspend()
    with pytest.raises(DeviceError, match=r"hangs; end the process that holds .*0\.lock"):
        open_device().load(0, HASHER, None)


def test_failed_loads_leave_the_region_blank_and_are_counted_across_restarts(open_device: Opener) -> None:
    open_device(fail_loads=2, load_time=3600).preload(0, MIXED, None)
    for _ in range(2):
        driver = open_device(fail_loads=2)
        with pytest.raises(DeviceError, match="fail_loads"):
            driver.load(0, HASHER, None)
        assert (driver.holds(0, MIXED), driver.holds(0, HASHER)) == (False, False)
    driver.load(0, HASHER, None)
    assert driver.holds(0, HASHER)


def test_regions_load_side_by_side_and_take_their_time(open_device: Opener) -> None:
    driver = open_device(load_time=0.3)
    started = time.monotonic()
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda region: driver.load(region, HASHER, None), range(4)))
    assert time.monotonic() - started >= 0.3
    assert [driver.holds(region, HASHER) for region in range(5)] == [True] * 4 + [False]
    with pytest.raises(DeviceError, match="there is no region 4"):
        driver.load(4, HASHER, None)


def test_close_cuts_a_load_short(open_device: Opener, folder: Path) -> None:
    driver = open_device(load_time=3600, load_timeout=7200)
    with ThreadPoolExecutor() as threads:
        loading = threads.submit(driver.load, 0, MIXED, None)
        wait_until((folder / "0.lock").exists)
        driver.close()
        with pytest.raises(DeviceError, match="worker is stopping"):
            loading.result()


def test_long_names_get_addresses_that_fit_and_differ(driver: Driver) -> None:
    names = ["k" * 127 + "a", "k" * 127 + "b"]
    driver.load(0, Image(name="long", type="emu", functions=dict.fromkeys(names, 1)), None)
    assert {call(driver.address(0, name, 0), b"hi") for name in names} == {b"hi"}
    assert len({driver.address(0, name, 0) for name in names}) == 2


def test_hung_loads_end_at_the_timeout(open_device: Opener) -> None:
    driver = open_device(hang_loads=1, load_timeout=0.1)
    started = time.monotonic()
    with pytest.raises(DeviceError, match="did not end within 100ms"):
        driver.load(0, HASHER, None)
    assert time.monotonic() - started >= 0.1
    driver.load(0, HASHER, None)
    assert driver.holds(0, HASHER)


def test_a_rejected_image_always_fails_without_being_blamed(open_device: Opener) -> None:
    driver = open_device(reject_images=("mixed",))
    for _ in range(2):
        driver.load(0, HASHER, None)
        with pytest.raises(DeviceError, match="reject_images") as raised:
            driver.load(0, MIXED, None)
        assert (raised.value.blames_image, driver.identity(0)) == (False, None)


def test_a_reset_cures_a_stuck_region_but_not_a_broken_one(driver: Driver, folder: Path) -> None:
    (folder / "0.stuck").touch()
    (folder / "1.broken").write_text("too hot\n")
    assert [driver.health(region) for region in range(3)] == ["it is stuck", "too hot", None]
    driver.reset(0)
    driver.reset(1)
    assert [driver.health(region) for region in range(3)] == [None, "too hot", None]


@pytest.mark.parametrize("region", [0, 1], ids=["loaded", "blank"])
def test_a_job_with_a_whole_region_loads_its_own_image(driver: Driver, region: int) -> None:
    address = driver.address(region)
    assert driver.identity(region) == (driver.identity_of(MIXED) if region == 0 else None)
    load(address, "hasher", {"sha256": 1})
    assert driver.holds(region, HASHER)
    assert call(instance_address(address, "sha256"), b"").decode() == hashlib.sha256().hexdigest()
    with pytest.raises(ConnectionError):
        call(instance_address(address, "gzip"), b"gone")
