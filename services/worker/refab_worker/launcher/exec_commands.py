"""Runs the commands of `refab exec` inside the launcher's job.

Each command gets a *supervisor*, which is a fork of the launcher. So the command inherits the job's cgroups, and is
measured and signalled with the job's other processes. The supervisor is a subreaper, which lets it end everything that
the command has started and nothing else.

The worker listens on a socket for each command, and gets two JSON messages there. The first has the worker's ends of
the command's streams attached, or else says why the command was `refused`. The second has the `exit_code`.
"""

import json
import os
import select
import signal
import socket
import termios
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, NoReturn

from refab_common.system.process_tree import become_subreaper
from refab_common.system.unix_users import UnixUser, acting_as
from refab_worker.launcher import processes
from refab_worker.launcher.limits import NEVER
from refab_worker.launcher.output import set_up_terminal, terminal_actions
from refab_worker.launcher.program import DEFAULT_SIGNALS, CannotStart, FileActions, Program

END_OF_INPUT = b"."
"""The worker sends this when the client has ended its input, and the supervisor then closes its own end of stdin.

A channel that is lost thus never looks to the command like the end of its input.
"""
HANG_UP_SECONDS = 1.0
"""The time between SIGHUP and SIGKILL for a command whose client has gone."""
KILL_INTERVAL_SECONDS = 0.02


class ExecRequest(NamedTuple):
    """The arguments of the order `exec`, after the ticket."""

    address: str
    command: list[str]
    replaced_words: int
    """If the job's command is wrapped in conda or a container, the number of its own words at the end. Otherwise 0."""
    size: tuple[int, int] | None
    term: str | None


class JobContext(NamedTuple):
    """What the job's own command was started with."""

    program: Program
    variables: dict[bytes, bytes]
    user: UnixUser | None


def refuse(address: str, reason: str) -> None:
    with suppress(OSError), _connect(address) as worker:
        worker.send(json.dumps({"refused": reason}).encode())


def _connect(address: str) -> socket.socket:
    worker = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
    worker.connect(address)
    return worker


class ExecCommands:
    """The launcher's record of one attempt's supervisors."""

    def __init__(self) -> None:
        self._stop_pipes: dict[int, int] = {}
        """By a supervisor's pid, the pipe on which it is told why to kill its command."""
        self._may_be_in_measurement = False
        """Whether a command has run since the job's memory was last measured."""
        self.ended_for_memory = False
        """Commands were killed for an overuse, and the job has not been measured without them since."""

    def start(self, request: ExecRequest, context: JobContext, straggler_seconds: float) -> None:
        stop_pipe, launchers_end = os.pipe()
        # Until the fork has its own handlers, a signal to it would be taken for one to the launcher.
        signal.pthread_sigmask(signal.SIG_BLOCK, DEFAULT_SIGNALS)
        try:
            if not (pid := os.fork()):
                _run_fork(stop_pipe, lambda: Supervisor(request, context, stop_pipe, straggler_seconds).run())
        except OSError:
            os.close(launchers_end)
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, DEFAULT_SIGNALS)
            os.close(stop_pipe)
        self._stop_pipes[pid] = launchers_end
        self._may_be_in_measurement = True

    def note_reaped(self, pid: int) -> None:
        if pid in self._stop_pipes:
            os.close(self._stop_pipes.pop(pid))

    def kill_all(self, reason: str) -> None:
        for pid, pipe in self._stop_pipes.items():
            with suppress(OSError):
                os.write(pipe, f"{reason}\n".encode())
                os.kill(pid, signal.SIGCONT)  # It may be stopped with the rest of a suspended job.

    def take_blame(self, is_over_memory: bool) -> bool:
        """Takes a measurement's result. Returns True if it is an overuse that the commands may have caused.

        They are then killed in place of the job. No new one may start until the job has been measured without them, so
        a job that is itself too large is still found out.
        """
        is_blamed = is_over_memory and self._may_be_in_measurement
        if is_blamed and not self.ended_for_memory:
            self.kill_all("the job used more memory than it asked for")
        self.ended_for_memory = is_blamed or (self.ended_for_memory and self._may_be_in_measurement)
        self._may_be_in_measurement = bool(self._stop_pipes)
        return is_blamed


def _as_a_batch_script_sees(variables: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """A batch script puts Refab's Slurm commands on its PATH as it starts, so that it never runs those of Slurm."""
    if b"REFAB_SLURM_PATH" not in variables:
        return variables
    visible = {name: value for name, value in variables.items() if name not in (b"REFAB_SCRIPT", b"REFAB_SLURM_PATH")}
    return visible | {b"PATH": variables[b"REFAB_SLURM_PATH"] + b":" + variables[b"PATH"]}


def _run_fork(kept_descriptor: int, work: Callable[[], None]) -> NoReturn:
    """Gives up the launcher's files, above all its lock on the journal. It never returns into the launcher's code."""
    try:
        signal.set_wakeup_fd(-1)
        os.closerange(3, kept_descriptor)
        os.closerange(kept_descriptor + 1, os.sysconf("SC_OPEN_MAX"))
        work()
    finally:
        os._exit(0)


class Supervisor:
    """The process that starts one command, ends its processes, and reports its exit code to the worker."""

    def __init__(self, request: ExecRequest, context: JobContext, stop_pipe: int, straggler_seconds: float) -> None:
        self._request = request
        self._context = context
        self._stop_pipe = stop_pipe
        self._straggler_seconds = straggler_seconds
        self._exit_code: int | None = None
        self._notice: str | None = None
        self._kill_at = NEVER
        become_subreaper()
        self._child_ended, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in DEFAULT_SIGNALS:  # Signals that are meant for the job reach this process too.
            signal.signal(number, (lambda *_: None) if number == signal.SIGCHLD else signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, DEFAULT_SIGNALS)
        self._worker = _connect(request.address)

    def run(self) -> None:
        streams, files = self._open_streams()
        try:
            pid = self._spawn(files)
        except CannotStart as error:
            _, exit_code, detail = error.args
            os.write(streams[-1], f"refab: {detail}\n".encode(errors="replace"))
            self._exit_code = exit_code or 126
        else:
            if not self._request.size:
                os.close(streams[0])  # Otherwise the worker could not tell that the command has closed its stdin.
            self._supervise(pid)
        # A socket that is closed with a message unread gives its peer an error ahead of the report.
        self._worker.shutdown(socket.SHUT_RD)
        self._next_from_worker()
        self._worker.send(json.dumps({"exit_code": self._exit_code, "notice": self._notice}).encode())

    def _open_streams(self) -> tuple[list[int], FileActions]:
        """Makes a terminal or three pipes, and sends the worker its ends. Returns the command's ends."""
        if size := self._request.size:
            master, slave = os.openpty()
            set_up_terminal(slave)
            termios.tcsetwinsize(master, size)
            workers_ends, streams = [master], [slave]
            files = terminal_actions(slave)
        else:
            stdin, stdout, stderr = os.pipe(), os.pipe(), os.pipe()
            workers_ends, streams = [stdin[1], stdout[0], stderr[0]], [stdin[0], stdout[1], stderr[1]]
            files = [(os.POSIX_SPAWN_DUP2, stream, number) for number, stream in enumerate(streams)]
        if user := self._context.user:
            for stream in streams:
                os.fchown(stream, user.uid, -1)  # The user could otherwise not open it again as /dev/stdout.
        socket.send_fds(self._worker, [b"{}"], workers_ends)
        self._input, *outputs = workers_ends
        for end in outputs:
            os.close(end)
        return streams, files

    def _spawn(self, files: FileActions) -> int:
        request, job = self._request, self._context
        wrapper = job.program.command[: -request.replaced_words] if request.replaced_words else []
        variables = _as_a_batch_script_sees(job.variables)
        if request.size:
            variables = variables | {b"TERM": os.fsencode(request.term or "xterm")}
        with acting_as(job.user, to_spawn=True):
            return job.program.with_command(wrapper + request.command, request.size).spawn(variables, files)

    def _supervise(self, pid: int) -> None:
        """Returns when none of the command's processes remains."""
        poll = select.poll()
        for watched in (self._child_ended, self._stop_pipe, self._worker):
            poll.register(watched, select.POLLIN)
        while self._reap(pid):
            if time.monotonic() >= self._kill_at:
                processes.signal_all(signal.SIGKILL)
                self._kill_at = time.monotonic() + KILL_INTERVAL_SECONDS
            wait = self._kill_at - time.monotonic()
            for descriptor, _ in poll.poll(None if wait == NEVER else max(0, wait * 1000)):
                if descriptor == self._child_ended:
                    os.read(descriptor, 4096)
                elif descriptor == self._stop_pipe:
                    poll.unregister(descriptor)
                    reason = os.read(descriptor, 4096).decode().partition("\n")[0] or "the job's launcher has died"
                    self._notice = f"the command was killed, because {reason}" if self._exit_code is None else None
                    self._kill_within(0)
                elif self._next_from_worker() == END_OF_INPUT:
                    os.close(self._input)
                else:  # The worker has closed the channel, or has died.
                    poll.unregister(descriptor)
                    processes.signal_all(signal.SIGHUP)
                    self._kill_within(HANG_UP_SECONDS)

    def _next_from_worker(self) -> bytes:
        with suppress(OSError):
            return self._worker.recv(1)
        return b""

    def _kill_within(self, seconds: float) -> None:
        self._kill_at = min(self._kill_at, time.monotonic() + seconds)

    def _reap(self, main_pid: int) -> bool:
        """Collects the children that have ended. Returns whether any remains."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            if pid == main_pid:
                code = os.waitstatus_to_exitcode(status)
                self._exit_code = code if code >= 0 else 128 - code
                self._kill_within(self._straggler_seconds)
