"""The HTTP API's summary of the whole cluster, and its list of event types."""

from refab_common.contracts.base import Model
from refab_common.contracts.pools import PoolView
from refab_common.contracts.requests.inventory import NodeView, Use
from refab_common.contracts.watching import Activity


class EventTypes(Model):
    types: tuple[str, ...]


class Overview(Activity):
    workers: dict[str, int]
    """By state."""
    cpus: Use
    memory_bytes: Use
    gpus: Use
    instances: Use
    """Of functions in FPGA regions. This and the three above are sums over the nodes that are ready."""
    nodes: tuple[NodeView, ...]
    """Those that are not ready and those that are busiest, if there are many."""
    pools: tuple[PoolView, ...] | None = None
    """None while the provisioner does not answer."""
