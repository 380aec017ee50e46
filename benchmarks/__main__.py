"""Measure Refab on throwaway local clusters with default settings, beside other schedulers."""

import argparse
import os
import signal
import sys

from benchmarks.measuring import FAILURES, Options, note
from benchmarks.report import Figure, print_report
from benchmarks.workloads import (
    agreement,
    browsing,
    idle,
    million,
    output,
    planning,
    python_calls,
    replay,
    scale,
    short_jobs,
    soak,
    startup,
    traces,
    usage,
    workflows,
)
from benchmarks.workloads.growth import accounts, job_history, records, shapes, waiting_clients
from refab_common.errors import RefabError

WORKLOADS = {
    workload.__name__: workload
    for workload in (
        short_jobs.array,
        short_jobs.latency,
        short_jobs.submits,
        short_jobs.cpu,
        python_calls.calls,
        python_calls.imports,
        scale.placement,
        scale.dispatcher,
        shapes.shapes,
        shapes.shape_kinds,
        records.attempts,
        records.array_list,
        records.reading,
        million.million,
        browsing.browsing,
        job_history.story,
        accounts.accounting,
        idle.idle,
        waiting_clients.waiters,
        startup.startup,
        startup.slurm_commands,
        usage.monitor,
        usage.sampling,
        usage.gpu_sampling,
        output.output,
        agreement.agreement,
        traces.traces,
        planning.planning,
        workflows.dags,
        workflows.chain,
        replay.replay,
        soak.soak,
    )
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="workloads:\n"
        + "".join(f"  {name:16}{workload.__doc__}\n" for name, workload in WORKLOADS.items())
        + "\nThe exit status is 1 if some work failed. A missed target does not change it.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help="by default, all")
    parser.add_argument("--json", action="store_true", help="print JSON, with every sample")
    parser.add_argument("--no-peers", action="store_true", help="neither install nor run other schedulers")
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="runs to take the median of (default: 3)")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.workloads if name not in WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]!r}; choose from {', '.join(WORKLOADS)}")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    # Settings stay at their defaults, and bytecode is cached as in a normal installation.
    for name in list(os.environ):
        if name == "PYTHONDONTWRITEBYTECODE" or (name.startswith("REFAB_") and name != "REFAB_NATS_SERVER"):
            del os.environ[name]
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)

    options = Options(arguments.repeats, peers=not arguments.no_peers)
    figures: list[Figure] = []
    status = 0
    for name in arguments.workloads or WORKLOADS:
        note(f"{name}: {WORKLOADS[name].__doc__}")
        try:
            figures.extend(WORKLOADS[name](options))
        except (RefabError, *FAILURES) as error:
            note(f"{name} FAILED: {error}")
            figures.append(Figure(f"{name} FAILED", (), ""))
            status = 1
        except KeyboardInterrupt:
            status = 130
            break
    print_report(figures, arguments.json)
    return status


if __name__ == "__main__":
    sys.exit(main())
