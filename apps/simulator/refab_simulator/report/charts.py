"""Draws line charts and bar charts as SVG."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self
from xml.etree.ElementTree import Element

from refab_common.units import format_duration
from refab_simulator.report.markup import colour, legend, tag

LEFT, RIGHT, TOP, BELOW = 64, 24, 10, 42
"""The margins around a plot, in pixels."""

WIDTH = 520
_HEIGHT = 190
_MOST_STEPS = 6
_DAY = 86_400
_TIME_STEPS = (10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200, _DAY)
_TIME_SCALE = (0, 1, 10, 60, 600, 3600, 21_600, _DAY, 7 * _DAY, 30 * _DAY, 365 * _DAY)

Points = Sequence[tuple[float, float]]


class Axis(NamedTuple):
    """A chart's axis, which runs from 0 to `end`."""

    title: str
    end: float
    ticks: Sequence[float]
    show: Callable[[float], str]
    """Formats a tick's label."""
    warp: Callable[[float], float] = float
    """Maps a value to its distance along the axis, such as by a logarithm."""

    @classmethod
    def of_amounts(cls, title: str, most: float, unit: str = "") -> Self:
        step = _round_step(max(most, _MOST_STEPS) / _MOST_STEPS)
        ticks = [step * at for at in range(max(1, math.ceil(round(most / step, 6))) + 1)]
        return cls(title, ticks[-1], ticks, lambda value: f"{value:,.0f}{unit}")

    @classmethod
    def of_time(cls, title: str, end: float) -> Self:
        end = max(end, 0.01)
        if (least := end / _MOST_STEPS) > _DAY:
            step = _DAY * _round_step(least / _DAY)
        else:
            step = _round_step(least) if least <= 5 else next(step for step in _TIME_STEPS if step >= least)
        return cls(title, end, [step * at for at in range(int(end / step) + 1)], _duration)

    @classmethod
    def of_waits(cls, title: str, longest: float) -> Self:
        """Returns a logarithmic axis, since waits range from nothing to weeks."""
        end = next((tick for tick in _TIME_SCALE[1:] if tick >= longest), longest)
        return cls(title, end, [tick for tick in _TIME_SCALE if tick <= end], _duration, math.log1p)

    def share(self, value: float) -> float:
        """Returns how far along the axis a value lies, from 0 to 1."""
        return self.warp(min(max(value, 0), self.end)) / self.warp(self.end)


def _round_step(least: float) -> float:
    """Returns the smallest of 1, 2, 5, 10, 20 and so on, at any scale, that is at least `least`."""
    power: float = 10 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)


def _duration(seconds: float) -> str:
    return format_duration(seconds) if seconds else "0"


class Plot:
    """A drawing area with room for labels to its left and below."""

    def __init__(self, title: str, height: float = _HEIGHT, left: float = LEFT) -> None:
        self.left = left
        self.width = WIDTH - left - RIGHT
        self.height = height
        self._title = title
        self._svg = tag("svg", viewBox=f"0 0 {WIDTH} {TOP + height + BELOW:g}", role="img", aria_label=title)
        self.add = self._svg.append

    def x(self, axis: Axis, value: float) -> float:
        return self.left + self.width * axis.share(value)

    def y(self, axis: Axis, value: float) -> float:
        return TOP + self.height * (1 - axis.share(value))

    def label_left(self, y: float, text: str) -> None:
        room = int(self.left / 6.5)
        shown = text if len(text) <= room else "…" + text[1 - room :]
        hint = None if shown == text else tag("title", text)
        self.add(tag("text", shown, hint, x=self.left - 6, y=y + 3.5, text_anchor="end"))

    def label_below(self, x: float, text: str, line: int = 1) -> None:
        self.add(tag("text", text, x=x, y=TOP + self.height + 17 * line, text_anchor="middle"))

    def draw_x(self, axis: Axis) -> None:
        for tick in axis.ticks:
            self.add(tag("path", d=f"M{self.x(axis, tick):.1f} {TOP}v{self.height + 3:g}", class_="grid"))
            self.label_below(self.x(axis, tick), axis.show(tick))
        self.label_below(self.left + self.width / 2, axis.title, line=2)

    def draw_y(self, axis: Axis) -> None:
        for tick in axis.ticks:
            self.add(tag("path", d=f"M{self.left:g} {self.y(axis, tick):.1f}h{self.width:g}", class_="grid"))
            self.label_left(self.y(axis, tick), axis.show(tick))

    def figure(self, key: dict[str, str] | None = None) -> Element:
        """Returns the finished chart. `key` is its legend: the style sheet's class for each name."""
        return tag("figure", tag("figcaption", self._title), self._svg, legend(key) if key else None)


def _legend_entries(series: Mapping[str, object]) -> dict[str, str] | None:
    return {name: colour(at) for at, name in enumerate(series)} if len(series) > 1 else None


def line_chart(series: Mapping[str, Points], x_axis: Axis, y_axis: Axis) -> Element:
    plot = Plot(y_axis.title)
    plot.draw_x(x_axis)
    plot.draw_y(y_axis)
    for at, (name, points) in enumerate(series.items()):
        path = " ".join(f"{plot.x(x_axis, x):.1f},{plot.y(y_axis, y):.1f}" for x, y in points)
        # Earlier lines are wider, so that they still show where lines coincide.
        width = 1.3 + 1.3 * (len(series) - 1 - at) / max(1, len(series) - 1)
        plot.add(tag("polyline", tag("title", name), points=path, stroke_width=width, class_=colour(at)))
    return plot.figure(_legend_entries(series))


def bar_chart(series: Mapping[str, Mapping[str, float]], groups: Sequence[str], x_title: str, y_axis: Axis) -> Element:
    plot = Plot(y_axis.title)
    plot.draw_y(y_axis)
    plot.label_below(plot.left + plot.width / 2, x_title, line=2)
    room = plot.width / len(groups)
    width = min(32, 0.8 * room / len(series))
    for place, group in enumerate(groups):
        middle = plot.left + room * (place + 0.5)
        plot.label_below(middle, group)
        for at, (name, values) in enumerate(series.items()):
            if group in values:
                x = middle + width * (at - len(series) / 2)
                y = plot.y(y_axis, values[group])
                hint = tag("title", f"{name}: {y_axis.show(values[group])}")
                height = plot.y(y_axis, 0) - y
                plot.add(tag("rect", hint, x=x, y=y, width=0.9 * width, height=height, class_=colour(at)))
    return plot.figure(_legend_entries(series))
