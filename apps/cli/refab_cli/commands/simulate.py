"""Trying a workload without a cluster."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from refab_cli.output import JsonFlag, print_fields, print_json, print_table, say
from refab_common.errors import BadInput

if TYPE_CHECKING:
    from refab_simulator.summary import Summary

app = typer.Typer()


@app.command()
def simulate(
    cluster: Annotated[Path, typer.Option(metavar="FILE", help="A cluster file.")],
    jobs: Annotated[
        Path, typer.Option(metavar="FILE", help="JSON Lines of {id, submit, runtime, estimate, cpus, function}.")
    ],
    policy: Annotated[str, typer.Option(metavar="NAME", help="How to decide.")] = "default",
    schedule: Annotated[Path | None, typer.Option(metavar="OUT", help="Write every load and run here.")] = None,
    json: JsonFlag = False,
) -> None:
    """Run a workload through the real decision code in simulated time."""
    from refab_jobfiles.cluster import read_cluster
    from refab_jobfiles.workload import read_workload
    from refab_simulator import simulation
    from refab_simulator.policies import find_policy
    from refab_simulator.schedule import write_schedule
    from refab_simulator.summary import summarise

    placement, config, workload = find_policy(policy), read_cluster(cluster), read_workload(jobs)
    if schedule:
        _check_output(schedule, inputs=(cluster, jobs))
    history = simulation.simulate(config, workload, placement)
    if schedule:
        with schedule.open("w") as file:
            write_schedule([*history.loads, *history.runs], file)
    summary = summarise(workload, history)
    (print_json if json else _print_summary)(summary)
    if summary.never_started:
        raise typer.Exit(1)


def _check_output(path: Path, inputs: tuple[Path, ...]) -> None:
    """A wrong path should not cost a whole simulation, or an input."""
    try:
        if path.exists() and any(map(path.samefile, inputs)):
            raise BadInput(f"{path}: is an input; give --schedule another path")
        if not path.is_fifo():  # Closing a pipe would end its reader.
            path.open("a").close()
    except OSError as error:
        raise BadInput(f"{path}: cannot be written ({error.strerror}); give --schedule another path") from None


def _print_summary(summary: "Summary") -> None:
    def seconds(value: float | None) -> str | None:
        return None if value is None else f"{value:.2f} s"

    print_fields(
        {
            "Jobs": summary.jobs,
            "Never started": len(summary.never_started) or None,
            "Mean wait": seconds(summary.mean_wait),
            "p99 wait": seconds(summary.p99_wait),
            "Longest wait": seconds(summary.longest_wait),
            "Loads": summary.loads,
            "Makespan": seconds(summary.makespan),
        }
    )
    if summary.never_started:
        say()
        rows = [(left.job, left.reason.code, left.reason.message) for left in summary.never_started]
        print_table(["NEVER STARTED", "REASON", "DETAIL"], rows, wrap=["DETAIL"])
