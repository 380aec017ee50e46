"""A real launcher and its warm interpreter, with a small stand-in for the code that the executor sends."""

import json
import signal
import socket
import sys
from contextlib import closing

import psutil

from refab_worker.launcher.program import Program
from refab_worker.launcher.python_calls.interpreter import Interpreter
from support.launcher import LauncherHarness
from support.waiting import wait_until

RUNNER = """
import os, time

def prepare(files):
    pass

def run(files, index, result):
    open("running", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.01)
    os.write(result, b"done")
    return 0
"""


def run_call(launcher, ticket, **more):
    setup = {
        "python": f"{sys.implementation.name} {sys.version_info[0]}.{sys.version_info[1]}",
        "path": [],
        "modules": {"runner": {"file": "runner.py", "source": RUNNER}},
        "runner": "runner",
    }
    (launcher.folder / "setup").write_text(json.dumps(setup))
    call = {"executor": "e", "other_pythons": [], "problem": None, "results": str(launcher.folder)}
    call["files"] = {"setup": str(launcher.folder / "setup")}
    launcher.run("", ticket, command=[sys.executable, "-S"], call=call, **more)


def test_an_interpreter_that_was_suspended_with_an_ending_call_serves_the_next(tmp_path):
    with closing(LauncherHarness(tmp_path)) as launcher:
        launcher.serve()
        run_call(launcher, 1, gpus=[1, 100, False], limits={"on_memory_overuse": "suspend"})
        wait_until((tmp_path / "running").exists, "the call to run")
        process = psutil.Process(launcher.process.pid)
        [interpreter] = process.children()
        # While the launcher is stopped, the call ends and an overuse is reported. The launcher reads the overuse first.
        process.send_signal(signal.SIGSTOP)
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED, "the launcher to stop")
        launcher.order("gpu", 1, [[1.0, 200, 0.5, False, None]], 900, None)
        (tmp_path / "go").touch()
        wait_until(lambda: not interpreter.children(), "the call to end")
        wait_until(lambda: interpreter.status() == psutil.STATUS_SLEEPING, "the interpreter to have answered")
        process.send_signal(signal.SIGCONT)
        run_call(launcher, 2)
        launcher.until(lambda: len(launcher.exited) == 2)

        assert launcher.suspended
        assert launcher.exited == [(1, "exited"), (2, "exited")]
        assert process.children() == [interpreter]


def test_the_end_of_a_call_with_billions_of_page_faults_is_believed():
    interpreter = Interpreter(Program())
    interpreter.socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with interpreter.socket, theirs:
        theirs.send(b'["ended",0,86400.0,1000,5000000000]')
        theirs.send(b'["ended",0,1.0,1e30,1]')

        assert interpreter.next_answer() == ["ended", 0, 86400.0, 1000, 5_000_000_000]
        assert interpreter.next_answer() == []


def test_a_launcher_that_loses_its_worker_leaves_no_folder_of_its_interpreter(tmp_path):
    (tmp_path / "go").touch()
    with closing(LauncherHarness(tmp_path)) as launcher:
        launcher.serve()
        run_call(launcher, 1, temporary_prefix=f"{tmp_path}/tmp-")
        launcher.until(lambda: launcher.exited)
        launcher.link.close()
        launcher.process.wait(30)

    assert launcher.exited == [(1, "exited")]
    assert not list(tmp_path.glob("tmp-*"))
