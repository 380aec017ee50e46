"""Starting, stopping and checking a cluster."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from refab.home import refab_home, why_remote
from refab_cli.commands.pools import print_pools
from refab_cli.output import JsonFlag, format_counts, notice, print_fields, print_json, print_table, say
from refab_common.errors import Unreachable

if TYPE_CHECKING:
    from refab_ops.local_cluster.cluster import Process

app = typer.Typer()


@app.command()
def up(
    cluster: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Nodes and images. Without it, this machine is the one node.")
    ] = None,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Return once the cluster is ready.")] = False,
    listen_all: Annotated[
        bool, typer.Option("--listen-all", help="Let workers on other machines join, unencrypted.")
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Start a local cluster, and restart any part that dies."""
    from refab_ops.local_cluster import cluster as local

    home = refab_home()

    def on_ready(url: str) -> None:
        if json:
            print_json({"url": url, "home": str(home)})
        else:
            say(f"The cluster is ready at {url}. Stop it with {'`refab down`' if detach else 'Ctrl-C'}.")
        if listen_all and not url.startswith("https:"):
            notice("warning: tokens cross the network unencrypted; set REFAB_TLS_CERT and REFAB_TLS_KEY for HTTPS")
        if cause := why_remote():
            notice(f"warning: {cause} to use this one")

    local.up(home, cluster, detach, on_ready, listen_all)


@app.command()
def down(json: JsonFlag = False) -> None:
    """Stop the local cluster, keeping its state."""
    from refab_ops.local_cluster import cluster as local

    stopped = local.down(home := refab_home())
    if json:
        print_json({"stopped": stopped, "home": str(home)})
    else:
        say(f"Stopped. Its state is kept in {home}." if stopped else f"No cluster is running in {home}.")


@app.command()
def status(json: JsonFlag = False) -> None:
    """Show the cluster's processes, workers, jobs and pools."""
    from refab import Client
    from refab_ops.local_cluster import cluster as local

    processes = [] if why_remote() else local.processes(refab_home())
    url, answer, failure = None, None, None
    try:
        client = Client()
        url = client.url
        answer = client.status()
    except Unreachable as error:
        if not processes:
            raise
        failure = error
    workers, jobs, pools = (answer.workers, answer.jobs, answer.pools) if answer else (None, None, None)
    if json:
        print_json({"url": url, "processes": processes, "workers": workers, "jobs": jobs, "pools": pools})
    else:
        print_fields({"URL": url or "unknown", "Workers": workers, "Jobs": jobs and format_counts(jobs)})
        if pools:
            say()
            print_pools(pools)
        if processes:
            _print_processes(processes)
    if failure:
        raise failure


def _print_processes(processes: "list[Process]") -> None:
    say()
    rows = [(process.name, process.pid, process.state, process.restarts) for process in processes]
    print_table(["PROCESS", "PID", "STATE", "RESTARTS"], rows, wrap=["PROCESS"])
    for process in processes:
        if process.last_error and process.state != "running":
            say(f"\n{process.name} {process.last_error}\nIts log is {process.log}")
    say(f"\nLogs are in {processes[0].log.parent}")
