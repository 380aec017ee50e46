"""The fixtures of `make test-dashboard`.

The tests of one file share a cluster and a signed-in tab. A file may describe its cluster in the constant `CLUSTER`,
and give the services settings in the constant `SETTINGS`. With the option `--postgres-tls`, the clusters keep their
state in PostgreSQL and use TLS on every link, so a test that opens its own browser context must ignore HTTPS errors.
"""

import re

import pytest
import trustme

from support.browsers.chromium import chromium
from support.browsers.dashboard import sign_in
from support.bus import issue
from support.cluster import LocalCluster
from support.hardware.measured_gpu import MeasuredGpu

DEFAULT_CLUSTER = """
nodes:
  - name: n1
    cpus: 8
    memory: 8G
    devices: [{name: fpga0, driver: emulated, type: emu, load_time: 50ms}]
images: [{name: mixed, type: emu, functions: {gzip: 2, sha256: 4}}]
"""
HURRY = "{ const wait = setTimeout; window.setTimeout = (then, ms) => wait(then, ms / 5); }"


def pytest_addoption(parser):
    parser.addoption("--postgres-tls", action="store_true", help="run the clusters on PostgreSQL, with TLS")


@pytest.fixture(scope="session")
def deployment_settings(request, tmp_path_factory):
    """A function that gives the database and TLS settings for one more cluster."""
    if not request.config.getoption("postgres_tls", False):
        return dict
    tls = issue(trustme.CA(), tmp_path_factory.mktemp("tls"))
    postgres = request.getfixturevalue("postgres_server")
    postgres.offer_tls(tls)
    files = {f"REFAB_TLS_{part.upper()}": str(path) for part, path in tls._asdict().items()}
    return lambda: files | {"REFAB_DATABASE_URL": f"{postgres.fresh_url()}?sslmode=verify-full"}


@pytest.fixture(scope="session")
def browser(deployment_settings):
    """PostgreSQL has to start first, because that needs an event loop and Playwright then keeps one running."""
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def settings(request):
    return getattr(request.module, "SETTINGS", {})


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    """To give its cluster this GPU, a file overrides the fixture `settings` to return `gpu.settings`."""
    return MeasuredGpu(tmp_path_factory.mktemp("nvml"))


@pytest.fixture(scope="module")
def local(request, deployment_settings, settings, tmp_path_factory):
    description = getattr(request.module, "CLUSTER", DEFAULT_CLUSTER)
    with LocalCluster(tmp_path_factory.mktemp("home"), description, env=deployment_settings() | settings) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def tab(browser, local):
    """The page's pauses between requests are five times shorter than usual."""
    with browser.new_context(color_scheme="light", ignore_https_errors=True) as context:
        context.add_init_script(HURRY)
        page = context.new_page()
        page.goto(local.client.url)
        sign_in(page, local.json("dashboard")["token"])
        page.get_by_role("button", name="Sign out").wait_for()
        yield page


@pytest.fixture
def page(tab, local):
    """Every test also checks that no script fails, nothing comes from elsewhere, and no URL has the token."""
    urls, errors = [], []
    listeners = {
        "request": lambda request: urls.append(request.url),
        "pageerror": lambda error: errors.append(error),
        "console": lambda message: (
            re.search("Content Security|(Type|Reference|Range|Syntax)Error", message.text)
            and errors.append(message.text)
        ),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not errors
    assert [url for url in urls if local.client.token in url or not url.startswith(local.client.url)] == []
