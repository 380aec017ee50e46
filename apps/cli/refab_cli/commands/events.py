"""The event stream, and the events that services could not apply."""

import sys
from typing import Annotated

import typer

from refab_cli.output import JsonFlag, notice, print_json, print_table, say, to_json
from refab_common.errors import BadInput, Unreachable

Job = Annotated[str | None, typer.Option(metavar="ID", help="Only the events that concern this job or array.")]
Types = Annotated[list[str] | None, typer.Option("--type", metavar="TYPE", help="Only this type. Repeatable.")]
Since = Annotated[str | None, typer.Option(metavar="TIME", help="Start at a time, or a duration ago such as 10m.")]

app = typer.Typer()


@app.command()
def tail(
    job: Job = None,
    types: Types = None,
    since: Since = None,
    json: Annotated[bool, typer.Option("--json", help="Changes nothing: each line is JSON.")] = False,
) -> None:
    """Print events as they happen, one CloudEvent a line.

    It begins with the last 10 seconds, or with all of a job's story so far.
    """
    from refab import Client

    since = since or (None if job else "10s")
    for event in Client().events(job=job, types=types or (), since=since, follow=True, on_skip=_warn):
        print_json(event)


@app.command()
def export(
    job: Job = None,
    types: Types = None,
    since: Since = None,
    json: Annotated[bool, typer.Option("--json", help="Print one JSON list, not JSON Lines.")] = False,
) -> None:
    """Print the stored events in order, one CloudEvent a line."""
    from refab import Client

    events, count = Client().events(job=job, types=types or (), since=since, on_skip=_warn), 0
    if json:
        print_json(list(events))
        return
    try:
        for event in events:
            sys.stdout.write(to_json(event) + "\n")
            count += 1
    except Unreachable as error:
        raise Unreachable(f"the export is incomplete, after {count} events: {error}") if count else error from None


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
