"""Filter, then score: one verdict for a shape, however many jobs and nodes there are."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from refab_common.contracts.jobs import Shape
from refab_common.tree import Ledger
from refab_scheduler.domain.filters import FILTERS, SCORERS, UNLIMITED, Filter, Scorer
from refab_scheduler.domain.nodes import Column, Mask, Nodes


class Verdict(NamedTuple):
    """Why a shape fits nowhere."""

    code: str
    message: str
    advice: str
    ruled_out: dict[str, int]


@dataclass(frozen=True)
class Placement:
    filters: Sequence[Filter] = FILTERS
    scorers: Sequence[tuple[Scorer, float]] = SCORERS

    def _sift(self, shape: Shape, nodes: Nodes) -> Iterator[tuple[Filter, Mask, Column]]:
        """Each filter that has a say, with the nodes that reached it and the room that it left."""
        nodes.refresh()
        room = np.full(len(nodes.ledgers), UNLIMITED)
        among = room > 0
        for check in self.filters:
            if (limit := check.room(shape, nodes, among)) is not None:
                room = np.minimum(room, limit)
                yield check, among, room
                among = room > 0
                if not among.any():
                    return

    def choose(self, shape: Shape, nodes: Nodes, count: int) -> list[Ledger]:
        """A node for each of up to `count` allocations."""
        *_, (_, _, room) = self._sift(shape, nodes)
        rows = np.flatnonzero(room > 0)
        if len(rows) > 1:
            scores = sum(weight * scorer.score(shape, nodes, rows) for scorer, weight in self.scorers)
            rows = rows[np.argsort(np.zeros(len(rows)) - scores, kind="stable")[:count]]
        chosen: list[Ledger] = []
        for row, fitting in zip(rows.tolist(), room[rows].tolist(), strict=True):
            chosen += [nodes.ledgers[row]] * min(fitting, count - len(chosen))
        return chosen

    def verdict(self, shape: Shape, nodes: Nodes) -> Verdict | None:
        ruled_out: dict[str, int] = {}
        for check, among, room in self._sift(shape, nodes):
            left = int(np.count_nonzero(room > 0))
            if lost := int(np.count_nonzero(among)) - left:
                ruled_out[check.code] = lost
            if not left:
                return Verdict(check.code, *check.explain(shape, nodes, among), ruled_out)
        return None
