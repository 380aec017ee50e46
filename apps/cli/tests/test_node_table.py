"""What `refab nodes` and `refab top` show of a node's use."""

from unittest.mock import Mock

from refab_cli.commands.nodes import _row
from refab_cli.top import print_once
from refab_common.contracts.requests.inventory import NodePage
from refab_common.contracts.watching import Activity, Throughput
from refab_gateway.queries.overview import make_overview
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


def test_top_shows_the_use_of_an_unreachable_node_as_unknown(cluster, capsys):
    def shown():
        throughput = Throughput(start=0, seconds=5, succeeded=(), failed=(), per_minute=0)
        activity = Activity(jobs={}, blocked=(), blocked_jobs={}, throughput=throughput)
        overview = make_overview(activity, NodePage(nodes=cluster.nodes(), devices=()), None)
        print_once(Mock(overview=lambda: overview, search=lambda **_: Mock(jobs=())))
        return {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()}

    cluster.add_node("n1", cpus=4, memory="8G", gpus=2)
    cluster.add_node("n2", cpus=2, memory="4G")
    cluster.submit(cpus=1.5, memory_bytes=2**30, gpus=1)
    assert "n1 ready 1.5/4 1 GiB/8 GiB 1/2" in shown()
    for node in ("n1", "n2"):
        cluster.tell("inventory", WorkerSilent(node=node))
    cluster.settle()
    assert {"n1 unreachable ?/4 ?/8 GiB ?/2", "n2 unreachable ?/2 ?/4 GiB -"} <= shown()
