"""The `refab namespaces` commands, which list namespaces and set their quotas and policies."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

import refab
from refab_cli.groups import list_command
from refab_cli.output import print_report, print_result, print_table, say
from refab_cli.parameters import JsonFlag, Name, option
from refab_common.errors import BadInput
from refab_common.units import format_duration, format_size, plural

if TYPE_CHECKING:
    from refab_common.contracts.api.storage import NamespaceStorage
    from refab_common.contracts.requests.scheduler import NamespaceView

LIMITS = (
    *("max-cpus", "max-memory", "max-gpus", "max-jobs", "max-priority", "require", "tolerations"),
    *("max-reservation-duration", "max-reservation-ahead", "default-time", "max-time"),
    *("weakest-memory-overuse", "weakest-cpu-overuse", "max-processes", "max-queued", "max-stored"),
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
    default_time: Annotated[str | None, option("DURATION", "Give this time limit to jobs that name none.")] = None,
    max_time: Annotated[str | None, option("DURATION", "Refuse jobs with a longer time limit.")] = None,
    weakest_memory_overuse: Annotated[
        str | None, option("POLICY", "Allow no weaker policy, in the order warn, suspend, retry, hold, kill.")
    ] = None,
    weakest_cpu_overuse: Annotated[
        str | None, option("POLICY", "Allow no weaker policy, in the order warn, suspend, throttle.")
    ] = None,
    max_processes: Annotated[int | None, option("N", "Limit the processes and threads of each job.")] = None,
    max_queued: Annotated[int | None, option("N", "Limit the jobs that are pending, held or running.")] = None,
    max_stored: Annotated[str | None, option("SIZE", "Limit what it keeps in the file store.")] = None,
    lift: Annotated[list[str] | None, option("LIMIT", "Remove a limit, such as max-cpus. Repeatable.")] = None,
    json: JsonFlag = False,
) -> None:
    """Make a namespace, or change the limits that are given.

    Running jobs are left alone, and waiting jobs keep their time limits and overuse policies.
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


@app.command()
def storage(name: Name, json: JsonFlag = False) -> None:
    """Show what a namespace keeps in the file store, by user and kind of file."""
    print_report(json, refab.Client().namespace_storage(name), _print_storage)


@app.command()
def free(
    name: Name,
    older_than: Annotated[str, option("DURATION", "Keep the files that were stored or used more recently.")] = "1h",
    json: JsonFlag = False,
) -> None:
    """Remove your stored inputs, outputs and checkpoints that no unfinished job needs.

    An operator removes those of all the namespace's users, and also stops its stored environments from counting.
    `refab fetch` cannot get a removed output.
    """
    freed = refab.Client().free_storage(name, older_than)
    text = f"Freed {format_size(freed.freed_bytes)} in {plural(freed.files, 'file')}"
    text += f", and kept the files that were used in the last {older_than}"
    print_result(json, freed, text)


def _print_storage(stored: "NamespaceStorage") -> None:
    limit = "has no limit" if stored.max_stored_bytes is None else f"may store {format_size(stored.max_stored_bytes)}"
    say(f"{stored.namespace} stores {format_size(stored.stored_bytes)}, and {limit}.")
    rows = [[one.owner or "(several)", one.kind, one.files, format_size(one.stored_bytes)] for one in stored.groups]
    if rows:
        print_table(["USER", "KIND", "FILES", "SIZE"], rows)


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
            say(f"Users of {view.name} may add reservations of up to {longest}, {when} ahead.")
        if limits := _other_limits(view):
            say(f"Limits of {view.name}: {', '.join(limits)}.")


def _other_limits(view: "NamespaceView") -> list[str]:
    """Words the limits that are set and have no column in the table."""
    limits = []
    if view.default_time_limit:
        limits.append(f"default time {format_duration(view.default_time_limit)}")
    if view.max_time_limit:
        limits.append(f"longest time {format_duration(view.max_time_limit)}")
    if view.weakest_memory_overuse:
        limits.append(f"at least {view.weakest_memory_overuse} on memory overuse")
    if view.weakest_cpu_overuse:
        limits.append(f"at least {view.weakest_cpu_overuse} on CPU overuse")
    if view.max_processes:
        limits.append(f"{view.max_processes} processes and threads for each job")
    if view.max_queued_jobs is not None:
        limits.append(f"{_use(view.queued_jobs, view.max_queued_jobs)} queued jobs")
    if view.max_stored_bytes is not None:
        stored = "?" if view.stored_bytes is None else format_size(view.stored_bytes)
        limits.append(f"{stored}/{format_size(view.max_stored_bytes)} stored")
    return limits


def _use(used: float, quota: float | None, written: Callable[[Any], str] = "{:.10g}".format) -> str:
    """Formats how much of a quota is used, such as `3/8`. `written` formats one number."""
    return written(used) if quota is None else f"{written(used)}/{written(quota)}"
