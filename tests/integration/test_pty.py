"""`refab run --pty`, from a real pseudo-terminal and from pipes."""

import os
import select
import signal
import subprocess
import sys
import termios
from contextlib import contextmanager

import pytest

from support.cluster import LocalCluster

RUN = [sys.executable, "-m", "refab_cli", "run", "--pty"]
BASH = ["--env", "PS1=ready> ", "--", "bash", "--norc", "+o", "history"]
# What a terminal emulator does for its shell: a session of its own, with stdin as its controlling terminal.
LOG_IN = [sys.executable, "-Sc", "import os, sys; os.login_tty(os.dup(0)); os.execv(sys.argv[1], sys.argv[1:])"]


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    nodes = "nodes: [{name: n1, cpus: 2, devices: [{name: fpga0, driver: emulated, type: emu}]}]"
    with LocalCluster(tmp_path_factory.mktemp("home"), nodes) as cluster:
        yield cluster


class Window:
    def __init__(self, local, arguments):
        self.master, self.slave = os.openpty()
        termios.tcsetwinsize(self.master, (31, 101))
        self.modes, self.unread = termios.tcgetattr(self.slave), b""
        self.process = subprocess.Popen([*LOG_IN, *RUN, *arguments], stdin=self.slave, env=local.env)

    def type(self, keys):
        os.write(self.master, keys.encode())

    def expect(self, text):
        while text.encode() not in self.unread:
            assert select.select([self.master], [], [], 30)[0], f"waited for {text!r}, and saw {self.unread!r}"
            self.unread += os.read(self.master, 65536)
        self.unread = self.unread.partition(text.encode())[2]

    def hang_up(self):
        os.close(self.master)
        self.master = None

    @property
    def is_as_it_was(self):
        return termios.tcgetattr(self.slave) == self.modes


@contextmanager
def window_with(local, *arguments):
    window = Window(local, arguments)
    try:
        yield window
    finally:
        window.process.kill()
        window.process.wait()
        for descriptor in filter(None, (window.master, window.slave)):
            os.close(descriptor)


def last_job(local):
    local.client.wait(id := local.client.jobs()[-1].id)
    return local.client.job(id)


def test_shell_gets_keys_sizes_and_ctrl_c_and_outlasts_the_gateway(local):
    with window_with(local, "--device-type", "emu", *BASH) as window:
        window.expect("ready> ")
        assert not window.is_as_it_was
        window.type("stty size; echo $REFAB_DEVICES\r")
        window.expect("31 101")
        window.expect("fpga0")

        termios.tcsetwinsize(window.master, (40, 132))
        window.type('until [ "$(stty size)" = "40 132" ]; do sleep 0.01; done; echo re""sized\r')
        window.expect("resized")
        window.type("sh -c 'echo a\"\"sleep; exec sleep 600'\r")
        window.expect("asleep")
        window.type("\x03")
        window.expect("ready> ")

        os.kill(local.pid("gateway"), signal.SIGKILL)
        window.type("echo status $?; exit 7\r")
        window.expect("status 130")
        assert window.process.wait() == 7
        assert window.is_as_it_was


def test_ctrl_c_cancels_a_job_that_still_waits(local):
    with window_with(local, "--device-type", "absent", *BASH) as window:
        window.expect("is pending")
        window.type("\x03")
        assert window.process.wait() == 130
    assert last_job(local).state == "cancelled"


def test_hang_up_cancels_the_job(local):
    with window_with(local, *BASH) as window:
        window.expect("ready> ")
        window.hang_up()
        assert window.process.wait() != 0
    assert last_job(local).state == "cancelled"


def test_sigterm_cancels_the_job_and_restores_the_terminal(local):
    with window_with(local, *BASH) as window:
        window.expect("ready> ")
        window.process.terminate()
        window.expect("cancelled job")
        assert window.is_as_it_was
    assert last_job(local).state == "cancelled"


def test_silence_ends_the_job(local):
    with window_with(local, "--idle-timeout", "300ms", "--", "sleep", "600") as window:
        assert window.process.wait() != 0
        window.expect("refab: job")
        assert window.is_as_it_was
    assert last_job(local).attempts[-1].outcome == "idle"


def test_piped_input_ends_a_shell_that_starts_late(local):
    script = "sleep 0.3; exec bash --norc +o history"  # It loses a Ctrl-D that was typed before its prompt.
    done = subprocess.run(
        [*RUN, "--", "sh", "-c", script], input=b"echo $((6 * 7))\n(exit 5)\n", env=local.env, capture_output=True
    )

    assert done.returncode == 5
    assert b"42\r\n" in done.stdout


def test_much_input_and_output_pass_whole(local, tmp_path):
    typed = "".join(f"line {number}\n" for number in range(30_000)) + "no end"
    command = [*RUN, "--", "sh", "-c", "cat > typed; seq 200000"]
    done = subprocess.run(command, input=typed.encode(), cwd=tmp_path, env=local.env, capture_output=True, check=True)

    assert (tmp_path / "typed").read_text() == typed
    assert done.stdout.endswith("".join(f"{number}\r\n" for number in range(1, 200_001)).encode())
