"""Timers for the core, which has no clock of its own and only says when it next wants to be woken."""

import heapq
from collections.abc import Container, Iterator


class Timers:
    """One deadline for each key. The heap keeps entries that were changed or removed until they reach its top."""

    def __init__(self) -> None:
        self._at: dict[str, float] = {}
        self._heap: list[tuple[float, str]] = []

    def __contains__(self, key: str) -> bool:
        return key in self._at

    def __len__(self) -> int:
        return len(self._at)

    def keep_only(self, keys: Container[str]) -> None:
        self._at = {key: at for key, at in self._at.items() if key in keys}

    def set(self, key: str, at: float | None) -> None:
        if at is None:
            self._at.pop(key, None)
        elif self._at.get(key) != at:
            self._at[key] = at
            heapq.heappush(self._heap, (at, key))
        if len(self._heap) > 2 * len(self._at) + 64:
            self._heap = sorted((at, key) for key, at in self._at.items())

    def next(self) -> float | None:
        while self._heap and self._at.get(self._heap[0][1]) != self._heap[0][0]:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else None

    def due(self, now: float) -> Iterator[str]:
        while (at := self.next()) is not None and at <= now:
            key = heapq.heappop(self._heap)[1]
            del self._at[key]
            yield key
