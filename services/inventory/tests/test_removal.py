"""What one node can do to another's jobs, and what a node's removal does to its own."""

from refab_common.contracts import events
from refab_common.contracts.requests.inventory import RemoveNode
from refab_common.core import Input


def test_a_worker_cannot_end_a_job_or_free_an_allocation_of_another_node(cluster):
    cluster.add_node("n1")
    job = cluster.submit()
    (assigned,) = (sent.event for sent in cluster.events if isinstance(sent.event, events.JobsAssigned))
    run = assigned.batches[0].runs[0]
    exited = events.JobExited(job=job, attempt=1, ticket=run.ticket, node="n2", at=0, outcome="exited", exit_code=0)
    closed = events.AllocationClosed(allocation=assigned.allocation.id)

    for service, event in (("scheduler", exited), ("inventory", closed)):
        cluster.parts[service].inbox.append(Input(event, f"worker:n2/{service}/1"))
        cluster.deliver(service)
    cluster.settle()

    assert not cluster.parts["scheduler"].inbox + cluster.parts["inventory"].inbox
    assert cluster.job(job).state == "running"
    assert list(cluster.parts["inventory"].core.allocations) == [assigned.allocation.id]


def test_a_removed_nodes_job_runs_again_elsewhere_at_no_cost_in_retries(cluster):
    cluster.add_node("n1")
    job = cluster.submit(retries=0)
    cluster.add_node("n2")

    cluster.ask(RemoveNode(node="n1"))
    cluster.ask(RemoveNode(node="n1"))
    cluster.settle()

    assert [(one.node, one.outcome) for one in cluster.job(job).attempts] == [("n1", "lost"), ("n2", None)]
    assert list(cluster.parts["inventory"].core.nodes) == ["n2"]
