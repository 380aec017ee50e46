"""The workflow service commits while a query reads its archive."""

import asyncio
import threading

import pytest
from sqlalchemy import insert

from refab import Workflow
from refab_common.contracts import workflows
from refab_common.core import handlers_of
from refab_common.settings import RuntimeSettings
from refab_workflow import archive
from refab_workflow.app import Workflows
from support.in_memory.workflows import WorkflowHarness


@pytest.mark.parametrize(
    ("query", "slow_step", "state_in"),
    [
        (workflows.ListWorkflows(), "summaries", lambda reply: reply.workflows[0].state),
        (workflows.GetGraph(id="1"), "rebuilt", lambda reply: reply.workflow.state),
        (workflows.Describe(id="1"), "records_of", lambda reply: reply.job.state),
        (workflows.AwaitWorkflows(ids=("1",)), "rebuilt", lambda reply: max(reply.jobs, key=reply.jobs.get)),
    ],
    ids=["list", "graph", "describe", "wait"],
)
def test_a_slow_read_does_not_hold_the_commit_lock(cluster, tmp_path, monkeypatch, query, slow_step, state_in):
    monkeypatch.setattr("refab_workflow.domain.core.SUCCEEDED_NODES", 0)
    harness, flow = WorkflowHarness(cluster), Workflow()
    flow.add("a", "job")
    harness.start(flow)
    harness.end("a")
    cluster.advance(100)
    part = cluster.parts["workflow"]
    (row,) = part.rows["ended_workflows"]
    reading, go_on, step = threading.Event(), threading.Event(), getattr(archive, slow_step)

    def slowly(*arguments, **options):
        reading.set()
        go_on.wait(30)
        return step(*arguments, **options)

    async def check():
        service = Workflows(part.core, RuntimeSettings(data_dir=tmp_path))
        await service.database.migrate(Workflows.migrations, Workflows.archive_tables)
        await service.database.run(lambda connection: connection.execute(insert(archive.ended).values(row)))
        handler = handlers_of(service)[type(query)]
        assert handler.is_unlocked
        reply = asyncio.create_task(handler(query))
        try:
            assert await asyncio.to_thread(reading.wait, 30)
            assert not service.committed.locked()
            assert not reply.done()
        finally:
            go_on.set()
        assert state_in(await reply) == "succeeded"
        await service.database.close()

    monkeypatch.setattr(archive, slow_step, slowly)
    asyncio.run(check())
