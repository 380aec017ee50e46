"""The inventory service. Heartbeats are counted here, so that only a change of liveness costs a commit."""

import asyncio
from collections import Counter

from nats.aio.msg import Msg

from refab_common.contracts.requests.inventory import GetNode, ListNodes, NodePage, NodeView
from refab_common.core import handles
from refab_common.errors import NotFound
from refab_common.runtime.process import serve_terms
from refab_common.runtime.service import Service
from refab_common.settings import RuntimeSettings, from_environment
from refab_common.subjects import HEARTBEATS, token
from refab_inventory.domain.core import InventoryCore, InventorySettings, WorkerHeard, WorkerSilent
from refab_inventory.domain.views import list_nodes, node_view

ROUNDS_OF_SILENCE = 10


class Inventory(Service[InventoryCore]):
    def __init__(self, core: InventoryCore, settings: RuntimeSettings) -> None:
        super().__init__(core, settings)
        self._silent_rounds: Counter[str] = Counter()

    @handles
    async def list_nodes(self, query: ListNodes) -> NodePage:
        return list_nodes(self.core.node_infos, query.after)

    @handles
    async def get_node(self, query: GetNode) -> NodeView:
        if not (node_info := self.core.node_infos.get(query.node)):
            raise NotFound(f"there is no node {query.node}; `refab nodes` lists them")
        return node_view(node_info)

    async def _heartbeat(self, message: Msg) -> None:
        name, _, worker = message.data.decode().partition(" ")
        if (
            (node := self.core.nodes.get(name))
            and node.worker == worker
            and message.subject == f"{HEARTBEATS}.{token(name)}"
        ):
            self._silent_rounds.pop(name, None)
            if node.state == "unreachable":
                self.notify(WorkerHeard(node=name))

    async def attend(self) -> None:
        """Counts rounds and not seconds: while this process or its bus is away, no silence adds up."""
        await self.ready.wait()
        await self.client.subscribe(f"{HEARTBEATS}.*", cb=self._heartbeat)
        while True:
            await asyncio.sleep(self.core.settings.unreachable_after / ROUNDS_OF_SILENCE)
            expected = [node.name for node in self.core.nodes.values() if node.state in ("ready", "leaving")]
            counted = expected if self.client.is_connected else []
            self._silent_rounds = Counter({name: self._silent_rounds[name] + 1 for name in counted})
            for name, rounds in self._silent_rounds.items():
                if rounds > ROUNDS_OF_SILENCE:
                    self.notify(WorkerSilent(node=name))


async def serve(stop: asyncio.Event) -> None:
    settings, runtime = from_environment(InventorySettings), from_environment(RuntimeSettings)
    await serve_terms(lambda: Inventory(InventoryCore(settings), runtime), stop)
