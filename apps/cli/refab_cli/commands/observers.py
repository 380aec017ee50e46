"""The `refab observers` commands, which manage the credentials of outside programs that follow the bus."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import refab
from refab_cli.output import format_time, print_report, print_result, print_table
from refab_cli.parameters import JsonFlag, Name, option
from refab_common.errors import BadInput

if TYPE_CHECKING:
    from refab_common.contracts.api.hosts import Observer

app = typer.Typer(name="observers", help="Let outside programs follow the events on the bus.", no_args_is_help=True)


@app.command()
def add(
    name: Name,
    out: Annotated[Path | None, option("FILE", "Write this file. The default is NAME.creds.")] = None,
    valid_for: Annotated[str | None, option("DURATION", "Let it expire after this long.")] = None,
    json: JsonFlag = False,
) -> None:
    """Write a credential that can read every event, and publish none."""
    from refab_common.system.atomic_files import write_atomically

    client = refab.Client()
    out = out or Path(f"{name}.creds")
    if out.exists():
        raise BadInput(f"{out} exists; delete it, or name another file with --out")
    added = client.add_observer(name, valid_for)
    try:
        write_atomically(out, added.credential)
    except OSError as error:
        client.remove_observer(name)
        raise BadInput(f"{out} cannot be written ({error.strerror}); name another file with --out") from None
    text = f"Wrote {out}. The bus is at {','.join(added.bus_urls)}"
    print_result(json, added.model_dump(mode="json", exclude={"credential"}) | {"file": str(out.absolute())}, text)


@app.command("list")
def list_observers(json: JsonFlag = False) -> None:
    """List observers."""
    found = refab.Client().observers()
    print_report(json, found, _print_observers, if_empty="No observers. Add one with `refab observers add NAME`.")


def _print_observers(found: "list[Observer]") -> None:
    rows = [[one.name, format_time(one.created_at), format_time(one.expires_at)] for one in found]
    print_table(["OBSERVER", "CREATED", "EXPIRES"], rows)


@app.command()
def remove(name: Name, json: JsonFlag = False) -> None:
    """Cut an observer off the bus."""
    refab.Client().remove_observer(name)
    print_result(json, {"name": name}, f"Observer {name} is removed.")
