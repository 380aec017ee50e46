"""Turns Ctrl-C, SIGTERM and a hang-up into exactly one KeyboardInterrupt."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

REPEAT_SECONDS = 0.1


@contextmanager
def interruptible() -> Iterator[None]:
    """Lets those signals interrupt the block, unless this process was started with them ignored.

    Clean-up in an `except` or `finally` is interrupted only by a second Ctrl-C.
    """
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
    # Python ignores an exception that is raised inside a finaliser, such as that of an HTTP response.
    # So a timer calls this handler again, until the exception is being handled.
    signal.setitimer(signal.ITIMER_REAL, REPEAT_SECONDS)
    if sys.exception() is None:
        raise KeyboardInterrupt
