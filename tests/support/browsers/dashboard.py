"""Steps that the dashboard's browser tests share. Their fixtures are in tests/dashboard/conftest.py."""

import re
from contextlib import contextmanager, suppress

from playwright.sync_api import Error as PlaywrightError

_VISIT = """(path) => new Promise((shown) => {
  const before = location.href;
  location.hash = `#/${path}`;
  if (location.href === before) shown();
  else addEventListener("hashchange", () => shown(), { once: true });
})"""


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


def visit(page, path):
    """Returns once the view is in place, so that nothing is typed into the one before."""
    page.evaluate(_VISIT, path)


def section(page, name):
    return page.get_by_role("region", name=name, exact=True)


def until_exists(gate):
    """A shell command that waits until the test makes this file."""
    return f"until [ -e {gate} ]; do sleep 0.05; done"


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def send_dialog(page, label, values):
    """Fills in the fields of the open dialog, which are given by their labels, and presses its button."""
    dialog = page.get_by_role("dialog")
    for name, value in values.items():
        dialog.get_by_label(name, exact=True).fill(value)
    button(dialog, label).click()
    return dialog


@contextmanager
def offline(page):
    """Cuts the page off from the gateway, and waits until it has noticed."""
    page.context.set_offline(True)
    try:
        page.locator("#trouble").filter(has_text="does not answer").wait_for()
        yield
    finally:
        page.context.set_offline(False)


@contextmanager
def signed_in_as(page, local, user):
    """The tab is the operator's again afterwards."""

    def switch_to(token):
        page.keyboard.press("Escape")  # This closes any dialog.
        button(page, "Sign out").click()
        sign_in(page, token)
        page.locator("#user").filter(has_text="(").wait_for()

    switch_to(local.client.create_token(user).token)
    try:
        yield
    finally:
        switch_to(local.client.token)


@contextmanager
def changed_replies(page, route, change):
    """Passes this route's replies through `change`, to give a page more data than a test has time to make."""
    pattern = re.compile(rf"/api/v1/{route}(\?|$)")

    def answer(intercepted):
        with suppress(PlaywrightError):  # The page may have cancelled the request.
            intercepted.fulfill(json=change(intercepted.fetch().json()))

    page.route(pattern, answer)
    try:
        yield
    finally:
        page.unroute_all(behavior="wait")
