"""The event stream, and the events that services could not apply."""

import re
import sys
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from refab_cli.commands import replay
from refab_cli.output import JsonFlag, format_time, notice, print_json, print_table, say, to_json
from refab_common.errors import BadInput, Unreachable

if TYPE_CHECKING:
    from refab import Client

Job = Annotated[str | None, typer.Option(metavar="ID", help="Only the events that concern this job or array.")]
Node = Annotated[str | None, typer.Option(metavar="NAME", help="Only those that concern this node.")]
Device = Annotated[str | None, typer.Option(metavar="NODE/DEVICE", help="Only those that concern this device.")]
Types = Annotated[list[str] | None, typer.Option("--type", metavar="TYPE", help="Only this type. Repeatable.")]
Since = Annotated[str | None, typer.Option(metavar="TIME", help="Start at a time, or a duration ago such as 10m.")]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="Stop at a time, or a duration ago.")]

IN_FLIGHT_SECONDS = 60
"""The steps after a snapshot take events from before it."""

RECENT_SECONDS = 6 * 3600

_NAMING_USERS = ("job-submitted", "image-added", "image-build-requested", "step-recorded", "state-recorded")

app = typer.Typer()
app.add_typer(replay.app)


@app.command()
def tail(
    job: Job = None,
    node: Node = None,
    device: Device = None,
    types: Types = None,
    since: Since = None,
    until: Until = None,
    json: Annotated[bool, typer.Option("--json", help="Changes nothing: each line is JSON.")] = False,
) -> None:
    """Print events as they happen, one CloudEvent a line.

    It begins with the last 10 seconds, or with all of a job's story so far.
    """
    from refab import Client

    since = since or (None if job else "10s")
    where: dict[str, Any] = {"job": job, "node": node, "device": _checked(device), "types": types or ()}
    for event in Client().events(**where, since=since, until=until, follow=True, on_skip=_warn):
        print_json(event)


@app.command()
def export(
    job: Job = None,
    node: Node = None,
    device: Device = None,
    types: Types = None,
    since: Since = None,
    until: Until = None,
    replayable: Annotated[
        bool, typer.Option("--replayable", help="With --since: go back to the snapshots before that time.")
    ] = False,
    redact: Annotated[bool, typer.Option("--redact", help="Remove commands, environments and user names.")] = False,
    json: Annotated[bool, typer.Option("--json", help="Print one JSON list, not JSON Lines.")] = False,
) -> None:
    """Print the stored events in order, one CloudEvent a line."""
    from refab import Client
    from refab_replay import files

    where: dict[str, Any] = {"job": job, "node": node, "device": _checked(device), "types": types or ()}
    is_whole = not any(where.values())
    if replayable and (json or not is_whole):
        raise BadInput("a replay needs all events, one a line; leave out --job, --node, --device, --type and --json")
    client, count = Client(), 0
    start = _snapshots_before(client, since) if replayable and since else since
    events = client.events(**where, since=start, until=until, on_skip=_warn)
    if redact:
        from refab_replay import redaction

        # A sentence can name a user whom only the events that are filtered out show to be one.
        events = redaction.redact(list(events), [] if is_whole and not since else client.events(types=_NAMING_USERS))
    if json:
        print_json(list(events))
        return
    try:
        for line in files.sealed(events) if is_whole else (f"{to_json(event)}\n".encode() for event in events):
            sys.stdout.buffer.write(line)
            count += 1
    except Unreachable as error:
        raise Unreachable(f"the export is incomplete, after {count} events: {error}") if count else error from None


def _checked(device: str | None) -> str | None:
    if device is not None and not re.fullmatch("[^/]+/[^/]+", device):
        raise BadInput(f"{device!r} is not a device; write it like n1/fpga0")
    return device


def _snapshots_before(client: "Client", time: str) -> float | None:
    """Far enough back for the last of each service. A worker that has long been gone does not count."""
    latest: dict[str, float] = {}
    for event in client.events(types="core-restored", until=time):
        if event["data"]["parts"]:
            latest[event["source"].partition("/")[0]] = datetime.fromisoformat(event["time"]).timestamp()
    if not (services := [at for name, at in latest.items() if not name.startswith("worker:")]):
        return None
    return min(at for at in latest.values() if at >= min(services) - RECENT_SECONDS) - IN_FLIGHT_SECONDS


@app.command()
def story(
    id: Annotated[str, typer.Argument(metavar="ID", help="42, or 42.7 for a job of an array.")], json: JsonFlag = False
) -> None:
    """Tell one job's life across all services, with each event's cause."""
    from refab import Client

    events = list(Client().story(id))
    if json:
        print_json(events)
        return
    if not events:
        notice(f"The bus no longer has the events of job {id}.")
        return
    numbers, began = {event["id"]: at for at, event in enumerate(events, 1)}, datetime.fromisoformat(events[0]["time"])
    rows = [
        (
            numbers[event["id"]],
            f"{(datetime.fromisoformat(event['time']) - began).total_seconds():+.3f}s",
            event["source"].partition("/")[0],
            event["type"],
            numbers.get(event.get("cause")),
            event["text"],
        )
        for event in events
    ]
    say(f"Job {id}, submitted {format_time(began.timestamp())}")
    print_table(["#", "TIME", "FROM", "EVENT", "CAUSE", "WHAT"], rows, wrap=["WHAT"])


@app.command("asyncapi")
def print_asyncapi(
    json: Annotated[bool, typer.Option("--json", help="Changes nothing: the document is JSON.")] = False,
) -> None:
    """Print the AsyncAPI document of all events. It needs no cluster."""
    from refab_common.contracts.catalogue import asyncapi

    print_json(asyncapi())


@app.command("set-aside")
def set_aside(
    service: Annotated[
        str | None, typer.Argument(metavar="SERVICE", help="Such as scheduler or worker:NODE. By default, all.")
    ] = None,
    retry: Annotated[str | None, typer.Option(metavar="EVENT", help="Have the service apply this event again.")] = None,
    discard: Annotated[str | None, typer.Option(metavar="EVENT", help="Have the service drop this event.")] = None,
    json: JsonFlag = False,
) -> None:
    """List, retry or discard events that a service could not apply."""
    from refab import Client

    if event := retry or discard:
        if not service or (retry and discard):
            raise BadInput("give the SERVICE that set the event aside, and either --retry or --discard")
        Client().resolve_set_aside(service, event, "retry" if retry else "discard")
        if json:
            print_json({"service": service, "id": event, "action": "retry" if retry else "discard"})
        else:
            say(f"{'Applied' if retry else 'Discarded'} {event}")
        return
    found = Client().set_aside(service)
    listed = [(name, bad) for name, events in found.events.items() for bad in events]
    if json:
        print_json([{"service": name} | bad.model_dump(mode="json") for name, bad in listed])
    elif listed:
        rows = [(name, bad.id, f"{bad.type}: {bad.error}") for name, bad in listed]
        print_table(["SERVICE", "EVENT", "PROBLEM"], rows, wrap=["PROBLEM"])
    else:
        notice("No events are set aside.")
    if found.unreachable:
        notice(f"warning: no answer from {', '.join(found.unreachable)}")


def _warn(text: str) -> None:
    notice(f"warning: {text}")
