"""What the standard library says of an executor. Every test runs against ProcessPoolExecutor and against ours."""

import asyncio
import concurrent.futures
import multiprocessing
import operator
import sys
import threading
from concurrent.futures import FIRST_COMPLETED, FIRST_EXCEPTION, CancelledError, as_completed, wait

import pytest

from refab import Executor
from support.jobs.python_functions import Refusal, arguments, refuse, square, started_pids, wait_for_file
from support.waiting import wait_until

MORE_THAN_CAN_START = 7
"""Both executors run two calls at once, and ProcessPoolExecutor counts the next three as running too."""


@pytest.fixture(params=["ProcessPoolExecutor", "refab"])
def pool(request, gate):
    if request.param == "refab":
        executor = Executor(request.getfixturevalue("local").client)
    else:
        executor = concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("fork"))
    with executor:
        yield executor
        gate.touch()


def blocked(pool, gate):
    """Returns futures of which the first is running, and the last cannot start."""
    futures = [pool.submit(wait_for_file, gate, number) for number in range(MORE_THAN_CAN_START)]
    wait_until(lambda: started_pids(gate) and futures[0].running(), "the first call to run")
    return futures


def test_submit_gives_a_future_with_the_result(pool):
    future = pool.submit(arguments, 1, fn=2, self=3)

    assert isinstance(pool, concurrent.futures.Executor)
    assert isinstance(future, concurrent.futures.Future)
    assert future.result() == ((1,), {"fn": 2, "self": 3})
    assert (future.done(), future.running(), future.exception(), future.cancel()) == (True, False, None, False)


def test_an_exception_has_its_own_type_and_the_remote_traceback(pool):
    with pytest.raises(Refusal, match="not today") as raised:
        pool.submit(refuse, "not today").result()

    assert "in refuse\n    raise Refusal(reason)" in str(raised.value.__cause__)
    assert pool.submit(sys.exit, 3).exception().code == 3


def test_what_cannot_be_pickled_is_an_error_of_only_that_call(pool):
    with pytest.raises(TypeError, match=r"cannot pickle '_thread\.lock'"):
        pool.submit(square, threading.Lock()).result()
    with pytest.raises(TypeError, match=r"cannot pickle '_thread\.lock'"):
        pool.submit(threading.Lock).result()

    assert pool.submit(square, 3).result() == 9


def test_map_keeps_the_order_and_ends_with_the_shortest_iterable(pool):
    for chunksize in (1, 3, 100):
        assert list(pool.map(operator.sub, range(7), iter(range(100, 0, -1)), chunksize=chunksize)) == [
            -100, -98, -96, -94, -92, -90, -88,
        ]  # fmt: skip
    assert list(pool.map(square, [])) == list(pool.map(operator.sub, [1], [])) == list(pool.map(square)) == []
    with pytest.raises(ValueError, match="chunksize"):
        pool.map(square, [1], chunksize=0)


def test_map_raises_an_exception_in_its_place(pool):
    results = pool.map(divmod, [4, 4, 4], [2, 0, 1])

    assert next(results) == (2, 0)
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_map_runs_although_nobody_reads_its_results(pool, tmp_path):
    pool.map(type(tmp_path).touch, [tmp_path / "a", tmp_path / "b"])
    pool.shutdown()

    assert {"a", "b"} <= {path.name for path in tmp_path.iterdir()}


def test_a_timeout_of_map_cancels_the_calls_that_have_not_started(pool, gate):
    results = pool.map(wait_for_file, [gate] * 20, timeout=0.05)
    with pytest.raises(TimeoutError):
        list(results)
    if isinstance(pool, Executor):  # The node may have the calls already, and must learn of their cancellation first.
        wait_until(lambda: len(wait(results.futures, timeout=0).not_done) <= 2, "the calls to be cancelled")
    gate.touch()
    pool.shutdown()

    started = gate.with_suffix(".started")
    assert not started.exists() or len(started.read_text().splitlines()) < MORE_THAN_CAN_START


def test_only_a_call_that_has_not_started_can_be_cancelled(pool, gate, local):
    first, *others, last = blocked(pool, gate)
    called_back = []
    last.add_done_callback(called_back.append)

    assert (first.cancel(), last.cancel(), last.cancel()) == (False, True, True)
    assert (last.cancelled(), last.done(), called_back) == (True, True, [last])
    with pytest.raises(CancelledError):
        last.result()
    with pytest.raises(TimeoutError):
        first.result(timeout=0.01)
    if isinstance(pool, Executor):  # The node may have the call already, and must learn of its cancellation first.
        local.await_state(last.job_id, "cancelled")
    gate.touch()
    assert not wait([first, *others, last]).not_done
    assert first.result() == 0
    assert len(gate.with_suffix(".started").read_text().splitlines()) == MORE_THAN_CAN_START - 1


def test_wait_and_as_completed_see_a_quick_call_behind_a_slow_one(pool, gate):
    slow = pool.submit(wait_for_file, gate, "slow")
    wait_until(slow.running, "the slow call to run")
    quick = pool.submit(square, 2)

    assert wait([slow, quick], return_when=FIRST_COMPLETED) == ({quick}, {slow})
    failing = pool.submit(refuse, "no")
    assert wait([slow, failing], return_when=FIRST_EXCEPTION) == ({failing}, {slow})
    assert wait([slow], timeout=0.01).not_done == {slow}
    in_order = as_completed([slow, quick])
    assert next(in_order) is quick
    gate.touch()
    assert next(in_order).result() == "slow"


def test_a_callback_may_raise_and_may_submit(pool, gate):
    later = concurrent.futures.Future()
    future = pool.submit(wait_for_file, gate, 5)
    future.add_done_callback(refuse)
    future.add_done_callback(lambda done: later.set_result(pool.submit(square, done.result())))
    gate.touch()

    assert later.result(60).result() == 25


def test_shutdown_waits_and_then_refuses_calls(pool):
    futures = [pool.submit(square, number) for number in range(3)]
    pool.shutdown()

    assert [future.result(timeout=0) for future in futures] == [0, 1, 4]
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(square, 1)
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.map(square, [1])


def test_shutdown_can_cancel_what_has_not_started_and_need_not_wait(pool, gate):
    first, *_, last = blocked(pool, gate)
    pool.shutdown(wait=False, cancel_futures=True)

    wait_until(last.cancelled, "the last call to be cancelled")
    assert not first.done()
    gate.touch()
    assert first.result() == 0


def test_asyncio_runs_calls_in_it(pool):
    async def main():
        loop = asyncio.get_running_loop()
        calls = [loop.run_in_executor(pool, square, 6), loop.run_in_executor(pool, refuse, "no")]
        return await asyncio.gather(*calls, return_exceptions=True)

    result, error = asyncio.run(main())

    assert (result, type(error)) == (36, Refusal)


def test_threads_can_share_it(pool):
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda number: pool.submit(square, number).result(), range(6))) == [0, 1, 4, 9, 16, 25]
