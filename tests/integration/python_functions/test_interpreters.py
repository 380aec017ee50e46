"""The Python that runs an executor's calls on a node, and how it is kept warm between them."""

import json
import logging
import os
import random
import signal
import subprocess
import sys
import threading
import time

import numpy
import psutil
import pytest

from refab import Executor
from refab_common.units import MIB
from support.jobs.executors import failure_of, in_turn, program
from support.jobs.python_functions import has_ended, square, started_pids, wait_for_file
from support.waiting import wait_until

# The node's Python


def test_a_python_without_packages_runs_calls_and_names_a_missing_module(local, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    python = tmp_path / "bare/bin/python"

    with Executor(local.client, python=python) as pool:
        assert pool.submit(lambda: sys.executable).result() == str(python)
        with pytest.raises(ModuleNotFoundError, match=f"{python} on n1 lacks the module numpy"):
            pool.submit(len, numpy.zeros(3)).result()


def test_a_node_without_the_submitters_python_takes_one_from_the_path(local, monkeypatch):
    programs = os.path.dirname(sys.executable)
    monkeypatch.setattr(sys, "executable", "/only/on/the/laptop/python")

    with Executor(local.client, env={"PATH": programs}) as pool:
        assert pool.submit(lambda: os.path.dirname(sys.executable)).result() == programs
    with Executor(local.client, env={"PATH": "/nowhere"}) as pool:
        assert "cannot find /only/on/the/laptop/python or python3." in str(failure_of(pool.submit(square, 1)))


def test_another_version_of_python_is_named(local, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 99, 0)")

    with Executor(local.client, env={"PYTHONPATH": str(tmp_path)}) as pool:
        error = failure_of(pool.submit(square, 1))

    assert error.code == "python-version"
    assert f"pickled by cpython 3.{sys.version_info.minor}, but {sys.executable} on n1 is cpython 3.99" in str(error)


def test_the_node_needs_neither_the_folder_nor_the_users_own_modules(local, tmp_path, serial, gate):
    serial.submit(wait_for_file, gate)
    (folder := tmp_path / "project").mkdir()
    (folder / "models").mkdir()
    (folder / "models/linear.py").write_text("class Line:\n    slope = 3\n")
    (folder / "later.py").write_text("OFFSET = 1\n")
    source = """
        import os, shutil, refab
        from models.linear import Line

        def predict(x):
            import later
            return Line(), Line.slope * x + later.OFFSET, os.getcwd() == os.environ["TMPDIR"]

        with refab.Executor(cpus=2) as pool:
            future = pool.submit(predict, 2)
            shutil.rmtree(os.getcwd())
            line, *others = future.result()
        print(type(line) is Line, *others)
    """
    submitter = program(local, folder, source)
    wait_until(lambda: not folder.exists() or submitter.poll(), "the call to be submitted")
    gate.touch()

    assert submitter.communicate(timeout=60) == ("True 7 True\n", "")


def test_a_call_has_its_own_executor_which_sends_the_users_modules_on(local, tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "steps.py").write_text("def double(x):\n    return 2 * x\n")
    source = """
        import os, refab, steps

        def outer():
            os.remove("steps.py")
            with refab.Executor() as pool:
                return list(pool.map(steps.double, range(3)))

        print(refab.Executor().submit(outer).result())
    """

    assert program(local, folder, source).communicate(timeout=60) == ("[0, 2, 4]\n", "")


# The warm interpreter


def test_imports_are_paid_once_and_count_towards_every_peak(local, serial, tmp_path, monkeypatch):
    source = f"open({str(tmp_path / 'imports')!r}, 'a').write('x')\nTABLE = b'x' * {40 * MIB}\n"
    (tmp_path / "heavy_library.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    def use(number):
        import heavy_library

        return len(heavy_library.TABLE)

    results = serial.map(use, range(4))

    assert list(results) == [40 * MIB] * 4
    assert (tmp_path / "imports").read_text() == "x"
    assert all(40 * MIB < job.peak_memory_bytes < 80 * MIB for job in local.client.jobs(results.job_id))
    with Executor(local.client, cpus=2, preload=False) as cold:
        list(cold.map(use, range(2)))
    assert (tmp_path / "imports").read_text() == "xxx"


def test_a_call_keeps_the_folder_and_the_variables_that_its_own_imports_set(serial, tmp_path, monkeypatch):
    (tmp_path / "moving_library.py").write_text("import os\nos.chdir('/usr')\nos.environ['TMPDIR'] = '/var/tmp'\n")
    monkeypatch.syspath_prepend(tmp_path)

    def look():
        import moving_library

        return moving_library.os.getcwd(), os.environ["TMPDIR"]

    assert [future.result() for future in in_turn(serial, look, look)] == [("/usr", "/var/tmp")] * 2


def test_the_temporary_files_of_an_import_last_as_long_as_the_interpreter(serial, tmp_path, monkeypatch):
    (tmp_path / "caching_library.py").write_text("import tempfile\nCACHE = tempfile.mkdtemp()\n")
    monkeypatch.syspath_prepend(tmp_path)

    def look():
        import caching_library

        return (
            os.getppid(),
            caching_library.CACHE,
            os.path.isdir(caching_library.CACHE),
            os.listdir(os.environ["TMPDIR"]),
        )

    first, second = (future.result() for future in in_turn(serial, look, look))

    assert first == second
    assert first[2:] == (True, [])
    wait_until(lambda: not os.path.exists(os.path.dirname(first[1])), "the folder to end with the allocation")


def test_a_call_leaves_nothing_to_the_next(serial):
    def leak():
        os.environ["LEAKED"] = json.leaked = "yes"
        threading.Thread(target=time.sleep, args=(100,)).start()
        return os.getppid(), subprocess.Popen(["sleep", "100"], start_new_session=True).pid

    def look():
        return os.getppid(), "LEAKED" in os.environ, hasattr(json, "leaked"), threading.active_count()

    leaking, looking = in_turn(serial, leak, look)
    interpreter, process = leaking.result()

    assert looking.result() == (interpreter, False, False, 1)
    assert has_ended(process)
    wait_until(lambda: has_ended(interpreter), "the interpreter to end with its allocation")


def test_each_call_gets_its_own_copy_of_the_function_and_unpickles_its_objects_itself(serial):
    class BecomesPid:
        def __reduce__(self):
            return os.getpid, ()

    seen, unpickled_in = [], BecomesPid()

    assert list(serial.map(lambda number: seen.append(number) or seen, range(3))) == [[0], [1], [2]]
    assert list(serial.map(lambda _: unpickled_in == os.getpid(), range(3))) == [True] * 3


def test_a_call_never_gets_the_result_of_an_earlier_one(serial):
    sizes = [500, 0, 5000, 10, MIB, 5000, 1]
    *returning, exiting = in_turn(serial, *(lambda size=size: b"x" * size for size in sizes), lambda: os._exit(0))

    assert [future.result() for future in returning] == [b"x" * size for size in sizes]
    assert failure_of(exiting).code == "missing-output"


def test_a_call_is_not_charged_the_cpu_time_of_earlier_ones(local, serial):
    def work(seconds):
        while time.process_time() < seconds:
            pass
        time.sleep(0.15)  # It is long enough to be sampled.

    results = serial.map(work, [0, 0.2, 0])
    list(results)
    _, busy, idle = (job.attempts[-1].usage.cpu_seconds for job in local.client.jobs(results.job_id))

    assert idle < 0.1 < busy


def test_a_fork_inside_a_call_has_its_threads_and_locks_repaired(serial):
    def fork_beside_a_thread():
        handler, is_held = logging.Handler(), threading.Event()
        threading.Thread(target=lambda: (handler.acquire(), is_held.set(), time.sleep(100))).start()
        is_held.wait()
        if not (pid := os.fork()):
            os._exit(10 * threading.active_count() + handler.lock.acquire(blocking=False))
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    assert serial.submit(fork_beside_a_thread).result() == 11


def test_calls_draw_different_random_numbers_and_can_use_blas(serial):
    def draw(_):
        import numpy.random

        (numpy.ones((200, 200)) @ numpy.ones((200, 200))).sum()
        return os.getppid(), random.random(), numpy.random.rand()

    interpreters, plain, from_numpy = map(set, zip(*serial.map(draw, range(3)), strict=True))

    assert (len(interpreters), len(plain), len(from_numpy)) == (1, 3, 3)


def test_a_library_that_starts_a_thread_on_import_gets_a_new_interpreter_for_each_call(serial, tmp_path, monkeypatch):
    source = "import threading, time\nHELPER = threading.Thread(target=time.sleep, args=(100,))\nHELPER.start()\n"
    (tmp_path / "threaded_library.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    def use(_):
        import threaded_library

        return threaded_library.HELPER.is_alive()

    assert list(serial.map(use, range(2))) == [True, True]


def test_executors_never_share_an_interpreter(local, serial, gate):
    with Executor(local.client, cpus=2) as other:
        futures = [serial.submit(wait_for_file, gate), other.submit(os.getppid), serial.submit(os.getppid)]
        _, first = wait_until(lambda: started_pids(gate), "the first call to run")
        gate.touch()

    assert futures[1].result() not in (first, futures[2].result())


def test_a_call_outlives_its_killed_interpreter_and_the_next_gets_a_new_one(serial, gate):
    running, following = in_turn(serial, lambda: wait_for_file(gate, "survived"), os.getppid)
    _, interpreter = wait_until(lambda: started_pids(gate), "the call to run")
    wait_until(lambda: psutil.Process(interpreter).status() == "sleeping", "the interpreter to report its fork")
    os.kill(interpreter, signal.SIGKILL)
    wait_until(lambda: has_ended(interpreter), "the interpreter to die")  # Until then, it could still reap the fork.
    gate.touch()

    assert running.result() == "survived"
    assert following.result() != interpreter
