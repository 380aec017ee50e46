"""What every service that has a core answers. The sender names it: `scheduler`, or `worker:NODE`."""

from typing import Literal

from refab_common.contracts.base import Command, Done, Model, Query, Time


class BadEvent(Model):
    id: str
    type: str
    data: str
    error: str
    at: Time


class BadEvents(Model):
    events: tuple[BadEvent, ...]


class ListSetAside(Query[BadEvents], wire_type="list-set-aside"):
    pass


class LeaderUptime(Model):
    seconds: float
    """For how long this leader has been answering."""


class GetLeaderUptime(Query[LeaderUptime], wire_type="get-tenure"):
    pass


class ResolveSetAside(Command[Done], wire_type="resolve-set-aside"):
    input: str
    action: Literal["retry", "discard"]


# Programs written for the first release import these names.
Tenure = LeaderUptime
GetTenure = GetLeaderUptime
