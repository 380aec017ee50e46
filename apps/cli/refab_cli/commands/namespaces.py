"""The `refab namespaces` commands, which list namespaces and set their quotas and policies."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

import refab
from refab_cli.groups import list_command
from refab_cli.output import print_report, print_result, print_table
from refab_cli.parameters import JsonFlag, Name, option
from refab_common.errors import BadInput
from refab_common.units import format_duration, format_size

if TYPE_CHECKING:
    from refab_common.contracts.requests.scheduler import NamespaceView

LIMITS = (
    *("max-cpus", "max-memory", "max-gpus", "max-jobs", "max-priority", "require", "tolerations"),
    *("max-reservation-duration", "max-reservation-ahead"),
)

app = typer.Typer(name="namespaces", help="List namespaces, or set their quotas and policies.")


@list_command(app)
def list_namespaces(json: JsonFlag = False) -> None:
    """List namespaces, with what is used of each quota."""
    print_report(json, refab.Client().namespaces(), _print_namespaces)


@app.command("set")
def set_namespace(
    context: typer.Context,
    name: Name,
    max_cpus: Annotated[str | None, option("N", "Limit the CPUs that are allocated at one time.")] = None,
    max_memory: Annotated[str | None, option("SIZE", "Limit the memory that is allocated at one time.")] = None,
    max_gpus: Annotated[str | None, option("N", "Limit the GPUs that are allocated at one time.")] = None,
    max_jobs: Annotated[int | None, option("N", "Limit the jobs that run at one time.")] = None,
    max_priority: Annotated[int | None, option("N", "Refuse jobs with a higher priority.")] = None,
    require: Annotated[
        list[str] | None, option("SELECTOR", "Add this selector to all its jobs, such as zone!=a. Repeatable.")
    ] = None,
    tolerations: Annotated[str | None, option("KEY,...|none", "Let its jobs tolerate only these taints.")] = None,
    max_reservation_duration: Annotated[
        str | None, option("DURATION", "Let its users add reservations that last up to this long.")
    ] = None,
    max_reservation_ahead: Annotated[
        str | None, option("DURATION", "Limit how far ahead its users' reservations may start.")
    ] = None,
    lift: Annotated[list[str] | None, option("LIMIT", "Remove a limit, such as max-cpus. Repeatable.")] = None,
    json: JsonFlag = False,
) -> None:
    """Make a namespace, or change the limits that are given.

    Running jobs are left alone.
    """
    from refab.calls.namespaces import namespace_changes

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
    namespace_changes(name, limits)  # This reports a bad limit even if no cluster is running.
    client = refab.Client()
    namespace = client.set_namespace(name, **limits)
    print_report(json, namespace, lambda _: _print_namespaces([one for one in client.namespaces() if one.name == name]))


@app.command()
def remove(name: Name, json: JsonFlag = False) -> None:
    """Remove a namespace that has no unfinished jobs."""
    refab.Client().remove_namespace(name)
    text = "Lifted the limits of default, which always exists" if name == "default" else f"Removed {name}"
    print_result(json, {"action": "remove", "namespace": name}, text)


def _print_namespaces(views: "list[NamespaceView]") -> None:
    rows = []
    for view in views:
        memory = _use(view.memory_bytes, view.max_memory_bytes, format_size)
        uses = [_use(view.cpus, view.max_cpus), memory, _use(view.gpus, view.max_gpus), _use(view.jobs, view.max_jobs)]
        tolerations = "any" if view.tolerations is None else ",".join(view.tolerations) or "none"
        rows.append([view.name, *uses, view.waiting, view.max_priority, " ".join(view.require) or None, tolerations])
    columns = ["NAMESPACE", "CPUS", "MEMORY", "GPUS", "JOBS", "WAITING", "MAX PRIORITY", "REQUIRE", "TOLERATIONS"]
    print_table(columns, rows, wrap=["NAMESPACE", "MAX PRIORITY", "REQUIRE", "TOLERATIONS"])
    for view in views:
        if view.max_reservation_duration:
            longest, ahead = format_duration(view.max_reservation_duration), view.max_reservation_ahead
            when = "any time" if ahead is None else f"up to {format_duration(ahead)}"
            typer.echo(f"Users of {view.name} may add reservations of up to {longest}, {when} ahead.")


def _use(used: float, quota: float | None, written: Callable[[Any], str] = "{:.10g}".format) -> str:
    """Formats how much of a quota is used, such as `3/8`. `written` formats one number."""
    return written(used) if quota is None else f"{written(used)}/{written(quota)}"
