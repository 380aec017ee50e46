"""The page that describes the HTTP API."""

import json
import os
import re
import subprocess

from playwright.sync_api import expect

from support.browsers.dashboard import section, visit
from support.programs.debian_packages import find_program


def open_route(page, summary):
    visit(page, "")
    visit(page, "api")
    route = page.locator(".card > details").filter(has=page.get_by_text(summary, exact=True))
    route.locator("> summary").click()
    return route


def field(route, name):
    return route.get_by_role("listitem").filter(has=route.page.locator(f"> div > b > code:text-is('{name}')")).first


def run_as_printed(local, example):
    """Returns what the command printed. curl's settings file makes it fail if the gateway refuses the request."""
    (local.home / ".curlrc").write_text("fail-with-body\n")
    path = f"{find_program('curl').parent}:{os.defpath}"
    variables = {"PATH": path, "CURL_HOME": str(local.home), "REFAB_TOKEN": local.client.token}
    if authority := local.env.get("REFAB_TLS_CA"):
        variables["CURL_CA_BUNDLE"] = authority  # The page says to set this.
    command = example.inner_text()
    result = subprocess.run(["sh", "-c", command], env=variables, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, f"{command}\n{result.stdout}"
    return result.stdout


def test_fields_and_parameters_have_descriptions_and_units(page):
    route = open_route(page, "Submit a job or an array")
    expect(field(route, "spec")).to_contain_text("What the job runs, and what it asks for.")
    route.get_by_text("Fields of JobSpecInput").click()
    expect(field(route, "memory_bytes")).to_contain_text("in bytes")
    expect(field(route, "time_limit")).to_contain_text("in seconds")

    route = open_route(page, "Read a job's terminal")
    expect(field(route, "patience")).to_contain_text(re.compile("The longest time to wait.*in seconds, by default 0"))


def test_required_fields_come_first(page):
    # In this route's model, the required fields are declared after optional fields.
    route = open_route(page, "Start a draft as a workflow")
    names = route.get_by_role("list").first.locator("> li > :first-child")
    expect(names.first).to_have_text("draft required")
    is_required = [name.endswith(" required") for name in names.all_text_contents()]
    assert is_required == sorted(is_required, reverse=True)
    assert not is_required[-1]


def test_the_first_curl_example_runs_a_job(page, local):
    visit(page, "api")
    reply = json.loads(run_as_printed(local, section(page, "Try it").locator("pre")))
    local.await_state(reply["id"], "succeeded")
    assert local.client.logs(reply["id"]) == b"hello\n"


def test_every_curl_example_works_as_printed(page, local):
    visit(page, "")
    visit(page, "api")
    routes = page.locator(".card > details")
    routes.first.wait_for()
    routes.evaluate_all("(all) => all.forEach((details) => (details.open = true))")
    expect(routes.locator("> .nested")).to_have_count(routes.count())

    examples = routes.locator(".example").all()
    assert len(examples) > 20
    for example in examples:
        run_as_printed(local, example)
