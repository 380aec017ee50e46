"""How quickly the dashboard's queries are answered among millions of jobs."""

import json
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks.cluster import local_cluster, run_refab
from benchmarks.measuring import BenchmarkFailed, Options, in_turns
from benchmarks.report import Figure, Target
from refab import Client

MILLION = 1_000_000
LAST = MILLION + 1
TURNS_PER_REPEAT = 3

_NUMBERS = f"WITH RECURSIVE numbers(n) AS (SELECT 3 UNION ALL SELECT n + 1 FROM numbers WHERE n < {LAST})"
_COPIES = f"""
{_NUMBERS} INSERT INTO submissions
    SELECT n, owner, namespace, 'job-' || n, submitted_at, ended_at, succeeded, failed, cancelled,
        json_set(body, '$.id', n, '$.spec.name', 'job-' || n), first_slurm_id
    FROM numbers, submissions WHERE id = 2;
{_NUMBERS} INSERT INTO jobs SELECT n, 0, state, body FROM numbers, jobs WHERE submission = 2;
{_NUMBERS} INSERT INTO jobs SELECT 1, n - 1, state, body FROM numbers, jobs WHERE submission = 1 AND position = 0;
UPDATE submissions SET succeeded = {LAST},
    body = json_set(body, '$.size', {LAST}, '$.succeeded', {LAST}, '$.spec.array', '0-{MILLION}') WHERE id = 1;
UPDATE records SET body = json_set(body, '$.submission', {LAST}, '$.succeeded', {LAST + MILLION})
    WHERE kind = 'counters';
"""


def browsing(options: Options) -> Iterator[Figure]:
    """Filter, search and paging among a million finished jobs, a finished array and a held one of a million each."""
    with local_cluster(cpus=2) as cluster:
        cluster.run(2)
        cluster.run(1)
        run_refab(cluster.home, "down")
        _multiply(cluster.home / "data/scheduler/state.sqlite")
        run_refab(cluster.home, "up", "--detach")
        with Client(**json.loads((cluster.home / "client.json").read_text())) as client:
            held = client.submit(["/bin/true"], array=range(MILLION), hold=True).id

            def page(query: str) -> int:
                return len(json.loads(client._transport.call("GET", query, None, retry_timeout=60))["jobs"])

            asked = {
                "newest page": ("/search", 50),
                "a page far back": ("/search?before=100", 50),
                "a common word": ("/search?text=JOB", 50),
                "a word in one old name": ("/search?text=true&state=succeeded", 2),
                "a state that none has": ("/search?state=failed", 0),
                "an old name, as `refab jobs` asks": (f"/jobs?name=job-{MILLION}", 1),
                "a finished array's last page": (f"/jobs?job=1&after=1.{MILLION - 50}&limit=50", 50),
                "a state that none of it has": ("/jobs?job=1&state=failed&limit=50", 0),
                "a held array's last page": (f"/jobs?job={held}&after={held}.{MILLION - 51}&limit=50", 50),
            }
            timed = {name: partial(_time_ms, page, *question) for name, question in asked.items()}
            times = in_turns(options.repeats * TURNS_PER_REPEAT, timed)
    for name, samples in times.items():
        yield Figure(f"browsing, {name}", samples, "ms", target=Target(1000, at_least=False, on_ratio=False))


def _multiply(database: Path) -> None:
    """Running them would take half an hour, so the archived rows of real jobs are copied."""
    with closing(sqlite3.connect(database)) as connection:
        connection.executescript(f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; {_COPIES}")


def _time_ms(page: Callable[[str], int], query: str, expected: int) -> float:
    start = time.perf_counter()
    if (found := page(query)) != expected:
        raise BenchmarkFailed(f"{query} should have found {expected} jobs, not {found}")
    return 1000 * (time.perf_counter() - start)
