"""The pages of nodes, images and reservations, and the changes that they offer."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from refab import ImageConfig
from support.browsers.dashboard import button, changed_replies, section, send_dialog, signed_in_as, until_exists, visit

CLUSTER = """
nodes:
  - name: n1
    cpus: 8
    memory: 8G
    labels: {rack: a}
    devices:
      - {name: fpga0, driver: emulated, type: emu, load_time: 50ms}
      - {name: fpga1, driver: emulated, type: emu, load_time: 50ms}
  - {name: n2, cpus: 8, memory: 8G, labels: {rack: b}}
images: [{name: mixed, type: emu, functions: {gzip: 2, sha256: 4}}]
"""
MARKUP = "<img src=x onerror=alert(1)>"
# In Paris the clocks go forward on 30 March 2098, and back on 26 October 2098. Both are Sundays.
START = "Start (Europe/Paris)"


@pytest.fixture(scope="module", autouse=True)
def people(local):
    local.refab("namespaces", "set", "course", "--max-reservation-duration", "4h")
    local.client.add_user("student", namespaces="course")
    local.client.add_user("outsider")
    local.client.add_user("viewer", role="viewer", namespaces="course")


@pytest.fixture(scope="module", autouse=True)
def in_paris(tab):
    tab.context.new_cdp_session(tab).send("Emulation.setTimezoneOverride", {"timezoneId": "Europe/Paris"})


def row_of(page, name):
    return page.locator(f"tr[data-key='{name}']")


def enabled_buttons(within):
    return within.get_by_role("button", disabled=False)


def test_a_node_is_cordoned_drained_and_put_back(page, local):
    job = local.client.submit(["sleep", "100"], require="rack=b").id
    local.await_state(job, "running")
    visit(page, "nodes")
    row = row_of(page, "n2")
    expect(row).to_contain_text(re.compile("ready.*1 / 8.*rack=b"))
    expect(enabled_buttons(row)).to_have_text(["Cordon", "Drain…"])

    button(row, "Cordon").click()
    expect(row.locator(".badge")).to_have_text("cordoned")
    expect(enabled_buttons(row)).to_have_text(["Drain…", "Uncordon"])
    expect(page.get_by_text("2 nodes: 1 ready, 1 cordoned.")).to_be_visible()

    button(row, "Drain…").click()
    expect(send_dialog(page, "Drain", {"Evict running jobs after": "soon"})).to_contain_text("is not a duration")
    send_dialog(page, "Drain", {"Evict running jobs after": "1h30m"})
    expect(row).to_contain_text(re.compile("draining.*evicts from"))
    assert {taint.key: taint.after for taint in local.client.nodes()[1].taints} == {"cordoned": 0, "draining": 5400}
    button(row, "Uncordon").click()
    expect(row.locator(".badge")).to_have_text("ready")
    assert (local.client.nodes()[1].taints, local.client.job(job).state) == ((), "running")

    button(row, "Drain…").click()
    send_dialog(page, "Drain", {})
    expect(row.locator(".badge")).to_have_text("drained")
    local.await_state(job, "pending")
    button(row, "Uncordon").click()
    local.await_state(job, "running")
    local.client.cancel(job)


def test_a_thousand_nodes_are_paged_and_searched(page):
    def multiply(reply):
        nodes = [reply["nodes"][0] | {"name": f"node-{number}"} for number in range(1000)]
        nodes[700] |= {"state": "unreachable", "labels": {"note": MARKUP}}
        return {"nodes": nodes}

    visit(page, "")
    with changed_replies(page, "nodes", multiply):
        visit(page, "nodes")
        names = page.locator("td.name")
        expect(names).to_have_text([f"node-{number}" for number in range(50)])
        page.get_by_role("link", name="Next").click()
        expect(page.get_by_text("51 to 100 of 1,000")).to_be_visible()
        page.get_by_label("State").select_option("unreachable")
        expect(names).to_have_text(["node-700"])
        expect(row_of(page, "node-700")).to_contain_text(MARKUP)
        expect(row_of(page, "node-700").locator(".meter")).to_have_count(0)
        page.get_by_label("State").select_option("any")
        page.get_by_label("Search").fill("NODE-99")
        expect(names).to_have_count(11)


def test_an_image_is_built_with_its_log_and_built_again_after_a_failure(page, local, tmp_path):
    gate, licence = tmp_path / "gate", tmp_path / "licence"
    (tmp_path / "top.v").write_text("module top; endmodule")
    steps = f"echo '{MARKUP}'; {until_exists(gate)}; cat {licence} && cp top.v top.bin"
    build = {"command": steps, "sources": [str(tmp_path / "top.v")], "output": "top.bin", "memory": "64M"}
    local.client.add_image(ImageConfig(name="vision", type="emu", functions={"resize": 4}, build=build))
    visit(page, "images")
    expect(row_of(page, "mixed")).to_contain_text(re.compile("ready.*emu.*2 . gzip, 4 . sha256"))
    expect(row_of(page, "vision")).to_contain_text("not-built")
    page.get_by_role("link", name="vision").click()
    log, state = section(page, "Build log"), page.locator(".title .badge")
    expect(log).to_contain_text("It has not been built yet")

    button(page, "Build").click()
    expect(log).to_contain_text(MARKUP)
    expect(state).to_have_text("building")
    expect(button(page, "Build")).to_be_disabled()
    gate.touch()
    expect(state).to_have_text("failed")
    expect(section(page, "Status")).to_contain_text("No such file")

    with signed_in_as(page, local, "student"):
        expect(log).to_contain_text("Only those in the namespace default")
        expect(page.locator("main button")).to_have_count(0)

    licence.write_text("licence granted")
    button(page, "Build again").click()
    expect(state).to_have_text("built")
    expect(log).to_contain_text("licence granted")


def reservation(local, name):
    return next(one for one in local.client.reservations(ended=True) if one.name == name)


def bar_hours(page, day, name):
    """From which hour to which the bar of a reservation reaches on that day."""
    row = page.locator(f".day[data-key='{day}']")
    bar, track = row.locator(f".booking[data-key='{name}'] rect").bounding_box(), row.locator(".track").bounding_box()
    return [round((x - track["x"]) / track["width"] * 24, 1) for x in (bar["x"], bar["x"] + bar["width"])]


def test_a_click_on_the_calendar_books_in_local_time_and_a_conflict_says_when_it_is_free(page, local):
    visit(page, "reservations?day=2098-01-08")
    expect(section(page, "Calendar")).to_contain_text("from 6 January 2098, in the time zone Europe/Paris")
    track = page.locator(".day[data-key='2098-01-07'] .track")
    track.click(position={"x": track.bounding_box()["width"] * 22.2 / 24, "y": 4})
    expect(page.get_by_label(START)).to_have_value("2098-01-07T22:00")
    values = {"Name": "class", "Device type": "emu", "How many": "2", "Duration": "3h"}
    send_dialog(page, "Book", values | {"Image to load by the start": "mixed"})

    expect(section(page, "Reservation class")).to_contain_text(
        re.compile("scheduled.*22:00.*n1/fpga0, n1/fpga1.*mixed")
    )
    booked = reservation(local, "class")
    assert (booked.start, booked.spec.duration) == (datetime(2098, 1, 7, 21, tzinfo=UTC).timestamp(), 10800)
    assert [bar_hours(page, day, "class") for day in ("2098-01-07", "2098-01-08")] == [[22, 24], [0, 1]]
    page.locator(".booking").first.click()
    expect(section(page, "Reservation class")).to_be_focused()

    button(page, "Book on Wed 8 Jan").click()
    page.get_by_label("What to book").select_option("Particular devices")
    dialog = send_dialog(page, "Book", {"Name": "demo", "Devices": "n1/fpga0", START: "2098-01-08T00:30"})
    expect(dialog.get_by_role("alert")).to_contain_text(re.compile("class holds.*free time is Wed 8 Jan 2098 01:00"))
    send_dialog(page, "Book", {START: "2098-01-08T01:00"})
    expect(section(page, "Reservation demo")).to_be_visible()

    page.once("dialog", lambda question: question.accept())
    button(section(page, "Reservation class"), "Remove").click()
    expect(section(page, "Reservation class")).to_contain_text(re.compile("removed.*It never began"))
    expect(page.locator(".booking text")).to_have_text(["demo"])
    assert reservation(local, "class").state == "removed"


def test_the_calendar_follows_the_clock_on_days_when_it_changes(page, local):
    local.client.add_reservation("autumn", start="2098-10-25T23:00:00Z", duration="12h", nodes="n2")
    visit(page, "reservations?day=2098-10-26")
    assert bar_hours(page, "2098-10-26", "autumn") == [1, 12]

    button(page, "Book…").click()
    page.get_by_label("What to book").select_option("Whole nodes")
    dialog = send_dialog(page, "Book", {"Name": "spring", "Nodes": "n2", START: "2098-03-30T02:30", "Duration": "2h"})
    expect(dialog.get_by_role("alert")).to_contain_text("no time 2098-03-30 02:30 in Europe/Paris")
    send_dialog(page, "Book", {START: "2098-03-30T01:00"})
    assert bar_hours(page, "2098-03-30", "spring") == [1, 4]
    expect(section(page, "Calendar")).to_contain_text("After this week: 1 reservation. The next is autumn.")


def test_a_crowded_day_says_what_it_leaves_out(page, local):
    local.client.add_reservation("model", start="2097-05-01T10:00:00Z", duration="2h", nodes="n2")

    def multiply(reply):
        model = next(one for one in reply["reservations"] if one["name"] == "model")
        return {"reservations": [model | {"name": f"r{number}", "nodes": [f"node-{number}"]} for number in range(200)]}

    with changed_replies(page, "reservations", multiply):
        visit(page, "reservations?day=2097-05-01")
        expect(section(page, "Calendar")).to_contain_text("192 more reservations did not fit")
        expect(page.locator(".reservations > section")).to_have_count(200)
        page.get_by_label("Search").fill("node-199")
        expect(page.locator(".booking text")).to_have_text(["r199"])


def test_a_user_books_on_a_phone_within_the_limits_and_removes_only_their_own(page, local):
    start = datetime.now(UTC) + timedelta(days=14)
    local.client.add_reservation("operators", start=f"{start:%Y-%m-%d}T12:00:00Z", duration="1h", nodes="n2")
    desktop = page.viewport_size
    with signed_in_as(page, local, "student"):
        page.set_viewport_size({"width": 360, "height": 640})
        visit(page, "reservations")
        button(page, "Book…").click()
        values = {"Name": "mine", "Device type": "emu", START: f"{start:%Y-%m-%d}T09:00", "Duration": "5h"}
        dialog = send_dialog(page, "Book", values)
        expect(dialog).to_contain_text("You may book for up to 4h")
        expect(dialog.get_by_role("alert")).to_contain_text("book less")
        expect(dialog.get_by_role("alert")).to_be_in_viewport()
        assert dialog.evaluate("(dialog) => dialog.scrollWidth <= dialog.clientWidth")
        send_dialog(page, "Book", {"Duration": "4h"})
        expect(button(section(page, "Reservation mine"), "Remove")).to_be_visible()
        expect(section(page, "Reservation operators")).to_be_visible()
        expect(button(page, "Remove")).to_have_count(1)
        page.set_viewport_size(desktop)


@pytest.mark.parametrize("user", ["outsider", "viewer"])
def test_those_who_may_change_nothing_get_no_buttons(page, local, user):
    with signed_in_as(page, local, user):
        for path, shown in (("nodes", "rack=a"), ("reservations", "in the time zone")):
            visit(page, path)
            expect(page.locator("main")).to_contain_text(shown)
            expect(page.locator("main button, .bookable")).to_have_count(0)
