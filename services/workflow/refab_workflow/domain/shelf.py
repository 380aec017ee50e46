"""The ended workflows that the core still holds, of which the oldest leave when there are too many nodes."""

from collections.abc import Iterator

LEAST_SECONDS = 60.0
"""Whoever waited for a workflow looks at it next, and a repeated command must still find it."""


class Shelf:
    def __init__(self, most_nodes: int) -> None:
        self._most_nodes, self._nodes = most_nodes, 0
        self._held: dict[str, tuple[float, int]] = {}

    def add(self, id: str, ended_at: float, nodes: int) -> None:
        if id not in self._held:
            self._held[id] = (ended_at, nodes)
            self._nodes += nodes

    def remove(self, id: str) -> None:
        self._nodes -= self._held.pop(id, (0, 0))[1]

    def next_deadline(self) -> float | None:
        return next(iter(self._held.values()))[0] + LEAST_SECONDS if self._nodes > self._most_nodes else None

    def surplus(self, now: float) -> Iterator[str]:
        while (due := self.next_deadline()) is not None and due <= now:
            self.remove(id := next(iter(self._held)))
            yield id
