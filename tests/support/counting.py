"""Measures work without a clock."""

import cProfile


def calls_made_by(work):
    """The number of function calls that `work()` makes."""
    with cProfile.Profile() as profile:
        work()
    return sum(entry.callcount for entry in profile.getstats())
