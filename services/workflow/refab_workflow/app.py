"""The workflow service: it runs the core, reads the files that workflow nodes name, and answers queries."""

import asyncio
import json
import logging
import secrets
import time
from collections import ChainMap, defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from refab_common.bus.readers import Reader, WorkerReader
from refab_common.bus.rpc import ask_until_answered
from refab_common.contracts import workflows
from refab_common.contracts.base import Notice, Reply, Request
from refab_common.contracts.jobs import parse_job_id
from refab_common.contracts.requests.admission import GetAdmissionStatus, ReviewNodePriorities
from refab_common.contracts.requests.gateway import ReadFile
from refab_common.contracts.requests.scheduler import ReserveId
from refab_common.contracts.requests.updates import WorkflowJobsToUpdate
from refab_common.errors import RefabError
from refab_common.runtime.process import serve_terms
from refab_common.runtime.service import Service, handles_unlocked
from refab_common.settings import RuntimeSettings, from_environment
from refab_common.storage.store import Position
from refab_workflow import archive
from refab_workflow.domain.core import WorkflowCore, WorkflowSettings
from refab_workflow.domain.graph import WorkflowGraph
from refab_workflow.domain.runner import ReadNodeFile
from refab_workflow.domain.views import WORKFLOWS_PER_PAGE, WorkflowViews

READERS = 4
"""How many files are read at once for each user, so that one user's large or slow files delay nobody else."""
EXPIRY_CHECK_SECONDS = 600.0

log = logging.getLogger(__name__)


class Workflows(Service[WorkflowCore]):
    """The process around `WorkflowCore`.

    It carries out the effect `ReadNodeFile`, and answers queries from the core's workflows and from the archive. It
    reads only the events that are addressed to it, so ordinary jobs cost it nothing.
    """

    archive_tables = archive.metadata
    migrations = (Path(__file__).parent / "migrations",)

    def __init__(self, core: WorkflowCore, settings: RuntimeSettings) -> None:
        super().__init__(core, settings)
        self._readers = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(READERS))
        self._cached_archived: dict[str, WorkflowGraph] = {}
        """The workflow last read from the archive. It is cached because clients ask for a graph page by page."""
        self._loading_archived = asyncio.Lock()
        self._environment: tuple[str | None, dict[str, str]] = (None, {})
        """The environment variables last fetched from the gateway, with their digest."""

    def make_reader(self, position: Position, applied: dict[str, int]) -> Reader:
        """Returns the reader of events. It is the kind that workers use, which gets only the events addressed to it."""
        return WorkerReader(workflows.WORKFLOW_TARGET, position, applied, self.deliver)

    @asynccontextmanager
    async def _views(self, *ids: str) -> AsyncIterator[WorkflowViews]:
        """Holds the commit lock, and yields views of the core's workflows and of these ones wherever they are.

        Archived ones are loaded before, without the lock. A graph stays usable if the core archives it meanwhile.
        """
        keys = {str(parse_job_id(id)[0]) for id in ids}
        async with self.committed_state():
            graphs = {key: self.core.graphs[key] for key in keys if key in self.core.graphs}
        if others := keys - graphs.keys():
            for key in await self.database.read(partial(archive.present, ids=set(map(int, others)))):
                graphs |= await self._load_archived(key)
        async with self.committed_state():
            yield WorkflowViews(ChainMap(self.core.graphs, graphs), self.clock.now())

    async def _load_archived(self, key: str) -> dict[str, WorkflowGraph]:
        async with self._loading_archived:
            if key not in self._cached_archived:
                if not (records := await self.database.read(partial(archive.records_of, id=key))):
                    return {}
                self._cached_archived = {key: await asyncio.to_thread(archive.rebuilt, key, records)}
            return self._cached_archived

    async def run_background_work(self) -> None:
        retention = self.core.settings.workflow_retention
        while True:
            await asyncio.sleep(max(1, min(retention / 4, EXPIRY_CHECK_SECONDS)))
            await self.database.run(partial(archive.expire, before=time.time() - retention))
            self._cached_archived = {}

    @handles_unlocked
    async def get_graph(self, query: workflows.GetGraph) -> workflows.Graph:
        async with self._views(query.id) as views:
            return views.graph(query)

    @handles_unlocked
    async def list_workflows(self, query: workflows.ListWorkflows) -> workflows.Workflows:
        async with self.committed_state():  # Taken first, so that one which is archived meanwhile is not missed.
            graphs = dict(self.core.graphs)
        archived = await self.database.read(partial(archive.summaries, after=query.after, limit=WORKFLOWS_PER_PAGE + 1))
        async with self.committed_state():
            return WorkflowViews(graphs, self.clock.now()).workflows(query.after, archived)

    @handles_unlocked
    async def preview_update(self, query: workflows.PreviewWorkflowUpdate) -> WorkflowJobsToUpdate:
        async with self.committed_state():
            return self.core.preview_update(query)

    @handles_unlocked
    async def describe(self, query: workflows.Describe) -> workflows.Described:
        async with self._views(query.id) as views:
            return views.describe(query.id)

    @handles_unlocked
    async def list_members(self, query: workflows.ListMembers) -> workflows.Members:
        def has_news(views: WorkflowViews, id: str) -> bool:
            return views.is_settled(id) or bool(views.members(query).jobs)

        async with self._views(query.id) as views:
            views = await self._wait(views, [query.id], has_news, query.patience)
            return views.members(query).model_copy(update={"settled": views.is_settled(query.id)})

    @handles_unlocked
    async def await_workflows(self, query: workflows.AwaitWorkflows) -> workflows.WorkflowProgress:
        async with self._views(*query.ids) as views:
            views = await self._wait(views, query.ids, WorkflowViews.is_settled, query.patience, query.until_change)
            return views.progress(query.ids)

    async def _wait(
        self,
        views: WorkflowViews,
        ids: Sequence[str],
        is_ready: Callable[[WorkflowViews, str], bool],
        seconds: float,
        until_change: bool = False,
    ) -> WorkflowViews:
        """Waits until `is_ready` holds for each id whose workflow is still in the core, and returns fresh views."""
        workflow_of = {id: str(parse_job_id(id)[0]) for id in ids}

        def condition() -> bool:
            current = replace(views, now=self.clock.now())
            return all(is_ready(current, id) for id, workflow in workflow_of.items() if workflow in self.core.graphs)

        await self.until(condition, seconds, set(workflow_of.values()), until_change)
        return replace(views, now=self.clock.now())

    def perform(self, effects: list[object]) -> None:
        for effect in effects:
            if isinstance(effect, ReadNodeFile):
                self.tasks.create_task(self._read(effect))

    async def _read(self, effect: ReadNodeFile) -> None:
        from refab_workflow import reading  # Imported late, because most clusters never need the file parsers.

        await self.ready.wait()
        async with self._readers[effect.workflow.owner]:
            try:
                self.notify(*await self._notices(effect))
            except RefabError as error:
                self.notify(reading.failure(effect, error))
            except Exception as error:
                log.exception("reading %s failed", effect.file.path)
                self.notify(reading.failure(effect, RefabError(f"{effect.file.path} could not be read ({error!r})")))

    async def _notices(self, effect: ReadNodeFile) -> list[Notice]:
        """Reads the file. One that needs its job's id, as for `$(Cluster)`, is read again once an id is reserved."""
        from refab_workflow import reading

        workflow = effect.workflow
        id = None
        environment = await self._variables(workflow.environment)
        read = partial(reading.read_as_owner, effect, environment, allow_root=self.settings.allow_root_jobs)
        described = await asyncio.to_thread(read, id)
        if described.needs_id:
            id = (await self._ask(ReserveId(owner=workflow.owner, namespace=workflow.namespace))).id
            described = await asyncio.to_thread(read, id)
        has_webhook = (await self._ask(GetAdmissionStatus())).has_webhook
        if has_webhook and (priorities := workflows.extreme_priorities(described.nodes)):
            review = ReviewNodePriorities(
                owner=workflow.owner, namespace=workflow.namespace, from_job=workflow.from_job, priorities=priorities
            )
            await self._ask(review)
        nodes = [await self._prepared(node, effect, has_webhook) for node in described.nodes]
        return list(reading.notices(effect, described, nodes, secrets.token_hex(16), id))

    async def _prepared(self, node: workflows.Node, effect: ReadNodeFile, has_webhook: bool) -> workflows.Node:
        """The node after the gateway has checked its tasks, looked up their images and stored their variables.

        An admission webhook must see even the tasks that need none of that.
        """
        workflow = effect.workflow
        request = partial(
            workflows.PrepareTask,
            owner=workflow.owner,
            environment=workflow.environment,
            namespace=workflow.namespace,
            from_job=workflow.from_job,
            node=node.name,
        )
        tasks = node.tasks() if has_webhook else node.unprepared()
        prepared = {}
        for step, task in tasks.items():
            added_priority = effect.added_priority + node.priority if step == "job" else 0
            prepared[step] = await self._ask(request(task=task, added_priority=added_priority))
        return node.model_copy(update=prepared) if prepared else node

    async def _variables(self, digest: str | None) -> dict[str, str]:
        known_digest, variables = self._environment
        if digest != known_digest:
            data = b""
            while digest and len(data) < (chunk := await self._ask(ReadFile(digest=digest, offset=len(data)))).size:
                data += chunk.data
            variables = json.loads(data or b"{}")
            self._environment = (digest, variables)
        return variables

    async def _ask(self, request: Request[Reply]) -> Reply:
        """Asks until it gets an answer, so that a workflow's node does not fail just because a service is down."""
        return await ask_until_answered(self.client, request)


async def serve(stop: asyncio.Event) -> None:
    settings = from_environment(WorkflowSettings)
    runtime = from_environment(RuntimeSettings)
    await serve_terms(lambda: Workflows(WorkflowCore(settings), runtime), stop)
