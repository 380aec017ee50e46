"""The `refab pools` commands. A pool gets workers by submitting batch jobs, called pilots, to another scheduler."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

import refab
from refab_cli.groups import list_command
from refab_cli.output import format_time, print_report, print_result, print_table, say
from refab_cli.parameters import JsonFlag, Name, flag, option
from refab_common.errors import BadInput

if TYPE_CHECKING:
    from refab_common.contracts.pools import PoolView

app = typer.Typer(name="pools", help="Get workers from Slurm, HTCondor, another Refab cluster or this machine.")


@list_command(app)
def list_pools(json: JsonFlag = False) -> None:
    """List pools, with their workers, their jobs and what went wrong."""
    if found := refab.Client().pools():
        print_report(json, found, print_pools)
    else:
        print_result(json, found, "There are no pools. `refab pools add --help` shows how to add one.")


@app.command()
def add(
    name: Name,
    provider: Annotated[
        str, option("NAME", "Get workers from local, slurm, htcondor, refab, command or an installed provider.")
    ],
    workers: Annotated[int | None, option("N", "Keep this many workers for the wall time.")] = None,
    max_workers: Annotated[int | None, option("N", "Start workers as jobs wait, up to this many.")] = None,
    walltime: Annotated[str, option("DURATION", "Ask for at most this much time for a pilot.")] = "1h",
    idle_timeout: Annotated[
        str | None, option("DURATION", "With --max-workers, stop a worker that is idle this long. [default: 5m]")
    ] = None,
    nodes_per_request: Annotated[int, option("N", "Put at most this many workers in one pilot.")] = 1,
    cpus: Annotated[int, option("N", "Give each worker this many CPUs.")] = 1,
    memory: Annotated[str | None, option("SIZE", "Give each worker this much memory. [default: 1G per CPU]")] = None,
    gpus: Annotated[int, option("N", "Give each worker this many GPUs.")] = 0,
    fpgas: Annotated[
        list[str] | None, option("TYPE[=REGIONS]", "Count on these FPGAs in each worker. Repeatable.")
    ] = None,
    cluster: Annotated[
        str | None, option("PATH", "Read the workers' FPGAs from this cluster file at the site.")
    ] = None,
    label: Annotated[list[str] | None, option("KEY[=VALUE]", "Give each worker this label. Repeatable.")] = None,
    option: Annotated[
        list[str] | None, option("KEY[=VALUE]", "Set an option of the provider, like partition=short. Repeatable.")
    ] = None,
    address: Annotated[
        list[str] | None, option("URL", "The site's nodes reach the gateway at this URL. Repeatable.")
    ] = None,
    folder: Annotated[
        str | None, option("PATH", "Keep pilots' scripts and logs here. The site's nodes must see it.")
    ] = None,
    setup: Annotated[str, option("SHELL", "Run this before the worker.", show_default=False)] = "",
    command: Annotated[
        str | None, typer.Option("--refab", metavar="COMMAND", help="Run `refab` at the site with this command.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Add the pool NAME: a static one with --workers, or a dynamic one with --max-workers."""
    from refab_common.contracts.pools import Pool
    from refab_common.units import format_duration, parse_size, plural
    from refab_common.validation import checked

    size = {"cpus": cpus, "memory_bytes": None if memory is None else parse_size(memory), "gpus": gpus}
    limits = {"workers": workers, "max_workers": max_workers, "nodes_per_request": nodes_per_request}
    times = {"walltime": walltime, "idle_timeout": idle_timeout}
    site = {"addresses": address or (), "folder": folder and os.path.abspath(folder), "setup": setup, "refab": command}
    pairs = {"labels": _pairs("--label", label or ()), "options": _pairs("--option", option or ())}
    regions = {kind: count or 1 for kind, count in _pairs("--fpgas", fpgas or ()).items()}
    cards = {"fpgas": regions, "cluster": cluster and os.path.abspath(cluster)}
    pool = checked(Pool, name=name, provider=provider, **size, **cards, **limits, **times, **site, **pairs)
    view = refab.Client().add_pool(**dict(pool))
    if workers:
        print_result(json, view, f"Pool {name} holds {plural(workers, 'worker')} for {format_duration(pool.walltime)}.")
    else:
        print_result(json, view, f"Pool {name} grows to {plural(pool.cap, 'worker')} while jobs wait.")


def _pairs(option: str, words: Sequence[str]) -> dict[str, str]:
    """Parses the KEY[=VALUE] words that were given to an option."""
    pairs: dict[str, str] = {}
    for key, _, value in (word.partition("=") for word in words):
        key = key.strip()
        if key in pairs:
            raise BadInput(f"{option} {key} is given twice")
        pairs[key] = value.strip()
    return pairs


@app.command()
def remove(
    name: Name,
    now: Annotated[bool, flag("--now", "Cancel its pilots. Their jobs wait for other workers.")] = False,
    json: JsonFlag = False,
) -> None:
    """Remove the pool NAME, once the jobs that run on it have finished."""
    view = refab.Client().remove_pool(name, now)
    text = f"Pool {name} goes once its pilots have ended." if view.workers.asked else f"Removed pool {name}."
    print_result(json, view, text)


@app.command()
def resume(name: Name, json: JsonFlag = False) -> None:
    """Have the pool NAME try again after its pilots have failed."""
    print_result(json, refab.Client().resume_pool(name), f"Pool {name} tries again.")


def print_pools(found: "Sequence[PoolView]") -> None:
    worker_columns = ["ASKED", "QUEUED", "ACTIVE", "UNKNOWN"]
    columns = ["POOL", "PROVIDER", "STATE", "CAP", *worker_columns, "RUNNING", "SUCCEEDED", "FAILED"]
    rows = []
    for pool in found:
        counts = [*dict(pool.workers).values(), *dict(pool.jobs).values()]
        rows.append([pool.name, pool.spec.provider, pool.state, pool.spec.cap, *counts])
    print_table(columns, rows, wrap=["POOL", "PROVIDER"])
    for pool in found:
        if pool.ends_at and pool.state == "ready":
            say(f"\n{pool.name}: held until {format_time(pool.ends_at)}")
        if pool.reason:
            say(f"\n{pool.name}: " + pool.reason.message.replace("\n", "\n    "))
        if pool.state == "stopped":
            say(f"It submits no more until `refab pools resume {pool.name}`.")
