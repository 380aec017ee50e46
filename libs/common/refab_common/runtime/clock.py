"""The clock from which a service tells its core the time."""

import time

LARGEST_CORRECTION = 86400.0
"""If the wall clock is set back by more than this, it was simply wrong, and its new time is used at once."""


class Clock:
    """The wall clock, except that it never goes back, since that would delay every running timer.

    After the wall clock has been set back, this clock runs at half speed until the wall clock has caught up.
    """

    def __init__(self, last: float = 0) -> None:
        """`last` is the latest time that an earlier leader used."""
        self._last = last
        self._read_at = time.monotonic()

    def now(self) -> float:
        wall = time.time()
        read_at = time.monotonic()
        slowed = self._last + (read_at - self._read_at) / 2
        self._last = slowed if wall < slowed < wall + LARGEST_CORRECTION else wall
        self._read_at = read_at
        return self._last
