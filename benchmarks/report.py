"""Figures, their targets, and the final table."""

import json
import os
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import psutil


@dataclass(frozen=True)
class Target:
    bound: float
    at_least: bool
    on_ratio: bool = True

    def __str__(self) -> str:
        return f"{'>=' if self.at_least else '<='} {self.bound:.4g}{'x' if self.on_ratio else ''}"


@dataclass(frozen=True)
class Figure:
    name: str
    samples: Sequence[float]
    unit: str
    peer: str = ""
    """What it is compared with: another scheduler, or Refab at another size."""
    peer_samples: Sequence[float] = ()
    target: Target | None = None

    def beside(self, peer: str, samples: Sequence[float], target: Target | None = None) -> "Figure":
        return replace(self, peer=peer, peer_samples=samples, target=target)

    @property
    def value(self) -> float | None:
        return median(self.samples) if self.samples else None

    @property
    def peer_value(self) -> float | None:
        return median(self.peer_samples) if self.peer_samples else None

    @property
    def ratio(self) -> float | None:
        return self.value / self.peer_value if self.value is not None and self.peer_value else None

    @property
    def verdict(self) -> str:
        if not (target := self.target):
            return ""
        if (judged := self.ratio if target.on_ratio else self.value) is None:
            return "not measured"
        return "met" if (judged >= target.bound if target.at_least else judged <= target.bound) else "MISSED"


def hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{len(os.sched_getaffinity(0))} CPUs ({model[1] if model else platform.machine()}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Linux {platform.release()}, "
        f"Python {platform.python_version()}"
    )


def print_report(figures: list[Figure], as_json: bool) -> None:
    if as_json:
        print(json.dumps({"hardware": hardware(), "figures": [_fields(figure) for figure in figures]}, indent=2))
        return
    rows = [["FIGURE", "REFAB", "COMPARED WITH", "ITS FIGURE", "RATIO", "TARGET", "RESULT"], *map(_row, figures)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(f"\n{hardware()}\n")
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _fields(figure: Figure) -> dict[str, object]:
    derived = {name: getattr(figure, name) for name in ("value", "peer_value", "ratio", "verdict")}
    return vars(figure) | derived | {"target": figure.target and str(figure.target)}


def _row(figure: Figure) -> list[str]:
    ours, theirs = _amount(figure.value, figure.unit), _amount(figure.peer_value, figure.unit)
    return [figure.name, ours, figure.peer, theirs, _amount(figure.ratio), str(figure.target or ""), figure.verdict]


def _amount(value: float | None, unit: str = "") -> str:
    if value is None:
        return ""
    return f"{value:{',.0f' if value >= 100 else '.4g'}} {unit}".rstrip()
