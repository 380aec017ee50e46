"""One running job: its processes, its output, its memory and its time limit."""

import errno
import fcntl
import json
import os
import shutil
import signal
import time
from contextlib import suppress

from refab_worker.launcher import processes

NEVER = float("inf")
FIRST_SAMPLE, SLOWEST_SAMPLING = 0.05, 2.0
STRAGGLER_SECONDS = 0.25
"""What the main process leaves behind may be finishing its output, as `tee` does."""

PIPE_BYTES = 1 << 20
DEFAULT_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)


class CannotStart(Exception):
    def __init__(self, outcome: str, exit_code: int | None, detail: str) -> None:
        self.outcome, self.exit_code, self.detail = outcome, exit_code, detail


class Program:
    def __init__(self, command: list[str], folder: str, environment: str | None, time_limit: float | None) -> None:
        self.command, self.folder, self.environment, self.time_limit = command, folder, environment, time_limit
        self._variables: dict[bytes, bytes] | None = None
        self._executable: str | None = None

    def variables(self, of_shift: dict[str, str]) -> dict[bytes, bytes]:
        if self._variables is None:
            variables = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": os.path.expanduser("~")}
            if self.environment:
                try:
                    with open(self.environment, "rb") as file:
                        variables |= json.load(file)
                except (OSError, ValueError) as error:
                    raise CannotStart("cannot-start", 126, "its environment is missing from the file store") from error
            variables.pop("REFAB_ARRAY_INDEX", None)
            variables |= {"PWD": self.folder, **of_shift}
            self._variables = {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}
        return self._variables

    def spawn(self, variables: dict[bytes, bytes], files: list[tuple[int, ...]]) -> int:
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
                return _spawn(self._executable, self.command, variables, files)
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
                # As shells do for a script without a #! line.
                return _spawn("/bin/sh", ["sh", self._executable, *self.command[1:]], variables, files)
        except OSError as error:
            cause, missing = error.strerror, error.errno == errno.ENOENT
            if missing and self._executable and os.path.exists(self._executable):
                cause = "its interpreter is missing; check its #! line, also for a Windows line ending"
            raise CannotStart("cannot-start", 127 if missing else 126, f"cannot run {name:.200} ({cause})") from error
        finally:
            os.chdir("/")


def _spawn(path: str, command: list[str], variables: dict[bytes, bytes], files: list[tuple[int, ...]]) -> int:
    return os.posix_spawn(path, command, variables, file_actions=files, setpgroup=0, setsigdef=DEFAULT_SIGNALS)


class Output:
    """A pipe and not the file itself, since a job's `> /dev/stdout` would truncate a file."""

    def __init__(self, path: str) -> None:
        self.pipe, self.job_end = os.pipe()
        self.length = 0
        self._path = path
        self._file: int | None = None
        self._stored = 0

    def copy(self) -> bool:
        """False at the end of the stream."""
        data = os.read(self.pipe, PIPE_BYTES if self.length else 4096)
        # If the disk is full, the length still counts, so that `refab logs` can say how much is missing.
        if data and self._stored == self.length:
            with suppress(OSError):
                if self._file is None:
                    self._file = os.open(f"{self._path}.open", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
                self._stored += os.write(self._file, data)
                if self.length < PIPE_BYTES <= self._stored:
                    fcntl.fcntl(self.pipe, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        self.length += len(data)
        return bool(data)

    def finish(self, at_end: bool) -> None:
        if not at_end:
            # A process outside the job may have been handed the pipe, so its end is not waited for.
            os.set_blocking(self.pipe, False)
            with suppress(BlockingIOError):
                for _ in range(4):
                    self.copy()
        os.close(self.pipe)
        if self._file is not None:
            os.close(self._file)
            os.rename(f"{self._path}.open", f"{self._path}.done")


class Attempt:
    def __init__(self, ticket: int, job: str, number: int, program: Program, spool: str, grace: float) -> None:
        self.ticket, self._job, self._number, self._program, self._grace = ticket, job, number, program, grace
        self.outputs = [Output(f"{spool}/{job}-{number}.{stream}") for stream in ("stdout", "stderr")]
        self.outcome, self.peak = "exited", 0
        self._status: int | None = None
        self._largest_child = 0
        self.began = time.monotonic()
        self._sample_at = self.began + FIRST_SAMPLE
        self._limit_at = self.began + (program.time_limit or NEVER)
        self._signal_at, self._signal = NEVER, signal.SIGTERM

    def start(self, of_shift: dict[str, str], null: int) -> int:
        try:
            own = {b"REFAB_JOB_ID": self._job.encode(), b"REFAB_ATTEMPT": b"%d" % self._number}
            if index := self._job.partition(".")[2]:
                own[b"REFAB_ARRAY_INDEX"] = index.encode()
            sources = (null, self.outputs[0].job_end, self.outputs[1].job_end)
            files: list[tuple[int, ...]] = [(os.POSIX_SPAWN_DUP2, source, at) for at, source in enumerate(sources)]
            self._pid = self._program.spawn(self._program.variables(of_shift) | own, files)
            return self._pid
        finally:
            for output in self.outputs:
                os.close(output.job_end)

    def stop(self, outcome: str) -> None:
        if self._status is None and self.outcome == "exited":
            self.outcome, self._signal_at, self._limit_at = outcome, 0, NEVER

    @property
    def deadline(self) -> float:
        return min(self._sample_at, self._limit_at, self._signal_at)

    def enforce(self, now: float) -> None:
        if now >= self._limit_at:
            self.stop("time-limit")
        if now >= self._signal_at:
            processes.signal_all(self._signal)
            if self._signal == signal.SIGTERM:
                processes.signal_all(signal.SIGCONT)
            self._signal_at = now + (self._grace if self._signal == signal.SIGTERM else 0.05)
            self._signal = signal.SIGKILL

    def sample(self, now: float) -> int | None:
        if now < self._sample_at:
            return None
        self._sample_at = now + min(max(FIRST_SAMPLE, (now - self.began) / 2), SLOWEST_SAMPLING)
        memory = processes.memory_in_use()
        self.peak = max(self.peak, memory)
        return memory

    def reap(self) -> bool:
        """True once no process remains."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return True
            if not pid:
                return False
            self._largest_child = max(self._largest_child, usage.ru_maxrss * 1024)
            if pid == self._pid and self._status is None:
                self._status, self._limit_at = status, NEVER
                self._signal_at = self._signal_at if self._signal_at < NEVER else time.monotonic() + STRAGGLER_SECONDS

    def result(self) -> list[object]:
        """Outcome, exit code, detail, peak and output lengths."""
        code = os.waitstatus_to_exitcode(self._status or 0)
        # A child's ru_maxrss starts at the launcher's own size, and says nothing unless it has risen above that.
        if not self.peak or self._largest_child > processes.own_peak():
            self.peak = max(self.peak, self._largest_child)
        lengths = (output.length for output in self.outputs)
        detail = "its launcher was terminated" if self.outcome == "lost" else "signal" if code < 0 else None
        return [self.outcome, code if code >= 0 else 128 - code, detail, self.peak, *lengths]
