"""Pools of pilots."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from refab_cli.output import JsonFlag, format_time, print_json, print_table, say
from refab_common.errors import BadInput

if TYPE_CHECKING:
    from refab_common.contracts.pools import PoolView

Name = Annotated[str, typer.Argument(metavar="NAME", hidden=True)]

app = typer.Typer()


@app.callback(invoke_without_command=True)
def pools(context: typer.Context, json: JsonFlag = False) -> None:
    """Get workers from Slurm, HTCondor or this machine."""
    if context.invoked_subcommand:
        context.default_map = {context.invoked_subcommand: {"json": json}}
    else:
        list_pools(json)


@app.command("list")
def list_pools(json: JsonFlag = False) -> None:
    """List pools, with their workers, their jobs and what went wrong."""
    from refab import Client

    found = Client().pools()
    if json:
        print_json(found)
    elif found:
        print_pools(found)
    else:
        say("There are no pools. `refab pools add --help` shows how to add one.")


@app.command()
def add(
    name: Name,
    provider: Annotated[str, typer.Option(metavar="NAME", help="local, slurm, htcondor, command or an installed one.")],
    workers: Annotated[int | None, typer.Option(metavar="N", help="Hold this many for the wall time.")] = None,
    max_workers: Annotated[int | None, typer.Option(metavar="N", help="Follow the jobs, up to this many.")] = None,
    walltime: Annotated[str, typer.Option(metavar="DURATION", help="The most that a pilot asks for.")] = "1h",
    idle_timeout: Annotated[
        str | None, typer.Option(metavar="DURATION", help="With --max-workers: an idle worker leaves. [default: 5m]")
    ] = None,
    nodes_per_request: Annotated[int, typer.Option(metavar="N", help="The most workers in one pilot.")] = 1,
    cpus: Annotated[int, typer.Option(metavar="N", help="Of each worker.")] = 1,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="Of each worker. [default: 1G per CPU]")] = None,
    gpus: Annotated[int, typer.Option(metavar="N", help="Of each worker.")] = 0,
    fpgas: Annotated[
        list[str] | None, typer.Option(metavar="TYPE[=REGIONS]", help="Of each worker, for sizing. Repeatable.")
    ] = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="PATH", help="A cluster file at the site, with the workers' FPGAs.")
    ] = None,
    label: Annotated[list[str] | None, typer.Option(metavar="KEY[=VALUE]", help="Of each worker. Repeatable.")] = None,
    option: Annotated[
        list[str] | None, typer.Option(metavar="KEY[=VALUE]", help="The provider's, like partition=short. Repeatable.")
    ] = None,
    address: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="The gateway, as the site's nodes reach it. Repeatable.")
    ] = None,
    folder: Annotated[
        str | None, typer.Option(metavar="PATH", help="For pilots' scripts and logs. The site's nodes must see it.")
    ] = None,
    setup: Annotated[str, typer.Option(metavar="SHELL", help="Runs before the worker.", show_default=False)] = "",
    refab: Annotated[str | None, typer.Option(metavar="COMMAND", help="How to run `refab` at the site.")] = None,
    json: JsonFlag = False,
) -> None:
    """Add the pool NAME: a static one with --workers, or a dynamic one with --max-workers."""
    from refab import Client
    from refab_common.contracts.pools import Pool
    from refab_common.units import format_duration, parse_size, plural
    from refab_common.validation import checked

    size = {"cpus": cpus, "memory_bytes": None if memory is None else parse_size(memory), "gpus": gpus}
    limits = {"workers": workers, "max_workers": max_workers, "nodes_per_request": nodes_per_request}
    times = {"walltime": walltime, "idle_timeout": idle_timeout}
    site = {"addresses": address or (), "folder": folder and os.path.abspath(folder), "setup": setup, "refab": refab}
    pairs = {"labels": _pairs("--label", label or ()), "options": _pairs("--option", option or ())}
    regions = {kind: count or 1 for kind, count in _pairs("--fpgas", fpgas or ()).items()}
    cards = {"fpgas": regions, "cluster": cluster and os.path.abspath(cluster)}
    pool = checked(Pool, name=name, provider=provider, **size, **cards, **limits, **times, **site, **pairs)
    view = Client().add_pool(**dict(pool))
    if json:
        print_json(view)
    elif workers:
        say(f"Pool {name} holds {plural(workers, 'worker')} for {format_duration(pool.walltime)}.")
    else:
        say(f"Pool {name} grows to {plural(pool.cap, 'worker')} while jobs wait.")


def _pairs(flag: str, words: Sequence[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for key, _, value in (word.partition("=") for word in words):
        if (key := key.strip()) in pairs:
            raise BadInput(f"{flag} {key} is given twice")
        pairs[key] = value.strip()
    return pairs


@app.command()
def remove(
    name: Name,
    now: Annotated[bool, typer.Option("--now", help="Cancel its pilots. Their jobs wait for other workers.")] = False,
    json: JsonFlag = False,
) -> None:
    """Remove the pool NAME, once the jobs that run on it have finished."""
    from refab import Client

    view = Client().remove_pool(name, now)
    if json:
        print_json(view)
    else:
        say(f"Pool {name} goes once its pilots have ended." if view.workers.asked else f"Removed pool {name}.")


@app.command()
def resume(name: Name, json: JsonFlag = False) -> None:
    """Have the pool NAME try again after its pilots have failed."""
    from refab import Client

    view = Client().resume_pool(name)
    if json:
        print_json(view)
    else:
        say(f"Pool {name} tries again.")


def print_pools(found: "Sequence[PoolView]") -> None:
    columns = [
        "POOL",
        "PROVIDER",
        "STATE",
        "CAP",
        "ASKED",
        "QUEUED",
        "ACTIVE",
        "UNKNOWN",
        "RUNNING",
        "SUCCEEDED",
        "FAILED",
    ]
    rows = [
        [
            pool.name,
            pool.spec.provider,
            pool.state,
            pool.spec.cap,
            *dict(pool.workers).values(),
            *dict(pool.jobs).values(),
        ]
        for pool in found
    ]
    print_table(columns, rows, wrap=["POOL", "PROVIDER"])
    for pool in found:
        if pool.ends_at and pool.state == "ready":
            say(f"\n{pool.name}: held until {format_time(pool.ends_at)}")
        if pool.reason:
            say(f"\n{pool.name}: " + pool.reason.message.replace("\n", "\n    "))
        if pool.state == "stopped":
            say(f"It submits no more until `refab pools resume {pool.name}`.")
