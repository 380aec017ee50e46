"""A stateless plugin: no job starts on a desktop during office hours."""

from pydantic import Field

from refab.plugins import Cycle, Mask, Plugin, PluginOptions, Rejection

HOUR = 3600


class Hours(PluginOptions):
    """The office hours, in UTC. They may span midnight."""

    opens: int = Field(default=8, ge=0, le=23)
    closes: int = Field(default=18, ge=0, le=23)
    nodes: str = "desktop"
    """The selector for the nodes that are desktops."""


class OfficeHours(Plugin):
    """Rules out the desktops between `opens` and `closes`."""

    options: Hours

    def filter(self, cycle: Cycle, among: Mask) -> Mask | None:
        since_opening = (self.cluster.now - self.options.opens * HOUR) % (24 * HOUR)
        until_closing = (self.options.closes - self.options.opens) % 24 * HOUR - since_opening
        if until_closing <= 0:
            return None
        cycle.retry_in(until_closing)  # No event marks the end of the day.
        return ~self.cluster.matching(self.options.nodes)

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        return Rejection(f"the nodes that are left are desktops, in use until {self.options.closes}:00 UTC")
