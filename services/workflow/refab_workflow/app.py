"""The workflow service: its core, the reading of nodes' files, and the queries about workflows."""

import asyncio
import json
import logging
import secrets
import time

from refab_common.contracts import workflows
from refab_common.contracts.base import Notice, Reply, Request
from refab_common.contracts.requests.gateway import ReadFile
from refab_common.contracts.requests.scheduler import ReserveId
from refab_common.core import handles
from refab_common.errors import RefabError, Unreachable
from refab_common.runtime.process import serve_terms
from refab_common.runtime.readers import Reader, WorkerReader
from refab_common.runtime.requests import ask
from refab_common.runtime.retrying import keep_trying
from refab_common.runtime.service import Service
from refab_common.runtime.settings import RuntimeSettings, from_environment
from refab_common.runtime.store import Position
from refab_workflow.domain.core import WorkflowCore, WorkflowSettings
from refab_workflow.domain.steps import ReadNodeFile
from refab_workflow.domain.views import Views

READERS = 4

log = logging.getLogger(__name__)


class Workflows(Service[WorkflowCore]):
    def __init__(self, core: WorkflowCore, settings: RuntimeSettings) -> None:
        super().__init__(core, settings)
        self._readers = asyncio.Semaphore(READERS)
        self._environment: tuple[str | None, dict[str, str]] = (None, {})

    def make_reader(self, position: Position, applied: dict[str, int]) -> Reader:
        return WorkerReader(workflows.WORKFLOW_TARGET, position, applied, self.deliver)

    @property
    def _views(self) -> Views:
        return Views(self.core, time.time())

    @handles
    async def get_graph(self, query: workflows.GetGraph) -> workflows.Graph:
        return self._views.graph(query)

    @handles
    async def list_workflows(self, query: workflows.ListWorkflows) -> workflows.Workflows:
        return self._views.workflows(query.after)

    @handles
    async def describe(self, query: workflows.Describe) -> workflows.Described:
        return self._views.describe(query.id)

    @handles
    async def list_members(self, query: workflows.ListMembers) -> workflows.Members:
        views = self._views
        await self.until(lambda: views.is_settled(*views.find(query.id)) or views.members(query).jobs, query.patience)
        return self._views.members(query).model_copy(update={"settled": views.is_settled(*views.find(query.id))})

    @handles
    async def await_workflows(self, query: workflows.AwaitWorkflows) -> workflows.WorkflowProgress:
        views = self._views
        own, _ = views.split(query.ids)
        await self.until(lambda: all(views.is_settled(*views.find(id)) for id in own), query.patience)
        return self._views.progress(query.ids)

    def perform(self, effects: list[object]) -> None:
        for effect in effects:
            if isinstance(effect, ReadNodeFile):
                self.tasks.create_task(self._read(effect))

    async def _read(self, order: ReadNodeFile) -> None:
        from refab_workflow import reading  # Most clusters never need the readers.

        await self.ready.wait()
        async with self._readers:
            try:
                self.notify(*await self._notices(order))
            except RefabError as error:
                self.notify(reading.failure(order, error))
            except Exception as error:
                log.exception("reading %s failed", order.file.path)
                self.notify(reading.failure(order, RefabError(f"{order.file.path} could not be read ({error!r})")))

    async def _notices(self, order: ReadNodeFile) -> list[Notice]:
        from refab_workflow import reading

        workflow, id = order.workflow, None
        environment = await self._variables(workflow.environment)
        described = await asyncio.to_thread(reading.read, order, environment, id)
        if described.needs_id:
            id = (await self._ask(ReserveId(owner=workflow.owner, namespace=workflow.namespace))).id
            described = await asyncio.to_thread(reading.read, order, environment, id)
        nodes = [await self._prepared(node, workflow.environment) for node in described.nodes]
        return list(reading.notices(order, described, nodes, secrets.token_hex(16), id))

    async def _prepared(self, node: workflows.Node, environment: str | None) -> workflows.Node:
        prepared = {
            step: await self._ask(workflows.PrepareTask(task=task, environment=environment))
            for step, task in node.unprepared().items()
        }
        return node.model_copy(update=prepared) if prepared else node

    async def _variables(self, digest: str | None) -> dict[str, str]:
        if digest != (known := self._environment)[0]:
            data = b""
            while digest and len(data) < (chunk := await self._ask(ReadFile(digest=digest, offset=len(data)))).size:
                data += chunk.data
            known = self._environment = (digest, json.loads(data or b"{}"))
        return known[1]

    async def _ask(self, request: Request[Reply]) -> Reply:
        """A service that is away must not fail a node."""
        async for attempt in keep_trying(f"the {request.service}", (Unreachable,)):
            with attempt:
                reply = await ask(self.client, request)
        return reply


async def serve(stop: asyncio.Event) -> None:
    settings, runtime = from_environment(WorkflowSettings), from_environment(RuntimeSettings)
    await serve_terms(lambda: Workflows(WorkflowCore(settings), runtime), stop)
