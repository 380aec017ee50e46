"""One queue for each shape. All of it is derived from the records."""

from dataclasses import dataclass, field
from typing import NamedTuple

from refab.plugins import Mask, Placed, Rejection
from refab_common.contracts.jobs import Shape
from refab_scheduler.domain.model.jobs import Line, Slot, Tried

Rank = tuple[float, ...]
"""Lower goes first."""

LAST: Rank = (float("inf"),) * 64


class Obstacle(NamedTuple):
    """What the last look at a queue ran into."""

    code: str
    crowding: bool = False
    suitable: Mask | None = None
    lasting: bool = False
    watches: bool = False
    veto: Rejection | None = None
    """Set if running the filters again would not show it."""


NO_OBSTACLE = Obstacle("")


@dataclass(slots=True, eq=False)
class Lane:
    """A slot and the jobs on it, of which the first is running or about to."""

    id: str
    """Its allocation's."""
    slot: Slot
    queue: "Queue"
    jobs: dict[int, Tried] = field(default_factory=dict)
    slow: bool = False
    """It gave jobs back, so it gets none to queue until its own has ended."""
    submission: int = 0
    """That of the last job that it was given."""

    @property
    def placed(self) -> Placed:
        slot = self.slot
        leaving = slot.evicted or slot.state == "closing" or bool((slot.served or slot.retired) and not self.jobs)
        return Placed(slot.allocation, self.queue.line.shape, slot.since, leaving, int(self.id[1:]))

    def recallable(self) -> list[Tried]:
        return [job for job in list(self.jobs.values())[1:] if not job.recalled and job.started_at is None]


@dataclass(slots=True, eq=False)
class Queue:
    id: str
    line: Line
    shape: Shape = field(init=False)
    submissions: list[int] = field(default_factory=list)
    """Those with waiting jobs, oldest first."""
    ranks: dict[int, Rank] = field(default_factory=dict)
    """By submission, as far as they have been asked for."""
    turn: Rank = LAST
    """While it is blocked, the rank of its first job that has no place."""
    waiting: int = 0
    unfinished: int = 0
    """Submissions, held ones too."""
    lanes: dict[str, Lane] = field(default_factory=dict)
    spare: dict[str, Lane] = field(default_factory=dict)
    """Lanes that are proposed or open, and have no job."""
    shallow: dict[str, Lane] = field(default_factory=dict)
    """Lanes that have jobs, and ran out of waiting ones to queue."""
    deep: dict[str, Lane] = field(default_factory=dict)
    """Lanes with jobs queued behind their first."""
    ahead: int = 0
    """How many jobs are so queued."""
    recalling: int = 0
    full: bool = False
    """No node had room at the last look, and nothing since could have made any."""
    obstacle: Obstacle = NO_OBSTACLE

    def __post_init__(self) -> None:
        self.shape = self.line.shape

    @property
    def unplaced(self) -> int:
        return left if (left := self.waiting - len(self.spare)) > 0 else 0
