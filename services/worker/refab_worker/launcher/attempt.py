"""One running job: its processes, its output, its memory and its time limit."""

import errno
import json
import os
import shutil
import signal
import time

from refab_common.system.unix_users import NoUnixUser, UnixUser, acting_as, choose_user
from refab_worker.launcher import processes
from refab_worker.launcher.device_sockets import DeviceSockets
from refab_worker.launcher.gauges import Gauge
from refab_worker.launcher.limits import NEVER, Limits
from refab_worker.launcher.meter import Meter
from refab_worker.launcher.output import Output, Terminal, redirect
from refab_worker.launcher.user_files import UserFiles

STRAGGLER_SECONDS = 0.25
"""What the main process leaves behind may be finishing its output, as `tee` does."""

DEFAULT_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)

Variables = dict[str, str | None]
"""None keeps the submitter's value from the job."""

FileActions = list[tuple[int | str, ...]]


class CannotStart(Exception):
    def __init__(self, outcome: str, exit_code: int | None, detail: str) -> None:
        self.outcome, self.exit_code, self.detail = outcome, exit_code, detail


class Program:
    def __init__(
        self,
        command: list[str],
        folder: str,
        environment: str | None,
        time_limit: float | None,
        terminal: dict[str, int] | None = None,
        variables: dict[str, str] | None = None,
        streams: dict[str, object] | None = None,
        stop_signal: int | None = None,
        limits: dict[str, object] | None = None,
        profile: str = "",
        unix_user: str | None = None,
        allow_root: bool = False,
    ) -> None:
        self.unix_user, self.allow_root = unix_user, allow_root
        self.streams, self.stop_signal = streams, stop_signal or signal.SIGTERM
        self.limits, self.profile = limits or {}, profile
        self.command, self.folder, self.environment, self.time_limit = command, folder, environment, time_limit
        self.terminal, self._on_top = terminal, variables or {}
        self._variables: dict[bytes, bytes] | None = None
        self._executable: str | None = None

    def variables(self, of_shift: Variables, user: UnixUser | None) -> dict[bytes, bytes]:
        if self._variables is None:
            variables = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": user.home if user else os.path.expanduser("~")}
            if self.environment:
                try:
                    with open(self.environment, "rb") as file:
                        variables |= json.load(file)
                except (OSError, ValueError) as error:
                    raise CannotStart("cannot-start", 126, "its environment is missing from the file store") from error
            if user:
                if variables.get("USER") != user.name:  # The submitter's home is that of another account.
                    variables["HOME"] = user.home
                variables["USER"] = variables["LOGNAME"] = user.name
            if self.terminal:
                variables.setdefault("TERM", "xterm")
            final = {**variables, **self._on_top, "REFAB_ARRAY_INDEX": None, "PWD": self.folder, **of_shift}
            self._variables = {os.fsencode(k): os.fsencode(value) for k, value in final.items() if value is not None}
        return self._variables

    def spawn(self, variables: dict[bytes, bytes], files: FileActions) -> int:
        try:
            os.chdir(self.folder)
        except OSError as error:
            raise CannotStart("missing-folder", None, f"cannot enter {self.folder} ({error.strerror})") from error
        name = self.command[0]
        try:
            if self._executable is None:
                self._executable = name if "/" in name else shutil.which(name, path=os.fsdecode(variables[b"PATH"]))
            if self._executable is None:
                raise FileNotFoundError(errno.ENOENT, "not found in its PATH")
            try:
                return self._spawn(self._executable, self.command, variables, files)
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
                # As shells do for a script without a #! line.
                return self._spawn("/bin/sh", ["sh", self._executable, *self.command[1:]], variables, files)
        except OSError as error:
            cause, missing = error.strerror, error.errno == errno.ENOENT
            if missing and self._executable and os.path.exists(self._executable):
                cause = "its interpreter is missing; check its #! line, also for a Windows line ending"
            raise CannotStart("cannot-start", 127 if missing else 126, f"cannot run {name:.200} ({cause})") from error
        finally:
            os.chdir("/")

    def _spawn(self, path: str, command: list[str], variables: dict[bytes, bytes], files: FileActions) -> int:
        if self.terminal:
            return os.posix_spawn(path, command, variables, file_actions=files, setsid=True, setsigdef=DEFAULT_SIGNALS)
        return os.posix_spawn(path, command, variables, file_actions=files, setpgroup=0, setsigdef=DEFAULT_SIGNALS)


class Attempt:
    def __init__(
        self, ticket: int, job: str, number: int, program: Program, spool: str, grace: float, gauge: Gauge
    ) -> None:
        self.ticket, self._job, self._number, self._program = ticket, job, number, program
        self._grace = self._usual_grace = grace
        stdout, stderr = f"{spool}/{job}-{number}.stdout", f"{spool}/{job}-{number}.stderr"
        self.terminal = Terminal(stdout, **program.terminal) if program.terminal else None
        self.outputs = [self.terminal or Output(stdout), Output(stderr)]
        self.outcome = "exited"
        self._status: int | None = None
        self.began = time.monotonic()
        self.meter = Meter(gauge, self.began)
        self.limits = Limits(self.began, **program.limits)  # type: ignore[arg-type]
        self._look_at = self.meter.look_at
        self._limit_at = self.began + (program.time_limit or NEVER)
        self._signal_at, self._signal = NEVER, signal.SIGTERM
        self._script_folder: tuple[str, UnixUser | None] | None = None

    def start(self, of_shift: Variables, null: int, loans: DeviceSockets) -> int:
        stdin, program = None, self._program
        try:
            user = choose_user(program.unix_user, program.allow_root)
            loans.lend_to(user)
            if user:
                for output in self.outputs:
                    output.lend_to(user)
            if program.streams:
                with acting_as(user):
                    stdin = self._redirect(of_shift)
            own = {b"REFAB_JOB_ID": self._job.encode(), b"REFAB_ATTEMPT": b"%d" % self._number}
            if index := self._job.partition(".")[2]:
                own[b"REFAB_ARRAY_INDEX"] = index.encode()
            variables, files = program.variables(of_shift, user) | own, self._files(stdin or null)
            if b"REFAB_SCRIPT" in variables:  # A batch script makes the folder, but cannot remove it after a SIGKILL.
                self._script_folder = (f"/tmp/refab-script-{os.urandom(12).hex()}", user)
                variables[b"REFAB_SCRIPT_FOLDER"] = self._script_folder[0].encode()
            # A fork, which could change ids in the child alone, would cost more than all the rest of a short job.
            with acting_as(user, to_spawn=True):
                self.pid = program.spawn(variables, files)
            return self.pid
        except NoUnixUser as error:
            raise CannotStart("no-unix-user", None, str(error)) from error
        finally:
            if stdin:
                os.close(stdin)
            for output in self.outputs:
                if output is not self.terminal:
                    os.close(output.job_end)

    def _redirect(self, of_shift: Variables) -> int | None:
        streams, folder, node = self._program.streams or {}, self._program.folder, of_shift.get("REFAB_NODE") or ""
        if not os.path.isdir(folder):
            return None  # The spawn reports it, and a file's parents must not make it.
        try:
            return redirect(self.outputs[0], self.outputs[1], UserFiles(streams, folder, self._job, self._number, node))
        except OSError as error:
            raise CannotStart("cannot-start", 126, f"cannot open {error.filename:.300} ({error.strerror})") from error

    def _files(self, null: int) -> FileActions:
        if self.terminal:
            # Opened by name, since that is how the leader of a new session gets its controlling terminal.
            opening = (os.POSIX_SPAWN_OPEN, 0, os.ttyname(self.terminal.job_end), os.O_RDWR, 0)
            return [opening, (os.POSIX_SPAWN_DUP2, 0, 1), (os.POSIX_SPAWN_DUP2, 0, 2)]
        sources = (null, self.outputs[0].job_end, self.outputs[1].job_end)
        return [(os.POSIX_SPAWN_DUP2, source, at) for at, source in enumerate(sources)]

    def stop(self, outcome: str, grace: float | None = None) -> None:
        """The first stop names the outcome. A later one can only bring the SIGKILL forward."""
        grace = self._usual_grace if grace is None else grace
        if self._status is None and self.outcome == "exited":
            self.outcome, self._signal_at, self._limit_at, self._grace = outcome, 0, NEVER, grace
        self._grace = min(self._grace, grace)
        self.limits.lift()
        if self._signal == signal.SIGKILL:
            self._signal_at = min(self._signal_at, time.monotonic() + grace)

    @property
    def deadline(self) -> float:
        return min(self._look_at, self.limits.wake_at, self._limit_at, self._signal_at, self._idle_at)

    @property
    def _idle_at(self) -> float:
        return self.terminal.idle_at if self.terminal and self._signal_at == NEVER else NEVER

    def enforce(self, now: float) -> None:
        if now >= self._limit_at:
            self.stop("time-limit")
        if now >= self._idle_at:
            self.stop("idle")
        if now >= self.limits.wake_at:
            self.limits.wake()
        if now >= self._signal_at:
            is_asked = self._signal == signal.SIGTERM and self._status is None
            processes.signal_all(self._program.stop_signal if is_asked else self._signal)
            if self._signal == signal.SIGTERM:
                if self.terminal:
                    processes.signal_all(signal.SIGHUP)  # An interactive shell ignores SIGTERM.
                processes.signal_all(signal.SIGCONT)
            self._signal_at = now + (self._grace if self._signal == signal.SIGTERM else 0.05)
            self._signal = signal.SIGKILL

    def sample(self, now: float, pace: float) -> bool:
        """Whether there is something to report."""
        if now < self._look_at:
            return False
        is_due, known = self.meter.look(now, pace), len(self.limits.overused)
        if self.limits.judge(self.meter, now):
            self.stop("memory-limit")
            self._signal_at, self._signal = 0, signal.SIGKILL  # With a grace it could take the node's memory.
        self._look_at = min(self.meter.look_at, self.limits.look_at(now))
        return is_due or len(self.limits.overused) > known

    def usage(self) -> dict[str, object]:
        usage = self.meter.usage()
        if self.limits.overused:
            usage["overused"] = self.limits.overused
        return usage

    def resume(self) -> None:
        self.limits.resume()
        self._look_at = 0

    def reap(self) -> bool:
        """True once no process remains."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                if self._script_folder:
                    with acting_as(self._script_folder[1]):
                        shutil.rmtree(self._script_folder[0], ignore_errors=True)
                return True
            if not pid:
                return False
            self.meter.reaped(usage)
            if pid == self.pid and self._status is None:
                self._status, self._limit_at = status, NEVER
                self._signal_at = self._signal_at if self._signal_at < NEVER else time.monotonic() + STRAGGLER_SECONDS

    def result(self) -> list[object]:
        """Outcome, exit code, detail, peak, output lengths and usage."""
        code = os.waitstatus_to_exitcode(self._status or 0)
        self.meter.finish(now := time.monotonic())
        self.limits.finish(self.meter, now)
        if self.outcome == "memory-limit" and code != -signal.SIGKILL:
            self.outcome = "exited"  # It was quicker than the kill.
        lengths = (output.length for output in self.outputs)
        detail = "its launcher was terminated" if self.outcome == "lost" else "signal" if code < 0 else None
        unwritten = [output.user_file.problem for output in self.outputs if output.user_file]
        if any(unwritten) and self.outcome == "exited" and not code:
            self.outcome, detail = "cannot-write", unwritten[0] or unwritten[-1]
        return [self.outcome, code if code >= 0 else 128 - code, detail, self.meter.peak, *lengths, self.usage()]
