"""The page of devices while workers are lost, loads fail, jobs are stopped and nodes are drained."""

import os
import re
import signal

from playwright.sync_api import expect

from support.browsers.dashboard import section, until_exists, visit
from support.waiting import wait_until

CLUSTER = """
nodes:
  - name: n1
    cpus: 8
    memory: 8G
    devices:
      - {name: good, driver: emulated, type: emu, load_time: 50ms}
      - {name: broken, driver: emulated, type: rare, load_time: 10ms, fail_loads: 9999}
  - name: n2
    cpus: 8
    memory: 8G
    devices:
      - {name: quick, driver: emulated, type: quick, load_time: 50ms}
      - {name: slow, driver: emulated, type: slow, load_time: 100s}
images:
  - {name: mixed, type: emu, functions: {gzip: 4}}
  - {name: first, type: rare, functions: {first: 1}}
  - {name: second, type: rare, functions: {second: 1}}
  - {name: fft, type: quick, functions: {fft: 2}}
  - {name: large, type: slow, functions: {large: 1}}
"""
SETTINGS = {"REFAB_HEARTBEAT_INTERVAL": "0.5s", "REFAB_UNREACHABLE_AFTER": "4s"}
# The bars that reach the right edge of the timeline, where the grid lines of its rows end.
BARS_THAT_GO_ON = """(chart) => {
  const right = Math.max(...[...chart.querySelectorAll("line.grid")].map((line) => line.x2.baseVal.value));
  const ends = [...chart.querySelectorAll("rect")].map((bar) => bar.x.baseVal.value + bar.width.baseVal.value);
  return ends.filter((end) => end > right - 10).length;
}"""


def bars_of(page, job):
    return section(page, "Timeline").locator(f"a[href='#/jobs/{job}'] rect")


def test_each_bar_has_the_colour_of_its_attempts_end(page, local):
    visit(page, "devices")
    cancelled, stopped = (local.client.submit(["sleep", "100"], function="gzip").id for _ in range(2))
    failed = local.client.submit(["false"], function="gzip").id
    for job in (cancelled, stopped):
        expect(bars_of(page, job)).to_have_class("running")

    local.client.cancel(cancelled)
    local.refab("hold", "--stop", stopped)

    for job, kind in ((cancelled, "cancelled"), (stopped, "interrupted"), (failed, "failed")):
        expect(bars_of(page, job)).to_have_class(kind)
        expect(section(page, "Timeline").locator(".legend")).to_contain_text(kind)


def test_a_timeline_that_is_loading_says_so(page):
    visit(page, "jobs")
    held_back = []
    page.route("**/api/v1/events?*", lambda route: held_back.append(route))
    try:
        visit(page, "devices")
        expect(section(page, "n1/good/0")).to_be_visible()
        expect(section(page, "Timeline")).to_contain_text("Reading the events")
        expect(section(page, "Timeline").locator("svg")).to_have_count(0)
        held_back.pop().continue_()
        expect(section(page, "Timeline").locator("svg")).to_be_visible()
    finally:
        page.unroute("**/api/v1/events?*")


def test_the_cards_of_a_cordoned_or_drained_node_are_not_ready(page, local):
    local.client.wait(local.client.submit(["true"], function="gzip").id)
    visit(page, "devices")
    card = section(page, "n1/good/0")
    for command, word in (("cordon", "cordoned"), ("drain", "drained")):
        local.refab("nodes", command, "n1")
        expect(card).to_contain_text(f"its node n1 is {word}")
        expect(card.locator(".badge")).to_have_text("drained")
        assert re.search(r"n1/good/0 +emulated +emu +drained", local.refab("devices").stdout)
        visit(page, "")
        expect(section(page, "Workers").get_by_role("row", name="n1").locator(".badge")).to_have_text(word)
        visit(page, "devices")
        local.refab("nodes", "uncordon", "n1")
        expect(card.locator(".badge")).to_have_text("ready")


def test_a_card_that_fails_every_load_says_why_and_is_quarantined_by_a_second_image(page, local):
    visit(page, "devices")
    card = section(page, "n1/broken/0")

    local.client.submit(["true"], function="first")
    expect(card).to_contain_text(re.compile("The last load of first failed.*its fail_loads setting"))
    expect(card.locator(".badge")).to_have_text("failing")
    expect(card).to_contain_text("the image first is quarantined")
    assert "first on n1/broken/0 failed: the image first is quarantined" in local.refab("devices").stdout

    local.client.submit(["true"], function="second")
    expect(card.locator(".badge")).to_have_text("quarantined")
    expect(card).to_contain_text(re.compile("several images fail there.*The last load of second failed"))
    expect(card).not_to_contain_text("the image first is quarantined")


def test_the_page_says_when_failed_loads_are_unknown(page, local):
    visit(page, "devices")
    expect(section(page, "n1/good/0")).to_be_visible()
    problem = page.get_by_text("The accelerator service does not answer")
    with local.frozen("accelerator"):
        expect(problem).to_be_visible()
    expect(problem).to_be_hidden()


def test_the_bars_of_a_lost_node_end_and_stay_lost(page, local, tmp_path):
    visit(page, "devices?text=n2&last=60")
    timeline, card = section(page, "Timeline"), section(page, "n2/quick/0")
    script = f"{until_exists(tmp_path / 'gate')}; touch {tmp_path / 'done'}"
    job = local.client.submit(script, function="fft", tolerate="unreachable:0s").id
    tolerant = local.client.submit(["sleep", "300"], function="fft", tolerate="unreachable:5m").id
    local.client.submit(["true"], function="large")
    loads = timeline.locator("g:has(> title:text('load of large')) > rect")
    expect(bars_of(page, job)).to_have_class("running")
    expect(bars_of(page, tolerant)).to_have_class("running")
    expect(loads).to_have_class("load")
    expect(card).to_contain_text("2/2")

    with local.frozen("worker:n2"):
        expect(card.locator(".badge")).to_have_text("offline")
        expect(card).to_contain_text(re.compile("0/2.*its node n2 is unreachable"))
        expect(bars_of(page, job)).to_have_class("lost")
        expect(loads).to_have_class("lost")
        wait_until(lambda: timeline.locator("svg").evaluate(BARS_THAT_GO_ON) == 0, "the bars to stop growing")
        visit(page, "")
        expect(section(page, "Workers").get_by_role("row", name="n2 unreachable")).not_to_contain_text("/ 8")
        visit(page, "devices?text=n2&last=60")
        local.await_state(job, "pending")
        (tmp_path / "gate").touch()
        wait_until((tmp_path / "done").exists, "the lost attempt to exit with 0")
        os.kill(local.pid("worker:n2"), signal.SIGKILL)

    assert [attempt.outcome for attempt in local.await_state(job, "succeeded").attempts] == ["lost", "exited"]
    expect(bars_of(page, job)).to_have_class(["lost", "succeeded"])
    expect(bars_of(page, tolerant)).to_have_class("running")
    expect(loads).to_have_class(["lost", "load"])
    page.reload()
    expect(bars_of(page, job)).to_have_class(["lost", "succeeded"])
