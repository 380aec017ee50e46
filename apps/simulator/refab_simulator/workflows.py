"""Runs the workflow service in a cluster in memory. The files that nodes name are really read from this machine.

A *draft* is a graph that is sent to the service in several parts before it is started. `reading` is the module with
which the service reads the job file of a node, and a `Described` is what such a file says.
"""

from collections.abc import Mapping
from itertools import count
from typing import Any, Literal, cast

from refab_common.contracts.jobs.changes import SpecChanges
from refab_common.contracts.requests.scheduler import ReserveId
from refab_common.contracts.requests.updates import Updated, UpdateJobs
from refab_common.contracts.workflows import (
    AddNodes,
    ChangeWorkflow,
    GetGraph,
    GraphNode,
    PreviewWorkflowUpdate,
    RescueWorkflow,
    StartWorkflow,
    UpdateWorkflow,
)
from refab_common.errors import RefabError
from refab_common.submission.graphs import in_parts
from refab_jobfiles.described import Described
from refab_simulator.bus import Bus
from refab_simulator.machine import Behaviour
from refab_workflow import reading
from refab_workflow.domain.core import WorkflowCore, WorkflowSettings
from refab_workflow.domain.runner import ReadNodeFile
from refab_workflow.domain.views import WorkflowViews


class MemoryWorkflows:
    """The workflow service of a cluster in memory, with methods that do the gateway's part for a user."""

    def __init__(self, cluster: Bus) -> None:
        self._cluster = cluster
        self._draft_names = (f"draft{number}" for number in count(1))
        self.behaviours: dict[str, Behaviour] = {}
        """How each job behaves, by its name. Any other job runs until `MemoryCluster.finish` ends it."""
        cluster.add("workflow", lambda: WorkflowCore(WorkflowSettings())).perform = self._read

    def _read(self, effect: object) -> None:
        assert isinstance(effect, ReadNodeFile)
        try:
            id = self._cluster.ask(ReserveId(owner="user")).id if reading.read(effect, {}, None).needs_id else None
            described = reading.read(effect, {}, id)
            notices = list(reading.notices(effect, described, described.nodes, next(self._draft_names), id))
        except RefabError as error:
            notices = [reading.failure(effect, error)]
        for notice in notices:
            self._cluster.tell("workflow", notice)

    def _send(self, described: Described) -> Mapping[str, object]:
        draft = next(self._draft_names)
        for at, links in enumerate(in_parts(described.nodes)):
            self._cluster.ask(AddNodes(draft=draft, part=f"{at:06}", links=links))
        return {"draft": draft, "nodes": len(described.nodes), "rules": described.rules}

    def submit(self, described: Described, hold: bool = False) -> str:
        id = self._cluster.ask(ReserveId(owner="user")).id
        own = {"id": id, "name": described.name or "workflow", "owner": "user", "hold": hold}
        own["never_notify"] = described.never_notify
        self._cluster.ask(StartWorkflow.model_validate({**own, **self._send(described)}))
        self._cluster.settle()
        return id

    def rescue(self, id: str, corrected: Described | None = None) -> None:
        graph = self._send(corrected) if corrected else {}
        self._cluster.ask(RescueWorkflow.model_validate({"id": id, "key": next(self._draft_names), **graph}))
        self._cluster.settle()

    def change(self, action: Literal["cancel", "hold", "release"], id: str) -> None:
        self._cluster.ask(ChangeWorkflow(id=id, action=action, user="user"))
        self._cluster.settle()

    def update(self, id: str, **values: Any) -> Updated:
        """Updates a workflow or a node. `values` takes fields of `JobSpec`, other than the name."""
        changes = SpecChanges(**values)
        core = cast(WorkflowCore, self._cluster.parts["workflow"].core)
        jobs = core.preview_update(PreviewWorkflowUpdate(id=id, changes=changes))
        updated = self._cluster.ask(UpdateJobs(job=id, changes=changes, user="user", workflow_jobs=jobs))
        self._cluster.ask(UpdateWorkflow(id=id, changes=changes, user="user", updated_jobs=jobs.submitted))
        self._cluster.settle()
        return updated

    @property
    def views(self) -> WorkflowViews:
        return WorkflowViews(cast(WorkflowCore, self._cluster.parts["workflow"].core).graphs, self._cluster.now)

    def nodes(self, id: str) -> dict[str, GraphNode]:
        """Returns the nodes on the first page of a workflow's graph, by name."""
        return {node.name: node for node in self.views.graph(GetGraph(id=id)).nodes}
