"""What operators do to regions by hand."""

from typing import TYPE_CHECKING, Annotated

import typer

from refab_cli.output import JsonFlag, print_json, say

if TYPE_CHECKING:
    from refab.hardware import RegionAction

Target = Annotated[str, typer.Argument(metavar="NODE/DEVICE[/REGION]", help="Without REGION, all of the device's.")]

app = typer.Typer()


@app.command()
def pin(target: Target, json: JsonFlag = False) -> None:
    """Keep the image that a region holds."""
    _change(target, "pin", "Pinned {regions}", json)


@app.command()
def unpin(target: Target, json: JsonFlag = False) -> None:
    """Let Refab reprogram a region again."""
    _change(target, "unpin", "Unpinned {regions}", json)


@app.command()
def drain(target: Target, json: JsonFlag = False) -> None:
    """Take a region out of service. Running jobs go on."""
    _change(target, "drain", "Drained {regions}; running jobs go on, and no new one starts there", json)


@app.command()
def resume(target: Target, json: JsonFlag = False) -> None:
    """Put a drained or quarantined region back in service."""
    _change(target, "resume", "Resumed {regions}", json)


@app.command()
def program(
    target: Target,
    image: Annotated[str, typer.Argument(metavar="IMAGE", help="A name from `refab images list`.")],
    json: JsonFlag = False,
) -> None:
    """Load an image as soon as the region is idle.

    It returns before the load. Refab may replace the image later, unless the region is pinned.
    """
    _change(target, "program", "Loading {image} on {regions} once idle; `refab devices` shows progress", json, image)


def _change(target: str, action: "RegionAction", done: str, json: bool, image: str | None = None) -> None:
    from refab import Client
    from refab.hardware import parse_target

    parse_target(target)  # A slip is bad input, whether or not a cluster is running.
    regions = Client().change_regions(target, action, image)
    if json:
        print_json({"action": action, "regions": regions})
    else:
        say(done.format(regions=", ".join(map(str, regions)), image=image))
