"""Each page of the dashboard, on a small cluster that works."""

import json
import re
from urllib.error import HTTPError

import pytest
from playwright.sync_api import expect

from refab import BadInput, Workflow
from refab_gateway.application import ROUTES
from support.browsers.dashboard import section, sign_in, until_exists, visit
from support.cluster import fetch

ANSWER_WITH = """([path, found]) => {
  const real = window.fetch;
  const isIt = (url) => new URL(url, location).pathname.endsWith(path);
  window.fetch = async (url, options) => (isIt(url) ? Response.json(found) : real(url, options));
}"""
MARKUP = "<img src=x onerror=alert(1)>[red]"
CONTROLS = "\x1b[2J\u202e"
SHOWN_CONTROLS = r"\x1b[2J\u202e"


@pytest.fixture(scope="module")
def blocked(local):
    return local.client.submit([f"{MARKUP}{CONTROLS}"], name=f"{CONTROLS}{MARKUP}", gpus=2, array="1-7").id


def test_the_page_shows_nothing_without_the_token(page, local):
    page.get_by_role("button", name="Sign out").click()
    assert local.client.token not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")
    policy = page.reload().headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy

    sign_in(page, "wrong")
    expect(page.get_by_text("not this cluster's token")).to_be_visible()
    sign_in(page, local.client.token)
    expect(section(page, "Workers")).to_contain_text("n1")


@pytest.mark.parametrize(("role", "namespace", "may_read"), [("viewer", "default", True), ("user", "other", False)])
def test_the_page_offers_only_what_the_user_may_do(page, local, role, namespace, may_read):
    local.client.add_user(role, role=role, namespaces=namespace)
    job = local.client.submit(["echo", "private"]).id
    page.get_by_role("button", name="Sign out").click()
    try:
        visit(page, f"jobs/{job}")
        sign_in(page, local.client.create_token(role).token)

        expect(page.get_by_text(f"{role} ({role})")).to_be_visible()
        expect(section(page, "Output")).to_contain_text("private" if may_read else "Only those in the namespace")
        expect(section(page, "Story")).to_contain_text("job-finished")
        assert ("private" in page.inner_text("main")) == may_read
        assert page.get_by_role("button", name="Cancel").count() == 0
        expect(page.locator("#trouble")).to_be_hidden()
    finally:
        page.get_by_role("button", name="Sign out").click()
        sign_in(page, local.client.token)
    expect(page.get_by_role("button", name="Cancel")).to_be_visible()


@pytest.mark.parametrize(
    "path", ["/metrics", "/api/v1/overview", "/api/v1/search", "/api/v1/openapi.json", "/dashboard/../api.py"]
)
def test_all_but_the_pages_own_files_need_the_token(local, path):
    with pytest.raises(HTTPError, match="401"):
        fetch(local, path, token="wrong")


def test_the_overview_follows_the_cluster(page, local, blocked):
    visit(page, "")
    expect(section(page, "Workers").get_by_role("row").last).to_contain_text(re.compile("n1.*ready.*/ 8.*/ 8 GiB"))
    queue = section(page, "What blocks the queue").get_by_role("row").filter(has_text="needs 2 GPUs")
    expect(queue.get_by_role("cell").first).to_have_text("7")
    before = local.client.status().jobs["failed"]

    local.client.wait(local.client.submit(["false"], array="1-3").id)

    expect(page.locator(".tile.failed strong")).to_have_text(str(before + 3))
    expect(section(page, "Throughput").locator("rect.failed:not([height='0'])").first).to_be_visible()
    assert sum(local.client.overview().throughput.failed) == before + 3


def test_jobs_are_searched_filtered_and_paged(page, local):
    for number in range(52):
        last = local.client.submit(["true"], name=f"Sweep-{number}", hold=True).id
    local.client.cancel(last)
    names = page.locator("td.name")
    visit(page, "jobs")

    page.get_by_label("Search").fill("sWEEP-")
    older = page.get_by_role("link", name="Older")
    expect(older).to_have_attribute("href", re.compile("text=sWEEP-"))  # The names are the same without the search.
    expect(names).to_have_text([f"Sweep-{number}" for number in range(51, 1, -1)])
    assert "text=sWEEP-" in page.evaluate("location.hash")
    older.click()
    expect(names).to_have_text(["Sweep-1", "Sweep-0"])
    page.get_by_label("State").select_option("cancelled")
    expect(names).to_have_text(["Sweep-51"])


def test_an_array_of_a_million_is_paged_from_any_index(page, local):
    array = local.client.submit(["true"], array="1-1000000", hold=True).id
    visit(page, f"jobs/{array}")
    page.get_by_label("After index").fill("999940")
    expect(page.locator("td.id").first).to_have_text(f"{array}.999941")
    page.get_by_role("link", name="Next").click()
    expect(page.locator("td.id")).to_have_text([f"{array}.{index}" for index in range(999_991, 1_000_001)])


def test_a_waiting_job_says_why_and_is_held_released_and_cancelled(page, local):
    job = local.client.submit(["true"], cpus=99).id
    visit(page, f"jobs/{job}")
    expect(section(page, "Status")).to_contain_text(local.client.why(job).message)

    page.once("dialog", lambda question: question.accept())
    for button, state in (("Hold", "held"), ("Release", "pending"), ("Cancel", "cancelled")):
        page.get_by_role("button", name=button).click()
        expect(page.locator(".title .badge")).to_have_text(state)
        assert local.client.job(job).state == state
    expect(section(page, "Story")).to_contain_text(re.compile("job-submitted.*job-held.*job-released.*job-finished"))


def test_a_job_shows_its_live_output_and_its_memory_against_its_request(page, local, tmp_path):
    script = f"echo first é; echo oops >&2; {until_exists(tmp_path / 'gate')}; echo second"
    job = local.client.submit(script, memory="96M", hold=True).id
    visit(page, f"jobs/{job}")
    page.get_by_role("button", name="Release").click()
    output, memory = page.locator(".output"), section(page, "Memory")

    expect(output).to_have_text("first é")
    expect(memory).to_contain_text(re.compile(r"peak of (at least )?[\d.]+ .iB, and asked for 96 MiB"))
    used, requested = memory.locator("path.used").bounding_box(), memory.locator("line.requested").bounding_box()
    assert requested["y"] < used["y"]
    (tmp_path / "gate").touch()
    expect(output).to_have_text("first é second")
    page.get_by_label("Stream").select_option("stderr")
    expect(output).to_have_text("oops")

    found = json.loads(fetch(local, f"/api/v1/jobs/{job}"))
    found["attempts"][-1]["usage"] = {"peak_is_lower_bound": True}
    page.evaluate(ANSWER_WITH, [f"/jobs/{job}", found])
    expect(memory).to_contain_text("had a peak of at least")


def test_a_job_shows_its_latest_attempts_and_links_to_the_others(page, local):
    job = local.client.submit("false", retries=22).id
    local.await_state(job, "failed")
    visit(page, f"jobs/{job}")
    numbers = section(page, "Status").locator("tbody tr > :first-child")

    expect(numbers).to_have_text([str(number) for number in range(14, 24)])
    for link, first in (("Earlier", 4), ("First", 1), ("Later", 11), ("Latest of 23 attempts", 14)):
        page.get_by_role("link", name=link, exact=True).click()
        expect(numbers).to_have_text([str(number) for number in range(first, first + 10)])


def test_devices_show_images_instances_loads_and_runs(page, local, tmp_path):
    visit(page, "devices")
    region, timeline = section(page, "n1/fpga0/0"), section(page, "Timeline")
    expect(region).to_contain_text("blank")

    job = local.client.submit(until_exists(tmp_path / "gate"), function="sha256:3").id
    expect(region).to_contain_text(re.compile("mixed.*gzip0/2.*sha2563/4"))
    expect(timeline.locator("g:has(> rect.load)")).to_contain_text("load of mixed")
    expect(timeline.locator("a:has(rect.running)")).to_have_attribute("href", f"#/jobs/{job}")
    (tmp_path / "gate").touch()
    expect(timeline.locator("rect.succeeded")).to_have_count(1)


def test_a_workflow_is_a_graph_whose_nodes_change(page, local, tmp_path):
    flow = Workflow("diamond")
    flow.add("join", ["true"], parents=["left", "<b>right</b>"])
    flow.add("split", until_exists(tmp_path / "gate"))
    flow.add("left", ["true"], parents="split")
    flow.add("<b>right</b>", ["false"], parents="split")
    flow.add("tidy", ["false"], final=True)
    id = local.client.submit_workflow(flow).id
    visit(page, "workflows")
    page.get_by_role("link", name=id, exact=True).click()

    expect(page.get_by_role("link", name="split: running")).to_be_visible()
    expect(page.locator(".edge")).to_have_count(5)
    (tmp_path / "gate").touch()
    expect(page.locator(".title .badge")).to_have_text("failed")
    nodes = ("split: succeeded", "left: succeeded", "<b>right</b>: failed", "join: ", "tidy: ")
    split, left, right, join, tidy = (page.get_by_role("link", name=name).bounding_box()["x"] for name in nodes)
    assert split < left == right < join < tidy
    page.get_by_role("link", name="<b>right</b>: failed").click()
    expect(section(page, "Story")).to_contain_text("job-exited")


def test_a_node_that_is_an_array_is_not_said_never_to_have_run(page, local, tmp_path):
    (file := tmp_path / "flow.yaml").write_text("nodes: {many: {command: 'true', array: 0-1}}")
    id = local.refab("submit", str(file), "--wait").stdout.strip()
    visit(page, f"jobs/{id}.0")

    expect(section(page, "Memory")).to_contain_text("Each job of its array has its own.")
    expect(section(page, "Request").get_by_role("link")).to_have_count(1)


def test_events_are_filtered_and_arrive_live(page, local):
    job = local.client.submit(["true"], hold=True).id
    visit(page, f"events?job={job}")
    rows = page.locator("tbody tr")
    expect(rows).to_contain_text(["job-held", "job-submitted"])
    page.get_by_label("Types").fill("job-finished")
    expect(page.get_by_text("No events match.")).to_be_visible()

    local.client.cancel(job)

    expect(rows).to_contain_text(["job-finished"])
    rows.locator("summary").click()
    assert json.loads(rows.locator("pre").inner_text())["data"]["state"] == "cancelled"


def test_names_commands_and_output_are_text_in_the_page(page, local, blocked):
    job = local.client.submit(["echo", f"{MARKUP}{CONTROLS}"], name=MARKUP).id
    for path, where, text in (
        ("", "td.name", f"{SHOWN_CONTROLS}{MARKUP}"),
        ("jobs?text=onerror&state=pending", "td.name", f"{SHOWN_CONTROLS}{MARKUP}"),
        (f"jobs/{blocked}", "dd code", f"{MARKUP}{SHOWN_CONTROLS}"),
        (f"jobs/{job}", ".output", f"{MARKUP}{SHOWN_CONTROLS}"),
        (f"events?job={job}", "td pre", MARKUP),
    ):
        visit(page, path)
        expect(page.locator(where).filter(has_text=text).first).to_be_attached()
        expect(page.locator("main img")).to_have_count(0)
    visit(page, f"jobs/{blocked}")
    page.get_by_role("button", name="Change…").click()
    expect(page.get_by_label("Name", exact=True)).to_have_attribute("placeholder", f"{SHOWN_CONTROLS}{MARKUP}")
    page.keyboard.press("Escape")


@pytest.mark.parametrize("command", ["jobs", "top", "show"])
def test_names_and_commands_are_text_in_the_terminals_tables(local, blocked, command):
    shown = local.refab(command, *[blocked] * (command == "show")).stdout
    assert SHOWN_CONTROLS[:8] in shown
    assert shown.replace("\n", "").isprintable()
    assert command != "show" or MARKUP in shown


def test_the_theme_follows_the_system_until_one_is_chosen(page):
    body, light, dark = page.locator("body"), "rgb(244, 245, 249)", "rgb(15, 18, 25)"
    expect(body).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(body).to_have_css("background-color", dark)
    page.get_by_role("button", name="Light theme").click()
    page.reload()
    expect(body).to_have_css("background-color", light)


def test_a_job_is_found_and_released_by_keyboard_while_the_page_updates(page, local):
    job = local.client.submit(["true"], name="by-keys", hold=True).id
    visit(page, "")
    page.keyboard.press("Escape")
    page.keyboard.press("2")
    expect(page.get_by_label("Search")).to_be_visible()
    page.keyboard.type("/by-keys")
    expect(page.locator("td.name")).to_have_text(["by-keys"])
    for _ in ("state", "user", "namespace", "the job"):
        page.keyboard.press("Tab")

    local.client.submit(["true"], name="by-keys too", hold=True)
    expect(page.locator("td.name")).to_have_count(2)
    page.keyboard.press("Enter")
    expect(page.locator(".title .badge")).to_have_text("held")
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    local.await_state(job, "succeeded")


def test_mistakes_are_explained(page, local):
    visit(page, "jobs/999999")
    expect(page.locator("#trouble")).to_contain_text("999999")
    visit(page, "constructor")
    expect(page.get_by_role("heading")).to_have_text("No such page")
    expect(page.locator("#trouble")).to_be_hidden()
    for mistake in ({"state": "done"}, {"before": "9" * 30}, {"limit": 0}, {"user": "\0"}):
        with pytest.raises(BadInput, match=next(iter(mistake))):
            local.client.search(**mistake)


def test_an_id_in_the_address_cannot_lead_to_another_route(page):
    visit(page, "jobs/1%2Flogs")
    expect(page.locator("h1")).to_have_text("No such page")


@pytest.mark.parametrize(("path", "default"), [("devices", "300"), ("events", "300"), ("accounting", "30d")])
def test_a_period_that_is_not_offered_gives_way_to_the_default(page, path, default):
    visit(page, f"{path}?last=99999999999")
    expect(page.get_by_label("Last")).to_have_value(default)
    expect(page.locator("main")).not_to_contain_text("Reading the")
    expect(page.locator("#trouble")).to_be_hidden()


def test_the_openapi_document_describes_every_route_and_has_a_page(page, local):
    text = fetch(local, "/api/v1/openapi.json")
    api = json.loads(text)
    routes = {
        f"{method.upper()} {path.removeprefix('/api/v1')}" for path in api["paths"] for method in api["paths"][path]
    }
    assert routes == {route.label for route in ROUTES}
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', text)) <= api["components"]["schemas"].keys()

    visit(page, "api")
    expect(page.locator(".card > details")).to_have_count(len(routes))


def test_the_page_says_when_it_is_cut_off_and_goes_on_after_a_restart(page, local, tmp_path):
    job = local.client.submit(f"echo before; {until_exists(tmp_path / 'gate')}; echo after").id
    visit(page, f"jobs/{job}")
    expect(page.locator(".output")).to_have_text("before")

    page.context.set_offline(True)
    local.kill("gateway")
    expect(page.locator("#trouble")).to_contain_text("does not answer")
    (tmp_path / "gate").touch()
    page.context.set_offline(False)

    expect(page.locator(".output")).to_have_text("before after")
    expect(page.locator("#trouble")).to_be_hidden()


def test_the_overview_shows_pools_and_a_sites_complaint_as_text(page, local):
    commands = {"submit": f"echo '{MARKUP}' >&2; false", "list": "true", "cancel": "true"}
    local.client.add_pool("far", "command", workers=3, options=commands)
    visit(page, "")

    expect(section(page, "Pools").get_by_role("row", name="far command backing-off")).to_contain_text("of 3")
    expect(section(page, "Pools")).to_contain_text(MARKUP)
    local.client.remove_pool("far")
    expect(section(page, "Pools")).to_be_hidden()
