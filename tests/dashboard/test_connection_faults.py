"""What the dashboard says when the gateway hangs or refuses it, and how it shares the browser's connections."""

import re
from contextlib import ExitStack, closing

import pytest
from playwright.sync_api import expect

from support.browsers.dashboard import button, offline, section, sign_in, until_exists, visit

OUT_OF_DATE = re.compile(r"This page may be out of date: it was last complete at \d\d:\d\d:\d\d")


def test_many_visible_pages_stay_live_and_leave_a_connection_for_a_click(browser, local, tmp_path):
    """Every tab of a headless browser counts as visible, as windows side by side do."""
    script = f"echo before; {until_exists(tmp_path / 'gate')}; echo after; sleep 100"
    jobs = [local.client.submit(script).id for _ in range(3)]
    with ExitStack() as stack:
        context = stack.enter_context(closing(browser.new_context(ignore_https_errors=True)))
        context.add_init_script(f"sessionStorage.setItem('refab-token', '{local.client.token}')")

        def open_tab(path):
            tab = context.new_page()
            tab.goto(f"{local.client.url}/#/{path}")
            return tab

        job_tabs = [open_tab(f"jobs/{job}") for job in jobs]
        event_tabs = [open_tab("events?type=job-finished") for _ in range(6)]
        for tab in job_tabs:
            expect(tab.locator(".output")).to_have_text("before")
        for tab in event_tabs:
            expect(tab.get_by_text("Reading the events")).to_be_hidden()
        (tmp_path / "gate").touch()
        for tab in job_tabs:
            expect(tab.locator(".output")).to_have_text("before after")

        job_tabs[0].once("dialog", lambda question: question.accept())
        button(job_tabs[0], "Cancel").click()

        expect(job_tabs[0].locator(".title .badge")).to_have_text("cancelled")
        for tab in event_tabs:
            expect(tab.locator("tbody")).to_contain_text(f"job {jobs[0]} cancelled")


@pytest.mark.parametrize("path", ["", "events"])
def test_a_gateway_that_hangs_marks_the_page_as_old_until_it_answers(page, local, path):
    visit(page, path)
    expect(page.locator("tbody tr").first).to_be_visible()
    expect(page.locator("main")).not_to_have_class(re.compile("is-loading"))

    with local.frozen("gateway"):
        expect(page.locator("#trouble")).to_contain_text(OUT_OF_DATE)
        expect(page.locator("main > *").last).to_have_css("filter", "grayscale(1)")

    expect(page.locator("#trouble")).to_be_hidden()
    expect(page.locator("main > *").last).to_have_css("filter", "none")


def test_a_click_is_acknowledged_at_once_and_sent_once(page, local):
    job = local.client.submit(["true"], cpus=99).id
    visit(page, f"jobs/{job}")
    expect(button(page, "Hold")).to_be_enabled()

    with local.frozen("gateway"):
        button(page, "Hold").dblclick()
        expect(page.locator("#feedback")).to_have_text(f"Holding job {job}…")
        expect(button(page, "Hold")).to_have_attribute("aria-busy", "true")

    expect(page.locator("#feedback")).to_have_text(f"Held job {job}.")  # A second hold would be refused.
    expect(page.locator(".title .badge")).to_have_text("held")


def test_a_click_that_cannot_be_sent_is_reported_until_the_page_has_recovered(page, local):
    job = local.client.submit(["true"], cpus=99).id
    visit(page, f"jobs/{job}")
    expect(section(page, "Story")).to_contain_text("job-submitted")

    with offline(page):
        button(page, "Hold").click()
        expect(page.locator("#feedback")).to_have_text(re.compile("may have failed: the gateway does not answer"))

    expect(page.locator("#trouble")).to_be_hidden()
    expect(page.locator("#feedback")).to_be_empty()
    assert "fetch" not in page.inner_text("body")


def test_a_change_whose_reply_timed_out_behind_the_gateway_is_not_said_to_have_failed(page, local):
    job = local.client.submit(["true"], cpus=99).id
    visit(page, f"jobs/{job}")

    def lose_the_reply(request):
        request.fetch()
        request.fulfill(status=503, json={"error": {"message": "the scheduler does not answer"}})

    page.route("**/hold", lose_the_reply, times=1)
    button(page, "Hold").click()
    expect(page.locator("#feedback")).to_contain_text(f"Holding job {job} may have failed")
    expect(page.locator(".title .badge")).to_have_text("held")


def test_a_page_that_updates_rarely_tries_again_soon_after_a_failure(page):
    """The page asks who is signed in ten times between two ordinary updates of the accounts."""
    routes = []
    page.route("**/accounting?*", lambda request: request.abort(), times=1)
    with page.expect_event("requestfailed", lambda request: "/accounting" in request.url):
        visit(page, "accounting")

    def is_the_retry(request):
        routes.append(request.url.rpartition("/")[2])
        return "/accounting" in request.url and "every" not in request.url

    page.wait_for_event("request", is_the_retry)
    assert routes.count("whoami") < 5


def test_hold_is_offered_only_where_something_waits(page, local):
    running = local.await_state(local.client.submit(["sleep", "100"]).id, "running").id
    array = local.client.submit(["sleep", "100"], cpus=99, array="1-2").id

    visit(page, f"jobs/{running}")
    expect(button(page, "Cancel")).to_be_enabled()
    expect(button(page, "Hold")).to_be_disabled()
    visit(page, f"jobs/{array}")
    button(page, "Hold").click()
    expect(page.locator("#feedback")).to_have_text(f"Held 2 jobs of {array}.")


@pytest.mark.parametrize("ending", ["was revoked", "expired"])
def test_a_token_that_ends_says_how_at_once_and_when_it_is_tried_again(page, local, ending):
    local.client.add_user("ada", role="viewer")
    visit(page, "events")
    button(page, "Sign out").click()
    token = local.client.create_token("ada", valid_for=3 if ending == "expired" else None)
    problem = page.locator(".sign-in .problem")
    try:
        sign_in(page, token.token)
        if ending == "was revoked":
            expect(page.get_by_text("ada (viewer)")).to_be_visible()
            local.client.revoke_token(token.id)
        expect(problem).to_contain_text(f"Your token {ending} at ")

        local.client.create_token("ada")  # This clears out the expired tokens.
        sign_in(page, token.token[:-1])
        expect(problem).to_have_text("That is not this cluster's token.")
        sign_in(page, token.token)
        expect(problem).to_contain_text(f"Your token {ending} at ")
    finally:
        sign_in(page, local.client.token)
        expect(button(page, "Sign out")).to_be_visible()
