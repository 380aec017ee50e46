"""The `refab events replay` command, which runs the services' decisions again from an export.

A step *takes* its input events, and *makes* the events that it emits.
"""

import gc
import sys
from collections import Counter
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from refab_cli.commands.devices import print_devices
from refab_cli.output import format_counts, notice, print_fields, print_json, print_result, print_table, say
from refab_cli.parameters import JsonFlag, argument, flag, option
from refab_common.errors import BadInput
from refab_common.units import plural

if TYPE_CHECKING:
    from refab_common.contracts.jobs import State
    from refab_replay.debugging import ShownStep
    from refab_replay.engine import Replay, Stop

app = typer.Typer()

_BREAK_HELP = "Enter the debugger before each step that makes or takes this event."
_MOST_LISTED = 20
_LISTED_STATES: tuple["State", ...] = ("running", "pending", "held", "failed")


@app.command()
def replay(
    file: Annotated[Path, argument("FILE", "Read this output of `refab events export`.")],
    until: Annotated[str | None, option("N|TIME", "Stop after the event on line N, or at a time.")] = None,
    verify: Annotated[
        bool, flag("--verify", "Exit with 1 at the first decision that differs from the recorded one.")
    ] = False,
    policy: Annotated[str | None, option("NAME", "Decide by this policy or policy file, not the recorded one.")] = None,
    step: Annotated[bool, flag("--step", "Show what each step changes. On a terminal, Enter goes on.")] = False,
    start: Annotated[
        int | None, typer.Option("--from", metavar="N", min=1, help="With --step, begin at line N.")
    ] = None,
    break_at: Annotated[str | None, typer.Option("--break", metavar="N|ID", help=_BREAK_HELP)] = None,
    state: Annotated[bool, flag("--state", "Print JSON, with every service's records.")] = False,
    into: Annotated[str | None, option("URL", "Only publish the events, to this scratch NATS server.")] = None,
    speed: Annotated[
        float | None, option("X", "With --into, publish X times as fast as it happened, and not at once.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Rebuild the services' state from an export.

    It needs no cluster, starts no job and loads no device.
    """
    from refab_common.contracts.requests.scheduler import ListJobs
    from refab_replay.engine import Replay
    from refab_replay.outcome import Outcome, stop_after
    from refab_scheduler.adapters.policy_loader import find_policy

    stop = stop_after(until)
    json = json or state
    if into is not None:
        if verify or policy or step or start or break_at or state:
            raise BadInput("--into only publishes; it takes --until and --speed")
        _republish(file, stop, into, speed, json)
        return
    if speed is not None or (start and not step):
        raise BadInput("--speed goes with --into, and --from with --step")
    run = Replay(file, find_policy(policy) if policy else None)
    gc.disable()  # Nearly every object of a replay lives until its end, so collecting would waste time.
    try:
        shown = _run(run, stop, verify, (start or 1) if step else None, break_at, json)
    finally:
        gc.freeze()
        gc.enable()
    if verify and run.difference:
        print_result(json, {"difference": run.difference}, f"{file}, {run.difference}")
        raise typer.Exit(1)
    if run.difference:
        where = f"line {run.difference.line}"
        notice(f"warning: from {where} on, the state is today's code's and not the recorded; --verify says more")
    outcome = Outcome(run)
    devices = list(outcome.devices())
    counts = outcome.views.totals().jobs
    if run.skipped:
        notice(f"left out, for want of a snapshot or an input: {_steps_of(run.skipped)}")
    if json:
        report: dict[str, Any] = {"events": run.events, "steps": run.steps_run, "skipped": run.skipped}
        report |= {"difference": run.difference, "jobs": list(outcome.jobs()), "devices": devices}
        print_json(report | ({"state": outcome.state()} if state else {}) | ({"shown": shown} if step else {}))
        return
    fields = {
        "Replayed": f"{plural(run.events, 'event')}, {plural(run.steps_run, 'step')}",
        "Until": run.last and f"line {run.last.number}, {run.last.event['time']}",
        "Verified": "every decision is the recorded one" if verify else None,
        "Jobs": format_counts(counts),
    }
    print_fields(fields)
    queries = [ListJobs(state=kind, limit=_MOST_LISTED) for kind in _LISTED_STATES if counts[kind]]
    if jobs := [job for query in queries for job in outcome.views.page(query).jobs][:_MOST_LISTED]:
        say()
        rows = [(job.id, job.name, job.state, job.reason and job.reason.message) for job in jobs]
        print_table(["ID", "NAME", "STATE", "DETAIL"], rows, wrap=["DETAIL"])
    if devices:
        say()
        print_devices(devices)


def _run(
    run: "Replay", stop: "Stop | None", verify: bool, start: int | None, break_at: str | None, json: bool
) -> list["ShownStep"]:
    """Runs the steps, and shows those from line `start` on.

    With `json`, they are returned in place of being printed.
    """
    from refab_replay.debugging import Stepper, break_before

    stepper = Stepper(run)
    shown = []
    pauses = sys.stdin.isatty() and sys.stdout.isatty()
    event = break_at and _id_of(run.path, break_at)
    met_event = False
    for recorded in run.steps(stop):
        runner = break_before if event and recorded.concerns(event) else None
        met_event = met_event or runner is not None
        if start is None or recorded.record.number < start:
            run.run(recorded, runner)
        elif json:
            shown.append(stepper.run(recorded, runner))
        else:
            _print_step(stepper.run(recorded, runner))
            answer = typer.prompt("[Enter] next, [c] to the end, [q] stop", "", show_default=False) if pauses else ""
            pauses = pauses and answer != "c"
            if answer == "q":
                break
        if verify and run.difference:
            break
    if event and not met_event:
        notice(f"warning: no step that was replayed makes or takes {event}")
    return shown


def _id_of(file: Path, event: str) -> str:
    """Returns the id of an event that is given by its id or by its line number."""
    from refab_replay.files import read_lines

    if not event.isdecimal():
        return event
    if (line := next((line for line in read_lines(file) if line.number == int(event)), None)) is None:
        raise BadInput(f"{file} has no event on line {event}")
    return line.id


def _print_step(step: "ShownStep") -> None:
    from refab_common.contracts.base import rfc3339

    say(f"line {step.line}  {rfc3339(step.time)}  {step.service}")
    made = ", ".join(kind if count == 1 else f"{count} x {kind}" for kind, count in Counter(step.events).items())
    print_fields({"takes": list(step.inputs), "raises": step.raised, "makes": made, "state": list(step.changes)}, "  ")


def _steps_of(counts: Counter[str]) -> str:
    named = [f"{plural(count, 'step')} of the {service}" for service, count in counts.most_common(3)]
    return ", ".join(named) + (f", and steps of {len(counts) - 3} more services" if len(counts) > 3 else "")


def _republish(file: Path, stop: "Stop | None", url: str, speed: float | None, json: bool) -> None:
    import asyncio

    from refab_replay.files import read_lines
    from refab_replay.republishing import republish

    if speed is not None and not speed > 0:
        raise BadInput("--speed must be above 0; 1 is as it happened")
    lines = list(takewhile(lambda line: not (stop and stop(line)), read_lines(file, whole=False)))
    asyncio.run(republish(lines, url, speed))
    print_result(json, {"events": len(lines)}, f"Published {plural(len(lines), 'event')}")
