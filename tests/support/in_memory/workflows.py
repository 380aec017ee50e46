"""Helps a test to step through a workflow on the in-memory cluster."""

from refab_common.contracts.events import JobSubmitted


class WorkflowHarness:
    """A workflow on a cluster of one node. Each job runs until the test ends it by its name."""

    def __init__(self, cluster):
        self.cluster, self.flows = cluster, cluster.workflows
        cluster.add_node("n1", cpus=16, traits=["submit-side"])

    def start(self, flow, **options):
        self.id = self.flows.submit(flow.describe(), **options)
        return self.id

    def running(self):
        return sorted(self.cluster.job(job).name for job in self.cluster.running())

    def end(self, *names, code=0):
        for name in names:
            self.cluster.finish(next(job for job in self.cluster.running() if self.cluster.job(job).name == name), code)

    def ran(self):
        return [self.cluster.job(execution.job).name for execution in self.cluster.executions]

    def spec(self, name):
        return [event.spec for event in self.cluster.published(JobSubmitted) if event.spec.name == name][-1]

    def states(self):
        return {name: node.state for name, node in self.flows.nodes(self.id).items()}

    def why(self, name=None):
        return self.flows.views.describe(self.flows.nodes(self.id)[name].id if name else self.id).why

    def progress(self):
        return self.flows.views.progress([self.id])
