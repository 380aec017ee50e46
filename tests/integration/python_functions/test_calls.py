"""What `refab.Executor` does beyond the standard library: each call is a job, and runs in a warm interpreter."""

import gzip
import hashlib
import json
import os
import pickle
import random
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from concurrent.futures import wait

import joblib
import numpy
import psutil
import pytest

import refab
from refab import BadInput, CallFailed, Client, Executor, Forbidden, JobSpec, Refused
from refab_common.units import MIB
from support.python_functions import NeedsTwoArguments, Refusal, has_ended, refuse, square, started_pids, wait_for_file
from support.waiting import wait_until


@pytest.fixture
def pool(local, gate):
    with Executor(local.client) as executor:
        yield executor
        gate.touch()


@pytest.fixture
def serial(local, gate):
    """Its calls take the whole node, so they run one after another in one allocation."""
    with Executor(local.client, cpus=2) as executor:
        yield executor
        gate.touch()


def failure_of(future):
    error = future.exception(60)
    assert isinstance(error, CallFailed), repr(error)
    assert error.job_id == future.job_id
    assert f"job {future.job_id} " in str(error)
    return error


def in_turn(executor, *functions):
    """Returns the futures of an array whose jobs call these functions."""
    return executor.map(lambda function: function(), functions).futures


def program(local, folder, source):
    (folder / "main.py").write_text(textwrap.dedent(source))
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, "main.py"], cwd=folder, env=local.env, stdout=pipe, stderr=pipe, text=True)


def stored_files(local):
    return {path: path.stat().st_size for path in local.home.glob("data/gateway/files/jobs/*")}


# Calls are jobs


def test_each_call_of_one_interpreter_has_its_own_output_status_and_peak(local, serial):
    def work(size):
        print(f"out {size}")
        print(f"err {size}", file=sys.stderr)
        if size == 1:
            raise Refusal(size)
        return len(b"x" * (size * MIB)), os.getppid()

    results = serial.map(work, [100, 1, 0])
    large, failed, small = futures = results.futures
    wait(futures)

    assert [future.job_id for future in futures] == [f"{results.job_id}.{index}" for index in range(3)]
    assert large.result()[1] == small.result()[1]
    jobs = local.client.jobs(results.job_id)
    assert [(job.name, job.state, job.exit_code) for job in jobs] == [
        ("work", "succeeded", 0), ("work", "failed", 1), ("work", "succeeded", 0),
    ]  # fmt: skip
    assert 100 * MIB < jobs[0].peak_memory_bytes < 150 * MIB
    assert 4 * MIB < jobs[2].peak_memory_bytes < 50 * MIB
    assert local.client.logs(small.job_id) == b"out 0\n"
    assert local.client.logs(failed.job_id, stderr=True).startswith(b"err 1\nTraceback")
    assert local.client.why(results.job_id).failures[0].last_line.endswith("Refusal: 1")
    assert f'File "{__file__}"' in str(failed.exception().__cause__)


def test_a_chunk_is_one_job(local, pool):
    offset = 10
    results = pool.map(lambda number: number + offset, range(5), chunksize=2)

    assert list(results) == [10, 11, 12, 13, 14]
    assert [future.result() for future in pool.futures(results.job_id)] == [[10, 11], [12, 13], [14]]


def test_an_exception_uses_a_retry(local):
    def flaky():
        return refuse("not yet") if os.environ["REFAB_ATTEMPT"] == "1" else "done"

    with Executor(local.client, retries=1) as pool:
        future = pool.submit(flaky)

    assert future.result() == "done"
    assert [attempt.exit_code for attempt in local.client.job(future.job_id).attempts] == [1, 0]


def test_a_call_uses_its_fpga_function(local):
    def compress(data):
        with socket.socket(socket.AF_UNIX) as instance:
            instance.connect(json.loads(os.environ["REFAB_DEVICES"])[0]["address"])
            instance.sendall(data)
            instance.shutdown(socket.SHUT_WR)
            return instance.makefile("rb").read()

    with Executor(local.client, function="gzip") as pool:
        assert list(map(gzip.decompress, pool.map(compress, [b"one", b"two"]))) == [b"one", b"two"]


def test_each_call_has_its_own_variables_and_temporary_folder_and_the_submitters_umask(local, serial):
    def describe():
        job = refab.Client().job(os.environ["REFAB_JOB_ID"])
        return job.id, os.environ["REFAB_ARRAY_INDEX"], tempfile.gettempdir(), os.umask(0), os.getcwd()

    before = os.umask(0o027)
    try:
        futures = in_turn(serial, describe, describe)
    finally:
        os.umask(before)
    ids, indexes, folders, umasks, working_folders = zip(*(future.result() for future in futures), strict=True)

    assert (list(ids), indexes, umasks) == ([future.job_id for future in futures], ("0", "1"), (0o027, 0o027))
    assert working_folders == (os.getcwd(), os.getcwd())
    assert len(set(folders)) == 2
    assert not any(map(os.path.exists, folders))


def test_options_that_do_not_suit_a_call_are_refused_at_once(local):
    for options, message in [({"max_workers": 4}, "the scheduler decides"), ({"cpu": 1}, "unexpected keyword")]:
        with pytest.raises(TypeError, match=message):
            Executor(local.client, **options)
    with pytest.raises(BadInput, match="lots"):
        Executor(local.client, memory="lots")
    with pytest.raises(TypeError, match="is not a function"):
        Executor(local.client).submit("echo hi")


# Errors


def test_a_crash_names_its_cause_and_spoils_no_other_call(serial):
    before, crash, early_exit, status, after = in_turn(
        serial,
        os.getppid,
        lambda: os.kill(os.getpid(), signal.SIGKILL),
        lambda: os._exit(0),
        lambda: os._exit(7),
        os.getppid,
    )

    assert "ended by SIGKILL on n1" in str(failure_of(crash))
    assert "exited before the function had returned" in str(failure_of(early_exit))
    assert (failure_of(status).code, failure_of(status).state) == ("exit-code", "failed")
    assert before.result() == after.result()


def test_a_time_limit_and_a_memory_kill_name_their_causes(local):
    def grow():
        data = b"x" * (200 * MIB)
        time.sleep(60)
        return len(data)

    with Executor(local.client, time=0.3) as timed, Executor(local.client, on_memory_overuse="kill") as bounded:
        slow, large = timed.submit(time.sleep, 60), bounded.submit(grow)

    assert (failure_of(slow).code, failure_of(large).code) == ("time-limit", "memory-limit")


def test_a_held_call_is_an_error_and_can_be_picked_up_after_its_release(local, serial, gate):
    running, waiting = serial.submit(wait_for_file, gate), serial.submit(square, 4)
    local.client.hold(waiting.job_id, stop=True)

    assert failure_of(waiting).state == "held"
    assert f"refab release {waiting.job_id}" in str(waiting.exception())
    gate.touch()
    local.client.release(waiting.job_id)
    assert (running.result(), serial.future(waiting.job_id).result()) == (None, 16)


def test_a_running_call_can_be_entered_signalled_and_cancelled_as_a_job(local, serial, gate):
    def catch():
        signal.signal(signal.SIGUSR1, lambda *_: gate.with_suffix(".caught").touch())
        wait_for_file(gate)

    running, waiting = serial.submit(catch), serial.submit(square, 1)
    pid, _ = wait_until(lambda: running.running() and started_pids(gate), "the call to run")

    assert local.client.exec(running.job_id, "echo $REFAB_JOB_ID").stdout.decode() == f"{running.job_id}\n"
    local.client.signal(running.job_id, "USR1")
    wait_until(gate.with_suffix(".caught").exists, "the signal to arrive")
    local.client.cancel(waiting.job_id)
    local.client.cancel(running.job_id)
    assert failure_of(running).state == "cancelled"
    assert has_ended(pid)
    wait_until(waiting.cancelled, "the future to be cancelled")


def test_an_exception_that_cannot_travel_keeps_its_text(pool):
    def raise_unreadable():
        raise NeedsTwoArguments("this", "that")

    unreadable, unpicklable = pool.submit(raise_unreadable), pool.submit(lambda: refuse(threading.Lock()))

    assert "NeedsTwoArguments: this and that, and it cannot be unpickled here" in str(failure_of(unreadable))
    assert "in raise_unreadable" in str(unreadable.exception().__cause__)
    assert "and it cannot be pickled" in str(failure_of(unpicklable))
    assert failure_of(pool.submit(NeedsTwoArguments, 1, 2)).code == "unreadable-result"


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


# The file store


def test_a_large_argument_is_stored_once_and_large_results_come_back(local, pool):
    array, text = numpy.random.default_rng().random(MIB // 8), os.urandom(MIB)
    before = stored_files(local)

    def use(nested, data, number):
        nested["array"][0] = number
        return nested["array"][:2].tolist(), hashlib.sha256(data).digest()

    results = list(pool.map(lambda data, number: use({"array": array}, data, number), [text] * 3, range(3)))
    results += [pool.submit(use, {"array": array}, data=text, number=number).result() for number in (3, 4)]

    assert results == [([number, array[1]], hashlib.sha256(text).digest()) for number in range(5)]
    assert len([path for path, size in stored_files(local).items() if size >= MIB and path not in before]) == 2
    assert list(pool.map(text.__mul__, [0, 3, 0])) == [b"", text * 3, b""]


def test_each_call_gets_its_own_large_arguments_however_many_there_are(pool):
    arrays = [numpy.full(10_000, number, dtype=float) for number in range(70)]

    assert list(pool.map(lambda array: array[-1], arrays, chunksize=30)) == list(range(70))
    assert pool.submit(lambda *all: [array[0] for array in all], *arrays).result() == list(range(70))


def test_slices_of_one_buffer_arrive_as_different_values(pool):
    whole = memoryview(b"a" * 100_000 + b"b" * 100_000)
    halves = [pickle.PickleBuffer(whole[:100_000]), pickle.PickleBuffer(whole[100_000:])]

    assert list(pool.map(lambda half: bytes(half[:1]), halves)) == [b"a", b"b"]


def test_only_the_owner_gets_a_result_or_can_name_the_arguments(local, pool):
    def user(name):
        local.client.add_user(name, unix_user="root")
        return Client(local.client.url, local.client.create_token(name).token)

    ada, bob = user("ada"), user("bob")
    with Executor(ada) as own:
        id = own.submit(square, 5).job_id

    assert Executor(ada).future(id).result() == 25
    for other in (bob, local.client):
        with pytest.raises(Forbidden, match="only its owner may read the result"):
            Executor(other).future(id)
        with pytest.raises(Forbidden, match="only its owner may read the result"):
            other._transport.call("GET", f"/jobs/{id}/result", retry_timeout=0)
    with pytest.raises(Forbidden, match="not one that you stored"):
        bob.submit_spec(JobSpec(command=[sys.executable], folder="/", call=ada.job(id).spec.call))
    with pytest.raises(Refused, match="runs a command"):
        pool.future(local.client.submit(["true"]))


def test_a_result_that_has_left_the_store_is_reported_as_expired(local, pool):
    future = pool.submit(bytes.fromhex, "abcdef0123456789")
    for path in stored_files(local) if future.result() else ():
        if future.result() in path.read_bytes():
            path.unlink()

    assert "has expired" in str(failure_of(pool.future(future.job_id)))


# The submitting process


def test_a_future_is_picked_up_after_its_submitter_was_killed(local, pool, tmp_path, gate):
    source = f"""
        import os, time, refab

        class Answer(int):
            pass

        def work():
            while not os.path.exists({str(gate)!r}):
                time.sleep(0.01)
            return Answer(42)

        print(refab.Executor().submit(work).job_id, flush=True)
        os.kill(os.getpid(), 9)
    """
    future = pool.future(program(local, tmp_path, source).communicate(timeout=60)[0].strip())
    gate.touch()

    assert (future.result(), type(future.result()).__name__) == (42, "Answer")


@pytest.mark.parametrize("ending", ["with pool: future.result()", "future.result()", "pass"])
def test_ctrl_c_cancels_the_calls(local, tmp_path, ending):
    source = f"""
        import signal, time, refab
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pool = refab.Executor()
        future = pool.submit(time.sleep, 100)
        print(future.job_id, flush=True)
        {ending}
    """
    submitter = program(local, tmp_path, source)
    id = submitter.stdout.readline().strip()
    local.await_state(id, "running")
    submitter.send_signal(signal.SIGINT)

    assert "KeyboardInterrupt" in submitter.communicate(timeout=60)[1]
    local.await_state(id, "cancelled")


def test_a_detached_executor_leaves_its_jobs_running(local, pool, gate):
    with Executor(local.client) as detached:
        future = detached.submit(wait_for_file, gate, "later")
        detached.detach()
    gate.touch()

    assert failure_of(future).code == "detached"
    assert pool.future(future.job_id).result() == "later"


def test_one_connection_and_one_thread_wait_for_all_futures(local, gate):
    def connections():
        return {one.laddr for one in psutil.Process().net_connections("tcp") if one.status == "ESTABLISHED"}

    connections_before, threads_before = connections(), set(threading.enumerate())
    with Executor(local.client) as pool:
        futures = [pool.submit(wait_for_file, gate) for _ in range(5)] + pool.map(square, range(20)).futures
        wait_until(futures[0].running, "the first call to run")
        new_connections, new_threads = connections() - connections_before, set(threading.enumerate()) - threads_before
        gate.touch()

    assert len(new_threads) == 1
    assert len(new_connections) <= 2  # The client may have opened one for the submissions.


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
    os.kill(interpreter, signal.SIGKILL)
    gate.touch()

    assert running.result() == "survived"
    assert following.result() != interpreter


# joblib and notebooks


def test_joblib_runs_its_tasks_as_jobs(local):
    refab.register_joblib_backend()

    with joblib.parallel_config(backend="refab", client=local.client, name="sweep"):
        assert joblib.effective_n_jobs(-1) == 2
        results = joblib.Parallel()(joblib.delayed(lambda x: (x, os.environ["REFAB_NODE"]))(x) for x in range(6))
        with pytest.raises(Refusal, match="no"):
            joblib.Parallel()([joblib.delayed(refuse)("no"), joblib.delayed(time.sleep)(100)])
        with pytest.raises(TypeError, match="cannot pickle"):
            joblib.Parallel()(joblib.delayed(id)(threading.Lock() if x == 5 else x) for x in range(6))

    assert results == [(x, "n1") for x in range(6)]
    assert local.client.wait(local.client.jobs(name="sweep"), timeout=60).settled


def test_futures_show_as_tables_and_map_draws_a_bar_on_a_terminal(pool, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    results = pool.map(lambda text: text or refuse("<empty>"), ["<b>", ""], progress=True)
    pool.shutdown()

    table = results._repr_html_()
    assert "2 futures: 1 succeeded, 1 failed." in table
    assert all(text in table for text in (f">{results.job_id}.1<", "&lt;b&gt;", "Refusal: &lt;empty&gt;"))
    assert ">succeeded<" in results.futures[0]._repr_html_()
    assert "2 of 2 ended, 1 failed or cancelled" in capsys.readouterr().err
