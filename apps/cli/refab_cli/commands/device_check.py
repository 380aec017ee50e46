"""Try this machine's accelerators without a cluster."""

from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING, Annotated

import typer

from refab_cli.output import JsonFlag, print_json, print_table, say
from refab_common.errors import BadInput

if TYPE_CHECKING:
    from refab_common.contracts.cluster import NodeConfig

app = typer.Typer()


@app.command()
def check(
    cluster: Annotated[Path | None, typer.Option(metavar="FILE", help="Try the devices of its node.")] = None,
    node: Annotated[
        str | None, typer.Option(metavar="NAME", help="By default the file's only node, or the host name.")
    ] = None,
    driver: Annotated[str | None, typer.Option(metavar="NAME", help="Try only this driver, or nvidia.")] = None,
    device: Annotated[str | None, typer.Option(metavar="NAME", help="Try only this device.")] = None,
    image: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Load this too, in place of what the device holds.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Try this machine's drivers, and print a report to send to Refab's developers.

    Needs no cluster. Only --image changes a device: stop the node's worker first.
    """
    from refab_devices.check import check_devices

    if node and not cluster:
        raise BadInput("--node names a node of a cluster file; give --cluster too")
    report = check_devices(_node_of(cluster, node) if cluster else None, driver, device, image)
    if json:
        print_json(report)
    else:
        say(f"refab {report.refab} on {report.system}")
        for step in report.steps:
            if step.transcript:
                say(f"\n{step.subject}: {step.step}\n" + indent("\n".join(step.transcript).expandtabs(), "    "))
        say()
        rows = [(step.subject, step.step, step.result, step.detail) for step in report.steps]
        print_table(["SUBJECT", "STEP", "RESULT", "DETAIL"], rows, wrap=["DETAIL"])
    raise typer.Exit(0 if report.ok else 1)


def _node_of(cluster: Path, name: str | None) -> "NodeConfig":
    from refab_jobfiles.cluster import read_cluster
    from refab_ops.local_cluster.plan import this_machine

    nodes = {node.name: node for node in read_cluster(cluster).nodes}
    name = name or (next(iter(nodes)) if len(nodes) == 1 else this_machine())
    if name not in nodes:
        raise BadInput(f"{cluster} has no node {name!r}; give --node one of: {', '.join(nodes) or '(it has none)'}")
    return nodes[name]
