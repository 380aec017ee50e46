"""What `refab restore` leaves in each service's records, for its core's first step."""

from pydantic import Field

from refab_common.contracts.base import Model
from refab_common.contracts.events import LocalInput

RESTORATION = "restoration"
"""The kind of that record, and its key."""


class Restoration(Model):
    id: str
    seconds: float
    """From the backup to the restore. Whatever the cluster did in that time is unknown."""
    next_job: int
    unapplied: tuple[LocalInput, ...] = ()
    """The events that other services had committed at the backup, and that this one had yet to apply."""
    attempts: dict[str, int] = Field(default_factory=dict)
    """By job, the last attempt whose output was being written as the backup was taken."""
