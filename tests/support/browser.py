"""The machine's own Chromium, headless."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

NAMES = ("chromium", "chromium-browser", "google-chrome")
TIMEOUT_MS = 60_000


@contextmanager
def chromium():
    program = next(filter(None, map(shutil.which, NAMES)), None)
    assert program, "the dashboard's tests need Chromium on the PATH: `apt-get install chromium`"
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)
