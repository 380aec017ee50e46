"""Carries a job's output from a pipe or a pseudo-terminal to the spool and to the user's own file."""

import fcntl
import os
import termios
import time
from contextlib import suppress

from refab_common.system.unix_users import UnixUser, acting_as
from refab_worker.launcher.program import FileActions
from refab_worker.launcher.segments import PAUSE_SECONDS, SpooledStream
from refab_worker.launcher.user_files import UserFile

PIPE_BYTES, WIDEN_AFTER = 1 << 20, 1 << 18
"""A pipe is enlarged to 1 MiB once the job has written 256 KiB to it."""
IUTF8 = 0o40000
"""Makes a backspace erase a whole character. The termios module lacks it."""


def set_up_terminal(job_end: int) -> None:
    modes = termios.tcgetattr(job_end)
    termios.tcsetattr(job_end, termios.TCSANOW, [modes[0] | IUTF8, *modes[1:]])


def terminal_actions(job_end: int) -> FileActions:
    """The terminal is opened by name, since that is how the leader of a new session gets its controlling terminal."""
    opening = (os.POSIX_SPAWN_OPEN, 0, os.ttyname(job_end), os.O_RDWR, 0)
    return [opening, (os.POSIX_SPAWN_DUP2, 0, 1), (os.POSIX_SPAWN_DUP2, 0, 2)]


class Output:
    """One output stream of a job, which the launcher copies from a pipe to the spool and to the user's file.

    The job does not get the spool's file itself, because a `> /dev/stdout` in the job would truncate it. The
    launcher keeps both ends of the pipe open. Otherwise the pipe's end would wake it just before the job's exit does.
    """

    _open = staticmethod(os.pipe)
    final_reads = 4
    """How many reads are enough to empty the pipe when the job has ended."""

    def __init__(self, path: str) -> None:
        self.pipe, self.job_end = self._open()
        """The descriptor from which the launcher reads, and the one to which the job writes."""
        self.length = 0
        self._path = path
        self._spooled: SpooledStream | None = None
        self.user_file: UserFile | None = None
        self._user: UnixUser | None = None

    def lend_to(self, user: UnixUser) -> None:
        """Gives the job's end to its user, who could otherwise not open it again as /dev/stdout or as a terminal."""
        self._user = user
        with suppress(OSError):  # An id that this namespace lacks is reported by the change of user.
            os.fchown(self.job_end, user.uid, -1)

    def copy(self) -> None:
        """Copies what the job has written, and raises BlockingIOError if there is nothing.

        While the spool is full it only pauses. The pipe then fills, which makes the job wait.
        """
        if self._spooled and not self._spooled.is_ready():
            time.sleep(PAUSE_SECONDS)
        else:
            self._copy()

    def _copy(self) -> None:
        if not self.length:  # Not earlier, since many short jobs write nothing.
            os.set_blocking(self.pipe, False)
        data = os.read(self.pipe, PIPE_BYTES if self.length else 4096)
        if data:
            self._spooled = self._spooled or SpooledStream(self._path)
            self._spooled.write(data)
            if self.user_file:
                with acting_as(self._user):  # Root would write past the user's quota.
                    self.user_file.write(data)
            if self.length < WIDEN_AFTER <= self.length + len(data):
                with suppress(OSError):  # A user may have only so much in pipes, and a terminal cannot be enlarged.
                    fcntl.fcntl(self.pipe, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        self.length += len(data)

    def drain(self) -> None:
        """Copies what an ended job has left in the pipe. A process outside the job may write on, so it is bounded."""
        with suppress(BlockingIOError):
            for _ in range(self.final_reads):
                self._copy()

    def close(self) -> None:
        os.close(self.pipe)
        os.close(self.job_end)
        if self._spooled:
            self._spooled.close()
        if self.user_file:
            self.user_file.close()


class Terminal(Output):
    """An interactive job's pseudo-terminal, which also takes keys.

    The launcher keeps both ends open, so it is not hung up when the worker restarts or the job closes its own end.
    """

    _open = staticmethod(os.openpty)
    final_reads = 64  # Each gives at most 4 KiB.

    def __init__(self, path: str, rows: int, columns: int, idle_timeout: float) -> None:
        super().__init__(path)
        os.set_blocking(self.pipe, False)
        set_up_terminal(self.job_end)
        self.resize(rows, columns)
        self.backlog = b""
        """Keys that the terminal has had no room for yet."""
        self._typed = 0
        self._idle_timeout = idle_timeout
        self._note_activity()

    def _note_activity(self) -> None:
        self.idle_at = time.monotonic() + self._idle_timeout

    def resize(self, rows: int, columns: int) -> None:
        termios.tcsetwinsize(self.pipe, (rows, columns))

    def type(self, offset: int, keys: bytes) -> None:
        """Queues keys. `offset` counts all earlier keys, so that keys which are sent twice are typed only once."""
        if new := keys[max(0, self._typed - offset) :]:
            self.backlog += new
            self._typed = offset + len(keys)
            self._note_activity()

    def feed(self) -> None:
        """Writes as many of the queued keys as the terminal accepts."""
        with suppress(BlockingIOError):
            self.backlog = self.backlog[os.write(self.pipe, self.backlog) :]

    def copy(self) -> None:
        super().copy()
        self._note_activity()
