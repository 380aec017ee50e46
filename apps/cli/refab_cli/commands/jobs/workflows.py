"""The `refab workflows` commands, which list workflows and draw their graphs, and what `refab show` prints for one."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

import refab
from refab_cli.groups import list_command
from refab_cli.output import (
    format_bar,
    format_counts,
    format_time,
    print_fields,
    print_json,
    print_report,
    print_result,
    print_table,
    say,
    say_more,
)
from refab_cli.parameters import JsonFlag, option
from refab_common.errors import BadInput
from refab_common.units import format_duration

if TYPE_CHECKING:
    from refab import Job
    from refab_common.contracts.workflows import GraphNode, WorkflowView

SHOWN_NODES = 200
_FILLS = {"succeeded": "palegreen", "running": "lightskyblue", "failed": "salmon", "held": "khaki", "pending": "white"}

app = typer.Typer(name="workflows", help="List workflows, and export their graphs.")


@list_command(app)
def list_workflows(json: JsonFlag = False) -> None:
    """List workflows, finished ones too."""
    print_report(json, refab.Client().workflows(), _print_workflows, if_empty="No workflows.")


def _print_workflows(found: "list[WorkflowView]") -> None:
    rows = [(one.id, one.name, one.state, format_time(one.submitted_at), format_counts(one.counts)) for one in found]
    print_table(["ID", "NAME", "STATE", "SUBMITTED", "NODES"], rows, wrap=["NAME", "NODES"])


@app.command()
def graph(
    id: Annotated[str, typer.Argument(metavar="ID")],
    format: Annotated[str, option("dot|mermaid", "Write dot for Graphviz, or mermaid for Markdown.")] = "dot",
    json: JsonFlag = False,
) -> None:
    """Print a workflow's graph, with the state of each node."""
    if (draw := {"dot": _dot, "mermaid": _mermaid}.get(format.lower())) is None:
        raise BadInput(f"--format is dot or mermaid, not {format!r}")
    found = refab.Client().graph(id)
    print_result(json, {"workflow": found.workflow, "nodes": found.nodes}, "\n".join(draw(_members(found.nodes), None)))


Members = Mapping[str | None, list["GraphNode"]]
"""The nodes of each group, by the group's id. The workflow's top level is under None.

A group is a node that contains other nodes, such as a nested workflow. A node's `within` is the id of its group.
"""


def _members(nodes: "tuple[GraphNode, ...]") -> Members:
    members: dict[str | None, list[GraphNode]] = {}
    for node in nodes:
        members.setdefault(node.within, []).append(node)
    return members


def _dot(members: Members, group: "GraphNode | None") -> Iterator[str]:
    yield f'subgraph "cluster {group.id}" {{' if group else "digraph workflow {\nnode [shape=box, style=filled]"
    for node in ([group] if group else []) + members.get(group.id if group else None, []):
        if node is not group and node.id in members:
            yield from _dot(members, node)
        else:
            name = node.name.replace("\\", "\\\\").replace('"', '\\"')
            yield f'"{node.id}" [label="{name}\\n{node.state}", fillcolor={_FILLS.get(node.state, "lightgrey")}]'
        if node is not group:
            yield from (f'"{parent}" -> "{node.id}"' for parent in node.parents)
    yield "}"


def _mermaid(members: Members, group: "GraphNode | None") -> Iterator[str]:
    def key(id: str) -> str:
        return "n" + id.partition(".")[2]

    if group is None:
        yield "flowchart TD"
    for node in members.get(group.id if group else None, []):
        name = "".join(letter if letter.isalnum() or letter in "+-_." else f"#{ord(letter)};" for letter in node.name)
        box = f'{key(node.id)}["{name}: {node.state}"]'
        yield from (f"subgraph {box}", *_mermaid(members, node), "end") if node.id in members else (box,)
        yield from (f"{key(parent)} --> {key(node.id)}" for parent in node.parents)


def show_workflow(client: "refab.Client", job: "Job", json: bool) -> None:
    found = client.graph(job.id)
    view = found.workflow
    assert view
    if json:
        more = view.model_dump(mode="json", include={"ended_at", "rescues", "source", "warnings"})
        print_json(job.model_dump(mode="json") | more | {"nodes": found.nodes})
        return
    fields = {
        "Workflow": view.id,
        "Name": view.name,
        "Owner": view.owner,
        "Namespace": view.namespace,
        "State": view.state,
        "Reason": job.reason and job.reason.message,
        "Progress": format_bar(view.counts),
        "Submitted": format_time(view.submitted_at),
        "Took": view.ended_at and format_duration(view.ended_at - view.submitted_at),
        "Rescues": view.rescues or None,
        "File": view.source and view.source.path,
        "Warnings": list(view.warnings),
    }
    print_fields(fields)
    shown = _nodes_to_show(found.nodes)
    say()
    print_table(["ID", "NODE", "STATE", "JOBS", "DETAIL"], _rows(_members(shown), None, ""), wrap=["NODE", "DETAIL"])
    say_more(len(found.nodes) - len(shown))


def _nodes_to_show(nodes: "tuple[GraphNode, ...]") -> "tuple[GraphNode, ...]":
    """Chooses the nodes that fit the table, the failed and running ones first, with the groups that contain them."""
    order = ("failed", "running", "held", "pending", "cancelled", "succeeded")
    within = {node.id: node.within for node in nodes}
    kept: set[str] = set()
    for node in sorted(nodes, key=lambda node: order.index(node.state))[:SHOWN_NODES]:
        id: str | None = node.id
        while id:
            kept.add(id)
            id = within.get(id)
    return tuple(node for node in nodes if node.id in kept)


def _rows(members: Members, group: "GraphNode | None", indent: str) -> Iterator[tuple[Any, ...]]:
    """Yields the rows of a group's nodes, drawn as a tree."""
    nodes = members.get(group.id if group else None, [])
    for node in nodes:
        branch = below = ""
        if group:
            branch, below = ("`- ", "   ") if node is nodes[-1] else ("|- ", "|  ")
        name = node.name.removeprefix(f"{group.name}+") if group else node.name
        step = f"{node.stage} step" if node.stage in ("pre", "post") else None
        retry = f"retry {node.retry}" if node.retry else None
        detail = "; ".join(filter(None, [step, retry, node.reason.message if node.reason else None]))
        yield node.id, indent + branch + name, node.state, " ".join(node.jobs) or None, detail or None
        yield from _rows(members, node, indent + below)
