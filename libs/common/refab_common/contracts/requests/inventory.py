"""What the inventory answers."""

from typing import Literal

from pydantic import Field

from refab_common.contracts.base import Command, Done, Model, Query, Text
from refab_common.contracts.matching import Taint
from refab_common.contracts.resources import NodeState


class Use(Model):
    total: int | float
    used: int | float


class NodeView(Model):
    name: str
    state: NodeState
    cpus: Use
    memory_bytes: Use
    gpus: Use
    labels: dict[str, str]
    devices: int
    gpu_models: tuple[str, ...] = ()
    isolation: str | None = None
    taints: tuple[Taint, ...] = ()


class RegionView(Model):
    index: int
    image: str | None
    state: Literal["blank", "ready", "draining", "loading", "offline", "held", "drained", "quarantined", "unhealthy"]
    """A region is `held` while one job has the whole of it."""
    functions: dict[str, Use]
    reason: str | None = None
    pinned: bool = False


class DeviceView(Model):
    node: str
    name: str
    driver: str
    type: str
    fixed: bool
    regions: tuple[RegionView, ...]
    interface_uuids: tuple[str, ...] = ()
    """The interfaces that its shell offers. It takes an image that was built for one of them, whatever its type."""


class NodePage(Model):
    nodes: tuple[NodeView, ...]
    devices: tuple[DeviceView, ...]
    next: str | None = None


class ListNodes(Query[NodePage], wire_type="list-nodes"):
    """Nodes in the order of their names, with their devices."""

    service = "inventory"
    after: str | None = None


class GetNode(Query[NodeView], wire_type="get-node"):
    service = "inventory"
    node: str


class RemoveNode(Command[Done], wire_type="remove-node"):
    """Whatever runs there is lost, and operators' labels and taints are forgotten. An unknown node is no error."""

    service = "inventory"
    node: str


class ChangeNode(Command[NodeView], wire_type="change-node"):
    """An operator's taints and labels outlast the node's workers, and win over its cluster file.

    To cordon is to add `cordoned:no-schedule`; to drain, `draining:no-execute`. A taint replaces one of its key.
    """

    service = "inventory"
    node: str
    taint: tuple[Taint, ...] = ()
    untaint: tuple[str, ...] = ()
    """Keys."""
    labels: dict[Text, Text | None] = Field(default_factory=dict)
    """None removes one."""
