"""Naming a process so that a later one with the same pid is never taken for it, and ending it."""

import contextlib
import os
import signal
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class Pid(NamedTuple):
    number: int
    birth: str
    """The boot and the clock tick of its start. Unlike psutil's start time, it stays put when the clock is set."""

    @classmethod
    def of(cls, number: int) -> "Pid":
        return cls(number, _birth_if_alive(number) or "")

    def is_alive(self) -> bool:
        return _birth_if_alive(self.number) == self.birth

    def send(self, signal_number: int) -> None:
        if self.is_alive():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(self.number, signal_number)


def end(pids: Iterable[Pid], grace: float) -> None:
    """Ask the processes to stop, and kill those that are still there after `grace` seconds."""
    left = list(pids)
    for signal_number, patience in ((signal.SIGTERM if grace else signal.SIGKILL, grace), (signal.SIGKILL, 5)):
        for pid in left:
            pid.send(signal_number)
            pid.send(signal.SIGCONT)  # A suspended process would sit on the request.
        deadline = time.monotonic() + patience
        while (left := [pid for pid in left if pid.is_alive()]) and time.monotonic() < deadline:
            time.sleep(0.02)


def _birth_if_alive(number: int) -> str | None:
    try:
        fields = Path(f"/proc/{number}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    state, threads, start_tick = fields[0], int(fields[17]), int(fields[19])
    if state in (b"Z", b"X") and threads <= 1:  # Until its last thread goes, it still holds its ports and locks.
        return None
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{start_tick}"
