"""How long jobs have really run, as a guess at how long their like will."""

from math import sqrt

from refab_common.contracts.jobs import Shape
from refab_common.core import Core, Records

REMEMBERED = 4096
SHORTEST = 1.0
"""Jobs below this are alike: their order is not worth changing."""


class Runtimes:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._means: Records[tuple[float, float]] = Records(core, "runtimes", tuple[float, float])
        """Seconds, and when they were last updated; by shape, and by owner."""

    def usual(self, shape: Shape) -> float | None:
        if shape.estimate is not None:
            return shape.duration
        known = self._means.get(shape.id) or self._means.get(f"@{shape.owner}")
        return min(known[0], shape.time_limit or known[0]) if known else None

    def learn(self, shape: Shape, seconds: float) -> None:
        """A geometric mean in which each job weighs as much as all before it."""
        seconds = max(seconds, SHORTEST)
        for key in (shape.id, f"@{shape.owner}"):
            known = self._means.get(key)
            if not known or known[0] != seconds:
                self._means.put(key, (sqrt(known[0] * seconds) if known else seconds, self._core.now))
        if len(self._means) > REMEMBERED:
            for key in sorted(self._means, key=lambda key: (self._means[key][1], key))[: REMEMBERED // 4]:
                self._means.drop(key)
