"""The cluster's FPGA regions, and how much of each is in use."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import typer

from refab_cli.commands import device_check, regions
from refab_cli.output import JsonFlag, escaped, notice, print_json, print_table, say

if TYPE_CHECKING:
    from refab_common.contracts.requests.inventory import DeviceView

app = typer.Typer()
app.add_typer(device_check.app, name="devices")
device_check.app.add_typer(regions.app)


@device_check.app.callback(invoke_without_command=True)
def devices(context: typer.Context, json: JsonFlag = False) -> None:
    """List FPGA regions, or pin, drain and program them."""
    if context.invoked_subcommand:
        context.default_map = {context.invoked_subcommand: {"json": json}}
        return
    from refab import Client

    found = Client().devices()
    if json:
        print_json(found)
        return
    print_devices(found)


def print_devices(found: Sequence["DeviceView"]) -> None:
    rows = [
        (
            f"{device.node}/{device.name}/{region.index}",
            device.driver,
            device.type,
            region.state,
            f"{region.image or '-'}{' (fixed)' if device.fixed else ' (pinned)' if region.pinned else ''}",
            ", ".join(f"{name} {use.used}/{use.total}" for name, use in region.functions.items()) or None,
        )
        for device in found
        for region in device.regions
    ]
    if rows:
        columns = ["REGION", "DRIVER", "TYPE", "STATE", "IMAGE", "FUNCTIONS USED"]
        print_table(columns, rows, wrap=["REGION", "TYPE", "IMAGE", "FUNCTIONS USED"])
        # Reasons are sentences, which would crush the table.
        if reasons := [
            _sentence(f"{device.node}/{device.name}/{region.index}", region.state, escaped(region.reason))
            for device in found
            for region in device.regions
            if region.reason
        ]:
            say("\n" + "\n".join(reasons))
    else:
        notice("No devices. A cluster file gives a node its devices: `refab up --cluster FILE`.")


def _sentence(region: str, state: str, reason: str) -> str:
    return reason if reason.startswith(f"{region} ") else f"{region} is {state}: {reason}"
