"""Watching a cluster, in a terminal or a browser."""

import os
from typing import Annotated

import typer

from refab_cli.output import JsonFlag, print_fields, print_json

app = typer.Typer()


@app.command()
def top(
    interval: Annotated[str, typer.Option(metavar="DURATION", help="The time between updates.")] = "1s",
    once: Annotated[bool, typer.Option("--once", help="Print it once, as for a pipe.")] = False,
    json: JsonFlag = False,
) -> None:
    """Watch workers, jobs and the queue; q quits."""
    from refab import Client
    from refab_cli import top as screen
    from refab_common.errors import BadInput
    from refab_common.units import parse_duration

    if not 0.1 <= (seconds := parse_duration(interval)) <= 86400:
        raise BadInput("the interval must be between 100ms and a day")
    client = Client()
    if json:
        print_json(client.overview())
    elif once or not (os.isatty(0) and os.isatty(1)):
        screen.print_once(client)
    else:
        screen.keep_showing(client, seconds)


@app.command()
def dashboard(json: JsonFlag = False) -> None:
    """Print the dashboard's address, and the token to sign in with."""
    from refab import Client

    (client := Client()).status()
    if json:
        print_json({"url": client.url, "token": client.token})
    else:
        print_fields({"Open": client.url, "Token": client.token})
