"""Formats the figures of a summary for people, both on a terminal and in a report.

A `FillSummary` is the result of `--fill`, in which no job ends.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from refab_common.units import format_duration
from refab_simulator.fill import FillSummary
from refab_simulator.summary import Summary


def _seconds(value: float) -> str:
    return f"{value:.2f} s" if value < 600 else format_duration(round(value, 0) if value < 3600 else value // 60 * 60)


def _count(value: float) -> str:
    return f"{value:.0f}"


_percent, _ratio = "{:.2f}%".format, "{:.2f}".format


class Figure(NamedTuple):
    """One row of a summary: its label, the field that holds its value, and how that is formatted."""

    label: str
    key: str
    show: Callable[[float], str]
    best: Callable[[list[float]], float] | None = None
    """Picks the best of several policies' values, where there is such a thing."""
    rare: bool = False
    """Whether the row is left out when it is 0 for every policy."""

    def value(self, summary: Summary | FillSummary) -> float | None:
        value: float | tuple[object, ...] | None = getattr(summary, self.key, None)
        return len(value) if isinstance(value, tuple) else value

    def text(self, summary: Summary | FillSummary) -> str:
        if (value := self.value(summary)) is None:
            return "-"
        if self.key == "gpu_allocation" and isinstance(summary, FillSummary) and len(summary.runs) > 1:
            least, most = summary.gpu_allocation_range or (value, value)
            return f"{self.show(value)} ({least:.2f} to {most:.2f})"
        return self.show(value)


_FIGURES = (
    Figure("Jobs", "jobs", _count),
    Figure("Never started", "never_started", _count, min, rare=True),
    Figure("Never finished", "never_finished", _count, min, rare=True),
    Figure("Timed out", "timed_out", _count, rare=True),
    Figure("Dropped", "dropped", _count),
    Figure("Mean wait", "mean_wait", _seconds, min),
    Figure("p99 wait", "p99_wait", _seconds, min),
    Figure("Longest wait", "longest_wait", _seconds, min),
    Figure("Slowdown", "mean_bounded_slowdown", _ratio, min),
    Figure("CPU use", "cpu_utilisation", _percent),
    Figure("GPU use", "gpu_utilisation", _percent),
    Figure("GPU demand", "gpu_demand", _percent),
    Figure("GPUs allocated", "gpu_allocation", _percent, max),
    Figure("CPUs allocated", "cpu_allocation", _percent),
    Figure("Loads", "loads", _count, min, rare=True),
    Figure("Evictions", "evictions", _count, min, rare=True),
    Figure("Makespan", "makespan", _seconds, min),
)


def figures_of(summaries: Sequence[Summary | FillSummary]) -> list[Figure]:
    """Returns the rows that apply to these summaries."""
    return [
        figure
        for figure in _FIGURES
        if any(value or (value == 0 and not figure.rare) for value in map(figure.value, summaries))
    ]
