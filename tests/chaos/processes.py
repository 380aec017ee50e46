"""Starts a cluster's processes, signals them by their ids, and starts them again when they die."""

import multiprocessing
import os
import signal
import struct
import subprocess
import threading
from contextlib import contextmanager, suppress

import psutil

from support.waiting import wait_until

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["chaos.inside"])
_FORKING = threading.Lock()
"""Starting one child polls all the others, and two threads must not poll one."""


class SupervisedProcess:
    """One process of the cluster across its restarts. Faults and the supervising thread may use it at once."""

    def __init__(self, name, disk):
        self.name, self.disk, self.pid = name, disk, None
        self._lock, self._is_wanted = threading.RLock(), False

    def start(self):
        with self._lock:
            self.pid, self._is_wanted = self._spawn(), True

    def revive(self):
        """As a supervisor would. Gives the exit status if it had died by itself."""
        with self._lock:
            if self._is_wanted and (status := self._status()) is not None:
                self.start()
                return status
        return None

    def signal(self, number):
        with self._lock, suppress(ProcessLookupError):
            if self.pid and self._status() is None:
                os.kill(self.pid, number)

    def kill(self):
        with self._lock:
            self._is_wanted = False
            self.signal(signal.SIGKILL)
        wait_until(lambda: not self.pid or self._status() is not None, f"{self.name} to die")

    @contextmanager
    def dead(self):
        self.kill()
        yield
        self.start()

    @contextmanager
    def stopped(self):
        self.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.signal(signal.SIGCONT)


class RefabProcess(SupervisedProcess):
    def __init__(self, name, disk, arguments, variables, log, clock, broken):
        super().__init__(name, disk)
        self.log, self._clock, self._offset = log, clock, 0
        self._orders = (arguments, variables, log, clock, broken)
        clock.write_bytes(bytes(8))

    def step_clock(self, seconds):
        self._offset += seconds
        with self._clock.open("r+b") as file:
            file.write(struct.pack("d", self._offset))

    def _spawn(self):
        self._process = _FORKS.Process(target=_run_refab, args=self._orders, daemon=True)
        with _FORKING:
            self._process.start()
        return self._process.pid

    def _status(self):
        with _FORKING:
            return self._process.exitcode


def _run_refab(*orders):
    from chaos.inside import run_refab

    run_refab(*orders)


class ServerProcess(SupervisedProcess):
    def __init__(self, name, disk, command, log, **options):
        super().__init__(name, disk)
        self._command, self._log, self._options = command, log, options

    def signal(self, number):
        """PostgreSQL's backends get it too, as when its machine hangs or loses power."""
        with self._lock, suppress(psutil.NoSuchProcess):
            if self.pid and self._status() is None:
                os.kill(self.pid, signal.SIGSTOP)  # It forks no more.
                children = psutil.Process(self.pid).children()
                for child in children:
                    with suppress(psutil.NoSuchProcess):
                        child.send_signal(number)
                os.kill(self.pid, number)

    def shut_down(self):
        """PostgreSQL's fast shutdown, which also frees its shared memory."""
        with self._lock:
            self._is_wanted = False
            self._process.send_signal(signal.SIGINT)
        self._process.wait(120)

    def _spawn(self):
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                self._command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0, **self._options
            )
        return self._process.pid

    def _status(self):
        return self._process.poll()
