"""The launcher's side of a warm interpreter."""

import json
import marshal
import os
import signal
import socket
from contextlib import suppress
from operator import attrgetter
from typing import Any

from refab_common.system.process_tree import read_proc_file
from refab_common.system.processes import read_process_stat
from refab_common.system.unix_users import UnixUser
from refab_worker.launcher import processes
from refab_worker.launcher.gauges import PAGE
from refab_worker.launcher.program import FileActions, Program
from refab_worker.launcher.python_calls.result_file import ResultFile
from refab_worker.launcher.temporary_folder import make_new_folder, remove_temporary_folder

ARGUMENTS = ["-u", "-c", "import os; exec(compile(os.read(3, 1 << 16), '<refab interpreter>', 'exec'))"]
"""The program is sent over the socket, because the job's user or container may be unable to read its file.

`-u` turns off the buffers of Python's and C's stdout. A fork ends without flushing C's, so their content would be lost.
"""

with open(os.path.join(os.path.dirname(__file__), "interpreter_program.py"), "rb") as _file:
    PROGRAM = _file.read()

MARSHAL_VERSION = 2
"""Requests use `marshal`, which a fork reads faster than JSON. Every Python 3 reads this version of its format."""

LARGEST_ANSWERED_NUMBER = 2**40
"""A long call can have billions of page faults. A peak of this many KiB still fits in a database's integer."""

_how_it_starts = attrgetter("command", "environment", "variables", "folder", "unix_user", "allow_root")


def _identity(program: Program) -> object:
    """Two calls may share an interpreter only if this is equal. An allocation's jobs all have one owner."""
    call = program.call
    return call and (call["executor"], call["files"].get("setup"), _how_it_starts(program))


class Interpreter:
    """A Python process of the job's user, which forks once for each call. It owns the socket to that process.

    The process is the launcher's child. It belongs to the call that is running, and so is measured with it.
    """

    def __init__(self, program: Program) -> None:
        self._identity = _identity(program)
        self.pid = 0
        """It is 0 before the process has started, and after it has been reaped."""
        self.socket: socket.socket | None = None
        self.result_file = ResultFile()
        self.files: dict[str, str] | None = None
        """The paths of the last call's files, by name. The process keeps them open for later calls."""
        self._variables: dict[bytes, bytes | None] = {}
        """The variables of the call that has brought those files, which each fork inherits."""
        self._usage: tuple[int, float] | None = None
        """It is read from /proc only after a call that has brought files, since only such a call imports modules."""
        self._temporary_folder: tuple[str, UnixUser | None] | None = None

    def can_run(self, program: Program) -> bool:
        if self.pid and os.waitpid(self.pid, os.WNOHANG)[0]:  # It was killed between two calls.
            self.pid = 0
        return bool(self.pid) and self._identity == _identity(program)

    def make_temporary_folder(self, prefix: str, user: UnixUser | None) -> None:
        """Gives the imports a TMPDIR of their own, because later calls need the files that a module makes there."""
        if folder := make_new_folder(prefix, user):
            self._temporary_folder = (folder, user)

    def start(self, program: Program, variables: dict[bytes, bytes], streams: FileActions) -> None:
        if self._temporary_folder:
            variables = variables | {b"TMPDIR": os.fsencode(self._temporary_folder[0])}
        self.socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            self.socket.send(PROGRAM)
            self.socket.setblocking(False)
            files = [*streams, (os.POSIX_SPAWN_DUP2, theirs.fileno(), 3)]
            self.pid = program.with_command(program.command + ARGUMENTS, None).spawn(variables, files)

    def request_call(
        self,
        index: int,
        folder: str,
        variables: dict[bytes, bytes | None],
        files: dict[str, str],
        descriptors: list[int],
    ) -> None:
        """`descriptors` has those of `files` only if they differ from `self.files`. A variable of None is unset."""
        assert self.socket
        if files == self.files:
            changed = [(name, value) for name, value in variables.items() if value != self._variables[name]]
            names = []
        else:
            changed = list(variables.items())
            names = list(files)
            self.files = files
            self._variables = variables
            self._usage = None
        request = (index, os.fsencode(folder), changed, names, self.pid)
        try:
            socket.send_fds(self.socket, [marshal.dumps(request, MARSHAL_VERSION)], descriptors)
        except OSError:  # It has just died, or has stopped reading. Either way, its end becomes that of the call.
            processes.signal_one(self.pid, signal.SIGKILL)

    def next_answer(self) -> list[Any] | None:
        """Returns None if there is none yet, and an empty list if there will never be one.

        The job's user controls the interpreter, so an answer that is not well formed counts as the last.
        """
        assert self.socket
        try:
            kind, *numbers = json.loads(self.socket.recv(256))
        except BlockingIOError:
            return None
        except (OSError, ValueError, TypeError):
            return []
        has_only_numbers = all(isinstance(one, int | float) and 0 <= one < LARGEST_ANSWERED_NUMBER for one in numbers)
        return [kind, *numbers] if has_only_numbers and (kind, len(numbers)) in (("forked", 1), ("ended", 4)) else []

    def usage(self) -> tuple[int, float]:
        """The bytes of memory that it holds, without files, and the CPU seconds that it and its forks have used."""
        if self._usage is None:
            pages = read_proc_file(f"/proc/{self.pid}/statm").split()
            stat = read_process_stat(self.pid)
            self._usage = (PAGE * (int(pages[1]) - int(pages[2])), stat.cpu_seconds) if pages and stat else (0, 0)
        return self._usage

    def add_cpu_seconds(self, seconds: float) -> None:
        if self._usage:
            self._usage = (self._usage[0], self._usage[1] + seconds)

    def close(self) -> None:
        """Kills it, and returns once it is gone. No job runs at that time, so every child of the launcher is its."""
        if self.socket:
            self.socket.close()
        self.result_file.close()
        with suppress(ChildProcessError):
            while True:
                processes.signal_all(signal.SIGKILL)
                os.wait()
        if self._temporary_folder:
            remove_temporary_folder(*self._temporary_folder)
