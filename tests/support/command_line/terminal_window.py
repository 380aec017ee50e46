"""Runs the `refab` command on a real pseudo-terminal, as a terminal emulator would."""

import os
import select
import subprocess
import sys
import termios
from contextlib import contextmanager

# What a terminal emulator does for its shell: a session of its own, with stdin as its controlling terminal.
LOG_IN = [sys.executable, "-Sc", "import os, sys; os.login_tty(os.dup(0)); os.execv(sys.argv[1], sys.argv[1:])"]


class Window:
    def __init__(self, local, arguments):
        self.master, self.slave = os.openpty()
        termios.tcsetwinsize(self.master, (31, 101))
        self.modes, self.unread = termios.tcgetattr(self.slave), b""
        self.process = subprocess.Popen(
            [*LOG_IN, sys.executable, "-m", "refab_cli", *arguments], stdin=self.slave, env=local.env
        )

    def type(self, keys):
        os.write(self.master, keys.encode())

    def expect(self, text):
        while text.encode() not in self.unread:
            assert select.select([self.master], [], [], 30)[0], f"waited for {text!r}, and saw {self.unread!r}"
            self.unread += os.read(self.master, 65536)
        self.unread = self.unread.partition(text.encode())[2]

    def resize(self, rows, columns):
        termios.tcsetwinsize(self.master, (rows, columns))

    def hang_up(self):
        os.close(self.master)
        self.master = None

    @property
    def is_as_it_was(self):
        return termios.tcgetattr(self.slave) == self.modes


@contextmanager
def window_with(local, *arguments):
    window = Window(local, arguments)
    try:
        yield window
    finally:
        window.process.kill()
        window.process.wait()
        for descriptor in filter(None, (window.master, window.slave)):
            os.close(descriptor)
