"""Where a job's output goes: through a pipe or a pseudo-terminal, to a file in the spool."""

import fcntl
import os
import termios
import time
from contextlib import suppress

PIPE_BYTES = 1 << 20
IUTF8 = 0o40000
"""Makes a backspace erase a whole character. The termios module lacks it."""


class Output:
    """A pipe and not the file itself, since a job's `> /dev/stdout` would truncate a file."""

    last_reads = 4

    def __init__(self, path: str) -> None:
        self.pipe, self.job_end = self._open()
        self.length = 0
        self._path = path
        self._file: int | None = None
        self._stored = 0

    def _open(self) -> tuple[int, int]:
        return os.pipe()

    def _widen(self) -> None:
        fcntl.fcntl(self.pipe, fcntl.F_SETPIPE_SZ, PIPE_BYTES)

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
                    self._widen()
        self.length += len(data)
        return bool(data)

    def finish(self, at_end: bool) -> None:
        if not at_end:
            # A process outside the job may have been handed the pipe, so its end is not waited for.
            os.set_blocking(self.pipe, False)
            with suppress(BlockingIOError):
                for _ in range(self.last_reads):
                    self.copy()
        os.close(self.pipe)
        if self._file is not None:
            os.close(self._file)
            os.rename(f"{self._path}.open", f"{self._path}.done")


class Terminal(Output):
    """The launcher holds both ends, so neither a restart of the worker nor a job that closes its own hangs it up."""

    last_reads = 64  # Each gives at most 4 KiB.

    def __init__(self, path: str, rows: int, columns: int, idle_timeout: float) -> None:
        super().__init__(path)
        os.set_blocking(self.pipe, False)
        modes = termios.tcgetattr(self.job_end)
        termios.tcsetattr(self.job_end, termios.TCSANOW, [modes[0] | IUTF8, *modes[1:]])
        self.resize(rows, columns)
        self.backlog = b""
        """Keys that the terminal has had no room for yet."""
        self._typed, self._idle_timeout = 0, idle_timeout
        self._stir()

    def _open(self) -> tuple[int, int]:
        return os.openpty()

    def _widen(self) -> None:
        """Only a pipe can be."""

    def _stir(self) -> None:
        self.idle_at = time.monotonic() + self._idle_timeout

    def resize(self, rows: int, columns: int) -> None:
        termios.tcsetwinsize(self.pipe, (rows, columns))

    def type(self, offset: int, keys: bytes) -> None:
        """`offset` counts the bytes before these. What has been typed already is left out."""
        if new := keys[max(0, self._typed - offset) :]:
            self.backlog += new
            self._typed = offset + len(keys)
            self._stir()

    def feed(self) -> None:
        with suppress(BlockingIOError):
            self.backlog = self.backlog[os.write(self.pipe, self.backlog) :]

    def copy(self) -> bool:
        more = super().copy()
        self._stir()
        return more

    def finish(self, at_end: bool) -> None:
        super().finish(at_end)
        os.close(self.job_end)
