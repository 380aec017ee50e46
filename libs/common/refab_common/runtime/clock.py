"""The time that a core is told."""

import time

LONGEST_RIDDEN_STEP = 86400.0
"""A clock that is set back by more was simply wrong, and what it said should not be kept up for days."""


class Clock:
    """The wall clock, except that it does not go back: that would put off every running timer by the whole step.

    After such a step it runs at half speed until the wall clock has caught up.
    """

    def __init__(self, last: float = 0) -> None:
        """`last` is the latest time that an earlier leader used."""
        self._last, self._read_at = last, time.monotonic()

    def now(self) -> float:
        wall, read_at = time.time(), time.monotonic()
        slowed = self._last + (read_at - self._read_at) / 2
        self._last, self._read_at = slowed if wall < slowed < wall + LONGEST_RIDDEN_STEP else wall, read_at
        return self._last
