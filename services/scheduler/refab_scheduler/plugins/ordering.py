"""Whose turn it is: by priority, then by fair share among the jobs that are due, then shortest first."""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import exp, inf, log
from typing import Annotated

from pydantic import Field

from refab.plugins import Cycle, Duration, Ended, Placed, Plugin, PluginOptions, Shape, Waiting
from refab_common.tree import millis

WINDOW = 1000
"""The longest run is that of the last one to two thousand jobs."""

HISTORY = 64

BACKLOG = 8
"""A queue this long goes to the back each time that it is served, if other users wait."""

LARGE_SHARE = 0.25


class Priority(Plugin):
    stage, steady = 10, True

    def order(self, waiting: Waiting) -> float:
        return -waiting.shape.priority


class ShortestFirst(Plugin):
    stage = 70

    def order(self, waiting: Waiting) -> float:
        return self.cluster.usual_runtime(waiting.shape) or waiting.shape.time_limit or 0


class FairShareOptions(PluginOptions):
    half_life: Duration = Field(default=86_400.0, gt=0)
    shares: dict[str, Annotated[float, Field(ge=0.001, le=10**6)]] = Field(default_factory=dict)
    """By user; 1 for those left out."""
    stretch: float = Field(default=10, ge=0)
    """A job is due once it has waited this many times its own length..."""
    patience: float = Field(default=0.5, ge=0)
    """...or this many times the longest recent run, if that is less."""


@dataclass(slots=True)
class Account:
    seconds: float
    """Of the whole cluster, decayed."""
    at: float
    held: list[int] = field(default_factory=lambda: [0, 0, 0, 0])
    """In the order of the cluster's capacity."""


class FairShare(Plugin):
    """Orders the jobs that are due. Those that are not yet are left to the next plugin, and get no reservation."""

    stage = 60
    options: FairShareOptions

    def setup(self) -> None:
        self._longest: list[float] = self.state.get("longest", [0, 0, 0])
        """In this window and in the last, and the jobs in this one."""
        self._history: list[list[float]] = self.state.get("history", [[0, 0]])
        """When the longest run changed, and to what. A job goes by that of its submission, so its turn stays put."""
        self._accounts = {key[1:]: Account(*self.state[key]) for key in self.state if key.startswith("@")}
        self._occupiers: set[str] = set()
        """The users who hold a large share now."""
        for shape, count in self.cluster.allocated():
            self._hold(self._accounts.setdefault(shape.owner, Account(0, self.cluster.now)), shape, count)

    def order(self, waiting: Waiting) -> float | tuple[float, int]:
        shape, options, duration = waiting.shape, self.options, waiting.shape.duration
        if shape.functions:
            # A reservation does little for these, while each second of a region counts.
            turn = waiting.submitted_at + (duration or 0)
        else:
            _, longest = self._history[max(0, bisect(self._history, [waiting.submitted_at, inf]) - 1)]
            patience = options.patience * longest
            turn = waiting.submitted_at + (patience if duration is None else min(patience, options.stretch * duration))
            if turn > self.cluster.now and turn - self._head_start(shape.owner) > self.cluster.now:
                return inf
        shared = len(self.cluster.waiting_owners()) > 1
        if waiting.continues or (shared and waiting.jobs >= BACKLOG):
            turn = max(turn, waiting.served_at)
        if shared:
            turn += self._use_of(shape.owner)
        return turn, waiting.submission

    def _head_start(self, owner: str) -> float:
        """Over a user who holds a large share and waits for more, whose due jobs would otherwise all go first."""
        if not (others := self._occupiers.intersection(self.cluster.waiting_owners()) - {owner}):
            return 0
        return max(0, max(map(self._use_of, others)) - self._use_of(owner))

    def _use_of(self, owner: str) -> float:
        account = self._accounts.get(owner)
        return self._used(account) / self.options.shares.get(owner, 1) if account else 0

    def _used(self, account: Account) -> float:
        """By the owner's largest share of any one resource."""
        lifetime = self.options.half_life / log(2)
        kept = exp(min(0, account.at - self.cluster.now) / lifetime)
        if not any(account.held):
            return account.seconds * kept
        return account.seconds * kept + self._share(account) * lifetime * (1 - kept)

    def _share(self, account: Account) -> float:
        return max(held / max(held, total, 1) for held, total in zip(account.held, self.cluster.capacity, strict=True))

    def _hold(self, account: Account, shape: Shape, count: int) -> None:
        held = account.held
        held[0] += count * millis(shape.cpus)
        held[1] += count * shape.memory_bytes
        held[2] += count * millis(shape.gpus)
        held[3] += count * 1000 * (bool(shape.functions) or shape.wants_whole_region)
        if self._share(account) >= LARGE_SHARE:
            self._occupiers.add(shape.owner)
        else:
            self._occupiers.discard(shape.owner)

    def _change(self, shape: Shape, count: int) -> None:
        now, account = self.cluster.now, self._accounts.get(shape.owner)
        if account is None or account.at != now:
            account = self._accounts[shape.owner] = account or Account(0, now)
            account.seconds, account.at = self._used(account), now
            self.state[f"@{shape.owner}"] = [account.seconds, now]
        self._hold(account, shape, count)

    def reserve(self, cycle: Cycle, placed: Placed) -> None:
        self._change(placed.shape, 1)

    def unreserve(self, placed: Placed) -> None:
        self._change(placed.shape, -1)

    def after_end(self, ended: Sequence[Ended]) -> None:
        current, last, jobs = self._longest
        current, jobs = max(current, *(one.seconds for one in ended)), jobs + len(ended)
        self.state["longest"] = self._longest = [0, current, 0] if jobs >= WINDOW else [current, last, jobs]
        if (longest := max(self._longest[:2])) != self._history[-1][1]:
            self.state["history"] = self._history = [*self._history[-HISTORY:], [self.cluster.now, longest]]
