"""Finds when an allocation came free for a job, without reading about all the jobs that it has run before.

An allocation runs its jobs in the order of their assignment, so only the last few before the job matter. A *ticket*
names one assignment of a job, and a job that is taken back and runs elsewhere gets a new one.
"""

from collections import defaultdict, deque
from typing import Any

from refab_gateway.events.index.keys import WantedKeys, keys_to_find


class JobsAhead:
    """Follows the last `limit` jobs that were given to an allocation before each of one job's attempts."""

    def __init__(self, keys: WantedKeys, own_tickets: set[int], limit: int) -> None:
        self._keys = keys
        self._own_tickets = own_tickets
        self._limit = limit
        self._latest_runs: defaultdict[str, deque[dict[str, Any]]] = defaultdict(deque)
        """By allocation: the last jobs that it has been given so far."""
        self._tickets_ahead: dict[int, list[int]] = {}
        """By each of the job's own tickets."""
        self._exited_at: dict[int, float] = {}
        self.needs_higher_limit = False
        """Set if none of the jobs that were followed ran on the allocation, because they were all taken back."""

    def note_assignment(self, data: dict[str, Any]) -> None:
        latest = self._latest_runs[data["allocation"]["id"]]
        for run in (run for batch in data["batches"] for run in batch["runs"]):
            if run["ticket"] in self._own_tickets:
                self._tickets_ahead[run["ticket"]] = [one["ticket"] for one in latest]
                # These must stay wanted when later assignments push them out of `latest`.
                self._keys.add(*(key for one in latest for key in keys_to_find(one["job"])))
            latest.append(run)
            self._keys.add(*keys_to_find(run["job"]))
            if len(latest) > self._limit:
                self._keys.remove(*keys_to_find(latest.popleft()["job"]))

    def note_exit(self, ticket: int, at: float) -> None:
        self._exited_at[ticket] = at

    def last_exit_before(self, ticket: int) -> float | None:
        """Call this when the attempt with that ticket starts. None means that no job is known to have run before it."""
        ahead = self._tickets_ahead.get(ticket, [])
        exits = [self._exited_at[one] for one in ahead if one in self._exited_at]
        self.needs_higher_limit |= len(ahead) == self._limit and not exits
        return max(exits, default=None)
