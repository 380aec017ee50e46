"""Lets a process that waits in a selector receive signals as bytes on a pipe."""

import os
import signal
from collections.abc import Iterable

ALL_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
SENT_BY_USERS = ALL_SIGNALS - {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
"""A process cannot go on after one of the other signals, because they report its own faults."""


def open_signal_pipe(numbers: Iterable[int]) -> int:
    """Returns a descriptor that has one byte, the signal's number, for each of these signals that arrives."""
    read_end, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
    for number in numbers:
        signal.signal(number, lambda *_: None)
    return read_end
