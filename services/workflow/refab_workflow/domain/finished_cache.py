"""Decides when a finished workflow moves from the core to the archive."""

from collections.abc import Iterator

MIN_SECONDS = 60.0
"""A workflow stays for at least this long, because its user looks at it next and a repeated command must find it."""


class FinishedWorkflowCache:
    """The finished workflows that the core still holds. The oldest are evicted when there are too many nodes."""

    def __init__(self, most_nodes: int) -> None:
        self._most_nodes = most_nodes
        self._nodes = 0
        self._workflows: dict[str, tuple[float, int]] = {}
        """Each workflow's end time and number of nodes, oldest first."""

    def add(self, id: str, ended_at: float, nodes: int) -> None:
        if id not in self._workflows:
            self._workflows[id] = (ended_at, nodes)
            self._nodes += nodes

    def remove(self, id: str) -> None:
        self._nodes -= self._workflows.pop(id, (0, 0))[1]

    def next_deadline(self) -> float | None:
        return next(iter(self._workflows.values()))[0] + MIN_SECONDS if self._nodes > self._most_nodes else None

    def evict(self, now: float) -> Iterator[str]:
        """Removes and yields the workflows that should move to the archive now."""
        while (due := self.next_deadline()) is not None and due <= now:
            id = next(iter(self._workflows))
            self.remove(id)
            yield id
