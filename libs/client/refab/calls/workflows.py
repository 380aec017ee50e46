"""Adds the client's methods that submit, rescue and inspect workflows.

A *node* here is a step of a workflow, and not a machine. A `Described` holds the nodes and limits that were read from a
job file or built in Python.
"""

import json
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from refab.calls.updates import UpdateCalls
from refab.connection import checked_id, new_key
from refab.submission import choose_namespace, make_environment, working_folder
from refab_common.contracts.api.accounts import Identity
from refab_common.contracts.base import Done
from refab_common.contracts.requests.scheduler import Changed, Reserved, Submitted
from refab_common.errors import BadInput, Refused
from refab_common.escaped_bytes import restore_bytes
from refab_common.job_options.value_types import JobOrId, Word
from refab_common.validation import checked

if TYPE_CHECKING:  # These are imported where they are used, so that submitting a plain job stays fast.
    from refab.workflow import Workflow
    from refab_common.contracts.workflows import Graph, GraphNode, Node, Rules, Source, WorkflowView
    from refab_jobfiles.described import Described

# A graph is uploaded in parts of at most this size.
PART_BYTES = 1 << 20
PART_NODES = 2000


def read_job_file(
    source: "Source", id: str | None = None, array: str | None = None, every_node: bool = False
) -> "Described":
    """Reads a job file of any kind, and checks the files of its nodes. `ReadContext` explains the arguments."""
    from refab_jobfiles.context import ReadContext, display_path
    from refab_jobfiles.reading import read_with_node_files

    folder = Path(restore_bytes(source.folder))
    overrides = {name: restore_bytes(value) for name, value in source.variables.items()}
    context = ReadContext(folder, folder, make_environment(None, "all"), overrides=overrides, id=id, array=array)
    return read_with_node_files(display_path(Path(restore_bytes(source.path))), replace(context, every_node=every_node))


def check_complete(described: "Described") -> None:
    """Raises BadInput if files that the jobs need are missing."""
    if missing := list(described.missing):
        more = f"\nand {len(missing) - 10} more" if len(missing) > 10 else ""
        raise BadInput("\n".join(missing[:10]) + more)


class WorkflowCalls(UpdateCalls):
    """The part of `Client` that is about workflows."""

    def reserve_id(self, namespace: str | None = None) -> str:
        """Returns an id for a job or workflow that must know it beforehand. The id can be used for a day."""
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
        notify: str | Iterable[str] | None = None,
        notify_via: str | Iterable[str] | None = None,
    ) -> Submitted:
        """Submits a `Workflow`, or a YAML workflow or DAGMan file by its path. `variables` win over the file's own."""
        from refab_common.contracts.workflows import Source

        source = None
        if isinstance(workflow, str | os.PathLike):
            path = os.path.abspath(workflow)
            source = checked(Source, path=path, folder=working_folder(), variables=dict(variables or {}))
            if not (described := read_job_file(source)).is_workflow:
                raise BadInput(
                    f"{workflow} is not a workflow; submit it with `refab submit {shlex.quote(str(workflow))}`"
                )
        elif variables:
            raise BadInput("variables are for a workflow in a file")
        else:
            described = workflow.describe()
        check_complete(described)
        described = replace(described.with_notify(notify, notify_via), name=name or described.name)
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
        """Submits a graph that has been read already. A rescue reads `source` again, if one is given."""
        environment = make_environment(env, export)
        id = id or self.reserve_id(namespace)
        chosen = choose_namespace(namespace)
        shared = {"environment": environment} | ({"namespace": chosen} if chosen else {})
        body = self._send_graph(described.nodes, described.rules, **shared) | {
            "id": id,
            "name": (described.name or (os.path.basename(source.path) if source else "workflow"))[:256],
            "namespace": chosen,
            "environment": environment,
            "source": source and source.model_dump(mode="json"),
            "hold": hold,
        }
        if described.never_notify:  # A gateway of an earlier release refuses the key.
            body["never_notify"] = True
        started = self._call(Changed, "/workflows", body | described.notify_of_whole().model_dump(mode="json"))
        return Submitted(id=started.id, jobs=started.jobs, warnings=(*described.warnings, *started.warnings))

    def _send_graph(self, nodes: "list[Node]", rules: "Rules", **other_fields: object) -> dict[str, Any]:
        """Uploads the nodes, and returns the fields by which a later request refers to them.

        The cluster collects the parts under a random id, as a *draft*, until that request starts or rescues a workflow.
        """
        draft = os.urandom(16).hex()
        for part, nodes_of_part in enumerate(_in_parts(nodes)):
            self._call(Done, f"/drafts/{draft}", {"part": part, "nodes": nodes_of_part, **other_fields})
        return {"draft": draft, "nodes": len(nodes), "rules": rules.model_dump(mode="json")}

    def rescue(
        self, id: JobOrId, workflow: "Workflow | None" = None, *, reset: str | Iterable[str] = (), **options: Any
    ) -> Submitted:
        """Runs again, under the same id, what failed or never ran.

        A workflow that you submitted from a file is read again. For one built in Python, you can pass a corrected
        `workflow`. The jobs that run again get the options, which are those of `update`. With options, the id may be
        that of a workflow's node or of its job. The whole workflow is then rescued, and only that node gets them.
        """
        changes = self._changes(id, options, reset)
        new_options = {"changes": changes} if changes else {}
        job = self._get_job(id, all_attempts=False)
        if job.workflow is None or (job.workflow != job.id.partition(".")[0] and not changes):
            rescued = self._call(Changed, f"/jobs/{job.id}/rescue", new_options)
            warning = "it runs as it was submitted; if you have changed its job file or stored inputs, submit it anew"
            told = rescued.warnings if changes else (*rescued.warnings, warning)
            return Submitted(id=rescued.id, jobs=rescued.jobs, warnings=told)
        body: dict[str, Any] = {"key": new_key(), **new_options}
        if job.workflow != job.id:
            if not changes:
                raise Refused(f"{job.id} is a node; `refab rescue {job.workflow}` rescues its whole workflow")
            body["changes_for"] = job.id
        view = self.workflow(job.workflow)
        described = workflow.describe() if workflow else None
        warnings = []
        if view.state in ("failed", "cancelled") and view.source and not described:
            # Reading a file can run its commands with the reader's rights, so only its owner's client does that.
            if view.owner != self._call(Identity, "/whoami").user.name:
                warnings.append(f"only {view.owner}'s rescue reads its file, so the graph stays as it was submitted")
            elif os.path.isfile(restore_bytes(view.source.path)):
                described = read_job_file(view.source, view.id)
                if not (described.is_workflow or described.nodes):
                    raise Refused(f"{view.source.path} now has no job to run; check its list of items")
            else:
                warnings.append(f"{view.source.path} is not here, so the graph stays as it was submitted")
        if described:
            check_complete(described)
            body |= self._send_graph(described.nodes, described.rules, workflow=view.id)
            warnings += described.warnings
        rescued = self._call(Changed, f"/workflows/{view.id}/rescue", body)
        return Submitted(id=rescued.id, jobs=rescued.jobs, warnings=(*warnings, *rescued.warnings))

    def workflows(self) -> "list[WorkflowView]":
        from refab_common.contracts.workflows import Workflows

        return [view for page in self._pages(Workflows, "/workflows") for view in page.workflows]

    def workflow(self, id: JobOrId) -> "WorkflowView":
        view = next(self._graph_pages(id, limit=0)).workflow
        assert view
        return view

    def graph(self, id: JobOrId) -> "Graph":
        """Returns every node, with its state and its parents."""
        pages = list(self._graph_pages(id))
        # A node with very many parents comes several times, each time with more of them.
        whole: dict[str, GraphNode] = {}
        for node in (node for page in pages for node in page.nodes):
            earlier = whole.get(node.id)
            whole[node.id] = node.model_copy(update={"parents": earlier.parents + node.parents}) if earlier else node
        return pages[0].model_copy(update={"nodes": tuple(whole.values()), "next": None})

    def _graph_pages(self, id: JobOrId, **query: object) -> "Iterator[Graph]":
        from refab_common.contracts.workflows import Graph

        return self._pages(Graph, f"/workflows/{checked_id(id)}/graph", **query)


def _in_parts(nodes: "Iterable[Node]") -> Iterator[list[object]]:
    part: list[object] = []
    size = 0
    for node in nodes:
        text = node.model_dump_json(exclude_defaults=True)
        if part and (size + len(text) > PART_BYTES or len(part) == PART_NODES):
            yield part
            part = []
            size = 0
        part.append(json.loads(text))
        size += len(text)
    yield part
