"""Python functions through `refab.Executor`."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from benchmarks.cluster import local_cluster
from benchmarks.measuring import TIMEOUT, BenchmarkFailed, Options, in_turns, timed, wait_until
from benchmarks.peers.installing import from_pypi
from benchmarks.peers.runners import PARSL_CALLS, start_peers
from benchmarks.report import Figure, Target
from refab import Executor

CALLS = 2000
IMPORTING_CALLS = 200
SLOTS = 2
SCIKIT_LEARN = "scikit-learn==1.9.1"


def calls(options: Options) -> Iterator[Figure]:
    """Executor.map of 2,000 trivial calls on 2 slots, as one job each and in chunks of 20."""

    def run_map(chunksize: int, count: int) -> None:
        if sum(executor.map(lambda _: 1, range(count), chunksize=chunksize, timeout=TIMEOUT)) != count:
            raise BenchmarkFailed("map gave wrong results")

    def seconds_of_map(chunksize: int, count: int) -> float:
        # Each sample starts without an allocation, so it includes the start of the interpreters.
        wait_until(lambda: not cluster.client.nodes()[0].cpus.used, "the allocations to be released")
        return timed(partial(run_map, chunksize, count))

    with ExitStack() as stack:
        runners = start_peers(stack, [PARSL_CALLS] if options.peers else [], SLOTS)
        cluster = stack.enter_context(local_cluster(cpus=SLOTS))
        executor = stack.enter_context(Executor(cluster.client))
        runners |= {"map": partial(seconds_of_map, 1), "map with chunksize=20": partial(seconds_of_map, 20)}
        for run in runners.values():
            run(10 * SLOTS)
        seconds = in_turns(options.repeats, {name: partial(run, CALLS) for name, run in runners.items()})
    rates = {name: [CALLS / one for one in samples] for name, samples in seconds.items()}
    for name, least_ratio in (("map", 0.5), ("map with chunksize=20", 1)):
        parsl = rates.get(PARSL_CALLS.name, [])
        yield Figure(name, rates[name], "calls/s").beside(PARSL_CALLS.name, parsl, Target(least_ratio, at_least=True))


def imports(options: Options) -> Iterator[Figure]:
    """200 calls that import scikit-learn on 2 slots, beside 200 commands that do."""

    def version(_: int) -> str:
        import sklearn  # type: ignore[import-not-found]

        return str(sklearn.__version__)

    def run_calls() -> None:
        with Executor(cluster.client, python=python) as executor:
            if len(set(executor.map(version, range(IMPORTING_CALLS), timeout=TIMEOUT))) != 1:
                raise BenchmarkFailed("map gave wrong results")

    def run_commands() -> None:
        array = cluster.client.submit([python, "-c", "import sklearn"], array=range(IMPORTING_CALLS))
        cluster.client.wait(array, timeout=5 * TIMEOUT)
        cluster.await_success(IMPORTING_CALLS, array.id)

    python = from_pypi(SCIKIT_LEARN) / "python"
    with local_cluster(cpus=SLOTS) as cluster:
        cluster.client.run([python, "-c", "import sklearn"])  # This brings its files into the page cache.
        ours = [timed(run_calls) for _ in range(options.repeats)]
        commands = [timed(run_commands)]  # It takes minutes, so it runs only once.
    yield Figure("200 calls that import scikit-learn", ours, "s").beside(
        "commands", commands, Target(0.2, at_least=False)
    )
