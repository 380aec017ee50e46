"""The launcher's entry point and its event loop.

The worker sends *orders* over a socket. The launcher appends what happens to a file, its *journal*, and sends the
worker a one-byte *sign* when there is something to read. The package's docstring lists the orders and the entries.
"""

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
from typing import Any

from refab_common.batching import BUSY_LAUNCHER_DELAY_SECONDS, LAUNCHER_REPORT_DELAY_SECONDS
from refab_common.system.process_tree import become_subreaper
from refab_worker.launcher import processes, signs
from refab_worker.launcher.attempt import Attempt
from refab_worker.launcher.cgroup_membership import CgroupMembership
from refab_worker.launcher.device_sockets import DeviceSockets
from refab_worker.launcher.exec_commands import ExecRequest, refuse
from refab_worker.launcher.limits import NEVER
from refab_worker.launcher.meter import GpuSample
from refab_worker.launcher.output import Output, Terminal
from refab_worker.launcher.program import CannotStart, Program, Variables
from refab_worker.launcher.python_calls.call_attempt import CallAttempt
from refab_worker.launcher.python_calls.interpreter import Interpreter
from refab_worker.launcher.temporary_folder import remove_spare_folders

BACKLOG_BYTES = 1 << 16
"""With more keys than this waiting for a terminal, the worker is told to send no more."""

LOW_WORK_SECONDS = 0.012
"""With less work than this in its queue, the launcher reports at once, so that more arrives before it runs out."""

encode = json.JSONEncoder(separators=(",", ":")).encode


class Launcher:
    """The launcher's event loop. It owns the queue of jobs, the running attempt and the journal.

    It alone decides whether a queued job starts or is returned, so a job that the worker recalls is never both.
    Each method `_order_NAME` carries out one of the orders that this package's docstring lists.
    """

    def __init__(self, worker: socket.socket, cgroups: CgroupMembership, grace: float, queue_timeout: float) -> None:
        self._cgroups = cgroups
        self._grace = grace
        self._queue_timeout = queue_timeout
        """How long a job may run before the jobs that are queued behind it are returned."""
        self._pace = self._pace_until = 0.0
        """The least number of seconds between usage samples, and the time until which that applies."""
        self._poll = select.poll()
        self._worker: socket.socket | None = None
        self._listener: socket.socket | None = None
        self._journal: int | None = None
        self._queue: deque[tuple[int, str, int, Program]] = deque()
        self._seen: set[int] = set()
        """The tickets that have been queued or returned. None of them is ever queued again."""
        self._time_limits: dict[int, float | None] = {}
        """The time limits that were changed before their jobs started, by ticket."""
        self._has_reported_low_work = False
        self._attempt: Attempt | None = None
        self._last_program: Program | None = None
        self._interpreter: Interpreter | None = None
        self._pipes: dict[int, Output] = {}
        self._ending = self._terminated = False
        """Whether the allocation is to end, and whether the launcher itself has received SIGTERM."""
        self._send_sign_at = NEVER
        """When to tell the worker that the journal has new lines. 0 means at once."""
        self._output_announced_until = 0.0
        self._null = os.open(os.devnull, os.O_RDONLY)
        self._signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        self._poll.register(self._signals, select.POLLIN)
        self._attach(worker)

    def run(self) -> None:
        # With no worker and no job it can exit, since the next worker finds everything in the journal.
        while (self._worker and not self._terminated) or self._attempt:
            wait = min(self._send_sign_at, self._deadline()) - time.monotonic()
            for descriptor, _ in self._poll.poll(None if wait == NEVER else max(0, wait * 1000)):
                self._on_ready(descriptor)
            self._advance(time.monotonic())
        self._close_interpreter()

    def _deadline(self) -> float:
        if not self._attempt:
            return NEVER
        return min(self._attempt.deadline, self._attempt.began + self._queue_timeout if self._queue else NEVER)

    def _on_ready(self, descriptor: int) -> None:
        if isinstance(output := self._pipes.get(descriptor), Terminal):
            self._read_terminal(output)
            self._feed_terminal(output)
        elif output:
            first = not output.length
            with suppress(BlockingIOError):  # The job can read from its own pipe.
                output.copy()
                self._announce_output(first)
        elif descriptor == self._signals:
            if signal.SIGTERM in os.read(descriptor, 4096):
                self._terminated = True
                if self._attempt:
                    self._attempt.stop("lost")  # The job itself may have sent it, so it uses up a retry.
                self._order_end()
            if self._attempt and self._attempt.reap():
                self._finish(self._attempt)
        elif self._listener and descriptor == self._listener.fileno():
            self._attach(self._listener.accept()[0])
            self._send_sign(signs.CAN_EXEC + signs.CAN_MEASURE_GPUS)
        elif self._worker and descriptor == self._worker.fileno():
            self._receive(self._worker)
        elif self._attempt and self._attempt.reap():  # The warm interpreter has answered.
            self._finish(self._attempt)

    def _advance(self, now: float) -> None:
        """Does whatever is due: enforces limits, starts the next job, ends the allocation, tells the worker."""
        if (attempt := self._attempt) and now >= self._deadline():
            attempt.enforce(now)
            self._sample(attempt, now)
            if self._queue and now >= attempt.began + self._queue_timeout:
                self._order_recall([ticket for ticket, *_ in self._queue], stop=False)
        while self._queue and not self._attempt:
            self._start(*self._queue.popleft())
        if self._ending and not self._attempt:
            self._end_allocation()
        if self._send_sign_at < NEVER and (now >= self._send_sign_at or not self._attempt):
            urgent = not self._attempt or self._send_sign_at == 0
            self._send_sign_at = NEVER
            self._send_sign(signs.READ_NOW if urgent else signs.READ_SOON)

    def _send_sign(self, sign: bytes) -> None:
        if self._worker:
            with suppress(OSError):
                self._worker.send(sign)

    def _announce_output(self, is_first: bool) -> None:
        if is_first:
            self._write_journal("output")
        elif (now := time.monotonic()) >= self._output_announced_until:
            self._output_announced_until = now + signs.MORE_OUTPUT_SECONDS
            self._send_sign(signs.MORE_OUTPUT)

    def _write_journal(self, *entry: object) -> None:
        self._write_line(encode(entry))

    def _write_line(self, text: str) -> None:
        """Appends an entry that is already JSON, which is ASCII. Formatting a simple one by hand is much faster."""
        if self._journal is not None:
            if os.write(self._journal, f"{text}\n".encode()) <= len(text):
                raise OSError("the journal's disk is full")
            if self._send_sign_at == NEVER:
                delay = BUSY_LAUNCHER_DELAY_SECONDS if self._queue else LAUNCHER_REPORT_DELAY_SECONDS
                self._send_sign_at = time.monotonic() + delay

    # Jobs

    def _sample(self, attempt: Attempt, now: float) -> None:
        meter, limits = attempt.meter, attempt.limits
        children, suspended = meter.children, limits.suspended
        if attempt.sample(now, self._pace if now < self._pace_until else 0):
            self._write_journal("usage", attempt.ticket, time.time(), meter.peak, attempt.usage())
        if meter.children != children and meter.children != [attempt.pid]:
            self._write_journal("children", time.time(), meter.children)
        if limits.suspended and limits.suspended != suspended:
            self._write_journal("suspended", attempt.ticket, limits.suspended, meter.peak)

    def _start(self, ticket: int, job: str, number: int, program: Program) -> None:
        self._write_line(f'["intent",{ticket},{encode(job)},{number},{encode(program.profile)}]')
        if self._last_program:
            program.reuse_variables_of(self._last_program)
        self._last_program = program
        attempt = self._new_attempt(ticket, job, number, program)
        if ticket in self._time_limits:
            attempt.change_time_limit(self._time_limits.pop(ticket))
        # A call's warm interpreter is Refab's process, so it comes on top of the job's own.
        attempt.process_limit = self._cgroups.limit_processes(program.max_processes, extra=int(bool(program.call)))
        at = time.time()
        try:
            pid = attempt.start(self._variables, self._null, self._sockets)
        except CannotStart as error:
            attempt.remove_folders()
            for output in attempt.outputs:
                output.close()
            self._write_journal("exited", ticket, at, *error.args, None, 0, 0, None)
            return
        self._write_line(f'["started",{ticket},{at},{pid}]')
        if attempt.terminal:
            self._send_sign_at = 0  # Someone is waiting to type.
        self._attempt = attempt
        for output in attempt.outputs:
            self._pipes[output.pipe] = output
            self._poll.register(output.pipe, select.POLLIN)

    def _new_attempt(self, ticket: int, job: str, number: int, program: Program) -> Attempt:
        if self._interpreter and not self._interpreter.can_run(program):
            self._close_interpreter()
        if not program.call:
            return Attempt(ticket, job, number, program, self._spool, self._grace, self._cgroups.gauge)
        self._interpreter = self._interpreter or Interpreter(program)
        attempt = CallAttempt(ticket, job, number, program, self._spool, self._grace, self._cgroups.gauge)
        attempt.use(self._interpreter, self._poll)
        return attempt

    def _close_interpreter(self) -> None:
        if self._interpreter:
            self._interpreter.close()
        self._interpreter = None

    def _finish(self, attempt: Attempt) -> None:
        readable = dict(self._poll.poll(0))
        for output in attempt.outputs:
            del self._pipes[output.pipe]
            self._poll.unregister(output.pipe)
            if output.pipe in readable:
                output.drain()
            output.close()
        if attempt.terminal:
            self._send_sign(signs.TERMINAL_OUTPUT + signs.TERMINAL_READY)
        self._attempt = None
        result = attempt.result()
        if isinstance(attempt, CallAttempt) and attempt.has_result:
            content = f',"{attempt.small_result.hex()}"' if attempt.small_result else ""
            self._write_line(f'["result",{attempt.ticket}{content}]')
        self._write_journal("exited", attempt.ticket, time.time(), *result)
        if not self._has_reported_low_work and len(self._queue) * (time.monotonic() - attempt.began) < LOW_WORK_SECONDS:
            self._has_reported_low_work = True
            self._send_sign_at = 0

    # Terminals

    def _read_terminal(self, terminal: Terminal) -> None:
        first = not terminal.length
        with suppress(BlockingIOError):
            terminal.copy()
            self._send_sign(signs.TERMINAL_OUTPUT)
            self._announce_output(first)

    def _feed_terminal(self, terminal: Terminal) -> None:
        if terminal.backlog:
            terminal.feed()
            self._poll.modify(terminal.pipe, select.POLLIN | (select.POLLOUT if terminal.backlog else 0))
            self._send_sign(signs.TERMINAL_FULL if len(terminal.backlog) > BACKLOG_BYTES else signs.TERMINAL_READY)

    def _order_type(self, ticket: int, offset: int, keys: str, size: tuple[int, int] | None) -> None:
        if self._attempt and self._attempt.ticket == ticket and (terminal := self._attempt.terminal):
            if size:
                terminal.resize(*size)
            terminal.type(offset, bytes.fromhex(keys))
            self._feed_terminal(terminal)

    # Orders

    def _attach(self, worker: socket.socket | None) -> None:
        """Switches to a new worker. Unread orders of the old one are dropped, and the new one recalls their jobs."""
        if self._worker:
            self._poll.unregister(self._worker)
            self._worker.close()
        self._worker = worker
        self._unread = b""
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
        self, journal: str, address: str, spool: str, variables: Variables, cgroups: list[str], sockets: list[str]
    ) -> None:
        self._journal = os.open(journal, os.O_WRONLY | os.O_APPEND)
        fcntl.flock(self._journal, fcntl.LOCK_EX)
        if os.fstat(self._journal).st_size:
            sys.exit()  # This order is from a worker that died, and its successor has taken the journal over.
        self._cgroups.enter(cgroups)
        if self._cgroups.cgroup:
            self._write_journal("cgroup", self._cgroups.cgroup)
            self._send_sign_at = NEVER  # The worker needs that line only if the launcher dies.
        self._listener = socket.socket(socket.AF_UNIX)
        with suppress(FileNotFoundError):
            os.unlink(address)
        self._listener.bind(address)
        self._listener.listen()
        self._poll.register(self._listener, select.POLLIN)
        self._spool = spool
        self._variables = variables
        self._seen = set()
        self._time_limits = {}
        self._sockets = DeviceSockets(sockets)

    def _order_run(self, description: dict[str, object], jobs: list[tuple[int, str, int]]) -> None:
        program = Program(**description)
        if self._journal is not None and not self._ending:
            self._queue += [(ticket, job, number, program) for ticket, job, number in jobs if ticket not in self._seen]
            self._has_reported_low_work = False
            self._seen.update(ticket for ticket, *_ in jobs)

    def _order_recall(self, tickets: list[int], stop: bool, grace: float | None = None, warning: float = 0) -> None:
        wanted = set(tickets)
        returned = (wanted - self._seen) | (wanted & {ticket for ticket, *_ in self._queue})
        self._seen |= wanted
        self._queue = deque(entry for entry in self._queue if entry[0] not in returned)
        if returned:
            self._write_journal("returned", sorted(returned))
            self._send_sign_at = 0
        if stop and self._attempt and self._attempt.ticket in wanted:
            self._attempt.stop("stopped", grace, warning)

    def _order_signal(self, addressee: int | list[int], name: str, target: str) -> None:
        """The addressee is a ticket, or a ticket and the number of one of its steps."""
        ticket, step = addressee if isinstance(addressee, list) else (addressee, None)
        if self._attempt and self._attempt.ticket == ticket:
            self._attempt.send_signal(name, target, step)

    def _order_resume(self, ticket: int, resource: str) -> None:
        if self._attempt and self._attempt.ticket == ticket and self._attempt.limits.suspended == resource:
            self._attempt.resume()

    def _order_time_limit(self, ticket: int, seconds: float | None) -> None:
        if self._attempt and self._attempt.ticket == ticket:
            self._attempt.change_time_limit(seconds)
        else:  # The job may arrive later, once its files are staged.
            self._time_limits[ticket] = seconds

    def _order_exec(self, ticket: int, fields: dict[str, Any]) -> None:
        request = ExecRequest(**fields)
        if self._attempt and self._attempt.ticket == ticket:
            self._attempt.exec(request)
        else:
            refuse(request.address, "its command has ended")

    def _order_gpu(
        self, ticket: int, samples: list[list[Any]], idle_warning: float, idle_timeout: float | None
    ) -> None:
        if not (attempt := self._attempt) or attempt.ticket != ticket or not attempt.gpu_meter:
            return
        was_suspended = attempt.limits.suspended
        if attempt.add_gpu_samples([GpuSample(*sample) for sample in samples], idle_warning, idle_timeout or NEVER):
            self._write_journal("usage", ticket, time.time(), attempt.meter.peak, attempt.usage())
        if attempt.limits.suspended and not was_suspended:
            self._write_journal("suspended", ticket, attempt.limits.suspended, attempt.gpu_meter.peak)

    def _order_pace(self, seconds: float, until: float) -> None:
        self._pace, self._pace_until = seconds, until

    def _order_end(self) -> None:
        self._ending = self._journal is not None
        self._queue.clear()
        if self._attempt:
            self._attempt.stop("interrupted")

    def _end_allocation(self) -> None:
        self._close_interpreter()
        remove_spare_folders()
        self._sockets.lend_to(None)
        self._cgroups.leave()
        self._write_journal("ended")
        if self._listener and self._journal is not None:
            self._poll.unregister(self._listener)
            self._listener.close()
            os.close(self._journal)
        self._listener = self._journal = self._last_program = None
        self._ending = False


def main() -> None:
    """The arguments are the stop grace, the queue timeout, the jobs' file limit and a `CgroupLocation`'s fields."""
    become_subreaper()
    signal.signal(signal.SIGXCPU, signal.SIG_IGN)  # It has a job's limit on CPU time while it spawns that job.
    if not os.getuid():
        processes.drop_ambient_capabilities()
    # The worker raises its own limit, which jobs should not inherit: `select` fails on high descriptors.
    resource.setrlimit(resource.RLIMIT_NOFILE, (int(sys.argv[3]), resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    worker = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    cgroups = CgroupMembership(*sys.argv[4:])
    try:
        Launcher(worker, cgroups, grace=float(sys.argv[1]), queue_timeout=float(sys.argv[2])).run()
    finally:
        processes.signal_all(signal.SIGKILL)
        remove_spare_folders()
        cgroups.close()
