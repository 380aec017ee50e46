"""The simulated driver with designs that misbehave, with bad image files, and across restarts."""

import gzip
import io
import os
import pwd
import shutil
import socket
import subprocess
import tarfile
import time
from pathlib import Path

import psutil
import pytest

from refab_common.contracts.resources import Image
from refab_common.system.unix_users import UnixUser, acting_as
from refab_devices.driver import DeviceError
from refab_devices.emulated_client import DesignError, call, error_file
from refab_worker.launcher.device_sockets import DeviceSockets

DESIGNS = Path(__file__).with_name("designs")
LIMITS = {"max_idle_cycles": 2000, "max_output_without_input": "2K"}


def design(name):
    return {f"{name}.v": (DESIGNS / f"{name}.v").read_text()}


@pytest.fixture
def faulty(build):
    return build("icarus", "faulty", design("faulty"))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def simulators(driver):
    prefix = str(Path(driver.address(0)).parent)
    processes = psutil.process_iter(["name", "cmdline"])
    return [one for one in processes if one.info["name"] == "vvp" and prefix in " ".join(one.info["cmdline"] or ())]


def start_call(address, data):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    connection.sendall(data)
    return connection


def test_a_design_sees_gaps_in_its_input_and_back_pressure_on_its_output(build, load):
    driver, _ = load(build("icarus", "stalls", design("stalls")))
    assert call(driver.address(0, "f"), bytes(100)) == b"\1\1"


@pytest.mark.parametrize("recipe", ["icarus", "verilator"])
@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"abHcd", r"held s_axis_tready low .* 2,000 cycles \(input bytes accepted: 3\)"),
        (b"abH" + bytes(2_000_000), "held s_axis_tready low"),
        (b"abLcd", "has not ended its packet with m_axis_tlast"),
        (b"abEcd", "without taking input or setting m_axis_tlast"),
        (b"abTcd", "more output after m_axis_tlast"),
        (b"abFcd", r"(?s)with \$finish or \$stop, before the packet was complete\nIt last printed:.*saw 70"),
        (b"abScd", r"\$stop"),
        (b"", "needs at least one byte"),
    ],
    ids=["hang", "hang-with-more-to-send", "no-tlast", "endless", "two-packets", "finish", "stop", "empty"],
)
def test_a_fault_is_explained_and_the_next_call_is_served_afresh(build, load, recipe, data, reason):
    driver, image = load(build(recipe, "faulty", design("faulty")), **LIMITS)
    address = driver.address(0, "f")
    with pytest.raises(DesignError, match=reason):
        call(address, data)
    assert call(address, b"what it prints is not output") == b"what it prints is not output"
    assert (driver.holds(0, image), driver.health(0), error_file(address).exists()) == (True, None, False)


def test_an_unknown_output_is_an_error(faulty, load):
    driver, _ = load(faulty)
    with pytest.raises(DesignError, match=r"unknown value \(x or z\) on m_axis_tdata"):
        call(driver.address(0, "f"), b"abXcd")


def test_a_failure_quotes_the_compilers_warnings(build, load):
    """Icarus never runs a block that depends on no signal, although synthesis makes a constant of it."""
    source = design("stalls")["stalls.v"].replace(
        "assign s_axis_tready = bytes_to_send == 0;", "reg ready; always @(*) ready = 1; assign s_axis_tready = ready;"
    )
    driver, _ = load(build("icarus", "stalls", {"stalls.v": source}))
    with pytest.raises(DesignError, match=r"Its compiler warned:\n  stalls\.v:\d+: warning: .* never trigger"):
        call(driver.address(0, "f"), b"abc")


def test_a_loop_without_a_delay_is_ended(faulty, load):
    driver, _ = load(faulty, hang_timeout="1s")
    with pytest.raises(DesignError, match="its clock did not advance for 1s"):
        call(driver.address(0, "f"), b"abZcd")
    assert not simulators(driver)


def test_a_caller_without_refabs_client_gets_a_reset_and_no_part_of_the_result(faulty, load):
    driver, _ = load(faulty)
    with start_call(driver.address(0, "f"), b"a" * 1000 + b"Fa") as connection:
        connection.shutdown(socket.SHUT_WR)
        with pytest.raises(ConnectionResetError):
            connection.recv(1)


def test_a_crash_costs_only_its_own_call(faulty, load):
    driver, _ = load(faulty)
    with start_call(driver.address(0, "f", 0), b"abc") as connection:
        (simulator,) = wait_until(lambda: simulators(driver))
        assert call(driver.address(0, "f", 1), b"other") == b"other"
        simulator.kill()
        with pytest.raises(ConnectionResetError):
            connection.recv(1)
    assert "crashed its simulator (Killed)" in error_file(driver.address(0, "f", 0)).read_text()


@pytest.mark.parametrize("ending", ["the caller leaves", "the region is reset"])
def test_a_spinning_simulator_does_not_outlive_its_use(faulty, load, ending):
    driver, _ = load(faulty, hang_timeout="1h")
    with start_call(driver.address(0, "f"), b"abZcd") as connection:
        connection.shutdown(socket.SHUT_WR)
        wait_until(lambda: simulators(driver))
        if ending == "the caller leaves":
            connection.close()
        else:
            driver.reset(0)
        wait_until(lambda: not simulators(driver))


def test_a_file_that_one_call_writes_is_gone_for_the_next(faulty, load):
    driver, _ = load(faulty)
    assert [call(driver.address(0, "f"), b"aWb") for _ in range(2)] == [b"aWb", b"aWb"]


def test_a_simulator_has_neither_roots_rights_nor_the_workers_variables(faulty, load, monkeypatch):
    monkeypatch.setenv("SITE_PASSWORD", "not for designs")
    driver, _ = load(faulty)
    with start_call(driver.address(0, "f"), b"abc"):
        (simulator,) = wait_until(lambda: simulators(driver))
        assert set(simulator.uids()) == {os.getuid() or pwd.getpwnam("nobody").pw_uid}
        # Root in a container often may not read another user's environment, so the simulator's own user reads it.
        owner = {"user": simulator.uids().real, "group": simulator.gids().real} if os.getuid() == 0 else {}
        variables = subprocess.check_output(["cat", f"/proc/{simulator.pid}/environ"], **owner)
        assert variables == f"PATH={os.environ['PATH']}\0".encode()


@pytest.mark.skipif(os.getuid() != 0, reason="only root changes users")
def test_root_is_refused_as_the_simulators_user(faulty, load):
    with pytest.raises(DeviceError, match="never simulated as root"):
        load(faulty, user="root")


@pytest.mark.skipif(os.getuid() != 0, reason="only root changes users")
def test_only_the_user_who_is_lent_a_socket_may_call_it_and_read_its_errors(faulty, load):
    driver, _ = load(faulty)
    address = driver.address(0, "f")
    borrower, other = (UnixUser(str(uid), uid, uid, (), "/") for uid in (1, 2))
    DeviceSockets([address]).lend_to(borrower)
    with acting_as(borrower), pytest.raises(DesignError, match="finish"):
        call(address, b"Fa")
    with acting_as(other):
        with pytest.raises(ConnectionError, match="Permission denied"):
            call(address, b"abc")
        with pytest.raises(PermissionError):
            error_file(address).read_text()


def test_the_next_worker_takes_a_region_over(faulty, load, open_device):
    _, image = load(faulty)
    restarted = open_device()
    assert (restarted.holds(0, image), restarted.identity(1)) == (True, None)
    assert call(restarted.address(0, "f", 1), b"abc") == b"abc"
    folder = Path(restarted.address(0)).parent
    restarted.close()
    assert not folder.exists()


def test_a_region_whose_device_folder_is_deleted_leaves_nothing(faulty, load):
    driver, _ = load(faulty)
    with pytest.raises(DesignError):
        call(driver.address(0), b"Fa")
    folder = Path(driver.address(0)).parent
    shutil.rmtree(driver.folder)
    wait_until(lambda: not folder.exists())


def test_a_job_with_the_whole_region_is_lent_the_design_but_not_the_control_socket(faulty, load, tmp_path):
    packed = tmp_path / "image.gz"
    packed.write_bytes(gzip.compress(faulty.read_bytes()))
    driver, _ = load(packed)
    assert call(driver.address(0), b"abc") == b"abc"
    assert set(driver.sockets(0)) == {driver.address(0), driver.address(0, "f", 0), driver.address(0, "f", 1)}


def archive_with(name, kind=tarfile.REGTYPE):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        member = tarfile.TarInfo(name)
        member.type = kind
        archive.addfile(member)
    return content.getvalue()


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"module a; endmodule", "neither an iCE40 bitstream nor"),
        (archive_with("notes.txt"), "neither an iCE40 bitstream nor"),
        (archive_with("../outside"), "not a plain file within the archive"),
        (archive_with("link", tarfile.SYMTYPE), "not a plain file within the archive"),
        (bytes.fromhex("ff0000ff7eaa997e51"), "could not be decoded"),
    ],
    ids=["text", "other-archive", "outside", "link", "cut-bitstream"],
)
def test_a_bad_file_is_blamed(load, tmp_path, content, reason):
    (tmp_path / "image").write_bytes(content)
    with pytest.raises(DeviceError, match=f"simulated device sim0 cannot load design: .*{reason}") as raised:
        load(tmp_path / "image")
    assert raised.value.blames_image


def test_an_image_needs_a_file(open_device):
    with pytest.raises(DeviceError, match="it has no file"):
        open_device().load(0, Image(name="design", type="sim", functions={"f": 1}), None)


def test_a_missing_simulator_names_its_package(faulty, load, tmp_path, monkeypatch):
    for program in ("setpriv", "prlimit"):
        (tmp_path / program).symlink_to(shutil.which(program))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(DeviceError, match=r"needs vvp .*`apt-get install iverilog`") as raised:
        load(faulty)
    assert not raised.value.blames_image
