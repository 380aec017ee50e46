"""Identifies a process in a way that a later process with the same pid cannot match, and ends processes."""

import contextlib
import os
import signal
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from refab_common.system.processes import read_process_stat


class Pid(NamedTuple):
    """A process id together with the moment at which that process started."""

    number: int
    birth: str
    """The boot id and the tick of the start. Unlike psutil's start time, it does not move when the clock is set."""

    @classmethod
    def of(cls, number: int) -> "Pid":
        return cls(number, _birth_if_alive(number) or "")

    def is_alive(self) -> bool:
        return _birth_if_alive(self.number) == self.birth

    def send(self, signal_number: int) -> None:
        if self.is_alive():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(self.number, signal_number)


def end_processes(pids: Iterable[Pid], grace: float) -> None:
    """Asks the processes to stop, and kills those that are still there after `grace` seconds."""
    left = list(pids)
    first_signal = signal.SIGTERM if grace else signal.SIGKILL
    for signal_number, timeout in ((first_signal, grace), (signal.SIGKILL, 5)):
        for pid in left:
            pid.send(signal_number)
            pid.send(signal.SIGCONT)  # A suspended process cannot act on SIGTERM.
        deadline = time.monotonic() + timeout
        while (left := [pid for pid in left if pid.is_alive()]) and time.monotonic() < deadline:
            time.sleep(0.02)


def _birth_if_alive(number: int) -> str | None:
    stat = read_process_stat(number)
    if stat is None or stat.has_ended:
        return None
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{stat.start_tick}"
