"""Ctrl-C, SIGTERM and a hang-up as one KeyboardInterrupt that is neither lost nor doubled."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

REPEAT_SECONDS = 0.1


@contextmanager
def interruptible() -> Iterator[None]:
    """Clean-up in an `except` or `finally` is cut short only by a second Ctrl-C. Ignored signals stay ignored."""
    numbers = [one for one in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(one) != signal.SIG_IGN]
    previous = {number: signal.signal(number, _interrupt) for number in (signal.SIGALRM, *numbers)}
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, previous[number])
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous[signal.SIGALRM])


def _interrupt(number: int, frame: object) -> None:
    if number == signal.SIGINT:
        signal.signal(number, signal.default_int_handler)
    # Python drops what is raised inside a finaliser, such as that of an HTTP response, so this comes again.
    signal.setitimer(signal.ITIMER_REAL, REPEAT_SECONDS)
    if sys.exception() is None:
        raise KeyboardInterrupt
