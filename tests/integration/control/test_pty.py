"""`refab run --pty`, from a real pseudo-terminal and from pipes, and the worker's side of it."""

import asyncio
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from refab_common.bus.connection import connect
from refab_common.bus.rpc import ask
from refab_common.contracts.jobs import JobSpec, Terminal
from refab_common.contracts.requests.worker import ReadTerminal, WriteTerminal
from refab_common.errors import BadInput, Unreachable
from refab_ops.local_cluster.home import HomePaths
from refab_ops.local_cluster.identity import bus_settings
from refab_worker.launcher.attempt import Attempt
from refab_worker.launcher.gauges import ProcGauge
from refab_worker.launcher.program import Program
from support.cluster import LocalCluster
from support.command_line.terminal_window import window_with
from support.waiting import wait_until

RUN = [sys.executable, "-m", "refab_cli", "run", "--pty"]
BASH = ["--env", "PS1=ready> ", "--", "bash", "--norc", "+o", "history"]


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    nodes = "nodes: [{name: n1, cpus: 2, devices: [{name: fpga0, driver: emulated, type: emu}]}]"
    # With such a grace, only the hang-up can end a shell.
    with LocalCluster(tmp_path_factory.mktemp("home"), nodes, {"REFAB_STOP_GRACE": "10m"}) as cluster:
        yield cluster


def last_job(local):
    local.client.wait(id := local.client.jobs()[-1].id)
    return local.client.job(id)


def test_shell_gets_keys_sizes_and_ctrl_c_and_outlasts_the_gateway(local):
    with window_with(local, "run", "--pty", "--device-type", "emu", *BASH) as window:
        window.expect("ready> ")
        assert not window.is_as_it_was
        window.type("stty size; echo $REFAB_DEVICES\r")
        window.expect("31 101")
        window.expect("fpga0")
        window.expect("ready> ")  # Before a prompt, readline writes back the size that it has just read.

        window.resize(40, 132)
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
    with window_with(local, "run", "--pty", "--device-type", "absent", *BASH) as window:
        window.expect("is pending")
        window.type("\x03")
        assert window.process.wait() == 130
    assert last_job(local).state == "cancelled"


def test_hang_up_cancels_the_job(local):
    with window_with(local, "run", "--pty", *BASH) as window:
        window.expect("ready> ")
        window.hang_up()
        assert window.process.wait() != 0
    assert last_job(local).state == "cancelled"


def test_sigterm_cancels_the_job_and_restores_the_terminal(local):
    with window_with(local, "run", "--pty", *BASH) as window:
        window.expect("ready> ")
        window.process.terminate()
        window.expect("cancelled job")
        assert window.is_as_it_was
    assert last_job(local).state == "cancelled"


def test_silence_hangs_up_a_job_that_ignores_sigterm_as_a_shell_does(local):
    with window_with(
        local, "run", "--pty", "--idle-timeout", "300ms", "--", "sh", "-c", "trap '' TERM; exec sleep 600"
    ) as window:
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
    # The terminal's own echo is put off while its output is full, and would then land among the numbers.
    command = [*RUN, "--", "sh", "-c", "stty -echo; tee typed; seq 200000"]
    done = subprocess.run(command, input=typed.encode(), cwd=tmp_path, env=local.env, capture_output=True, check=True)

    assert (tmp_path / "typed").read_text() == typed
    assert done.stdout.endswith("".join(f"{number}\r\n" for number in range(1, 200_001)).encode())


class Session:
    """Talks to the worker as the gateway does."""

    def __init__(self, local, *command, folder="/", **terminal):
        spec = JobSpec(command=command, folder=str(folder), rerun=False, terminal=Terminal(**terminal))
        self.job = local.client.submit_spec(spec, export="none").id
        self._bus = bus_settings(HomePaths(local.home))
        self.shown, self.typed = b"", 0
        wait_until(lambda: any(attempt.started_at for attempt in local.client.job(self.job).attempts), "the start")

    def ask(self, query, retry_timeout=20):
        async def once():
            async with await connect(self._bus, "test") as client:
                return await ask(client, query, service="worker:n1", retry_timeout=retry_timeout)

        return asyncio.run(once())

    def type(self, keys, size=None):
        self.ask(query := WriteTerminal(job=self.job, offset=self.typed, data=keys, size=size))
        self.typed += len(keys)
        return query

    def read(self):
        chunk = self.ask(ReadTerminal(job=self.job, offset=len(self.shown), patience=2))
        self.shown += chunk.data
        return chunk

    def expect(self, text):
        wait_until(lambda: self.read() and text in self.shown, f"{text} on the terminal", 30)


def contents_of(folder):
    """The cluster deletes files and folders meanwhile."""
    for path in (Path(parent, name) for parent, _, names in os.walk(folder) for name in names):
        with suppress(FileNotFoundError):
            yield path.read_bytes() if path.is_file() else b""


def test_a_shell_on_a_terminal_takes_keys_sizes_and_ctrl_c_across_a_restart(local):
    session = Session(local, "bash", "--norc", rows=30, columns=100)
    session.type(b"stty size; stty -echo; echo quiet$((1 + 1)); read secret\n")
    session.expect(b"30 100\r\nquiet2")
    session.type(b"hunter2\n")
    counting = session.type(b"n=$((n + 1)); echo count$n\n")
    session.expect(b"count1")

    local.kill("worker:n1")
    session.ask(counting)
    session.type(b"", size=(40, 120))
    with pytest.raises(BadInput, match="rows and columns"):
        session.type(b"", size=(70_000, -1))
    session.type(b"sh -c 'trap \"exit 130\" INT; stty size >&2; while :; do sleep 0.05; done'\n")
    session.expect(b"40 120")
    session.type(b"\x03")
    session.type(b"echo status$? count$n length${#secret}; exit 7\n")
    wait_until(lambda: session.read().ended, "the end")

    assert local.await_state(session.job, "failed").exit_code == 7
    logs = local.client.logs(session.job)
    assert logs.startswith(session.shown)
    assert b"status130 count1 length7" in logs
    stored = b"".join(contents_of(local.home))
    assert not [form for form in (b"hunter2", b"hunter2".hex().encode(), b"aHVudGVyM") if form in stored]


def test_keys_wait_for_a_job_that_is_not_reading_and_none_is_lost(local, tmp_path):
    script = "stty raw -echo; echo ready; until [ -e go ]; do sleep 0.01; done; head -c 393216 | wc -c"
    session = Session(local, "sh", "-c", script, folder=tmp_path)
    session.expect(b"ready")

    def type_up_to(count):
        while session.typed < count:
            session.type(b"x" * 65536)

    type_up_to(131072)
    # The worker takes keys until the launcher says that it has too many. One that was typed before adds none.
    first_key = WriteTerminal(job=session.job, offset=0, data=b"x")
    with pytest.raises(Unreachable, match="not reading"):
        wait_until(lambda: session.ask(first_key, retry_timeout=0) is None, "a refusal")
    (tmp_path / "go").touch()
    type_up_to(393216)
    local.await_state(session.job, "succeeded")
    assert local.client.logs(session.job).split() == [b"ready", b"393216"]


def test_output_and_keys_put_off_the_end_of_an_idle_job(tmp_path):
    program = Program(command=["sh"], folder="/", terminal={"rows": 24, "columns": 80, "idle_timeout": 60})
    attempt = Attempt(1, "1", 1, program, str(tmp_path), 0, ProcGauge())
    terminal = attempt.terminal
    os.write(terminal.job_end, b"tick")
    select.select([terminal.pipe], [], [])

    at_first = attempt._idle_at
    terminal.copy()
    after_output = attempt._idle_at
    terminal.type(0, b"x")

    assert at_first < after_output < attempt._idle_at
    for output in attempt.outputs:
        output.close()
