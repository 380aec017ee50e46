"""Plugins that order the waiting jobs: by priority, then by fair share, then shortest first.

`refab.plugins.Plugin` documents the methods, and class attributes such as `stage` and `steady`.
"""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import exp, inf, log
from typing import Annotated

from pydantic import Field

from refab.plugins import WHOLE, Cycle, Duration, Ended, Placed, Plugin, PluginOptions, Shape, Waiting, millis

JOBS_PER_WINDOW = 1000
"""Run times are watched in windows of this many jobs. The longest recent run is that of this window and the last."""

HISTORY_LENGTH = 64
"""How many changes of the longest recent run are remembered."""

LONG_QUEUE = 8
"""A queue this long goes to the back each time that it is served, if other users wait."""

LARGE_SHARE = 0.25
"""A user who holds this share of the cluster gives other users a head start."""


class Priority(Plugin):
    """Puts jobs with a higher priority first."""

    stage = 10
    steady = True

    def order(self, waiting: Waiting) -> float:
        return -waiting.shape.priority


class ShortestFirst(Plugin):
    """Puts jobs that are expected to be shorter first."""

    stage = 70

    def order(self, waiting: Waiting) -> float:
        return self.cluster.usual_runtime(waiting.shape) or waiting.shape.time_limit or 0


class FairShareOptions(PluginOptions):
    half_life: Duration = Field(default=86_400.0, gt=0)
    shares: dict[str, Annotated[float, Field(ge=0.001, le=10**6)]] = Field(default_factory=dict)
    """Each user's share, by name. It is 1 for a user who is left out."""
    stretch: float = Field(default=10, ge=0)
    """A job is due once it has waited this many times its own length..."""
    patience: float = Field(default=0.5, ge=0)
    """...or this many times the longest recent run, if that is less."""


@dataclass(slots=True)
class Account:
    """One user's use of the cluster."""

    seconds: float
    """The seconds of the whole cluster that the user had had by the time `at`, with older use decayed."""
    at: float
    held: list[int] = field(default_factory=lambda: [0, 0, 0, 0])
    """What the user's allocations hold now, in the order of the fields of `Cluster.capacity`."""


class FairShare(Plugin):
    """A plugin that orders due jobs by when they became due, and puts users who have used more of the cluster later.

    A job becomes due after a wait that grows with its length; see `FairShareOptions`. A job that is not due is ordered
    at infinity, so the next plugin ranks it and it gets no reservation. The accounts and the recent run times are
    stored.
    """

    stage = 60
    options: FairShareOptions

    def setup(self) -> None:
        self._longest: list[float] = self.state.get("longest", [0, 0, 0])
        """The longest run in this window, the longest in the last window, and the number of jobs in this window."""
        self._history: list[list[float]] = self.state.get("history", [[0, 0]])
        """Pairs of a time and the longest recent run from then on.

        A job uses the value from the time of its submission, so that its place in the order does not move.
        """
        self._accounts = {key[1:]: Account(*self.state[key]) for key in self.state if key.startswith("@")}
        self._large_users: set[str] = set()
        """The users who hold a large share of the cluster now."""
        for shape, count in self.cluster.allocated():
            self._add_to_held(self._accounts.setdefault(shape.owner, Account(0, self.cluster.now)), shape, count)

    def order(self, waiting: Waiting) -> float | tuple[float, int]:
        shape = waiting.shape
        duration = shape.duration
        if shape.functions:
            # A job that needs an FPGA function is due at once: a reservation does little for it, and regions are
            # scarce.
            due_at = waiting.submitted_at + (duration or 0)
        else:
            _, longest = self._history[max(0, bisect(self._history, [waiting.submitted_at, inf]) - 1)]
            longest_wait = self.options.patience * longest
            wait = longest_wait if duration is None else min(longest_wait, self.options.stretch * duration)
            due_at = waiting.submitted_at + wait
            if due_at > self.cluster.now and due_at - self._head_start(shape.owner) > self.cluster.now:
                return inf
        shared = len(self.cluster.waiting_owners()) > 1
        # An array that has begun, or a long queue while others wait, is due no earlier than when it was last served.
        if waiting.continues or (shared and waiting.jobs >= LONG_QUEUE):
            due_at = max(due_at, waiting.served_at)
        if shared:
            due_at += self._use_of(shape.owner)
        return due_at, waiting.submission

    def _head_start(self, owner: str) -> float:
        """How many seconds earlier the owner's jobs become due while another user holds a large share and wants more.

        Without this head start, all the due jobs of that other user would go first.
        """
        waiting = self.cluster.waiting_owners()
        if not (others := [user for user in self._large_users if user != owner and user in waiting]):
            return 0
        return max(0, max(map(self._use_of, others)) - self._use_of(owner))

    def _use_of(self, owner: str) -> float:
        account = self._accounts.get(owner)
        return self._used(account) / self.options.shares.get(owner, 1) if account else 0

    def _used(self, account: Account) -> float:
        """The account's decayed use up to now. A user is charged for their largest share of any one resource."""
        lifetime = self.options.half_life / log(2)
        decay = exp(min(0, account.at - self.cluster.now) / lifetime)
        if not any(account.held):
            return account.seconds * decay
        return account.seconds * decay + self._share(account) * lifetime * (1 - decay)

    def _share(self, account: Account) -> float:
        return max(held / max(held, total, 1) for held, total in zip(account.held, self.cluster.capacity, strict=True))

    def _add_to_held(self, account: Account, shape: Shape, count: int) -> None:
        held = account.held
        held[0] += count * millis(shape.cpus)
        held[1] += count * shape.memory_bytes
        held[2] += count * millis(shape.gpus)
        if shape.functions or shape.wants_whole_region:
            held[3] += count * WHOLE
        if self._share(account) >= LARGE_SHARE:
            self._large_users.add(shape.owner)
        else:
            self._large_users.discard(shape.owner)

    def _update_account(self, shape: Shape, count: int) -> None:
        now = self.cluster.now
        account = self._accounts.get(shape.owner)
        if account is None or account.at != now:
            account = self._accounts[shape.owner] = account or Account(0, now)
            account.seconds = self._used(account)
            account.at = now
            self.state[f"@{shape.owner}"] = [account.seconds, now]
        self._add_to_held(account, shape, count)

    def reserve(self, cycle: Cycle, placed: Placed) -> None:
        self._update_account(placed.shape, 1)

    def unreserve(self, placed: Placed) -> None:
        self._update_account(placed.shape, -1)

    def after_end(self, ended: Sequence[Ended]) -> None:
        current, last, jobs = self._longest
        current = max(current, *(one.seconds for one in ended))
        jobs += len(ended)
        self._longest = [0, current, 0] if jobs >= JOBS_PER_WINDOW else [current, last, jobs]
        self.state["longest"] = self._longest
        if (longest := max(self._longest[:2])) != self._history[-1][1]:
            self.state["history"] = self._history = [*self._history[-HISTORY_LENGTH:], [self.cluster.now, longest]]
