"""How long `refab accounting` takes for a day and for a year, on a cluster that has run a million jobs in that year."""

import asyncio
import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.cluster import local_cluster, run_refab
from benchmarks.measuring import BenchmarkFailed, Options, in_turns, note, timed
from benchmarks.report import Figure, Target
from refab_common.contracts.requests.accounting import GroupBy
from refab_common.storage.database import open_database
from refab_scheduler.adapters.accounting.folding import EntryWriter
from refab_scheduler.domain.model.accounting import Entry

JOBS = 1_000_000
AT_ONCE = 20_000
DAY = 86400
YEAR = 365 * DAY
CALLS_PER_REPEAT = 5
GROUPINGS: tuple[GroupBy, ...] = ("user", "namespace", "name", "node")


def accounting(options: Options) -> Iterator[Figure]:
    """`refab accounting` for a year of a million jobs, and for one day of that year."""
    end = time.time() - 3600
    with local_cluster() as cluster:
        run_refab(cluster.home, "down")
        asyncio.run(_store_a_year(cluster.home / "data" / "scheduler", end))
        run_refab(cluster.home, "up", "--detach")
        report = partial(cluster.client.accounting, until=end)
        if (counted := sum(row.jobs for row in report(since=end - YEAR))) != JOBS:
            raise BenchmarkFailed(f"the year has {counted} jobs")
        for by in GROUPINGS:
            # By name, only the users whose names recur are compared. The other names are as many as their jobs.
            ask = partial(report, by, namespace="group0" if by == "name" else None)
            readers = {span: partial(_milliseconds, partial(ask, since=end - span)) for span in (DAY, YEAR)}
            samples = in_turns(options.repeats * CALLS_PER_REPEAT, {str(span): read for span, read in readers.items()})
            figure = Figure(f"a year by {by}", samples[str(YEAR)], "ms")
            yield figure.beside("a day", samples[str(DAY)], Target(2, at_least=False))
        for name, read in (
            ("a year by name, 100,000 names", partial(report, "name", since=end - YEAR, limit=100)),
            ("a year by user and month", partial(report, since=end - YEAR, every="month")),
            ("a year by user and day", partial(report, since=end - YEAR, every="day")),
        ):
            yield Figure(name, [_milliseconds(read) for _ in range(options.repeats)], "ms")


async def _store_a_year(folder: Path, end: float) -> None:
    """Running the jobs would take too long, so their entries go straight to the code that sums up real ones."""
    database = open_database(None, "scheduler", folder)
    add = EntryWriter(database).add
    chance = random.Random(0)
    for first in range(0, JOBS, AT_ONCE):
        await database.run(partial(add, new=[_entry(job, end, chance) for job in range(first, first + AT_ONCE)]))
    await database.close()
    note(f"the accounts take {(folder / 'state.sqlite').stat().st_size / JOBS:.0f} bytes for each job")


def _entry(job: int, end: float, chance: random.Random) -> Entry:
    """Fifty users in five namespaces have ten names each, except that five of them give each job a new name."""
    user = chance.randrange(50)
    name = f"run{job}" if user >= 45 else f"task{user}-{chance.randrange(10)}"
    who = (str(job), f"user{user}", f"group{user // 10}", name, f"node{chance.randrange(100)}")
    start = end - YEAR + YEAR * (job + 0.5) / JOBS
    seconds = min(end - start, 7 * DAY, chance.lognormvariate(6.4, 1.8))  # The median is ten minutes.
    return Entry(*who, start, start + seconds, 4, job % 2, 0, False, 3, None, 60, None, None, None)


def _milliseconds(work: Callable[[], object]) -> float:
    return 1000 * timed(work)
