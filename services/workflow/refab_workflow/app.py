"""The workflow service: its core, the reading of nodes' files, and the queries about workflows."""

import asyncio
import json
import logging
import secrets
import time
from functools import partial
from pathlib import Path

from refab_common.bus.readers import Reader, WorkerReader
from refab_common.bus.rpc import ask_until_answered
from refab_common.contracts import workflows
from refab_common.contracts.base import Notice, Reply, Request
from refab_common.contracts.jobs import parse_job_id
from refab_common.contracts.requests.gateway import ReadFile
from refab_common.contracts.requests.scheduler import ReserveId
from refab_common.core import handles
from refab_common.errors import RefabError
from refab_common.runtime.process import serve_terms
from refab_common.runtime.service import Service
from refab_common.settings import RuntimeSettings, from_environment
from refab_common.storage.store import Position
from refab_workflow import archive
from refab_workflow.domain.core import WorkflowCore, WorkflowSettings
from refab_workflow.domain.graph import Run
from refab_workflow.domain.steps import ReadNodeFile
from refab_workflow.domain.views import WORKFLOWS_PER_PAGE, Views

READERS = 4
EXPIRY_SECONDS = 600.0

log = logging.getLogger(__name__)


class Workflows(Service[WorkflowCore]):
    history = archive.metadata
    migrations = (Path(__file__).parent / "migrations",)

    def __init__(self, core: WorkflowCore, settings: RuntimeSettings) -> None:
        super().__init__(core, settings)
        self._readers = asyncio.Semaphore(READERS)
        self._last_read: dict[str, Run] = {}
        """From the archive. A graph is asked for page by page."""
        self._environment: tuple[str | None, dict[str, str]] = (None, {})

    def make_reader(self, position: Position, applied: dict[str, int]) -> Reader:
        return WorkerReader(workflows.WORKFLOW_TARGET, position, applied, self.deliver)

    async def _runs(self, *ids: str) -> dict[str, Run]:
        """Also those in the core, which may let one go while a query waits."""
        numbers = {parse_job_id(id)[0] for id in ids}
        runs = {key: self.core.run(key) for key in map(str, numbers) if key in self.core.workflows}
        if others := numbers - set(map(int, runs)):
            for key in await self.database.run(partial(archive.present, ids=others)):
                if key not in self._last_read:
                    if not (records := await self.database.run(partial(archive.records_of, id=key))):
                        continue
                    self._last_read = {key: await asyncio.to_thread(archive.rebuilt, key, records)}
                runs |= self._last_read
        return runs

    def _views(self, runs: dict[str, Run]) -> Views:
        return Views(self.core, self.clock.now(), runs)

    async def attend(self) -> None:
        retention = self.core.settings.workflow_retention
        while True:
            await asyncio.sleep(max(1, min(retention / 4, EXPIRY_SECONDS)))
            await self.database.run(partial(archive.expire, before=time.time() - retention))
            self._last_read = {}

    @handles
    async def get_graph(self, query: workflows.GetGraph) -> workflows.Graph:
        return self._views(await self._runs(query.id)).graph(query)

    @handles
    async def list_workflows(self, query: workflows.ListWorkflows) -> workflows.Workflows:
        archived = await self.database.run(partial(archive.summaries, after=query.after, limit=WORKFLOWS_PER_PAGE + 1))
        return self._views({}).workflows(query.after, archived)

    @handles
    async def describe(self, query: workflows.Describe) -> workflows.Described:
        return self._views(await self._runs(query.id)).describe(query.id)

    @handles
    async def list_members(self, query: workflows.ListMembers) -> workflows.Members:
        views = self._views(runs := await self._runs(query.id))
        await self.until(lambda: views.is_settled(*views.find(query.id)) or views.members(query).jobs, query.patience)
        settled = views.is_settled(*views.find(query.id))
        return self._views(runs).members(query).model_copy(update={"settled": settled})

    @handles
    async def await_workflows(self, query: workflows.AwaitWorkflows) -> workflows.WorkflowProgress:
        views = self._views(runs := await self._runs(*query.ids))
        own, _ = views.split(query.ids)
        await self.until(lambda: all(views.is_settled(*views.find(id)) for id in own), query.patience)
        return self._views(runs).progress(query.ids)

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

        workflow, id, allow_root = order.workflow, None, self.settings.allow_root_jobs
        environment = await self._variables(workflow.environment)
        described = await asyncio.to_thread(reading.read_as_owner, order, environment, id, allow_root)
        if described.needs_id:
            id = (await self._ask(ReserveId(owner=workflow.owner, namespace=workflow.namespace))).id
            described = await asyncio.to_thread(reading.read_as_owner, order, environment, id, allow_root)
        nodes = [await self._prepared(node, workflow.owner, workflow.environment) for node in described.nodes]
        return list(reading.notices(order, described, nodes, secrets.token_hex(16), id))

    async def _prepared(self, node: workflows.Node, owner: str, environment: str | None) -> workflows.Node:
        prepared = {
            step: await self._ask(workflows.PrepareTask(owner=owner, task=task, environment=environment))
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
        return await ask_until_answered(self.client, request)


async def serve(stop: asyncio.Event) -> None:
    settings, runtime = from_environment(WorkflowSettings), from_environment(RuntimeSettings)
    await serve_terms(lambda: Workflows(WorkflowCore(settings), runtime), stop)
