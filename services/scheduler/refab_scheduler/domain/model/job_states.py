"""The states of a job inside the scheduler, and the transitions that are allowed between them."""

from typing import Literal

FinalState = Literal["succeeded", "failed", "cancelled"]
RangeState = Literal["deferred", "waiting", "held"]
JobState = Literal["new", RangeState, "assigned", "running", "unassigned", "awaiting-gang", FinalState]

RANGE_STATES: tuple[RangeState, ...] = ("deferred", "waiting", "held")
"""A submission keeps its jobs in these states as ranges of indexes, in fields that have the same names."""

TRANSITIONS: dict[JobState, set[JobState]] = {
    # Just submitted or rescued. No job is in this state at the end of a step.
    "new": {"deferred", "waiting", "held"},
    # Kept out of the queue by a start condition, by its array's throttle, or by an image file that is still unread.
    "deferred": {"waiting", "held", "cancelled"},
    # In its shape's queue. Only an update of its start conditions defers it again.
    "waiting": {"deferred", "assigned", "held", "cancelled"},
    # Stopped until someone releases it. The last four are for after a restore, when a worker says that it has the job.
    "held": {"deferred", "waiting", "cancelled", "assigned", "awaiting-gang", "succeeded", "failed"},
    # Given to an allocation. Its worker has not reported its start.
    "assigned": {"running", "unassigned"},
    # A worker may report the same start twice.
    "running": {"running", "unassigned"},
    # Just taken off its allocation. The same step decides what becomes of it.
    "unassigned": {"waiting", "held", "awaiting-gang", "succeeded", "failed", "cancelled"},
    # Its attempt has ended, and those of other members of its gang have not. Only a restore assigns it from here.
    "awaiting-gang": {"waiting", "held", "succeeded", "failed", "cancelled", "assigned"},
    "succeeded": set(),
    # A rescue runs these two again.
    "failed": {"new"},
    "cancelled": {"new"},
}


class IllegalTransition(Exception):
    """A bug in the scheduler: it tried to change a job's state in a way that `TRANSITIONS` does not allow."""
