"""What `refab.Executor` does beyond the standard library, because each call is a job."""

import ctypes
import gzip
import hashlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import wait

import joblib
import numpy
import psutil
import pytest

import refab
from refab import BadInput, Client, Executor, Forbidden, JobSpec, Refused
from refab_common.units import MIB
from support.jobs.executors import failure_of, in_turn, program
from support.jobs.python_functions import (
    NeedsTwoArguments,
    Refusal,
    has_ended,
    refuse,
    square,
    started_pids,
    wait_for_file,
)
from support.waiting import wait_until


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


def test_output_is_kept_although_the_call_never_flushes_it(local):
    def write_and_crash():
        print("from Python", end="")
        os._exit(1)

    with Executor(local.client, env={"PYTHONUNBUFFERED": ""}) as pool:
        from_c, crashed = in_turn(pool, lambda: ctypes.CDLL(None).puts(b"from C"), write_and_crash)

    assert local.client.logs(from_c.job_id) == b"from C\n"
    assert local.client.logs(crashed.job_id) == b"from Python"


def test_an_exception_uses_a_retry(local):
    def flaky():
        return refuse("not yet") if os.environ["REFAB_ATTEMPT"] == "1" else "done"

    with Executor(local.client, retries=1) as pool:
        future = pool.submit(flaky)

    assert future.result() == "done"
    assert [attempt.exit_code for attempt in local.client.job(future.job_id).attempts] == [1, 0]


def test_a_call_uses_its_fpga_function(local):
    def compress(data):
        return refab.call_function("gzip", data)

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


def test_an_exception_whose_class_takes_other_arguments_than_a_message_is_unchanged(pool):
    class BadRow(ValueError):
        def __init__(self, row):
            super().__init__(f"row {row} is bad")
            self.row = row

    def fail(kind, *args):
        raise kind(*args)

    one, two = pool.submit(fail, BadRow, 3).exception(), pool.submit(fail, NeedsTwoArguments, "a", "b").exception()

    assert (type(one), str(one), one.row) == (BadRow, "row 3 is bad", 3)
    assert (type(two), str(two)) == (NeedsTwoArguments, "a and b")


def test_an_exception_that_cannot_travel_keeps_its_text(pool):
    submitter = os.getpid()

    class UnreadableHere(Exception):
        def __reduce__(self):
            return lambda text: refuse(text) if os.getpid() == submitter else UnreadableHere(text), self.args

    def raise_unreadable():
        raise UnreadableHere("this and that")

    unreadable, unpicklable = pool.submit(raise_unreadable), pool.submit(lambda: refuse(threading.Lock()))

    assert "UnreadableHere: this and that, and it cannot be unpickled here" in str(failure_of(unreadable))
    assert "in raise_unreadable" in str(unreadable.exception().__cause__)
    assert "and it cannot be pickled" in str(failure_of(unpicklable))
    assert failure_of(pool.submit(NeedsTwoArguments, 1, 2)).code == "unreadable-result"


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


def test_a_result_leaves_the_scripts_own_classes_as_they_were(local, tmp_path):
    source = """
        import refab
        SCALE = 1

        class Model(Exception):
            def scale(self):
                return SCALE

        def fail():
            raise Model

        with refab.Executor() as pool:
            returned, raised = pool.submit(Model).result(), pool.submit(fail).exception()
        SCALE = 2
        print(type(returned) is type(raised) is Model, Model().scale())
    """

    assert program(local, tmp_path, source).communicate(timeout=60) == ("True 2\n", "")


def test_a_program_waits_for_its_futures_and_their_callbacks_before_it_exits(local, tmp_path):
    source = """
        import refab, time
        refab.Executor().submit(time.sleep, 0.2).add_done_callback(lambda future: print(future.result()))
    """

    assert program(local, tmp_path, source).communicate(timeout=60) == ("None\n", "")


def test_a_future_is_picked_up_after_its_submitter_was_killed(local, pool, tmp_path, gate):
    source = f"""
        import os, time, refab

        class Answer(int):
            unit = "m"

        def work():
            while not os.path.exists({str(gate)!r}):
                time.sleep(0.01)
            return Answer(42)

        print(refab.Executor().submit(work).job_id, flush=True)
        os.kill(os.getpid(), 9)
    """
    future = pool.future(program(local, tmp_path, source).communicate(timeout=60)[0].strip())
    gate.touch()

    assert (future.result(), type(future.result()).__name__, future.result().unit) == (42, "Answer", "m")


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


def test_an_earlier_ctrl_c_at_the_prompt_cancels_nothing_at_exit(local):
    typed = "import refab, time\nprint(refab.Executor().submit(time.sleep, 0.5).job_id)\nraise KeyboardInterrupt\n"
    session = subprocess.run([sys.executable, "-i"], input=typed, env=local.env, capture_output=True, text=True)

    assert local.client.job(session.stdout.strip()).state == "succeeded"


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
