"""Getting a job's files out of the store."""

from pathlib import Path
from typing import Annotated

import typer

from refab_cli.output import JsonFlag, escaped, print_json, say

app = typer.Typer()


@app.command()
def fetch(
    id: Annotated[str, typer.Argument(metavar="ID", help="A job, such as 42 or 42.7.")],
    to: Annotated[Path, typer.Option(metavar="FOLDER", help="An existing folder to write them in.")] = Path(),
    checkpoint: Annotated[bool, typer.Option("--checkpoint", help="Its last checkpoint, not its outputs.")] = False,
    json: JsonFlag = False,
) -> None:
    """Copy a job's stored outputs to this machine."""
    from refab import Client

    paths = Client().fetch(id, to, checkpoint)
    if json:
        print_json(paths)
    else:
        say("\n".join(escaped(str(to / path)) for path in paths))
