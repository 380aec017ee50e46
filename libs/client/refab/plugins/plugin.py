"""The base of every plugin. A plugin serves the points whose methods it defines."""

from collections.abc import MutableMapping, Sequence
from typing import Any, ClassVar

from refab.plugins.cluster import Cluster, Column, Host, Mask, Placed, Rows, Scheduler, Scores, Waiting
from refab.plugins.values import Cycle, Ended, Preference, Rejection, Started, Submission, Wait
from refab_common.contracts.base import UserModel

API_VERSION = 1


class PluginOptions(UserModel):
    """Subclass it, and annotate the plugin's `options` with the subclass."""


class Plugin:
    """It is made anew whenever the scheduler loads its state. If a method raises, that one decision fails."""

    api_version: ClassVar[int] = 1
    """The oldest version of this API that has all the plugin uses."""
    code: ClassVar[str] = ""
    """The code of its rejections. By default, its name."""
    stage: ClassVar[int] = 50
    """Its place at each point, unless the policy gives an order. Lower is earlier."""
    weight: ClassVar[float] = 1.0
    crowding: ClassVar[bool] = False
    """Its filter objects to the other jobs on a node, so a reservation or an eviction there can help."""
    lasting: ClassVar[bool] = False
    """Its filter's verdict stands when jobs end, so that is no cause to ask again."""
    fills: ClassVar[bool] = False
    """The node that it scores best stays the best while it fills, so one call can place many jobs."""
    steady: ClassVar[bool] = False
    """Its order for a waiting job never changes, so the passing of time is no cause to ask again."""

    options: Any
    """An instance of the `PluginOptions` subclass that it is annotated with."""
    state: MutableMapping[str, Any]
    """JSON values that are committed with the scheduler's decisions, and outlast a restart."""

    def __init__(self, options: Any, state: MutableMapping[str, Any], cluster: Cluster, scheduler: Scheduler) -> None:
        self.options, self.state, self.cluster, self.scheduler = options, state, cluster, scheduler
        self.setup()

    def setup(self) -> None:
        """Build whatever it derives from its state and the cluster."""

    def forget_node(self, name: str) -> None:
        """The node has been removed, as those of pilots are all the time. Soon `cluster.host` will not know it."""

    def admit(self, submission: Submission) -> Rejection | str | None:
        """A rejection refuses the submission. Text is a warning to the submitter."""
        raise NotImplementedError

    def order(self, waiting: Waiting) -> float | tuple[float, ...] | None:
        """Lower goes first, and a tie is left to the next plugin. Infinity also waives a reservation."""
        raise NotImplementedError

    def filter(self, cycle: Cycle, among: Mask) -> Column | Mask | None:
        """For every node, how many allocations it could take, or just whether any. None is no opinion."""
        raise NotImplementedError

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        """Why its filter left none of these nodes."""
        return Rejection(f"{type(self).__name__} allows none of the nodes that are left")

    def expected_start(self, cycle: Cycle) -> float | None:
        """When a shape that found no place will start, if this plugin knows. The earliest answer counts."""
        return None

    def score(self, cycle: Cycle, rows: Rows) -> Scores | None:
        """From 0 to 1 for each of these nodes; higher is better. None is no opinion."""
        raise NotImplementedError

    def pick(self, cycle: Cycle, host: Host) -> Preference | None:
        """A filter's or scorer's choice within the node that won. The first that has one decides."""
        return None

    def reserve(self, cycle: Cycle, placed: Placed) -> Rejection | None:
        """An allocation is about to be claimed. A rejection has the next node tried."""
        return None

    def unreserve(self, placed: Placed) -> None:
        """One that it reserved was rejected, refused or released."""

    def permit(self, cycle: Cycle, placed: Sequence[Placed]) -> Rejection | Wait | None:
        """The last word on all the allocations of a cycle."""
        raise NotImplementedError

    def after_failure(self, cycle: Cycle, code: str) -> None:
        """Jobs of the shape are left waiting. This is where to make room."""
        raise NotImplementedError

    def after_start(self, started: Sequence[Started]) -> None:
        raise NotImplementedError

    def after_end(self, ended: Sequence[Ended]) -> None:
        raise NotImplementedError
