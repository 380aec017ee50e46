import re
from html.parser import HTMLParser
from pathlib import Path

import pytest

from refab_common.contracts.cluster import ClusterConfig
from refab_common.contracts.policy import Policy
from refab_jobfiles.traces.workload import WorkloadJob
from refab_simulator.report.page import render_report
from refab_simulator.report.series import Period
from refab_simulator.trials import run_trial

CLUSTER = """
  nodes: [{name: n1, cpus: 4, memory: 1G, gpus: 2, devices: [{name: d, driver: emulated, type: emu, load_time: 2s}]}]
  images: [{name: zip, type: emu, functions: {gzip: 1}}]
"""
MARKUP = '</title></svg><script src="x">&amp;'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append((*self.tags[-1], data) if self.tags else ("", {}, data))

    def all(self, name):
        return [text for tag, _, text in self.texts if tag == name]

    def bars(self, hint):
        """The rectangles whose tooltip starts with this."""
        tips = iter(self.all("title"))
        titled = [(self.tags[at - 1][1], next(tips)) for at, (tag, _) in enumerate(self.tags) if tag == "title"]
        return [(float(bar["x"]), float(bar["width"])) for bar, tip in titled if tip.startswith(hint)]


def test_policies_are_compared_and_names_stay_text():
    jobs = [WorkloadJob(id=name, submit=0, runtime=30) for name in ("a", MARKUP)]
    trials = [
        run_trial(name, Policy(), ClusterConfig(nodes=[{"name": "n1", "cpus": cpus, "memory": "1G"}]), jobs)
        for name, cpus in ((MARKUP, 1), ("roomy", 2))
    ]
    html = render_report(MARKUP, trials)

    page = Page(html)
    assert page.all("h1") == [f"Simulation of {MARKUP}"]
    assert page.all("h2") == ["Utilisation", "Waits", "Timeline of jobs", "Timeline of the cluster"]
    assert page.all("td")[:3] == ["2", "2", "15.00 s"]
    assert page.all("strong")[0] == "0.00 s"
    (late, width), (early, same_width) = page.bars(f"job {MARKUP} ran")
    assert page.bars(f"job {MARKUP} waited 30s") == [(early, width)]
    assert (late, same_width) == (early + width, width)
    assert "script" not in dict(page.tags)
    assert {value for _, attrs in page.tags for key, value in attrs.items() if key in ("src", "href")} == {"data:,"}
    assert not re.search(r"url\(|@import", html)


@pytest.mark.parametrize(
    ("jobs", "options", "shown"),
    [
        ([{"function": "gzip", "gpus": 0.5}] * 70, [], "The 60 jobs in a row that waited longest"),
        ([{"function": "gzip"}], [], "zip"),
        ([{"runtime": 0}], [], "job 0 ran on n1 for 0ms"),
        ([{"cpus": 5}], [], "Stuck under default"),
        ([{"time_limit": 1}], [], "evicted or timed out"),
        ([{"gpus": 0.1 * share} for share in range(1, 10)], ["--fill", "--seeds", "2"], "Figures are means over 2"),
        ([{"cpus": 5}], ["--fill"], "Jobs dropped, by size"),
    ],
)
def test_odd_workloads_are_drawn(refab_simulate, jobs, options, shown):
    jobs = [{"id": at, "submit": 1_700_000_000, "runtime": 5} | job for at, job in enumerate(jobs)]
    refab_simulate(CLUSTER, jobs, "--report", "report.html", *options)

    page = Page(Path("report.html").read_text())
    assert any(shown in text for _, _, text in page.texts)
    assert not re.search(r"\b(nan|inf)\b|\B-\d", " ".join(value for _, attrs in page.tags for value in attrs.values()))


def test_a_slice_has_the_mean_of_what_was_held_in_it():
    stretches = [(100, 115, 2), (105, 130, 1), (120, 120, 9), (135, 150, 4)]

    assert Period(100, 140).means(stretches, 4) == pytest.approx([2.5, 2, 1, 2])
