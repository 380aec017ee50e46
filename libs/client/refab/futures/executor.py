"""`Executor`, which runs Python functions as jobs."""

import atexit
import concurrent.futures
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any, Generic, Literal, ParamSpec, TypeVar

from refab.client import Client
from refab.connection import checked_id
from refab.futures.future import NOT_STARTED, FutureList, JobFuture
from refab.futures.submitter import CallSubmitter, name_of
from refab.futures.watcher import CallWatcher
from refab_common.contracts.jobs import Job, parse_job_id
from refab_common.contracts.requests.python_calls import CallChanges
from refab_common.errors import BadInput, NotFound, RefabError, Refused
from refab_common.indexes import Indexes
from refab_common.job_options.value_types import JobOrId

Value = TypeVar("Value")
Arguments = ParamSpec("Arguments")

UNFINISHED = (*NOT_STARTED, "running")


class Executor(concurrent.futures.Executor):
    """A `concurrent.futures.Executor` that runs each call as a job. Threads can share it.

    It takes the keywords of `Client.submit`, such as `cpus`, `memory`, `time`, `retries` and `function`, and they apply
    to each call. Without a `client`, it connects as `Client()` does.

    `python` is the program that runs the calls on a node. By default it is this process's Python if the node has that
    path, and otherwise `python3.X` or `python3`. The modules that a call needs are imported once in each allocation,
    ahead of the calls. `preload` can list further ones, and False leaves every import to the call itself.
    """

    def __init__(
        self,
        client: Client | None = None,
        *,
        python: str | os.PathLike[str] | None = None,
        preload: bool | Iterable[str] = True,
        **options: Any,
    ) -> None:
        if not isinstance(client, Client | None):
            raise TypeError(f"Executor() takes a Client and a job's options as keywords, and not {client!r}")
        self._client = client or Client()
        self._owns_client = client is None
        if isinstance(preload, str):
            preload = [preload]
        modules = preload if isinstance(preload, bool) else list(preload)
        self._submitter = CallSubmitter(self._client, os.fspath(python) if python else None, modules, options)
        self._watcher = CallWatcher(self._client)
        self._lock = threading.RLock()
        """It is held while a submission is under way, so that `shutdown` cannot miss its futures."""
        self._is_shut_down = False
        self._pid = os.getpid()
        _executors.add(self)

    def submit(
        self, fn: Callable[Arguments, Value], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> JobFuture[Value]:
        """Submits one call as a job, and returns once the cluster has stored it."""
        with self._lock:
            self._check_can_submit(fn)
            id = self._submitter.submit(fn, [[(args, kwargs)]], is_array=False, is_chunked=False)
            return self._watch([id], name_of(fn))[0]

    def map(
        self,
        fn: Callable[..., Value],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        progress: bool = False,
    ) -> "MapResults[Value]":
        """Submits the calls as one array, with `chunksize` calls in each job. Returns an iterator of their results.

        `timeout` counts from now. With `progress`, a bar in the notebook or on the terminal counts the ended jobs.
        """
        if chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        deadline = None if timeout is None else time.monotonic() + timeout
        rows: list[tuple[Sequence[object], dict[str, object]]] = [(args, {}) for args in zip(*iterables, strict=False)]
        jobs = [rows[start : start + chunksize] for start in range(0, len(rows), chunksize)]
        with self._lock:
            self._check_can_submit(fn)
            if not jobs:
                return MapResults(self._client, None, FutureList(), deadline, is_chunked=False)
            id = self._submitter.submit(fn, jobs, is_array=True, is_chunked=chunksize > 1)
            futures = self._watch([f"{id}.{index}" for index in range(len(jobs))], name_of(fn))
        if progress:
            from refab.futures.progress import ProgressBar  # Rich is slow to import.

            ProgressBar(f"{name_of(fn)} (array {id})", futures)
        return MapResults(self._client, id, futures, deadline, is_chunked=chunksize > 1)

    def future(self, job_id: JobOrId) -> JobFuture[Any]:
        """Returns a future for a call that you have submitted earlier, from any process.

        The result of a chunk, which is one job of a `map` with a `chunksize`, is a list.
        """
        job = self._own_call(job_id)
        if job.counts:
            raise BadInput(f"job {job.id} is an array; name one of its jobs, such as {job.id}.0, or use futures()")
        return self._watch([job.id], job.name)[0]

    def futures(self, job_id: JobOrId) -> FutureList:
        """Returns a future for each job of a `map` that you have submitted earlier, from any process."""
        job = self._own_call(job_id)
        indexes = Indexes.parse(job.spec.indexes) if job.counts and job.spec.indexes else ()
        return self._watch([f"{job.id}.{index}" for index in indexes] or [job.id], job.name)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Takes no more calls. `cancel_futures` cancels those that have not started, and `wait` waits for the rest."""
        with self._lock:
            self._is_shut_down = True
        if cancel_futures:
            self._cancel(NOT_STARTED)
        if wait:
            self._watcher.wait()
            self._watcher.close()
            if self._owns_client:
                self._client.close()

    def cancel_all(self) -> None:
        """Cancels every call that is not done, and also stops the running ones. The executor can still be used."""
        self._cancel(UNFINISHED)

    def detach(self) -> None:
        """Shuts down without waiting or cancelling, so that this process can exit while its jobs go on.

        The futures that are not done get a `CallFailed`. `future` and `futures` pick their jobs up again.
        """
        self.shutdown(wait=False)
        self._watcher.abandon("detached", "its executor was detached")

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> Literal[False]:
        """Waits for the calls. Ctrl-C, in the block or during that wait, cancels them instead."""
        try:
            self.shutdown(wait=not isinstance(error, KeyboardInterrupt))
        except KeyboardInterrupt:
            self.cancel_all()
            raise
        if isinstance(error, KeyboardInterrupt):
            self.cancel_all()
        return False

    def _check_can_submit(self, function: object) -> None:
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if os.getpid() != self._pid:
            raise RuntimeError("an Executor cannot be used in a fork of its process; make a new one there")
        if not callable(function):
            raise TypeError(f"{function!r:.80} is not a function; submit a command with Client.submit")

    def _watch(self, job_ids: list[str], name: str) -> FutureList:
        futures = FutureList(self._watcher.add(JobFuture(self._client, id, name) for id in job_ids))
        # The watcher's futures keep their executor alive, so that the program still waits for them when it exits.
        for future in futures:
            future._executor = self
        return futures

    def _own_call(self, job_id: JobOrId) -> Job:
        """Raises unless the job is a call, and its result is for this user to unpickle."""
        job = self._client.job(checked_id(job_id), all_attempts=False)
        number, index = parse_job_id(job.id)
        self._client._call(CallChanges, "/calls/wait", {"calls": {number: str(index or 0)}})
        if not job.spec.call:
            raise Refused(f"job {job.id} is not a call of a Python function")
        return job

    def _cancel(self, states: Sequence[str]) -> None:
        """An array that this executor has submitted takes one request. The watcher then completes the futures."""
        futures = self._watcher.futures()
        numbers = ((future, future.job_id.partition(".")[0]) for future in futures)
        ids = [number if number in self._submitter.arrays else future.job_id for future, number in numbers]
        for id in reversed(dict.fromkeys(ids)):  # The newest go first, or each might start as the one before it ends.
            _cancel_jobs(self._client, id, states)


class MapResults(Iterator[Value], Generic[Value]):
    """The iterator that `Executor.map` returns. `job_id` is the array's id, or None if there was nothing to call.

    If it raises, or is closed after its first result, the jobs that have not started are cancelled. `futures` has the
    futures whose results it has yet to give.
    """

    def __init__(
        self, client: Client, job_id: str | None, futures: FutureList, deadline: float | None, is_chunked: bool
    ) -> None:
        self.job_id = job_id
        self._left = futures[::-1]
        self._results: Generator[Value] = _results_in_order(client, job_id, self._left, deadline, is_chunked)

    @property
    def futures(self) -> FutureList:
        return FutureList(reversed(self._left))

    def __next__(self) -> Value:
        return next(self._results)

    def close(self) -> None:
        self._results.close()

    def _repr_html_(self) -> str:
        return self.futures._repr_html_()

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        self.futures._repr_pretty_(printer, is_cycle)


def _results_in_order(
    client: Client, job_id: str | None, left: list[JobFuture[Any]], deadline: float | None, is_chunked: bool
) -> Generator[Any]:
    """`left` is in reverse order. A future leaves it as its result is given, so that the result can be freed."""
    try:
        while left:
            result = left[-1].result(None if deadline is None else deadline - time.monotonic())
            left.pop()
            yield from result if is_chunked else [result]
    finally:
        if job_id and not all(future.done() for future in left):
            with suppress(RefabError):  # It must not hide the error that has ended the iteration.
                _cancel_jobs(client, job_id, NOT_STARTED)


def _cancel_jobs(client: Client, id: str, states: Sequence[str]) -> None:
    with suppress(NotFound):
        client.cancel(id, state=states)


_executors: weakref.WeakSet[Executor] = weakref.WeakSet()


@atexit.register
def _finish_before_exit() -> None:
    """A program waits for its futures before it exits, as with any executor, unless Ctrl-C has ended it."""
    is_interactive = hasattr(sys, "ps1")  # A prompt or a notebook outlives its exceptions.
    error = None if is_interactive else getattr(sys, "last_value", None)
    for executor in list(_executors):
        if executor._pid == os.getpid():
            executor.__exit__(None, error, None)
