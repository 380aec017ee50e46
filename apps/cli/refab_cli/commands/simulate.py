"""The `refab simulate` command, which tries a workload without a cluster."""

import gc
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from refab_cli.output import notice, print_fields, print_json, print_table, say, say_more
from refab_cli.parameters import JsonFlag, flag, option
from refab_common.errors import BadInput

if TYPE_CHECKING:
    from refab_simulator.trials import Trial

app = typer.Typer()

_MOST_LISTED = 20


@app.command()
def simulate(
    jobs: Annotated[Path, option("FILE", "Read JSON Lines, SWF, Alibaba pods or an event export.")],
    cluster: Annotated[
        Path | None, option("FILE", "Read a cluster file or an Alibaba node list. SWF and exports need none.")
    ] = None,
    policy: Annotated[
        list[str] | None, option("NAME", "Use this built-in policy or policy file. Repeat it to compare.")
    ] = None,
    fill: Annotated[
        bool, flag("--fill", "Offer the jobs one by one, let none end, and drop those that do not fit.")
    ] = False,
    demand: Annotated[
        str | None, option("130%", "With --fill, shuffle the jobs, and pad or trim them to this share of the GPUs.")
    ] = None,
    seed: Annotated[int | None, option("N", "With --fill, shuffle by this seed.", min=0)] = None,
    seeds: Annotated[int | None, option("N", "With --fill, take the mean of N shuffles.", min=1)] = None,
    schedule: Annotated[Path | None, option("OUT", "Write every load and run here.")] = None,
    report: Annotated[Path | None, option("OUT", "Write an HTML report here.")] = None,
    json: JsonFlag = False,
) -> None:
    """Run a workload through the real decision code in simulated time."""
    from refab_jobfiles.traces.detection import read_simulated_cluster, read_workload
    from refab_replay.files import check_seals
    from refab_simulator.policies import choose_policies
    from refab_simulator.recorded import recorded_history
    from refab_simulator.schedule import write_schedule
    from refab_simulator.summary import summarise
    from refab_simulator.trials import Filling, Trial, run_trial

    if not fill and (demand, seed, seeds) != (None, None, None):
        raise BadInput("--demand, --seed and --seeds arrange the jobs for --fill; add that")
    filling = Filling(None if demand is None else _percent(demand), seed, seeds) if fill else None
    workload = read_workload(jobs)
    check_seals(jobs, workload.export)  # Seals are the checksums on the lines of an event export.
    if not (workload.timed or fill):  # A timed workload says when its jobs arrive and how long they run.
        raise BadInput(f"{jobs}: has no times, so it can only fill a cluster; add --fill")
    history = recorded_history(workload)
    config = history.config if history and not cluster else read_simulated_cluster(cluster, workload)
    policies = choose_policies(policy or (), config, history.config.policy if history else None)
    if schedule and (len(policies) > 1 or (seeds or 1) > 1):
        raise BadInput("--schedule holds one run; give it one policy and one seed")
    inputs = [jobs, *filter(None, [cluster]), *map(Path, policy or ())]
    _check_outputs({"--schedule": schedule, "--report": report}, inputs)
    if left_out := ", ".join(f"{count} with {cause}" for cause, count in workload.skipped.items()):
        notice(f"{jobs}: {len(workload.jobs)} jobs; left out {left_out}")

    gc.set_threshold(100_000)  # Nearly every object of a simulation lives until its end, so collect rarely.
    progress = notice if sys.stderr.isatty() and (len(policies) > 1 or seeds) else None
    trials = [run_trial(name, one, config, workload.jobs, filling, progress) for name, one in policies.items()]
    recorded = [Trial("as recorded", [history], summarise(history))] if history and not fill else []
    if schedule:
        with schedule.open("w") as file:
            write_schedule([*trials[0].histories[0].loads, *trials[0].histories[0].runs], file)
    if report:
        from refab_simulator.report.page import render_report

        report.write_text(render_report(jobs.name, trials + recorded, left_out), encoding="utf-8", errors="replace")
    if json:
        _print_json(trials, recorded)
    else:
        _print_tables(trials + recorded)
    if not fill and any(trial.histories[0].stuck for trial in trials):
        raise typer.Exit(1)


def _percent(text: str) -> float:
    match = re.fullmatch(r"\s*([0-9]{1,4}(?:\.[0-9]+)?)\s*(%?)\s*", text)
    # A bare 1.3 may well mean 130%.
    if not match or not 0 < float(match[1]) <= 1000 or (not match[2] and float(match[1]) < 10):
        raise BadInput(f"--demand {text!r} is not a percentage of the GPUs up to 1000%; write it like 130%")
    return float(match[1])


def _check_outputs(outputs: Mapping[str, Path | None], taken: list[Path]) -> None:
    """Checks before the simulation that each output can be written, and would not replace a file in `taken`."""
    for flag_name, path in outputs.items():
        if path is None:
            continue
        try:
            if path.is_file() and any(other.exists() and path.samefile(other) for other in taken):
                raise BadInput(f"{path}: is an input or another output; give {flag_name} another path")
            if not path.is_fifo():  # Closing a pipe would end its reader.
                path.open("a").close()
        except OSError as error:
            raise BadInput(f"{path}: cannot be written ({error.strerror}); give {flag_name} another path") from None
        taken = [*taken, path]


def _print_json(trials: list["Trial"], recorded: list["Trial"]) -> None:
    beside = {"recorded": recorded[0].summary} if recorded else {}
    summaries = {trial.policy: trial.summary.model_dump(mode="json") | beside for trial in trials}
    named = [{"policy": policy} | summary for policy, summary in summaries.items()]
    print_json(named if len(trials) > 1 else summaries[trials[0].policy])


def _print_tables(trials: list["Trial"]) -> None:
    from refab_simulator.figures import figures_of

    figures = figures_of([trial.summary for trial in trials])
    if len(trials) == 1:
        print_fields({figure.label: figure.text(trials[0].summary) for figure in figures})
    else:
        columns = ["POLICY", *(figure.label.upper() for figure in figures)]
        rows = [[trial.policy, *(figure.text(trial.summary) for figure in figures)] for trial in trials]
        print_table(columns, rows, wrap=columns)
    for trial in trials:
        if stuck := [(job, reason.code, reason.message) for job, reason in trial.histories[0].stuck.items()]:
            say()
            heading = f"STUCK UNDER {trial.policy}" if len(trials) > 1 else "STUCK"
            print_table([heading, "REASON", "DETAIL"], stuck[:_MOST_LISTED], wrap=["DETAIL"])
            say_more(len(stuck) - _MOST_LISTED)
