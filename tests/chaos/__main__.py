"""The command behind `make chaos`."""

import argparse
import os
import shutil
import signal
import statistics
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from chaos import seeds
from chaos.cluster import INTERRUPTED
from chaos.disks import enter_own_mounts
from chaos.faults import FAULTS
from chaos.guards import BREAKERS

TAKEOVER_SECONDS = 5.0


def parse():
    parser = argparse.ArgumentParser(
        "make chaos ARGS=", description="Seeded faults under load; see docs/internals/failures.md."
    )
    add = parser.add_argument
    add("--seed", type=int, default=0, help="the first seed (default: 0)")
    add("--count", type=int, help="how many seeds in a row (default: 10, or 2000 with --cores)")
    add("--faults", nargs="+", choices=FAULTS, default=list(FAULTS), metavar="KIND", help=", ".join(FAULTS))
    add("--rounds", type=int, default=3, help="rounds of one or two faults in each seed (default: 3)")
    add("--parallel", type=int, help="seeds side by side (default: by the number of CPUs)")
    add("--untimed", action="store_true", help="only report how long takeovers take, as on a shared machine")
    add("--cores", action="store_true", help="run the pure cores in memory, in place of real processes")
    add("--break", dest="guards", nargs="+", choices=BREAKERS, help="break each guard, and demand a complaint")
    options = parser.parse_args()
    if any(number is not None and number < 1 for number in (options.count, options.parallel)):
        parser.error("--count and --parallel must be at least 1")
    return options


def side_by_side(run, items, options):
    """A seed spends most of its time waiting."""
    with ThreadPoolExecutor(options.parallel or min(2 * len(os.sched_getaffinity(0)), 8)) as pool:
        return list(pool.map(run, items))


def run_seeds(options, folder):
    def run(seed):
        result = seeds.run(seeds.schedule_of(seed, options.faults, options.rounds), folder / f"seed-{seed}")
        for one in () if options.untimed else result.takeovers:
            # On a busy machine the measurement is slow, which says nothing about Refab.
            if one.seconds - one.starved > TAKEOVER_SECONDS:
                slow = f"{one.service} after {one.signal}: {one.seconds:.1f} s"
                result.complaints.setdefault(f"a standby takes over within {TAKEOVER_SECONDS:g} s", []).append(slow)
        lines = describe(result)
        if result.complaints:
            same = f" --rounds {options.rounds}" * (options.rounds != 3)
            same += f" --faults {' '.join(options.faults)}" * (options.faults != list(FAULTS))
            lines.append(f"  Its logs and record are in {folder / f'seed-{seed}'}")
            lines.append(f"  Run it again with: make chaos ARGS='--seed {seed} --count 1{same}'")
        else:
            shutil.rmtree(folder / f"seed-{seed}")
        print("\n".join(lines), flush=True)
        return result

    results = side_by_side(run, range(options.seed, options.seed + (options.count or 10)), options)
    summarise(results)
    return not any(result.complaints for result in results)


def describe(result):
    verdict = "FAILED" if result.complaints else "clean"
    lines = [f"seed {result.schedule.seed} {verdict}, {result.jobs} jobs, {result.seconds:.0f} s; {result.schedule}"]
    for rule, complaints in result.complaints.items():
        lines += [f"  Broken: {rule}", *(f"    {complaint}" for complaint in complaints[:3])]
        lines += [f"    and {len(complaints) - 3} more"] * (len(complaints) > 3)
    return lines


def summarise(results):
    kinds = Counter(fault.kind for result in results for faults in result.schedule.rounds for fault in faults)
    print("\nFaults:", ", ".join(f"{kinds[kind]} {kind}" for kind in FAULTS if kinds[kind]) or "none")
    jobs, lost, loads = (sum(getattr(result, name) for result in results) for name in ("jobs", "lost", "loads"))
    print(f"Load: {jobs} jobs, {lost} lost attempts, {loads} regions reprogrammed")
    if dropped := Counter(event for result in results for event in result.dropped_commits):
        print("Unsynced commits that a power loss undid:", ", ".join(f"{n} of {event}" for event, n in dropped.items()))
    for name in ("SIGKILL", "SIGSTOP"):
        if times := [one.seconds for result in results for one in result.takeovers if one.signal == name]:
            median = statistics.median(times)
            print(f"Takeover after {name}: median {median:.1f} s, longest {max(times):.1f} s, of {len(times)}")
    failed = [result.schedule.seed for result in results if result.complaints]
    print(f"{len(results) - len(failed)} of {len(results)} seeds are clean" + f"; failed: {failed}" * bool(failed))


def break_guard(guard, options, folder):
    """Whether one of the seeds shows it."""
    breaker = BREAKERS[guard]
    for seed in range(options.seed, options.seed + (options.count or 10)):
        # The first round strikes as the first job starts, when a broken guard has had little to get wrong.
        result = seeds.run(seeds.schedule_of(seed, breaker.faults, options.rounds), folder / f"{guard}-{seed}", guard)
        if complaints := result.complaints.get(breaker.rule):
            print(f"Without {guard}, seed {seed} breaks the rule that {breaker.rule}: {complaints[0]}", flush=True)
            for earlier in folder.glob(f"{guard}-*"):
                shutil.rmtree(earlier)
            return True
        print(*describe(result), sep="\n", flush=True)
    print(f"The checker did NOT notice that {guard} was broken; the logs are in {folder}")
    return False


def main():
    options = parse()
    # A developer's own cluster and tuning must not reach the run.
    for name in [name for name in os.environ if name.startswith("REFAB_") and name != "REFAB_NATS_SERVER"]:
        del os.environ[name]
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    if options.cores:
        from chaos.cores import run_simulations

        return run_simulations(range(options.seed, options.seed + (options.count or 2000)), options.parallel)
    enter_own_mounts()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: INTERRUPTED.set())
    folder = Path(tempfile.mkdtemp(prefix="refab-chaos-"))
    folder.chmod(0o711)  # For PostgreSQL, which may run as another user.
    try:
        if options.guards:
            return all(side_by_side(partial(break_guard, options=options, folder=folder), options.guards, options))
        return run_seeds(options, folder)
    finally:
        shutil.rmtree(folder / "postgres", ignore_errors=True)
        if not any(folder.iterdir()):
            folder.rmdir()


if __name__ == "__main__":
    try:
        sys.exit(not main())
    except KeyboardInterrupt:
        sys.exit(130)
