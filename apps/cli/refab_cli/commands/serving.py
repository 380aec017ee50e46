"""Running services, or a worker, on their own."""

from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from refab_common.errors import BadInput

SERVICES = ("scheduler", "inventory", "accelerator", "monitor", "workflow", "gateway")

app = typer.Typer()


@app.command()
def serve(services: Annotated[list[str], typer.Argument(metavar="SERVICE", help=", ".join(SERVICES))]) -> None:
    """Run services in this process, set up by REFAB_* variables."""
    for name in services:
        if name not in SERVICES:
            raise BadInput(f"there is no service {name!r}; use one of: {', '.join(SERVICES)}")
    from refab_common.runtime.process import run_process

    run_process(*[import_module(f"refab_{name}.app").serve for name in dict.fromkeys(services)])


@app.command()
def worker(
    cluster: Annotated[Path | None, typer.Option(metavar="FILE", help="A cluster file that has the node.")] = None,
    node: Annotated[
        str | None, typer.Option(metavar="NAME", help="By default the file's only node, or the host name.")
    ] = None,
) -> None:
    """Run one node's worker, set up by REFAB_* variables."""
    from refab_cli.local.plan import this_machine
    from refab_common.contracts.cluster import NodeConfig
    from refab_common.runtime.process import run_process
    from refab_common.validation import checked

    if cluster is None:
        config, images = checked(NodeConfig, name=node or this_machine()), {}
    else:
        from refab_devices.images import describe_image
        from refab_jobfiles.cluster import read_cluster

        described = read_cluster(cluster)
        nodes = {config.name: config for config in described.nodes}
        name = node or (next(iter(nodes)) if len(nodes) == 1 else this_machine())
        if name not in nodes:
            raise BadInput(f"{cluster} has no node {name!r}; give --node one of: {', '.join(nodes) or '(it has none)'}")
        config = nodes[name]
        loaded = {device.loaded for device in config.devices}
        images = {image.name: (describe_image(image), image.file) for image in described.images if image.name in loaded}
    run_process(partial(import_module("refab_worker.app").serve, config, images))
