"""Which functions jobs are likely to want next, judged by what they have wanted lately."""

from collections.abc import Mapping
from itertools import accumulate

from refab_common.core import Core, Records

MEMORY = 400
"""An allocation's weight falls by a factor of e over this many later ones."""

UNSEEN = 4.0
"""The weight of a function without a history, so that a loaded image is never worth nothing."""

COVER = (0.0, *accumulate(1 / k**2 for k in range(1, 33)))
"""What n free instances are worth. The first serves any arrival, and the later ones only ever larger bursts."""


class Forecast:
    def __init__(self, core: Core) -> None:
        self._recent = Records(core, "recent", dict[str, float])

    @property
    def weights(self) -> Mapping[str, float]:
        return self._recent.get("functions", {})

    def note(self, functions: list[str]) -> None:
        decayed = {name: weight * (1 - 1 / MEMORY) for name, weight in self.weights.items() if weight > 0.01}
        for name in functions:
            decayed[name] = decayed.get(name, 0) + 1
        self._recent.put("functions", decayed)

    def worth(self, extra: Mapping[str, int], free: Mapping[str, int], unseen: float = UNSEEN) -> float:
        """What it adds to have `extra` instances besides those that are `free`. Negative ones are taken away."""
        weights, most, total = self.weights, len(COVER) - 1, 0.0
        for name, count in extra.items():
            before = free.get(name, 0)
            total += weights.get(name, unseen) * (COVER[min(before + count, most)] - COVER[min(before, most)])
        return total
