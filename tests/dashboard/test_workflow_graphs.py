"""A workflow's page at the sizes of real workflows. Most nodes here have no command, so they end at once."""

import re

import pytest
from playwright.sync_api import expect

from refab import Workflow
from support.browsers.dashboard import section, until_exists, visit

ERROR = "no such calibration"
LONG_NAME = "{}_with_the_default_settings_for_sample_{}_of_the_second_observing_run"
MOST_ELEMENTS = 5000


def parents_in_fan(number):
    return [0] if number else []


def parents_in_chain(number):
    return [number - 1] if number else []


def parents_in_layers(number):
    """Layers of 100 nodes, each of which needs three nodes of the layer before."""
    layer, place = divmod(number, 100)
    return [100 * (layer - 1) + (place + shift) % 100 for shift in (0, 1, 37)] if layer else []


def submit(local, parents_of, size, failing, before="true"):
    """The node with the number `failing` runs the command `before`, and then fails."""
    flow = Workflow("survey")
    for number in range(size):
        command = f"{before}; echo {ERROR} >&2; exit 3" if number == failing else None
        flow.add(f"step_{number}", command, parents=[f"step_{parent}" for parent in parents_of(number)])
    return local.client.submit_workflow(flow).id


def submit_held(local, names):
    flow = Workflow("held")
    for name in names:
        flow.add(name, ["true"])
    return local.client.submit_workflow(flow, hold=True).id


def box(page, name):
    return page.locator(".graph").get_by_label(name)


def expect_in_window(page, element):
    """Playwright's test of the viewport also counts an element as outside if the graph's window hides it."""
    page.locator(".viewport").scroll_into_view_if_needed()
    expect(element).to_be_in_viewport(ratio=0.9)


def overflow_of_window(page):
    return page.locator(".viewport").evaluate(
        "(it) => Math.max(it.scrollWidth - it.clientWidth, it.scrollHeight - it.clientHeight)"
    )


def count_elements(page):
    return page.locator("main *").count()


@pytest.fixture(scope="module")
def fan(local):
    id = submit(local, parents_in_fan, 300, failing=150)
    local.await_state(id, "failed")
    return id


@pytest.mark.parametrize("parents_of", [parents_in_fan, parents_in_chain, parents_in_layers])
def test_a_workflow_of_10000_nodes_is_followed_searched_and_shown_whole(page, local, tmp_path, parents_of):
    id = submit(local, parents_of, 10_000, failing=7050, before=until_exists(tmp_path / "gate"))
    visit(page, f"workflows/{id}")
    expect_in_window(page, box(page, re.compile("[: ] ?running")))
    expect(section(page, "What failed")).to_be_hidden()

    (tmp_path / "gate").touch()
    failure = section(page, "What failed")
    expect(failure).to_contain_text(re.compile(f"step_7050.*3.*{ERROR}"))
    page.evaluate("scrollTo(0, 0)")
    expect(failure).to_be_in_viewport(ratio=1)
    expect_in_window(page, box(page, "step_7050: failed"))
    assert page.locator(".node").count() < 10

    page.get_by_label("Search").fill("step_9999")
    expect_in_window(page, box(page, "step_9999: "))
    expect(section(page, "Nodes").get_by_role("link")).to_have_text(["step_9999"])

    page.get_by_label("Similar nodes").select_option("apart")
    expect(page.locator(".node[role=button]")).to_have_count(0)
    expect_in_window(page, box(page, "step_9999: "))
    assert count_elements(page) < MOST_ELEMENTS

    page.get_by_role("button", name="Fit").click()
    expect(page.locator(".distant.failed")).to_be_in_viewport()
    assert overflow_of_window(page) <= 1
    assert count_elements(page) < MOST_ELEMENTS


def test_similar_nodes_share_a_box_that_lists_them(page, fan):
    visit(page, f"workflows/{fan}")
    expect(page.locator(".node")).to_have_count(3)
    expect(page.locator(".edge")).to_have_count(2)
    nodes = section(page, "Nodes")

    box(page, "step_[1..299]: 298 succeeded").press("Enter")
    expect(nodes).to_contain_text("1 to 20 of 298")
    nodes.get_by_role("button", name="Next").click()
    nodes.get_by_role("button", name="Show step_25 in the graph").click()

    expect_in_window(page, box(page, "step_25: succeeded"))
    expect(box(page, "step_[1..299]: 297 succeeded")).to_be_visible()


def test_nodes_are_folded_by_the_kind_of_their_names(page, local):
    names = [f"{kind}_{number}.dat" for kind in ("align", "count") for number in range(20)]
    names += [f"plot_{word}.dat" for word in ("mass", "spin", "distance", "angle", "phase", "time", "noise")]
    visit(page, f"workflows/{submit_held(local, [*names, 'report'])}")
    expect(page.locator(".node .label")).to_have_text(
        ["align_[0..19].dat", "count_[0..19].dat", "plot_*.dat", "report"]
    )


def test_a_search_finds_parts_of_names_and_is_in_the_address(page, fan):
    visit(page, f"workflows/{fan}")
    page.get_by_label("Search").fill("P_29")
    expect(section(page, "Graph")).to_contain_text("11 nodes found")
    page.reload()
    expect(section(page, "Nodes").get_by_role("link")).to_have_count(11)
    page.get_by_label("State").select_option("failed")
    expect(section(page, "Nodes")).to_contain_text("No nodes match.")


def test_the_graph_is_zoomed_dragged_and_fitted(page, fan):
    visit(page, f"workflows/{fan}?similar=apart")
    failed = box(page, "step_150: failed")
    expect_in_window(page, failed)
    before = failed.bounding_box()

    page.get_by_role("button", name="Zoom in").click()
    zoomed = failed.bounding_box()
    assert zoomed["width"] == pytest.approx(1.5 * before["width"], rel=0.02)
    expect_in_window(page, failed)

    page.locator(".viewport").hover(position={"x": 20, "y": 200})
    page.mouse.down()
    page.locator(".viewport").hover(position={"x": 20, "y": 100})
    page.mouse.up()
    assert failed.bounding_box()["y"] < zoomed["y"] - 50

    assert overflow_of_window(page) > 10_000
    page.get_by_role("button", name="Fit").click()
    assert overflow_of_window(page) <= 1
    section(page, "What failed").get_by_role("button", name="Show").click()
    expect_in_window(page, failed)


def test_a_change_leaves_the_graph_where_the_user_has_put_it(page, local, tmp_path):
    id = submit(local, parents_in_chain, 300, failing=150, before=until_exists(tmp_path / "gate"))
    visit(page, f"workflows/{id}?similar=apart")
    expect_in_window(page, box(page, "step_150: running"))
    page.locator(".viewport").hover()
    page.mouse.wheel(-100_000, 0)
    expect_in_window(page, box(page, "step_0: "))

    (tmp_path / "gate").touch()

    expect(section(page, "What failed")).to_contain_text(ERROR)
    expect_in_window(page, box(page, "step_0: "))


def test_labels_keep_what_tells_nodes_apart(page, local):
    names = [LONG_NAME.format(kind, number) for kind in ("calibrate", "reconstruct") for number in range(75)]
    visit(page, f"workflows/{submit_held(local, names)}?similar=apart")
    labels = page.locator(".node .label")

    expect(labels).to_have_text(
        [re.compile(rf"^{kind}_.*(?<!\d){n}_") for kind in ("calibrate", "reconstruct") for n in range(75)]
    )
    widest = labels.evaluate_all("(all) => Math.max(...all.map((it) => it.getBBox().x + it.getBBox().width))")
    assert widest < float(page.locator(".node rect").first.get_attribute("width"))


def test_a_label_keeps_only_the_start_of_a_uuid(page, local):
    names = ["5bba27bd-8df7-4668-a9c5-e911192c5cdb_coadd_17", "0b225f1f-6edf-4380-b546-76c97947a88f_coadd_18"]
    visit(page, f"workflows/{submit_held(local, names)}")
    expect(page.locator(".node .label")).to_have_text(["5bba27bd-…coadd_17", "0b225f1f-…coadd_18"])


def test_many_failures_are_counted_and_listed(page, local):
    flow = Workflow("broken")
    for number in range(12):
        flow.add(f"part_{number}", ["false"] if number else None)
    id = local.client.submit_workflow(flow).id
    visit(page, f"workflows/{id}")

    expect(box(page, "part_[1..11]: 11 failed")).to_be_visible()
    page.get_by_role("link", name="List all 11 failed nodes").click()
    expect(section(page, "Nodes").locator(".badge")).to_have_text(["failed"] * 11)
