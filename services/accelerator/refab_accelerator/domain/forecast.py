"""Which functions jobs are likely to want next, judged by what they have wanted lately."""

from collections.abc import Mapping
from itertools import accumulate

from refab_common.core import Core, Records

DECAY_ALLOCATIONS = 400
"""An allocation's weight falls by a factor of e over this many later ones."""

UNSEEN_WEIGHT = 4.0
"""The weight of a function without a history, so that a loaded image is never worth nothing."""

VALUE_OF_FREE = (0.0, *accumulate(1 / k**2 for k in range(1, 33)))
"""What n free instances are worth. The first serves any arrival, and the later ones only ever larger bursts."""


class Forecast:
    """A stored count of the recent allocations of each function, which gives a value to free instances."""

    def __init__(self, core: Core) -> None:
        self._recent = Records(core, "recent", dict[str, float])

    @property
    def weights(self) -> Mapping[str, float]:
        return self._recent.get("functions", {})

    def record_use(self, functions: list[str]) -> None:
        """Counts one allocation, which has an instance of each of these."""
        decay = 1 - 1 / DECAY_ALLOCATIONS
        weights = {name: weight * decay for name, weight in self.weights.items() if weight > 0.01}
        for name in functions:
            weights[name] = weights.get(name, 0) + 1
        self._recent.put("functions", weights)

    def value(self, extra: Mapping[str, int], free: Mapping[str, int], unseen_weight: float = UNSEEN_WEIGHT) -> float:
        """What it adds to have `extra` instances besides those that are `free`. Negative ones are taken away."""
        weights = self.weights
        most = len(VALUE_OF_FREE) - 1
        total = 0.0
        for name, count in extra.items():
            before = free.get(name, 0)
            change = VALUE_OF_FREE[min(before + count, most)] - VALUE_OF_FREE[min(before, most)]
            total += weights.get(name, unseen_weight) * change
        return total
