"""What `refab nodes` shows of a node's use."""

from refab_cli.commands.nodes import _row
from refab_inventory.domain.core import WorkerSilent
from refab_inventory.domain.views import node_view


def test_the_use_of_an_unreachable_node_is_shown_as_unknown(cluster):
    def shown():
        row = _row(node_view(cluster.parts["inventory"].core.node_info("n1")))
        return row["CPUS"], row["MEMORY"], row["GPUS"]

    cluster.add_node("n1", cpus=4, memory="8G", gpus=2)
    cluster.submit(cpus=1.5, memory_bytes=2**30, gpus=1)
    assert shown() == ("1.5/4", "1 GiB/8 GiB", "1/2")
    cluster.tell("inventory", WorkerSilent(node="n1"))
    cluster.settle()
    assert shown() == ("?/4", "?/8 GiB", "?/2")
