"""Waits for all of an executor's calls with one thread and one connection, and completes their futures."""

import json
import logging
import socket
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from http.client import HTTPConnection
from typing import Any

from refab.client import Client
from refab.connection import WATCH_RETRY_TIMEOUT
from refab.futures.errors import call_failed
from refab.futures.future import JobFuture
from refab.futures.results import has_usable_result, read_outcome
from refab.transport import Endpoint, Transport
from refab_common.contracts.jobs import parse_job_id
from refab_common.contracts.requests.python_calls import CallChanges, SettledCall
from refab_common.errors import RefabError, TooFast, Unreachable
from refab_common.indexes import MAX_RANGES, Indexes
from refab_common.limits import LONGEST_WAIT_SECONDS

SHORT_WAIT_SECONDS = 0.05
"""While calls are being submitted, each request waits only this long, so that none has to be interrupted."""
PAUSE_PER_CALL_SECONDS = 0.0005
LONGEST_PAUSE_SECONDS = 0.15
"""With many calls outstanding, a pause between two requests lets each reply carry more results."""
MANY_RESULTS = 400
"""No pause follows a reply with so many results, because more may be ready than one reply can carry."""
RETRY_SECONDS = 0.25
MOST_SUBMISSIONS = 20_000
"""One request names at most this many jobs and arrays, the oldest first, so that it fits in a message on the bus."""

log = logging.getLogger(__name__)


class Interrupted(Exception):
    """The request was given up, because it does not name all the calls any more."""


class InterruptibleTransport(Transport):
    """A transport for one thread, whose request another thread can end."""

    def __init__(self, original: Transport) -> None:
        vars(self).update(vars(original))  # It has the original's settings, but connections of its own.
        self._idle = []
        self.is_interrupted = False
        self._connection: HTTPConnection | None = None

    def interrupt(self) -> None:
        self.is_interrupted = True
        if self._connection and (open_socket := self._connection.sock):
            with suppress(OSError):  # An SSL socket's own method would also drop state that the reader is using.
                socket.socket.shutdown(open_socket, socket.SHUT_RDWR)

    def _take_idle(self, endpoint: Endpoint) -> HTTPConnection | None:
        connection = super()._take_idle(endpoint)
        return connection and self._about_to_use(connection)

    def _connect(self, endpoint: Endpoint) -> HTTPConnection:
        return self._about_to_use(super()._connect(endpoint))

    def _about_to_use(self, connection: HTTPConnection) -> HTTPConnection:
        # `interrupt` sets its flag before it reads the connection, and this does the opposite, so neither is missed.
        self._connection = connection
        if self.is_interrupted:
            connection.close()
            raise Interrupted
        return connection


class CallWatcher:
    """The futures of one executor that are not done. Its thread runs only while there are some."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._transport = InterruptibleTransport(client._transport)
        self._lock = threading.Lock()
        self._futures: dict[int, dict[int, JobFuture[Any]]] = {}
        """By the id of the job or array, and then by index."""
        self._unsettled: dict[int, Indexes] = {}
        """The indexes of the jobs that have neither ended nor been held, by the id of the job or array."""
        self._running: dict[int, Indexes] = {}
        self._thread: threading.Thread | None = None
        self._has_new_calls = False
        self._is_in_long_wait = False
        self._is_idle = threading.Event()
        """Waiting for this is safe to interrupt with Ctrl-C, which joining a thread is not."""
        self._is_idle.set()

    def add(self, futures: Iterable[JobFuture[Any]]) -> list[JobFuture[Any]]:
        """Watches jobs of one submission. Returns their futures, which are the earlier ones for jobs that have one."""
        by_place = {parse_job_id(future.job_id): future for future in futures}
        number = next(iter(by_place))[0]
        added = Indexes.of((index or 0, index or 0) for _, index in by_place)
        with self._lock:
            known = self._futures.setdefault(number, {})
            watched = [known.setdefault(index or 0, future) for (_, index), future in by_place.items()]
            self._unsettled[number] = self._unsettled.get(number, Indexes()) | added
            self._has_new_calls = True
            if self._is_in_long_wait:
                self._transport.interrupt()
            if self._thread is None:
                self._is_idle.clear()
                self._thread = threading.Thread(target=self._run, name="refab-executor", daemon=True)
                self._thread.start()
        return watched

    def futures(self) -> list[JobFuture[Any]]:
        with self._lock:
            return [future for by_index in self._futures.values() for future in by_index.values()]

    def wait(self) -> None:
        """Returns when every future is done and its callbacks have run."""
        if threading.current_thread() is self._thread:
            raise RuntimeError("a future's callback cannot wait for its executor; use shutdown(wait=False)")
        self._is_idle.wait()

    def abandon(self, code: str, cause: str) -> None:
        """Stops watching, and gives each future an error that says so. The jobs go on."""
        with self._lock:
            futures = [future for by_index in self._futures.values() for future in by_index.values()]
            self._futures = {}
            self._unsettled = {}
            self._running = {}
            self._transport.interrupt()
        for future in futures:
            state = "running" if future.running() else "pending"
            if future._note_started():
                advice = f"Executor.future({future.job_id!r}) gives a new future for it"
                future.set_exception(
                    call_failed(future.job_id, state, code, f"is no longer watched: {cause}; {advice}")
                )

    def close(self) -> None:
        self._transport.close()

    def _run(self) -> None:
        unreachable_since = None
        while body := self._next_request():
            try:
                self._ask_and_apply(body)
                unreachable_since = None
            except Interrupted:
                continue
            except (Unreachable, TooFast) as error:
                if self._transport.is_interrupted:
                    continue
                # The jobs outlive any outage, so the futures do too.
                unreachable_since = unreachable_since or time.monotonic()
                if time.monotonic() - unreachable_since > WATCH_RETRY_TIMEOUT:
                    log.warning("refab: the futures are still waiting: %s", error)
                    unreachable_since = None
                time.sleep(RETRY_SECONDS)
            except BaseException as error:  # Otherwise the futures would wait for ever.
                self.abandon(
                    getattr(error, "code", "error"), str(error) if isinstance(error, RefabError) else repr(error)
                )

    def _next_request(self) -> dict[str, Any] | None:
        """Returns None if no future is left, and the thread must then end."""
        with self._lock:
            if not self._futures:
                self._thread = None
                self._is_in_long_wait = False
                self._is_idle.set()
                return None
            self._is_in_long_wait = not self._has_new_calls
            self._has_new_calls = False
            self._transport.is_interrupted = False
            numbers = list(self._unsettled)[:MOST_SUBMISSIONS]
            return {
                "calls": {number: _as_text(self._unsettled[number]) for number in numbers},
                "running": {number: _as_text(indexes) for number, indexes in self._running.items() if indexes},
                "patience": LONGEST_WAIT_SECONDS if self._is_in_long_wait else SHORT_WAIT_SECONDS,
            }

    def _ask_and_apply(self, body: dict[str, Any]) -> None:
        try:
            request = json.dumps(body).encode()
            reply = self._transport.call("POST", "/calls/wait", request, retry_timeout=0, patience=body["patience"])
        finally:
            self._is_in_long_wait = False
        changes = CallChanges.model_validate_json(reply, extra="ignore")
        for number, text in changes.started.items():
            self._note_started(number, Indexes.parse(text))
        for call in changes.settled:
            self._settle(call)
        if len(changes.settled) >= MANY_RESULTS:
            return
        with self._lock:
            outstanding = sum(map(len, self._futures.values()))
        time.sleep(min(max(0, outstanding - 1) * PAUSE_PER_CALL_SECONDS, LONGEST_PAUSE_SECONDS))

    def _note_started(self, number: int, indexes: Indexes) -> None:
        with self._lock:
            known = self._futures.get(number, {})
            futures = [known[index] for index in indexes if index in known]
            if futures:
                self._running[number] = self._running.get(number, Indexes()) | indexes
        for future in futures:
            future._note_started()

    def _settle(self, call: SettledCall) -> None:
        if not (future := self._futures.get(call.id, {}).get(call.index)):
            return
        result = call.result if has_usable_result(call) else None
        problem = None
        if result is None and has_usable_result(call):
            try:
                result = self._client._transport.call("GET", f"/jobs/{future.job_id}/result", retry_timeout=0)
            except Unreachable:
                raise  # The call is still listed, so the next reply has it again.
            except RefabError as error:
                problem = call_failed(future.job_id, call.state, "no-result", f"has ended, but {error}")
        if not self._forget(call) or (call.state == "cancelled" and future._note_cancelled()):
            return
        if future._note_started():
            value, exception = (None, problem) if problem else read_outcome(future.job_id, call, result)
            if exception is None:
                future.set_result(value)
            else:
                future.set_exception(exception)

    def _forget(self, call: SettledCall) -> bool:
        """Returns False if `abandon` has taken the future meanwhile."""
        with self._lock:
            if self._futures.get(call.id, {}).pop(call.index, None) is None:
                return False
            self._unsettled[call.id] -= Indexes.one(call.index)
            if call.id in self._running:
                self._running[call.id] -= Indexes.one(call.index)
            if not self._futures[call.id]:
                del self._futures[call.id], self._unsettled[call.id]
                self._running.pop(call.id, None)
            return True


def _as_text(indexes: Indexes) -> str:
    return str(Indexes(indexes.ranges[:MAX_RANGES]))
