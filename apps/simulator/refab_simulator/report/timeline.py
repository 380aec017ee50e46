"""Draws when each job waited and ran, and what each node and region was doing."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from xml.etree.ElementTree import Element

from refab_common.units import format_duration
from refab_jobfiles.traces.workload import WorkloadJob
from refab_simulator.report.charts import TOP, Axis, Plot
from refab_simulator.report.markup import colour, tag
from refab_simulator.report.series import Interval, Period
from refab_simulator.simulation import History
from refab_simulator.summary import served

MOST_JOBS = 60
MOST_NODE_ROWS = 12
MOST_REGIONS = 32
_SLICES, _SHADES = 200, 8
_ROW, _LEFT = 14, 104


def longest_waiting_jobs(histories: Sequence[History]) -> list[WorkloadJob]:
    """Returns the run of consecutively submitted jobs that waited longest, under all policies together."""
    jobs = sorted(histories[0].jobs.values(), key=lambda job: job.submit)
    waited = defaultdict[str, float](float)
    for one in itertools.chain.from_iterable(map(served, histories)):
        waited[one.job.id] += one.wait
    sums = [0, *itertools.accumulate(waited[job.id] for job in jobs)]
    first = max(range(len(jobs) - MOST_JOBS + 1), key=lambda at: sums[at + MOST_JOBS] - sums[at], default=0)
    return jobs[first : first + MOST_JOBS]


def job_timelines(histories: Mapping[str, History], jobs: Sequence[WorkloadJob]) -> Iterator[Element]:
    """Yields a chart for each policy, in which each job has a row that shows its wait and its run."""
    rows = {job.id: at for at, job in enumerate(jobs)}
    origin = jobs[0].submit
    shown = {name: [run for run in one.runs if run.job in rows and not run.rank] for name, one in histories.items()}
    end = max([jobs[-1].submit, *(run.end or 0 for runs in shown.values() for run in runs)])
    axis = Axis.of_time("Time since the first of these jobs came", end - origin)
    row = _ROW if len(jobs) <= MOST_JOBS / 2 else _ROW / 2

    def bar(plot: Plot, job: str, start: float, stop: float, style: str, did: str) -> None:
        x = plot.x(axis, start - origin)
        y = TOP + row * rows[job]
        hint = tag("title", f"job {job} {did} {format_duration(stop - start)}")
        width = max(1, plot.x(axis, stop - origin) - x)
        if stop > start or style != "waiting":
            plot.add(tag("rect", hint, x=x, y=y + 1, width=width, height=row - 2, class_=style))

    for at, (name, runs) in enumerate(shown.items()):
        plot = Plot(name, row * len(jobs), _LEFT)
        waits_since = {job.id: job.submit for job in jobs}
        plot.draw_x(axis)
        for job in jobs[:: int(_ROW / row)]:
            plot.label_left(TOP + row * (rows[job.id] + 0.5), job.id)
        for run in runs:
            stop = run.start if run.end is None else run.end
            bar(plot, run.job, waits_since.pop(run.job, run.start), run.start, "waiting", "waited")
            bar(plot, run.job, run.start, stop, "lost" if run.cut else colour(at), f"ran on {run.node} for")
            if run.cut == "evicted":
                waits_since[run.job] = stop
        for stuck, since in waits_since.items():
            bar(plot, stuck, since, end, "waiting", "was still waiting after")
        key = {"waiting": "waiting", "running": colour(at)}
        yield plot.figure(key | ({"evicted or timed out": "lost"} if any(run.cut for run in runs) else {}))


def hardware_timelines(histories: Mapping[str, History], period: Period) -> Iterator[Element]:
    """Yields a chart for each policy, with a strip for each node and region that is stronger where more is in use."""
    for at, (name, history) in enumerate(histories.items()):
        yield _strips(name, colour(at), history, period)


def _strips(name: str, style: str, history: History, period: Period) -> Element:
    nodes = _node_rows(history)
    regions = _region_rows(history, period)
    plot = Plot(name, _ROW * (len(nodes) + len(regions)), _LEFT)
    plot.draw_x(Axis.of_time("Time since the first job came", period.length))
    images = {image.name: colour(at) for at, image in enumerate(history.config.images)}
    key = {}
    # A region's row has a layer for each image. A node's row has a single layer, without a name.
    rows = {label: {"": in_use} for label, in_use in nodes.items()} | regions
    for at, (label, layers) in enumerate(rows.items()):
        plot.label_left(TOP + _ROW * (at + 0.5), label)
        for image, intervals in layers.items():
            layer = images.get(image, "ink" if regions else style)
            if image:
                key[image] = layer
            strip = _strip(plot, at, period.means(intervals, _SLICES))
            plot.add(tag("g", tag("title", image or label), *strip, class_=layer))
    return plot.figure(key)


def _strip(plot: Plot, row: int, shares: list[float]) -> Iterator[Element]:
    """Yields one path for each shade of a strip, which keeps the page smaller than a rectangle for each slice would."""
    paths = defaultdict[int, str](str)
    x = plot.left
    step = plot.width / _SLICES
    for shade, alike in itertools.groupby(math.ceil(round(share * _SHADES, 3)) for share in shares):
        width = step * len(list(alike))
        paths[shade] += f"M{x:.2f} {TOP + _ROW * (row + 0.5):g}h{width:.2f}"
        x += width
    for shade in sorted(paths.keys() - {0}):
        yield tag("path", d=paths[shade], class_="strip", opacity=f"{shade / _SHADES:g}")


def _node_rows(history: History) -> dict[str, list[Interval]]:
    """Returns the share of each node's GPUs in use, or of its CPUs if there are no GPUs. Nodes may share a row."""
    resource = "gpus" if history.gpus else "cpus"
    sizes = {
        node.name: sum(group.count for group in node.gpus or ()) if history.gpus else node.cpus or 0
        for node in history.config.nodes
    }
    names = [name for name, size in sizes.items() if size]
    each = max(1, math.ceil(len(names) / MOST_NODE_ROWS))
    rows: dict[str, list[Interval]] = {}
    places: dict[str, tuple[list[Interval], float]] = {}
    for first in range(0, len(names), each):
        group = names[first : first + each]
        label = group[0] if len(group) == 1 else f"{group[0]} +{len(group) - 1}"
        places |= dict.fromkeys(group, (rows.setdefault(label, []), sum(sizes[name] for name in group)))
    for run in history.runs:
        if run.node in places and run.end is not None:
            row, size = places[run.node]
            row.append((run.start, run.end, getattr(history.jobs[run.job], resource) / size))
    return rows


def _region_rows(history: History, period: Period) -> dict[str, dict[str, list[Interval]]]:
    """Returns when each region held each image. A region holds none during a load."""
    loads = defaultdict(list)
    rows = dict[str, dict[str, list[Interval]]]()
    for load in history.loads:
        loads[load.node, load.device, load.region].append(load)
    devices = [(node.name, device) for node in history.config.nodes for device in node.devices]
    regions = [(node, device, index) for node, device in devices for index in range(device.regions)]
    for node, device, index in regions[:MOST_REGIONS]:
        row = rows[f"{node}/{device.name}/{index}"] = defaultdict(list)
        image, since = device.loaded, period.start
        for load in loads[node, device.name, index]:
            if image:
                row[image].append((since, load.start, 1))
            image = None if load.failed else load.image
            since = load.end
        if image and since < period.end:
            row[image].append((since, period.end, 1))
    return rows
