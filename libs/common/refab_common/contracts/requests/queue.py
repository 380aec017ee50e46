"""The query behind `refab queue`, which lists the unfinished jobs in the order in which they will start."""

from pydantic import Field

from refab_common.contracts.base import Model, Query, Reason, Text, Time
from refab_common.contracts.jobs import State


class QueueEntry(Model):
    """A single job, or those jobs of one array or gang that are in the same situation."""

    id: str
    """The job's id, or the array's if the entry has several jobs."""
    jobs: int
    indexes: str | None
    """The indexes of the several jobs. It has at most their first 50 ranges, and then ends in `,...`."""
    name: str
    owner: str
    namespace: str
    workflow: str | None
    submitted_at: Time
    state: State
    reason: Reason | None
    """Why the first of the jobs waits or is held."""
    nodes: tuple[str, ...] = ()
    """The first few of the nodes that have the jobs."""
    started_at: Time | None = None
    """When the longest running of the jobs started."""
    expected_start: Time | None = None
    """When the first of the jobs should start, if the scheduler can tell."""


class QueuePage(Model):
    entries: tuple[QueueEntry, ...]
    next: int | None = None
    """Pass this as `after` to get the next page. The order may have changed by then."""


class ListQueue(Query[QueuePage], wire_type="list-queue"):
    """Lists a page of the unfinished jobs, in the order in which they have started or will start."""

    service = "scheduler"
    user: Text | None = None
    namespace: Text | None = None
    name: Text | None = None
    after: int = Field(default=0, ge=0, lt=2**31)
    """Leaves out this many entries at the front."""
    limit: int = Field(default=1000, ge=1, le=1000)
