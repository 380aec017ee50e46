"""Checks that apply to every page: accessibility, the width of a phone, and Firefox.

The pages are those of the navigation, so a new one is covered without a change here, and a page for each kind of job.
"""

from datetime import UTC, datetime, timedelta

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.wait import WebDriverWait

from refab import ImageConfig, Workflow
from support.browsers.dashboard import button, section, visit
from support.browsers.firefox import firefox
from support.waiting import wait_until

NODES = [f"accelerator-node-in-rack-{rack}-of-the-eastern-machine-room" for rack in (17, 18)]
CLUSTER = f"""
nodes:
  - name: {NODES[0]}
    cpus: 4
    memory: 4G
    devices:
      - {{name: fpga0, driver: emulated, type: emu, load_time: 50ms}}
      - {{name: fpga1, driver: emulated, type: emu, load_time: 50ms}}
  - name: {NODES[1]}
    cpus: 4
    memory: 4G
    devices: [{{name: fpga0, driver: emulated, type: emu, load_time: 50ms}}]
images: [{{name: mixed, type: emu, functions: {{gzip: 2, sha256: 4}}}}]
"""
LONG_NAME = "reconstruction_of_the_second_observing_run_with_the_new_calibration_and_all_detectors"
PHONE = {"width": 360, "height": 740}
DESKTOP = {"width": 1280, "height": 720}
# Some pages draw a little after their data has come, so the number of elements must have stopped changing too.
HAS_SETTLED = """() => {
  const before = window.elementsSeen;
  window.elementsSeen = `${location.hash} ${document.querySelectorAll("main *:not(svg *)").length}`;
  return before === window.elementsSeen && !document.querySelector("main.is-loading");
}"""
STATES_OUT_OF_VIEW = """() => [...document.querySelectorAll("main .badge")]
  .filter((badge) => {
    const frame = badge.closest(".scroll") ?? document.body;
    return badge.getBoundingClientRect().right > frame.getBoundingClientRect().right + 1;
  })
  .map((badge) => (badge.closest("tr") ?? badge.parentElement).textContent)"""


@pytest.fixture(scope="module")
def settings(gpu):
    return gpu.settings


@pytest.fixture(scope="module")
def details(local, gpu, tmp_path_factory):
    """Gives the cluster jobs in every state, with long names, and returns the paths of their pages."""
    client = local.client
    flow = Workflow(LONG_NAME)
    flow.add(f"{LONG_NAME}_start")
    for number in range(12):
        command = "echo broken >&2; false" if number == 5 else None
        flow.add(f"{LONG_NAME}_{number}", command, parents=f"{LONG_NAME}_start")
    flow.add("merge", ["true"], parents=f"{LONG_NAME}_5")
    workflow = client.submit_workflow(flow).id
    jobs = {
        "succeeded": client.submit(["seq", "200"], name=LONG_NAME, function="gzip"),
        "failed": client.submit("echo broken >&2; false", name=LONG_NAME, array="1-2"),
        "running": client.submit(["sleep", "infinity"], name=LONG_NAME, function="sha256"),
        "pending": client.submit(["true"], name=LONG_NAME, gpus=2),
        "held": client.submit(["true"], name=LONG_NAME, hold=True),
    }
    for state, job in jobs.items():
        local.await_state(job.id, state)
    local.await_state(workflow, "failed")
    ids = [jobs[state].id for state in ("succeeded", "failed", "pending")]
    ids.append(gpu.run_job(local, share="20G", memory="15G", percent=60).id)
    add_failed_image(client, tmp_path_factory.mktemp("sources"))
    add_reservations(client)
    return [f"workflows/{workflow}", *(f"jobs/{id}" for id in ids), f"images/{LONG_NAME}"]


def add_failed_image(client, folder):
    (folder / "top.v").touch()
    command = "echo synthesising; echo 'top.v:1: syntax error' >&2; false"
    build = {"command": command, "sources": [str(folder / "top.v")], "output": "top.bin"}
    client.add_image(ImageConfig(name=LONG_NAME, type="emu", functions={"resize": 4}, build=build))
    job = client.submit(["true"], function="resize").id
    wait_until(lambda: client.why(job).code == "image-build-failed", "the build's failure")


def add_reservations(client):
    """One is active, and one is scheduled. They take a card that the running job does not have."""
    [card, *_] = [f"{one.node}/{one.name}" for one in client.devices() if not one.regions[0].image]
    later = datetime.now(UTC) + timedelta(hours=3)
    client.add_reservation(LONG_NAME, start="+1s", duration="2h", devices=card, cpus=0.5, memory="64M")
    client.add_reservation("night", start=later.isoformat(), duration="30h", devices=card, cpus=0.5, memory="64M")


@pytest.fixture(scope="module")
def paths(tab, details):
    links = tab.locator("header nav a").evaluate_all("(links) => links.map((link) => link.hash.slice(2))")
    assert {"", "jobs", "api"} < set(links)
    return [*links, *details]


@pytest.fixture
def phone(page):
    page.set_viewport_size(PHONE)
    yield page
    page.set_viewport_size(DESKTOP)


def open_page(page, path):
    visit(page, path)
    page.wait_for_function(HAS_SETTLED, polling=250)
    if path == "api":
        page.get_by_text("Submit a job or an array", exact=True).click()
        page.get_by_text("Fields of JobSpecInput").click()


def expect_no_problems(by_path):
    lines = [f"#/{path}: {problem}" for path, problems in by_path.items() for problem in problems]
    if lines:
        pytest.fail("\n".join(lines))


def serious_violations(page):
    return [
        f"{violation['id']}: {violation['nodes'][0]['html'][:200]}: {violation['nodes'][0]['failureSummary']}"
        for violation in Axe().run(page).response["violations"]
        if violation["impact"] in ("serious", "critical")
    ]


@pytest.mark.parametrize(("theme", "size"), [("light", DESKTOP), ("dark", PHONE)], ids=["light", "dark"])
def test_no_page_has_a_serious_accessibility_problem(phone, paths, local, browser, theme, size):
    page = phone
    page.set_viewport_size(size)
    page.emulate_media(color_scheme=theme)
    expect(page.locator("html")).to_have_attribute("data-theme", theme)
    found = {}
    for path in paths:
        open_page(page, path)
        found[path] = serious_violations(page)
    with browser.new_page(color_scheme=theme, viewport=size, ignore_https_errors=True) as signed_out:
        signed_out.goto(local.client.url)
        found["sign-in"] = serious_violations(signed_out)
    expect_no_problems(found)


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_the_dialogs_are_accessible_and_fit_a_phone(phone, details, theme):
    phone.emulate_media(color_scheme=theme)
    found = {}
    for path, label in (("nodes", "Drain…"), ("reservations", "Book…"), (details[2], "Rescue…")):
        visit(phone, path)
        button(phone, label).first.click()
        found[path] = serious_violations(phone)
        if phone.get_by_role("dialog").evaluate("(dialog) => dialog.scrollWidth > dialog.clientWidth"):
            found[path].append("the dialog scrolls sideways")
    phone.keyboard.press("Escape")
    expect(phone.get_by_role("dialog")).to_have_count(0)
    expect_no_problems(found)


def test_no_page_is_wider_than_a_phone_or_pushes_a_state_out_of_view(phone, paths):
    found = {}
    for path in paths:
        open_page(phone, path)
        found[path] = phone.evaluate(STATES_OUT_OF_VIEW)
        if (width := phone.evaluate("document.documentElement.scrollWidth")) > PHONE["width"]:
            found[path].append(f"the page is {width} pixels wide")
    expect_no_problems(found)


def test_a_long_name_leaves_a_jobs_state_on_a_phones_screen(phone, details):
    visit(phone, "jobs?state=held")
    row = phone.get_by_role("row").filter(has_text=LONG_NAME)
    expect(row.get_by_text("held", exact=True)).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize("size", [PHONE, DESKTOP], ids=["phone", "desktop"])
def test_the_timelines_rows_show_the_device_and_what_tells_nodes_apart(phone, details, size):
    phone.set_viewport_size(size)
    visit(phone, "devices")
    labels = section(phone, "Timeline").locator("text.label")
    expect(labels).to_have_count(3)
    lines = labels.evaluate_all(
        "(all) => all.map((it) => [...it.querySelectorAll('tspan')].map((line) => line.textContent))"
    )
    assert [device for _, device in lines] == ["fpga0/0", "fpga1/0", "fpga0/0"]
    assert all(rack in node for rack, (node, _) in zip(("rack-17", "rack-17", "rack-18"), lines, strict=True))


def test_firefox_signs_in_shows_every_page_and_releases_a_job(local, paths, details):
    with firefox() as driver:
        wait = WebDriverWait(driver, 60, poll_frequency=0.25)

        def text_of(selector):
            return driver.execute_script("return document.querySelector(arguments[0])?.textContent ?? ''", selector)

        def open_in_firefox(path):
            driver.get(f"{local.client.url}/#/{path}")
            wait.until(lambda _: driver.execute_script(f"return ({HAS_SETTLED})()"), path)
            assert text_of("#trouble") == ""

        driver.get(local.client.url)
        driver.execute_script(
            "window.errors = [];"
            "addEventListener('error', (event) => errors.push(event.message));"
            "addEventListener('unhandledrejection', (event) => errors.push(String(event.reason)));"
        )
        driver.find_element(By.CSS_SELECTOR, "[type=password]").send_keys(local.client.token, Keys.ENTER)
        wait.until(lambda _: NODES[0] in text_of("main"))
        for path in paths:
            open_in_firefox(path)

        open_in_firefox(details[0])
        wait.until(lambda _: "broken" in text_of(".failures"))
        failed = driver.find_element(By.CSS_SELECTOR, ".node.failed")
        width = failed.rect["width"]
        driver.find_element(By.CSS_SELECTOR, "[aria-label='Zoom in']").click()
        assert failed.rect["width"] > width

        job = local.client.submit(["echo", "seen in Firefox"], hold=True).id
        open_in_firefox(f"jobs/{job}")
        wait.until(lambda _: driver.find_element(By.XPATH, "//button[.='Release']")).click()
        wait.until(lambda _: "seen in Firefox" in text_of(".output"))
        assert driver.execute_script("return errors") == []
