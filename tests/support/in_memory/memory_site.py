"""The provisioner's core in a cluster in memory, with a batch system that the test drives."""

from refab_common.contracts.cluster import DeviceConfig
from refab_common.contracts.pools import AddPool, AdmitWorker, ChangePool, Pool, margin
from refab_inventory.domain.core import WorkerSilent
from refab_provisioner.domain import records
from refab_provisioner.domain.core import ProvisionerCore
from refab_worker.domain.notices import Drain

POLL_SECONDS = 10


class MemorySite:
    """A fake batch system that carries out the provisioner's orders. The test decides when pilots start and end."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.jobs = {}
        """The real state of each pilot that the site has."""
        self.exits = {}
        """By pilot, on how many nodes its script has ended."""
        self.submitted = []
        """Each order, with its time."""
        self.stderr = ""
        self.trouble = None
        """`error` fails every command, and `amnesia` lists nothing and fails to cancel."""
        self.loses_replies = self.ends_at_once = False
        cluster.add("provisioner", lambda: ProvisionerCore(records.ProvisionerSettings())).perform = self._perform
        cluster.later(POLL_SECONDS, self._poll)

    @property
    def core(self):
        return self.cluster.parts["provisioner"].core

    def _tell(self, notice):
        self.cluster.tell("provisioner", notice)

    def _perform(self, order):
        if isinstance(order, records.SubmitPilot):
            self.submitted.append((self.cluster.now, order))
            if self.trouble != "error":
                self.jobs[order.pilot] = "ended" if self.ends_at_once else "queued"
            if not self.loses_replies:
                self._tell(records.PilotSubmitted(pilot=order.pilot, error="down" if self.trouble == "error" else None))
        elif self.trouble and not order.regardless:
            self._tell(records.SiteFailed(pool=order.pool.name, error="cannot cancel"))
        else:
            self.jobs.pop(order.pilot, None)
            self._tell(records.PilotWithdrawn(pilot=order.pilot, stderr=self.stderr))

    def _poll(self):
        for pool in self.core.pools:
            listing = {} if self.trouble else {name: (state, "") for name, state in self.jobs.items()}
            failed = records.SiteFailed(pool=pool, error="down")
            listed = records.SiteListed(pool=pool, pilots=listing, exits=self.exits)
            self._tell(failed if self.trouble == "error" else listed)
        self.cluster.later(POLL_SECONDS, self._poll)

    def add(self, name="p", **fields):
        self.cluster.ask(AddPool(pool=Pool(name=name, provider="memory", **fields), key="abcdef"))
        self.cluster.settle()

    def change(self, action, name="p"):
        self.cluster.ask(ChangePool(name=name, action=action))
        self.cluster.settle()

    def view(self, name="p"):
        return self.core.view(self.core.pools[name])

    def orders(self):
        return [order for _, order in self.submitted]

    def start(self, pilot=None, setup=0, workers=None):
        """Starts the first pilot that is queued, and returns its nodes."""
        pilot = pilot or next(name for name, state in self.jobs.items() if state == "queued")
        order, nodes = next(order for order in self.orders() if order.pilot == pilot), []
        self.jobs[pilot], pool = "running", order.pool
        if setup:
            self.cluster.advance(setup)
        for rank in range(workers or order.nodes):
            admission = self.cluster.ask(AdmitWorker(pilot=pilot, key=f"{rank:06}"))
            node, labels = admission.node, admission.labels
            ends_at = self.cluster.now + order.walltime - setup - margin(order.walltime - setup)
            cards = [
                DeviceConfig(name=kind, driver="emulated", type=kind, regions=count)
                for kind, count in pool.fpgas.items()
            ]
            self.cluster.add_node(node, pool.cpus, f"{pool.memory}B", pool.gpus, cards, labels, ends_at=ends_at)
            nodes.append(node)
        return nodes

    def drain(self, node):
        """As its idle timeout does."""
        self.cluster.tell(f"worker:{node}", Drain())
        self.cluster.settle()

    def end(self, node):
        self.jobs[node.rpartition(".")[0]] = "ended"

    def silence(self, node):
        self.cluster.parts[f"worker:{node}"].paused = True
        self.cluster.machines[node].launchers.clear()
        self.cluster.tell("inventory", WorkerSilent(node=node))

    def kill(self, node):
        self.silence(node)
        self.end(node)
