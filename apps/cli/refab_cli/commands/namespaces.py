"""Namespaces, with their quotas and policies."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from refab_cli.output import JsonFlag, print_json, print_table, say
from refab_common.errors import BadInput
from refab_common.units import format_size

if TYPE_CHECKING:
    from refab_common.contracts.requests.scheduler import NamespaceView

LIMITS = ("max-cpus", "max-memory", "max-gpus", "max-jobs", "max-priority", "require", "tolerations")

Name = Annotated[str, typer.Argument(metavar="NAME", hidden=True)]

app = typer.Typer()


@app.callback(invoke_without_command=True)
def namespaces(context: typer.Context, json: JsonFlag = False) -> None:
    """List namespaces, or set their quotas and policies."""
    if context.invoked_subcommand:
        context.default_map = {context.invoked_subcommand: {"json": json}}
    else:
        list_namespaces(json)


@app.command("list")
def list_namespaces(json: JsonFlag = False) -> None:
    """List namespaces, with what is used of each quota."""
    from refab import Client

    found = Client().namespaces()
    if json:
        print_json(found)
    else:
        _print_namespaces(found)


@app.command("set")
def set_namespace(
    context: typer.Context,
    name: Name,
    max_cpus: Annotated[str | None, typer.Option(metavar="N", help="CPUs allocated at one time.")] = None,
    max_memory: Annotated[str | None, typer.Option(metavar="SIZE", help="Memory allocated at one time.")] = None,
    max_gpus: Annotated[str | None, typer.Option(metavar="N", help="GPUs allocated at one time.")] = None,
    max_jobs: Annotated[int | None, typer.Option(metavar="N", help="Jobs that run at one time.")] = None,
    max_priority: Annotated[int | None, typer.Option(metavar="N", help="A higher one is refused.")] = None,
    require: Annotated[
        list[str] | None, typer.Option(metavar="SELECTOR", help="All its jobs need this, such as zone!=a. Repeatable.")
    ] = None,
    tolerations: Annotated[
        str | None, typer.Option(metavar="KEY,...|none", help="The only taints that its jobs may tolerate.")
    ] = None,
    lift: Annotated[
        list[str] | None, typer.Option(metavar="LIMIT", help="Remove one of the above, such as max-cpus. Repeatable.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Make a namespace, or change the limits that are given.

    Running jobs are left alone.
    """
    from refab import Client
    from refab.namespaces import namespace_changes

    options = {limit: context.params[limit.replace("-", "_")] for limit in LIMITS}
    given: dict[str, object] = {limit: value for limit, value in options.items() if value not in (None, (), [])}
    if tolerations is not None:
        given["tolerations"] = [] if tolerations == "none" else tolerations.replace(",", " ").split()
    for limit in lift or ():
        if limit not in LIMITS:
            raise BadInput(f"--lift takes one of {', '.join(LIMITS)}, not {limit!r}")
        if given.setdefault(limit, None) is not None:
            raise BadInput(f"--{limit} is both set and lifted; leave one out")
    limits = {limit.replace("-", "_"): value for limit, value in given.items()}
    namespace_changes(name, limits)  # A slip is bad input, whether or not a cluster is running.
    namespace = (client := Client()).set_namespace(name, **limits)
    if json:
        print_json(namespace)
    else:
        _print_namespaces([view for view in client.namespaces() if view.name == name])


@app.command()
def remove(name: Name, json: JsonFlag = False) -> None:
    """Remove a namespace that has no unfinished jobs."""
    from refab import Client

    Client().remove_namespace(name)
    if json:
        print_json({"action": "remove", "namespace": name})
    else:
        say("Lifted the limits of default, which always exists" if name == "default" else f"Removed {name}")


def _print_namespaces(views: "list[NamespaceView]") -> None:
    rows = [
        (
            view.name,
            _use(view.cpus, view.max_cpus),
            _use(view.memory_bytes, view.max_memory_bytes, format_size),
            _use(view.gpus, view.max_gpus),
            _use(view.jobs, view.max_jobs),
            view.waiting,
            view.max_priority,
            " ".join(view.require) or None,
            "any" if view.tolerations is None else ",".join(view.tolerations) or "none",
        )
        for view in views
    ]
    columns = ["NAMESPACE", "CPUS", "MEMORY", "GPUS", "JOBS", "WAITING", "MAX PRIORITY", "REQUIRE", "TOLERATIONS"]
    print_table(columns, rows, wrap=["NAMESPACE", "MAX PRIORITY", "REQUIRE", "TOLERATIONS"])


def _use(used: float, quota: float | None, written: Callable[[Any], str] = "{:.10g}".format) -> str:
    return written(used) if quota is None else f"{written(used)}/{written(quota)}"
