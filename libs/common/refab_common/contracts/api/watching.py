"""The HTTP API's summary of the whole cluster, and its list of event types."""

from refab_common.contracts.base import Model
from refab_common.contracts.pools import PoolView
from refab_common.contracts.requests.inventory import NodeView, Use
from refab_common.contracts.watching import Activity


class EventTypes(Model):
    types: tuple[str, ...]


class Overview(Activity):
    workers: dict[str, int]
    """The number of workers in each state."""
    cpus: Use
    memory_bytes: Use
    gpus: Use
    instances: Use
    """The instances of FPGA functions. This and the three fields above are sums over the nodes that are ready."""
    nodes: tuple[NodeView, ...]
    """The nodes. If there are many, it has only those that are not ready and those that are busiest."""
    pools: tuple[PoolView, ...] | None = None
    """None while the provisioner does not answer."""
