"""Credentials with which outside programs follow the events on the bus."""

from pathlib import Path
from typing import Annotated

import typer

from refab_cli.output import JsonFlag, format_time, notice, print_json, print_table, say
from refab_common.errors import BadInput

Name = Annotated[str, typer.Argument(metavar="NAME", hidden=True)]

app = typer.Typer(help="Let outside programs follow the events on the bus.", no_args_is_help=True)


@app.command()
def add(
    name: Name,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="By default NAME.creds.")] = None,
    valid_for: Annotated[str | None, typer.Option(metavar="DURATION", help="By default, until it is removed.")] = None,
    json: JsonFlag = False,
) -> None:
    """Write a credential that can read every event, and publish none."""
    from refab import Client
    from refab_common.system.atomic_files import write_atomically

    client, out = Client(), out or Path(f"{name}.creds")
    if out.exists():
        raise BadInput(f"{out} exists; delete it, or name another file with --out")
    added = client.add_observer(name, valid_for)
    try:
        write_atomically(out, added.credential, sync=False)
    except OSError as error:
        client.remove_observer(name)
        raise BadInput(f"{out} cannot be written ({error.strerror}); name another file with --out") from None
    if json:
        print_json(added.model_dump(mode="json", exclude={"credential"}) | {"file": str(out.absolute())})
    else:
        say(f"Wrote {out}. The bus is at {','.join(added.bus_urls)}")


@app.command("list")
def list_observers(json: JsonFlag = False) -> None:
    """List observers."""
    from refab import Client

    found = Client().observers()
    if json:
        print_json(found)
    elif not found:
        notice("No observers. Add one with `refab observers add NAME`.")
    else:
        rows = [[one.name, format_time(one.created_at), format_time(one.expires_at)] for one in found]
        print_table(["OBSERVER", "CREATED", "EXPIRES"], rows)


@app.command()
def remove(name: Name, json: JsonFlag = False) -> None:
    """Cut an observer off the bus."""
    from refab import Client

    Client().remove_observer(name)
    if json:
        print_json({"name": name})
    else:
        say(f"Observer {name} is removed.")
