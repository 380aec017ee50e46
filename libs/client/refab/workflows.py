"""The client's calls about workflows."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from refab.accounts import Identity
from refab.connection import Connection, checked_id, with_query
from refab.submission import choose_namespace, make_environment, working_folder
from refab_common.contracts.base import Done
from refab_common.contracts.jobs import Job
from refab_common.contracts.requests.scheduler import Changed, Reserved, Submitted
from refab_common.errors import BadInput, Refused
from refab_common.job_options.value_types import Word

if TYPE_CHECKING:  # A plain job's submitter never pays for importing these.
    from refab.workflow import Workflow
    from refab_common.contracts.workflows import Graph, GraphNode, Node, Rules, Source, WorkflowView
    from refab_jobfiles.described import Described

PART_BYTES = 1 << 20
PART_NODES = 2000


def read_job_file(
    source: "Source", id: str | None = None, array: str | None = None, every_node: bool = False
) -> "Described":
    """With a look at the files of its nodes."""
    from refab_jobfiles.described import ReadContext, display_path
    from refab_jobfiles.reading import read_with_node_files

    folder = Path(source.folder)
    context = ReadContext(folder, folder, make_environment(None, "all"), overrides=source.variables, id=id, array=array)
    return read_with_node_files(display_path(Path(source.path)), replace(context, every_node=every_node))


def check_complete(described: "Described") -> None:
    if missing := list(described.missing):
        more = f"\nand {len(missing) - 10} more" * (len(missing) > 10)
        raise BadInput("\n".join(missing[:10]) + more)


class WorkflowCalls(Connection):
    def reserve_id(self, namespace: str | None = None) -> str:
        """For a job or workflow that has to know its id beforehand. It is good for a day."""
        return self._call(Reserved, "/ids", {"namespace": choose_namespace(namespace)}).id

    def submit_workflow(
        self,
        workflow: "Workflow | Word",
        *,
        variables: Mapping[str, str] | None = None,
        name: str | None = None,
        namespace: str | None = None,
        env: Mapping[str, str] | None = None,
        export: str = "all",
        hold: bool = False,
    ) -> Submitted:
        """A `Workflow`, or the path of a YAML workflow or a DAGMan file. `variables` win over the file's own."""
        from refab_common.contracts.workflows import Source

        source = None
        if isinstance(workflow, str | os.PathLike):
            source = Source(path=os.path.abspath(workflow), folder=working_folder(), variables=dict(variables or {}))
            if not (described := read_job_file(source)).is_workflow:
                raise BadInput(f"{workflow} is not a workflow; submit it with `refab submit`")
        elif variables:
            raise BadInput("variables are for a workflow in a file")
        else:
            described = workflow.describe()
        check_complete(described)
        described = replace(described, name=name or described.name)
        return self.submit_described(described, source, namespace=namespace, env=env, export=export, hold=hold)

    def submit_described(
        self,
        described: "Described",
        source: "Source | None",
        *,
        id: str | None = None,
        namespace: str | None = None,
        env: Mapping[str, str] | None = None,
        export: str = "all",
        hold: bool = False,
    ) -> Submitted:
        environment, id = make_environment(env, export), id or self.reserve_id(namespace)
        body = self._send_graph(described.nodes, described.rules, environment=environment) | {
            "id": id,
            "name": (described.name or (os.path.basename(source.path) if source else "workflow"))[:256],
            "namespace": choose_namespace(namespace),
            "environment": environment,
            "source": source and source.model_dump(mode="json"),
            "hold": hold,
        }
        started = self._call(Changed, "/workflows", body)
        return Submitted(id=started.id, jobs=started.jobs, warnings=tuple(described.warnings))

    def _send_graph(self, nodes: "list[Node]", rules: "Rules", **beside: object) -> dict[str, Any]:
        draft = os.urandom(16).hex()
        for part, some in enumerate(_in_parts(nodes)):
            self._call(Done, f"/drafts/{draft}", {"part": part, "nodes": some, **beside})
        return {"draft": draft, "nodes": len(nodes), "rules": rules.model_dump(mode="json")}

    def rescue(self, id: str, workflow: "Workflow | None" = None) -> Submitted:
        """Run again, under the same id, what failed or never ran.

        Your own workflow is read from its file again. One built in Python may be given, corrected.
        """
        job = self._call(Job, f"/jobs/{checked_id(id)}")
        if job.workflow != job.id.partition(".")[0]:
            unread = "it runs as it was submitted; if you have changed its job file or stored inputs, submit it anew"
            return Submitted(**dict(self._call(Changed, f"/jobs/{job.id}/rescue", {})), warnings=(unread,))
        if job.workflow != job.id:
            raise Refused(f"{job.id} is a node; `refab rescue {job.workflow}` rescues its whole workflow")
        view, body = self.workflow(job.id), {"key": os.urandom(16).hex()}
        described, warnings = workflow.describe() if workflow else None, []
        if view.state in ("failed", "cancelled") and view.source and not described:
            # A file can run commands and quote files and variables, all with the rights of whoever reads it.
            if view.owner != self._call(Identity, "/whoami").user.name:
                warnings.append(f"only {view.owner}'s rescue reads its file, so the graph stays as it was submitted")
            elif os.path.isfile(view.source.path):
                described = _read_again(view, view.source)
            else:
                warnings.append(f"{view.source.path} is not here, so the graph stays as it was submitted")
        if described:
            check_complete(described)
            body |= self._send_graph(described.nodes, described.rules, workflow=view.id)
            warnings += described.warnings
        rescued = self._call(Changed, f"/workflows/{job.id}/rescue", body)
        return Submitted(id=rescued.id, jobs=rescued.jobs, warnings=tuple(warnings))

    def workflows(self) -> "list[WorkflowView]":
        from refab_common.contracts.workflows import Workflows

        found = list((page := self._call(Workflows, "/workflows")).workflows)
        while page.next:
            found += (page := self._call(Workflows, with_query("/workflows", after=page.next))).workflows
        return found

    def workflow(self, id: str) -> "WorkflowView":
        view = self._graph_page(id, limit=0).workflow
        assert view
        return view

    def graph(self, id: str) -> "Graph":
        """Every node, with its state and its parents."""
        nodes = list((first := (page := self._graph_page(id))).nodes)
        while page.next:
            nodes += (page := self._graph_page(id, after=page.next)).nodes
        whole: dict[str, GraphNode] = {}
        for node in nodes:
            earlier = whole.get(node.id)
            whole[node.id] = node.model_copy(update={"parents": earlier.parents + node.parents}) if earlier else node
        return first.model_copy(update={"nodes": tuple(whole.values()), "next": None})

    def _graph_page(self, id: str, **query: object) -> "Graph":
        from refab_common.contracts.workflows import Graph

        return self._call(Graph, with_query(f"/workflows/{checked_id(id)}/graph", **query))


def _read_again(view: "WorkflowView", source: "Source") -> "Described":
    described = read_job_file(source, view.id)
    if not (described.is_workflow or described.nodes):
        raise Refused(f"{source.path} now has no job to run; check its list of items")
    return described


def _in_parts(nodes: "Iterable[Node]") -> Iterator[list[object]]:
    part, size = list[object](), 0
    for node in nodes:
        text = node.model_dump_json(exclude_defaults=True)
        if part and (size + len(text) > PART_BYTES or len(part) == PART_NODES):
            yield part
            part, size = [], 0
        part.append(json.loads(text))
        size += len(text)
    yield part
