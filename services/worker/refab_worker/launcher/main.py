"""The launcher's loop. It alone decides whether a queued job starts or is returned."""

import fcntl
import json
import os
import resource
import select
import signal
import socket
import sys
import time
from collections import deque
from contextlib import suppress

from refab_common.batching import LAUNCHER_REPORT_DELAY_SECONDS
from refab_worker.launcher import processes
from refab_worker.launcher.attempt import Attempt, CannotStart, Program, Variables
from refab_worker.launcher.cgroup_membership import CgroupMembership
from refab_worker.launcher.device_sockets import DeviceSockets
from refab_worker.launcher.limits import NEVER
from refab_worker.launcher.output import Output, Terminal

URGENT, ROUTINE = b"!", b"."
SHOWN, CLOGGED, CLEAR = b"o", b"[", b"]"
"""A terminal has new output, has too many keys waiting, or takes keys again."""

BACKLOG_BYTES = 1 << 16

encode = json.JSONEncoder(separators=(",", ":")).encode


class Launcher:
    def __init__(self, worker: socket.socket, enclosure: CgroupMembership, grace: float, patience: float) -> None:
        self._enclosure, self._grace, self._patience = enclosure, grace, patience
        self._pace = self._pace_until = 0.0
        self._poll = select.poll()
        self._worker: socket.socket | None = None
        self._listener: socket.socket | None = None
        self._journal: int | None = None
        self._queue: deque[tuple[int, str, int, Program]] = deque()
        self._known: set[int] = set()
        self._attempt: Attempt | None = None
        self._pipes: dict[int, Output] = {}
        self._ending = self._terminated = False
        self._nudge_at = NEVER
        self._null = os.open(os.devnull, os.O_RDONLY)
        self._signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        self._poll.register(self._signals, select.POLLIN)
        self._attach(worker)

    def run(self) -> None:
        # With no worker and no job, the journal says all there is to say.
        while (self._worker and not self._terminated) or self._attempt:
            wait = min(self._nudge_at, self._deadline()) - time.monotonic()
            for descriptor, _ in self._poll.poll(None if wait == NEVER else max(0, wait * 1000)):
                self._on_ready(descriptor)
            self._advance(time.monotonic())

    def _deadline(self) -> float:
        if not self._attempt:
            return NEVER
        return min(self._attempt.deadline, self._attempt.began + self._patience if self._queue else NEVER)

    def _on_ready(self, descriptor: int) -> None:
        if isinstance(output := self._pipes.get(descriptor), Terminal):
            self._show(output)
            self._feed(output)
        elif output:
            first = not output.length
            if not output.copy():
                self._poll.unregister(descriptor)
                del self._pipes[descriptor]
            elif first:
                self._write("output")
        elif descriptor == self._signals:
            if signal.SIGTERM in os.read(descriptor, 4096):
                self._terminated = True
                if self._attempt:
                    self._attempt.stop("lost")  # It may be the job's own doing, so it has to count.
                self._order_end()
            if self._attempt and self._attempt.reap():
                self._finish(self._attempt)
        elif self._listener and descriptor == self._listener.fileno():
            self._attach(self._listener.accept()[0])
        elif self._worker and descriptor == self._worker.fileno():
            self._receive(self._worker)

    def _advance(self, now: float) -> None:
        if attempt := self._attempt:
            attempt.enforce(now)
            self._sample(attempt, now)
            if self._queue and now >= attempt.began + self._patience:
                self._order_recall([ticket for ticket, *_ in self._queue], False)
        while self._queue and not self._attempt:
            self._start(*self._queue.popleft())
        if self._ending and not self._attempt:
            self._end_shift()
        if self._nudge_at < NEVER and (now >= self._nudge_at or not self._attempt):
            urgent, self._nudge_at = not self._attempt or not self._nudge_at, NEVER
            self._tell(URGENT if urgent else ROUTINE)

    def _tell(self, sign: bytes) -> None:
        if self._worker:
            with suppress(OSError):
                self._worker.send(sign)

    def _write(self, *entry: object) -> None:
        if self._journal is not None:
            line = encode(entry).encode() + b"\n"
            if os.write(self._journal, line) < len(line):
                raise OSError("the journal's disk is full")
            self._nudge_at = min(self._nudge_at, time.monotonic() + LAUNCHER_REPORT_DELAY_SECONDS)

    # Jobs

    def _sample(self, attempt: Attempt, now: float) -> None:
        meter, limits = attempt.meter, attempt.limits
        children, suspended = meter.children, limits.suspended
        if attempt.sample(now, self._pace if now < self._pace_until else 0):
            self._write("usage", attempt.ticket, time.time(), meter.peak, attempt.usage())
        if meter.children != children and meter.children != [attempt.pid]:
            self._write("children", time.time(), meter.children)
        if limits.suspended and limits.suspended != suspended:
            self._write("suspended", attempt.ticket, limits.suspended, meter.peak)

    def _start(self, ticket: int, job: str, number: int, program: Program) -> None:
        self._write("intent", ticket, job, number, program.profile)
        attempt, at = (
            Attempt(ticket, job, number, program, self._spool, self._grace, self._enclosure.gauge),
            time.time(),
        )
        try:
            pid = attempt.start(self._variables, self._null, self._loans)
        except CannotStart as error:
            for output in attempt.outputs:
                output.finish(at_end=True)
            self._write("exited", ticket, at, error.outcome, error.exit_code, error.detail, None, 0, 0, None)
            return
        self._write("started", ticket, at, pid)
        if attempt.terminal:
            self._nudge_at = 0  # Someone is waiting to type.
        self._attempt = attempt
        for output in attempt.outputs:
            self._pipes[output.pipe] = output
            self._poll.register(output.pipe, select.POLLIN)

    def _finish(self, attempt: Attempt) -> None:
        for output in attempt.outputs:
            if still_open := self._pipes.pop(output.pipe, None):
                self._poll.unregister(output.pipe)
            output.finish(at_end=not still_open)
        if attempt.terminal:
            self._tell(SHOWN + CLEAR)
        self._attempt = None
        result = attempt.result()
        self._write("exited", attempt.ticket, time.time(), *result)

    # Terminals

    def _show(self, terminal: Terminal) -> None:
        first = not terminal.length
        with suppress(BlockingIOError):
            terminal.copy()
            self._tell(SHOWN)
            if first:
                self._write("output")

    def _feed(self, terminal: Terminal) -> None:
        if terminal.backlog:
            terminal.feed()
            self._poll.modify(terminal.pipe, select.POLLIN | (select.POLLOUT if terminal.backlog else 0))
            self._tell(CLOGGED if len(terminal.backlog) > BACKLOG_BYTES else CLEAR)

    def _order_type(self, ticket: int, offset: int, keys: str, size: tuple[int, int] | None) -> None:
        if self._attempt and self._attempt.ticket == ticket and (terminal := self._attempt.terminal):
            if size:
                terminal.resize(*size)
            terminal.type(offset, bytes.fromhex(keys))
            self._feed(terminal)

    # Orders

    def _attach(self, worker: socket.socket | None) -> None:
        """Orders that an earlier worker left unread go with it. Its successor recalls those jobs."""
        if self._worker:
            self._poll.unregister(self._worker)
            self._worker.close()
        self._worker, self._unread = worker, b""
        if worker:
            worker.setblocking(False)
            self._poll.register(worker, select.POLLIN)

    def _receive(self, worker: socket.socket) -> None:
        try:
            data = worker.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._attach(None)
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            order, *arguments = json.loads(line)
            getattr(self, f"_order_{order}")(*arguments)

    def _order_serve(
        self, journal: str, address: str, spool: str, variables: Variables, confined_to: list[str], lent: list[str]
    ) -> None:
        self._journal = os.open(journal, os.O_WRONLY | os.O_APPEND)
        fcntl.flock(self._journal, fcntl.LOCK_EX)
        if os.fstat(self._journal).st_size:
            sys.exit()  # This order is from a worker that died, and its successor has given the shift up.
        self._enclosure.enter(confined_to)
        if self._enclosure.cgroup:
            self._write("cgroup", self._enclosure.cgroup)
            self._nudge_at = NEVER  # It matters only once the launcher is gone.
        self._listener = socket.socket(socket.AF_UNIX)
        with suppress(FileNotFoundError):
            os.unlink(address)
        self._listener.bind(address)
        self._listener.listen()
        self._poll.register(self._listener, select.POLLIN)
        self._spool, self._variables, self._known = spool, variables, set()
        self._loans = DeviceSockets(lent)

    def _order_run(self, description: dict[str, object], jobs: list[tuple[int, str, int]]) -> None:
        program = Program(**description)  # type: ignore[arg-type]
        if self._journal is not None and not self._ending:
            self._queue += [(ticket, job, number, program) for ticket, job, number in jobs if ticket not in self._known]
            self._known.update(ticket for ticket, *_ in jobs)

    def _order_recall(self, tickets: list[int], stop: bool, grace: float | None = None) -> None:
        wanted = set(tickets)
        returned = (wanted - self._known) | (wanted & {ticket for ticket, *_ in self._queue})
        self._known |= wanted
        self._queue = deque(entry for entry in self._queue if entry[0] not in returned)
        if returned:
            self._write("returned", sorted(returned))
            self._nudge_at = 0
        if stop and self._attempt and self._attempt.ticket in wanted:
            self._attempt.stop("stopped", grace)

    def _order_resume(self, ticket: int, resource: str) -> None:
        if self._attempt and self._attempt.ticket == ticket and self._attempt.limits.suspended == resource:
            self._attempt.resume()

    def _order_pace(self, seconds: float, until: float) -> None:
        self._pace, self._pace_until = seconds, until

    def _order_end(self) -> None:
        self._ending = self._journal is not None
        self._queue.clear()
        if self._attempt:
            self._attempt.stop("interrupted")

    def _end_shift(self) -> None:
        self._loans.lend_to(None)
        self._enclosure.leave()
        self._write("ended")
        if self._listener and self._journal is not None:
            self._poll.unregister(self._listener)
            self._listener.close()
            os.close(self._journal)
        self._listener, self._journal, self._ending = None, None, False


def main() -> None:
    processes.become_subreaper()
    if not os.getuid():
        processes.drop_ambient_capabilities()
    # The worker raises its own limit, which jobs should not inherit: `select` fails on high descriptors.
    resource.setrlimit(resource.RLIMIT_NOFILE, (int(sys.argv[3]), resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    worker = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    enclosure = CgroupMembership(*sys.argv[4:])
    try:
        Launcher(worker, enclosure, grace=float(sys.argv[1]), patience=float(sys.argv[2])).run()
    finally:
        processes.signal_all(signal.SIGKILL)
        enclosure.close()
