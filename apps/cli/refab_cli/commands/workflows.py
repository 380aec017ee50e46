"""Workflows: listing them, drawing them, and rescuing them or plain jobs."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from refab_cli.output import (
    JsonFlag,
    format_bar,
    format_counts,
    format_time,
    notice,
    print_fields,
    print_json,
    print_table,
    say,
)
from refab_common.errors import BadInput
from refab_common.units import format_duration, plural

if TYPE_CHECKING:
    from refab import Client, Job
    from refab_common.contracts.workflows import GraphNode

SHOWN_NODES = 200
_FILLS = {"succeeded": "palegreen", "running": "lightskyblue", "failed": "salmon", "held": "khaki", "pending": "white"}

app = typer.Typer(help="List workflows, and export their graphs.")
rescuing = typer.Typer()


@rescuing.command()
def rescue(
    id: Annotated[str, typer.Argument(metavar="ID", help="A workflow, an array or a job.")],
    wait: Annotated[bool, typer.Option("--wait", help="Then wait, as `refab wait` does.")] = False,
    json: JsonFlag = False,
) -> None:
    """Run again what failed or never ran.

    The id stays the same. A workflow's files are read again, so corrections count. A job or an array runs
    as it was submitted.
    """
    from refab import Client
    from refab_cli.following import check_succeeded, wait_with_bar

    rescued = (client := Client()).rescue(id)
    for warning in rescued.warnings:
        notice(f"warning: {warning}")
    if json:
        print_json(rescued)
    else:
        say(f"Rescued {rescued.id} ({plural(rescued.jobs, 'job')} to run)")
    if wait:
        check_succeeded(client, [rescued.id], wait_with_bar(client, [rescued.id]))


@app.callback(invoke_without_command=True)
def default(context: typer.Context, json: JsonFlag = False) -> None:
    if context.invoked_subcommand is None:
        list_workflows(json)


@app.command("list")
def list_workflows(json: JsonFlag = False) -> None:
    """List workflows, finished ones too."""
    from refab import Client

    found = Client().workflows()
    if json:
        print_json(found)
    elif found:
        rows = (
            (one.id, one.name, one.state, format_time(one.submitted_at), format_counts(one.counts)) for one in found
        )
        print_table(["ID", "NAME", "STATE", "SUBMITTED", "NODES"], rows, wrap=["NAME", "NODES"])
    else:
        notice("No workflows.")


@app.command()
def graph(
    id: Annotated[str, typer.Argument(metavar="ID")],
    format: Annotated[str, typer.Option(metavar="dot|mermaid", help="For Graphviz, or for Markdown.")] = "dot",
    json: JsonFlag = False,
) -> None:
    """Print a workflow's graph, with the state of each node."""
    from refab import Client

    if (draw := {"dot": _dot, "mermaid": _mermaid}.get(format.lower())) is None:
        raise BadInput(f"--format is dot or mermaid, not {format!r}")
    found = Client().graph(id)
    if json:
        print_json({"workflow": found.workflow, "nodes": found.nodes})
    else:
        say("\n".join(draw(_members(found.nodes), None)))


Members = Mapping[str | None, list["GraphNode"]]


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

    yield from () if group else ("flowchart TD",)
    for node in members.get(group.id if group else None, []):
        name = "".join(letter if letter.isalnum() or letter in "+-_." else f"#{ord(letter)};" for letter in node.name)
        box = f'{key(node.id)}["{name}: {node.state}"]'
        yield from (f"subgraph {box}", *_mermaid(members, node), "end") if node.id in members else (box,)
        yield from (f"{key(parent)} --> {key(node.id)}" for parent in node.parents)


def show_workflow(client: "Client", job: "Job", json: bool) -> None:
    found = client.graph(job.id)
    view = found.workflow
    assert view
    if json:
        more = view.model_dump(mode="json", include={"ended_at", "rescues", "source", "warnings"})
        print_json(job.model_dump(mode="json") | more | {"nodes": found.nodes})
        return
    print_fields(
        {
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
    )
    shown = _most_telling(found.nodes)
    say()
    print_table(["ID", "NODE", "STATE", "JOBS", "DETAIL"], _rows(_members(shown), None, ""), wrap=["NODE", "DETAIL"])
    if left_out := len(found.nodes) - len(shown):
        say(f"and {left_out} more, which --json lists")


def _most_telling(nodes: "tuple[GraphNode, ...]") -> "tuple[GraphNode, ...]":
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
    nodes = members.get(group.id if group else None, [])
    for node in nodes:
        branch, below = ("", "") if group is None else ("`- ", "   ") if node is nodes[-1] else ("|- ", "|  ")
        name = node.name.removeprefix(f"{group.name}+") if group else node.name
        notes = [f"{node.stage} step"] * (node.stage in ("pre", "post")) + [f"retry {node.retry}"] * bool(node.retry)
        detail = "; ".join(notes + ([node.reason.message] if node.reason else []))
        yield node.id, indent + branch + name, node.state, " ".join(node.jobs) or None, detail or None
        yield from _rows(members, node, indent + below)
