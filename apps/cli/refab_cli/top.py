"""Draws the screen of `refab top`."""

import math
import os
import select
import termios
import time
import tty
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from refab import Client
from refab_cli.output import escaped, format_counts, format_node_use, format_peak, shortened
from refab_common.contracts.jobs import Job
from refab_common.contracts.requests.inventory import NodeView, Use
from refab_common.errors import Unreachable
from refab_common.units import format_duration, format_size, plural

BAR_CHARACTERS = " ▁▂▃▄▅▆▇█"
ROWS_IN_A_PIPE = 20
OTHER_LINES = 10
"""The lines that the summary and the headings take. The three tables share the rest of the screen."""


def print_once(client: Client) -> None:
    Console(width=None if os.isatty(1) or "COLUMNS" in os.environ else 160).print(_screen(client, ROWS_IN_A_PIPE))


def keep_showing(client: Client, seconds: float) -> None:
    console = Console()
    modes = termios.tcgetattr(0)

    def draw() -> RenderableType:
        return _screen(client, max(1, (console.height - OTHER_LINES) // 3))

    shown = draw()
    try:
        tty.setcbreak(0)
        with suppress(KeyboardInterrupt), Live(shown, console=console, screen=True, auto_refresh=False) as live:
            live.refresh()
            while not (select.select([0], [], [], seconds)[0] and os.read(0, 1) in b"qQ\x04"):
                try:
                    shown = draw()
                    live.update(shown, refresh=True)
                except Unreachable as error:
                    live.update(Group(Text(escaped(str(error)), "red"), shown), refresh=True)
    finally:
        termios.tcsetattr(0, termios.TCSAFLUSH, modes)


def _screen(client: Client, rows: int) -> RenderableType:
    cluster = client.overview()
    running = client.search(state="running", limit=min(rows, 100), all_attempts=False).jobs
    now = time.time()
    ended = [sum(counts) for counts in zip(cluster.throughput.succeeded, cluster.throughput.failed, strict=True)][-40:]
    curve = "".join(BAR_CHARACTERS[math.ceil(8 * count / max(1, *ended))] for count in ended)
    uses = {"CPUs": cluster.cpus, "GPUs": cluster.gpus, "functions": cluster.instances}
    in_use = [f"{_share(use)} {name}" for name, use in uses.items() if use.total]
    summary = {
        "Jobs": format_counts(cluster.jobs),
        "Ended": f"{plural(cluster.throughput.per_minute, 'job')} in the last minute  {curve.lstrip()}",
        "Workers": format_counts(cluster.workers),
        "In use": ", ".join([*in_use, _share(cluster.memory_bytes, format_size)]),
    }
    nodes = [_node_row(node) for node in sorted(cluster.nodes, key=lambda node: -node.cpus.used)[:rows]]
    blocked = [
        (queue.job, _name(queue.name), queue.jobs, format_duration(max(0, now - queue.since)), queue.reason.message)
        for queue in cluster.blocked[:rows]
    ]
    return Group(
        *(Text.assemble((f"{name:9}", "bold"), text, no_wrap=True) for name, text in summary.items()),
        *_table(["NODE", "STATE", "CPUS", "MEMORY", "GPUS"], nodes),
        *_table(["BLOCKED", "NAME", "JOBS", "WAITED", "WHY"], blocked),
        *_table(["RUNNING", "NAME", "TIME", "PEAK", "DETAIL"], [_job_row(job, now) for job in running]),
    )


def _node_row(node: NodeView) -> tuple[object, ...]:
    def cell(use: Use, format: Callable[[Any], str] = str) -> str:
        return format_node_use(node, use, format) if use.total else "-"

    return node.name, node.state, cell(node.cpus), cell(node.memory_bytes, format_size), cell(node.gpus)


def _job_row(job: Job, now: float) -> tuple[object, ...]:
    if job.counts:
        return job.id, _name(job.name), "-", "-", format_counts(job.counts)
    attempt = job.attempts[-1]
    age = format_duration(max(0, now - (attempt.started_at or now)))
    return job.id, _name(job.name), age, format_peak(attempt) or "-", f"on {attempt.node}"


def _name(name: str) -> str:
    return shortened(escaped(name), 24)


def _share(use: Use, format: Callable[[Any], str] = str) -> str:
    return f"{format(use.used)}/{format(use.total)}" if use.total else "-"


def _table(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> list[RenderableType]:
    """Returns the table after an empty line, or nothing without rows. In a narrow terminal the last column is cut."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    for column in columns:
        table.add_column(column, no_wrap=column != columns[-1])
    for row in rows:
        table.add_row(*(Text(escaped(str(cell)), no_wrap=True, overflow="ellipsis") for cell in row))
    return ["", table] if rows else []
