"""The `refab reservations` commands, which book nodes and devices ahead of time."""

from typing import TYPE_CHECKING, Annotated

import typer

import refab
from refab_cli.groups import list_command
from refab_cli.output import print_report, print_result, print_table
from refab_cli.parameters import JsonFlag, Name, option
from refab_common.units import format_duration, format_time

if TYPE_CHECKING:
    from refab_common.contracts.reservations import AdvanceReservation

app = typer.Typer(name="reservations", help="List advance reservations, or book nodes and cards ahead.")


@list_command(app)
def list_reservations(
    ended: Annotated[bool, typer.Option("--ended", help="Also list the latest of those that are over.")] = False,
    json: JsonFlag = False,
) -> None:
    """List advance reservations, earliest first."""
    print_report(json, refab.Client().reservations(ended=ended), _print_reservations)


@app.command()
def add(
    name: Name,
    start: Annotated[str, option("TIME", "Start at this time, such as 14:00, +2h or 2027-01-05T14:00:00Z.")],
    duration: Annotated[str, option("DURATION", "Last this long, such as 3h.")],
    node: Annotated[list[str] | None, option("NODE", "Book this whole node. Repeatable.")] = None,
    device: Annotated[list[str] | None, option("NODE/DEVICE", "Book this FPGA card or GPU. Repeatable.")] = None,
    device_type: Annotated[str | None, option("TYPE", "Book cards of this type, or GPUs of this model.")] = None,
    count: Annotated[int | None, option("N", "Book this many devices of that type. The default is 1.")] = None,
    image: Annotated[str | None, option("NAME", "Have this image loaded on the cards by the start.")] = None,
    user: Annotated[list[str] | None, option("USER", "Book for this user, in place of you. Repeatable.")] = None,
    namespace: Annotated[str | None, option("NAME", "Book for all jobs of this namespace.")] = None,
    cpus: Annotated[float | None, option("N", "Set aside this many CPUs for each device. The default is 1.")] = None,
    memory: Annotated[
        str | None, option("SIZE", "Set aside this much memory for each device. The default is its CPUs' share.")
    ] = None,
    release_after: Annotated[
        str | None, option("DURATION", "Release it once it has had no job for this long. The default is usually 1h.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Book nodes, devices, or a number of devices of one type.

    Jobs use the reservation with --reservation NAME. Other jobs are evicted if they would still run at its start.
    """
    reservation = refab.Client().add_reservation(
        name,
        start=start,
        duration=duration,
        nodes=node or (),
        devices=device or (),
        device_type=device_type,
        count=count,
        image=image,
        users=user or (),
        namespace=namespace,
        cpus=cpus,
        memory=memory,
        release_after=release_after,
    )
    print_report(json, reservation, lambda added: _print_reservations([added]))


@app.command()
def remove(name: Name, json: JsonFlag = False) -> None:
    """End a reservation now, and cancel its unfinished jobs."""
    print_result(json, refab.Client().remove_reservation(name), f"Removed {name}")


def _print_reservations(reservations: "list[AdvanceReservation]") -> None:
    rows = []
    for one in reservations:
        names = (*one.nodes, *map(str, one.devices))
        held = " ".join(f"{name}(failed)" if name in one.failed else name for name in names)
        namespace = [f"namespace:{one.spec.namespace}"] if one.spec.namespace else []
        who = " ".join([*one.spec.users, *namespace]) or one.owner
        duration = format_duration(one.spec.duration)
        rows.append([one.name, one.state, format_time(one.start), duration, held, one.spec.image, who])
    print_table(["NAME", "STATE", "START", "DURATION", "HOLDS", "IMAGE", "FOR"], rows, wrap=["HOLDS", "FOR"])
