"""Writes the HTML page that compares policies. The page has no script and loads no other file.

A *trial* is the result of one policy, and its *history* holds all its runs and loads. In a *fill* no job ends, whereas
a *timed* simulation runs each job for its run time. `served` returns the jobs that ran to their end.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from statistics import fmean
from xml.etree.ElementTree import Element, tostring

from refab_common.units import plural
from refab_simulator.figures import figures_of
from refab_simulator.fill import FillSummary, allocation_by_demand
from refab_simulator.report.charts import Axis, Points, bar_chart, line_chart
from refab_simulator.report.markup import colour, tag
from refab_simulator.report.series import Interval, Period, SizeClasses
from refab_simulator.report.timeline import MOST_REGIONS, hardware_timeline, job_timelines, longest_waiting_jobs
from refab_simulator.simulation import History
from refab_simulator.summary import served
from refab_simulator.trials import Trial

_SLICES = 100
_MOST_STUCK = 20


def render_report(workload: str, trials: Sequence[Trial], left_out: str = "") -> str:
    """Returns the page. `left_out` says which records of the workload's file were not simulated."""
    first = trials[0].histories[0]
    title = f"Simulation of {workload}"
    regions = sum(device.regions for node in first.config.nodes for device in node.devices)
    sizes = {"node": len(first.config.nodes), "CPU": first.cpus, "GPU": first.gpus, "FPGA region": regions}
    cluster = ", ".join(plural(count, noun) for noun, count in sizes.items() if count)
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("link", rel="icon", href="data:,"),
        tag("style", (files(__package__) / "style.css").read_text()),
    )
    if isinstance(trials[0].summary, FillSummary):
        sections = _fill_sections(trials)
    else:
        sections = _timed_sections({trial.policy: trial.histories[0] for trial in trials})
    about = tag("p", f"The cluster has {cluster}.", f" Records left out: {left_out}." if left_out else None)
    body = tag("body", tag("h1", title), about, _comparison(trials), *sections)
    return "<!doctype html>\n" + tostring(tag("html", head, body, lang="en"), "unicode", method="html")


def _section(heading: str, text: str, *figures: Element) -> Element:
    return tag("section", tag("h2", heading), tag("p", text), tag("div", *figures, class_="figures"))


def _comparison(trials: Sequence[Trial]) -> Element:
    """Returns the table of summaries, with the best value of each row in bold."""
    names = (tag("th", tag("i", class_=colour(at)), trial.policy, scope="col") for at, trial in enumerate(trials))
    rows = [tag("tr", tag("td"), *names)]
    summaries = [trial.summary for trial in trials]
    for figure in figures_of(summaries):
        values = [value for summary in summaries if (value := figure.value(summary)) is not None]
        texts = [figure.text(summary) for summary in summaries]
        best = figure.best(values) if figure.best and len(set(texts)) > 1 else None
        cells = (
            tag("td", tag("strong", text) if best is not None and figure.value(summary) == best else text)
            for summary, text in zip(summaries, texts, strict=True)
        )
        rows.append(tag("tr", tag("th", figure.label, scope="row"), *cells))
    return tag("div", tag("table", *rows), class_="scrolls")


def _timed_sections(histories: Mapping[str, History]) -> Iterator[Element]:
    first = next(iter(histories.values()))
    submits = [job.submit for job in first.jobs.values()]
    end = max([*submits, min(submits) + 0.01, *(run.end or 0 for one in histories.values() for run in one.runs)])
    period = Period(min(submits), end)
    yield _section("Utilisation", f"Means over {_SLICES} equal slices of time.", *_utilisation(histories, period))
    yield _section("Waits", "From submission to the start of the run that finished.", *_waits(histories))

    jobs = longest_waiting_jobs(list(histories.values()))
    text = "Every job, in the order of submission."
    if len(jobs) < len(first.jobs):
        text = f"The {len(jobs)} jobs in a row that waited longest, under all policies together."
    yield _section("Timeline of jobs", text, *job_timelines(histories, jobs))
    text = f"A node has a stronger colour where more of its {'GPUs' if first.gpus else 'CPUs'} are in use."
    if any(node.devices for node in first.config.nodes):
        text += f" A region has the colour of the image that it holds; up to {MOST_REGIONS} are shown."
    charts = (hardware_timeline(name, colour(at), histories[name], period) for at, name in enumerate(histories))
    yield _section("Timeline of the cluster", text, *charts)

    for name, history in histories.items():
        if stuck := list(history.stuck.items()):
            items = [f"{job}: {reason.message}" for job, reason in stuck[:_MOST_STUCK]]
            if len(stuck) > _MOST_STUCK:
                items.append(f"and {len(stuck) - _MOST_STUCK} more")
            yield tag("section", tag("h2", f"Stuck under {name}"), tag("ul", *(tag("li", item) for item in items)))


def _over_time(title: str, unit: str, series: Mapping[str, list[Interval]], period: Period) -> Element:
    """Returns a line chart with one line for each policy."""
    step = period.length / _SLICES
    lines = {
        name: [(step * (at + 0.5), mean) for at, mean in enumerate(period.means(intervals, _SLICES))]
        for name, intervals in series.items()
    }
    most = 100 if unit else max(mean for points in lines.values() for _, mean in points)
    x_axis = Axis.of_time("Time since the first job came", period.length)
    return line_chart(lines, x_axis, Axis.of_amounts(title, most, unit))


def _utilisation(histories: Mapping[str, History], period: Period) -> Iterator[Element]:
    first = next(iter(histories.values()))
    for resource, title in (("cpus", "CPUs in use"), ("gpus", "GPUs in use")):
        if capacity := getattr(first, resource):
            shares = {name: 100 * getattr(job, resource) / capacity for name, job in first.jobs.items()}
            series = {
                name: [(run.start, run.end or 0, shares[run.job]) for run in history.runs]
                for name, history in histories.items()
            }
            yield _over_time(title, "%", series, period)
    queues = {name: [(one.job.submit, one.start, 1.0) for one in served(histories[name])] for name in histories}
    yield _over_time("Jobs waiting", "", queues, period)


def _waits(histories: Mapping[str, History]) -> Iterator[Element]:
    done = {name: served(history) for name, history in histories.items()}
    waits = {name: sorted(one.wait for one in jobs) for name, jobs in done.items()}
    x_axis = Axis.of_waits("Wait", max(max(own, default=0) for own in waits.values()))
    # These waits are evenly spaced on the logarithmic axis.
    marks = [(x_axis.end + 1) ** (at / 400) - 1 for at in range(401)]
    curves = {
        name: [(mark, 100 * bisect.bisect(own, mark + 1e-6) / len(histories[name].jobs)) for mark in marks]
        for name, own in waits.items()
    }
    yield line_chart(curves, x_axis, Axis.of_amounts("Jobs that had started after this wait", 100, "%"))

    classes = SizeClasses(list(next(iter(histories.values())).jobs.values()))
    means = {name: classes.means((one.job, one.wait) for one in jobs) for name, jobs in done.items()}
    y_axis = Axis.of_waits("Mean wait by size", max(max(own.values(), default=0) for own in means.values()))
    yield bar_chart(means, classes.names, classes.title, y_axis)


def _fill_sections(trials: Sequence[Trial]) -> Iterator[Element]:
    seeds = len(trials[0].histories)
    text = "Jobs are offered one at a time. None ends, and one that does not fit is dropped."
    if seeds > 1:
        text += f" Figures are means over {seeds} shuffles."
    charts = []
    if trials[0].histories[0].gpus:
        curves = {trial.policy: _mean_allocation(trial.histories) for trial in trials}
        x_axis = Axis.of_amounts("GPUs asked for so far", max(points[-1][0] for points in curves.values()), "%")
        charts.append(line_chart(curves, x_axis, Axis.of_amounts("GPUs allocated", 100, "%")))
        # Policies differ by a point or two, which the first chart is too coarse to show.
        gaps = {name: [(asked, min(asked, 100) - got) for asked, got in points] for name, points in curves.items()}
        most = max(gap for points in gaps.values() for _, gap in points)
        charts.append(line_chart(gaps, x_axis, Axis.of_amounts("GPUs left idle though asked for", most, "%")))

    classes = SizeClasses([job for history in trials[0].histories for job in history.jobs.values()])
    dropped = {}
    for trial in trials:
        started = [(history, {run.job for run in history.runs}) for history in trial.histories]
        percents = ((job, 0 if job.id in ids else 100) for history, ids in started for job in history.jobs.values())
        dropped[trial.policy] = classes.means(percents)
    y_axis = Axis.of_amounts("Jobs dropped, by size", max(max(own.values()) for own in dropped.values()), "%")
    yield _section("Utilisation", text, *charts, bar_chart(dropped, classes.names, classes.title, y_axis))


def _mean_allocation(histories: Sequence[History]) -> Points:
    samples = defaultdict(list)
    for history in histories:
        for demand, allocation in allocation_by_demand(history).items():
            samples[demand].append(allocation)
    return [(demand, fmean(values)) for demand, values in sorted(samples.items())]
