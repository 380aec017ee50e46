"""That a job's output and the list of events are whole, or say what they leave out."""

import re
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect

from refab import Workflow
from support.browsers.dashboard import offline, section, until_exists, visit
from support.waiting import wait_until

COUNT_BYTES_READ = """() => {
  const real = ReadableStreamDefaultReader.prototype.read;
  window.bytesRead = 0;
  ReadableStreamDefaultReader.prototype.read = async function () {
    const result = await real.call(this);
    window.bytesRead += result.value?.length ?? 0;
    return result;
  };
}"""


@contextmanager
def hours_later(page, hours):
    """Sets the page's clock ahead, so that all the cluster's events look old to it."""
    page.evaluate("(ms) => { const real = Date.now; Date.now = () => real() + ms; }", hours * 3600_000)
    try:
        yield
    finally:
        page.reload()


def finished(local, command, **options):
    job = local.client.submit(command, **options).id
    local.client.wait(job)
    return job


def read_all_earlier_lines(page):
    earlier, output = page.get_by_role("button", name="Show earlier lines"), page.locator(".output")
    while earlier.is_visible():
        before = output.text_content()
        earlier.click()
        wait_until(lambda before=before: output.text_content() != before, "earlier lines")


def download(page):
    with page.expect_download() as started:
        page.get_by_role("button", name="Download").click()
    return Path(started.value.path()).read_bytes()


def types_shown(page):
    return page.locator("tbody tr > :nth-child(3)")


@pytest.mark.parametrize(("lines", "width"), [(1001, 4), (40_000, 8), (3, 150_000)])
def test_long_output_says_that_it_is_cut_and_can_be_read_and_downloaded_whole(page, local, lines, width):
    whole = "".join(f"é{number:0{width}}\n" for number in range(1, lines + 1))
    visit(page, f"jobs/{finished(local, ['seq', '-f', f'é%0{width}.0f', str(lines)])}")
    cut = page.get_by_text("This is only the end of the output.")

    expect(cut).to_be_visible()
    shown = page.locator(".output").text_content()
    assert whole.endswith(shown)
    assert 0 < len(shown) < len(whole)
    assert download(page) == whole.encode()
    read_all_earlier_lines(page)
    assert page.locator(".output").text_content() == whole
    expect(cut).to_be_hidden()


def test_output_that_just_fits_is_not_called_cut(page, local):
    visit(page, f"jobs/{finished(local, ['seq', '1000'])}")
    expect(page.locator(".output")).to_have_text(re.compile(r"^1\s2\s.*1000\s*$", re.DOTALL))
    expect(page.get_by_text("only the end")).to_be_hidden()


def test_live_output_that_outgrows_the_page_says_that_it_is_cut(page, local, tmp_path):
    job = local.client.submit(f"echo first; {until_exists(tmp_path / 'gate')}; seq 50000").id
    visit(page, f"jobs/{job}")
    expect(page.locator(".output")).to_have_text("first")
    (tmp_path / "gate").touch()
    expect(page.locator(".output")).to_contain_text("49999\n50000")
    expect(page.get_by_text("only the end")).to_be_visible()


def test_the_page_skips_output_that_it_would_not_keep(page, local, tmp_path):
    """The page meets the long line twice: when it catches up, and among the last lines when it is opened again."""
    size = 12_000_000
    job = local.client.submit(f"echo first; {until_exists(tmp_path / 'gate')}; printf %{size}s last").id
    visit(page, f"jobs/{job}")
    output = page.locator(".output")
    expect(output).to_have_text("first")
    page.evaluate(COUNT_BYTES_READ)
    with offline(page):
        (tmp_path / "gate").touch()
        local.client.wait(job)
    expect(output).to_have_text("last")
    visit(page, "api")
    visit(page, f"jobs/{job}")
    expect(output).to_have_text("last")

    expect(page.get_by_text("only the end")).to_be_visible()
    assert 0 < page.evaluate("bytesRead") < size
    page.reload()


def test_a_story_has_the_date_of_an_old_event_and_follows_a_job_that_failed_again_unseen(page, local):
    job = finished(local, ["false"])
    with hours_later(page, 48):
        visit(page, f"jobs/{job}")
        endings = section(page, "Story").get_by_role("row").filter(has_text="job-finished")
        expect(endings).to_have_count(1)
        with offline(page):
            local.client.rescue(job)
            local.client.wait(job)
        expect(endings).to_have_count(2)
        expect(endings.first).to_have_text(re.compile(r"^\d{4}-\d\d-\d\d "))


def test_a_nodes_page_goes_on_when_its_next_job_begins_between_two_requests(page, local, tmp_path):
    flow = Workflow("two jobs")
    flow.add("only", ["true"], pre=until_exists(tmp_path / "gate"), gpus=1)  # No node can run the second job.
    node = f"{local.client.submit_workflow(flow).id}.0"
    visit(page, f"jobs/{node}")
    expect(section(page, "Status")).to_contain_text("Waited")
    first_job = local.client.job(node).current_job

    def start_next_job_first(request):
        (tmp_path / "gate").touch()
        wait_until(lambda: local.client.job(node).current_job not in (first_job, None), "the node's next job")
        request.continue_()

    page.route("**/usage?*", start_next_job_first, times=1)
    expect(section(page, "Memory")).to_contain_text("It has not run yet.")
    expect(section(page, "Status")).not_to_contain_text("Waited")
    expect(page.locator("#trouble")).to_be_hidden()


def test_each_attempt_has_a_heading_also_among_earlier_lines(page, local):
    visit(page, f"jobs/{finished(local, 'seq 700; false', retries=2)}")
    headings = page.locator(".output .attempt")

    expect(headings).to_have_text(["Attempt 2", "Attempt 3"])
    read_all_earlier_lines(page)
    numbers = "".join(f"{number}\n" for number in range(1, 701))
    assert page.locator(".output").text_content() == "".join(f"Attempt {one}{numbers}" for one in (1, 2, 3))


def test_a_job_that_wrote_only_to_stderr_opens_on_that(page, local):
    visit(page, f"jobs/{finished(local, 'echo no such file >&2; false')}")
    expect(page.locator(".output")).to_have_text("no such file")
    expect(page.get_by_label("Stream")).to_have_value("stderr")
    assert download(page) == b"no such file\n"

    page.get_by_label("Stream").select_option("stdout")
    expect(page.locator(".output")).to_have_text("No output on stdout.")
    expect(section(page, "Output")).to_contain_text("It also wrote to stderr.")


def test_a_workflows_node_shows_the_output_of_its_job(page, local):
    flow = Workflow("one")
    flow.add("only", ["echo", "from the node"])
    visit(page, f"jobs/{local.client.submit_workflow(flow).id}.0")
    expect(page.locator(".output")).to_have_text("from the node")


def test_pause_holds_back_new_events_but_not_a_changed_filter(page, local):
    job = local.client.submit(["true"], hold=True).id
    visit(page, f"events?job={job}")
    expect(types_shown(page)).to_have_text(["job-held", "job-submitted"])

    page.get_by_label("Pause").check()
    page.get_by_label("Types").fill("job-submitted, job-finished")
    expect(types_shown(page)).to_have_text(["job-submitted"])
    local.client.cancel(job)
    for _ in range(2):  # The page asks this regularly, so it has had time to draw the new event.
        page.wait_for_event("response", lambda response: response.url.endswith("/whoami"))
    assert types_shown(page).all_inner_texts() == ["job-submitted"]
    page.get_by_label("Pause").uncheck()
    expect(types_shown(page)).to_have_text(["job-finished", "job-submitted"])


def test_a_filter_that_the_gateway_refuses_leaves_no_old_rows(page, local):
    visit(page, f"jobs/{local.client.submit(['true'], array='1-2', hold=True).id}")
    expect(page.locator("td.id")).to_have_count(2)
    page.get_by_label("After index").fill("x")
    expect(page.locator("#trouble")).to_contain_text(".x")
    expect(page.locator("td.id")).to_have_count(0)
    page.get_by_label("After index").fill("1")
    expect(page.locator("#trouble")).to_be_hidden()


def test_a_running_job_that_is_older_than_the_timeline_is_mentioned(page, local):
    job = local.await_state(local.client.submit(["sleep", "100"], function="gzip").id, "running").id
    visit(page, "jobs")
    with hours_later(page, 1):
        visit(page, "devices")
        expect(section(page, "Timeline")).to_contain_text("are not drawn. A longer period shows them.")
        page.get_by_label("Last").select_option("day")
        expect(page.locator(f"a[href='#/jobs/{job}'] rect.running")).to_be_attached()
        expect(section(page, "Timeline")).not_to_contain_text("not drawn")
    local.client.cancel(job)


def test_a_jobs_events_are_shown_however_old_they_are(page, local):
    job = finished(local, ["true"])
    visit(page, "jobs")
    with hours_later(page, 1):
        visit(page, "events")
        expect(page.get_by_text("No events match.")).to_be_visible()
        visit(page, f"events?job={job}&last=300")
        expect(types_shown(page).last).to_have_text("job-submitted")
        expect(page.get_by_label("Last")).to_be_hidden()


@pytest.mark.parametrize("types", ["type=job-started,job-exited", "type=job-started&type=job-exited"])
def test_several_types_and_a_region_from_the_page_of_devices_are_filters(page, local, types):
    job, without_device = finished(local, ["true"], function="gzip"), finished(local, ["true"])
    visit(page, "devices")
    region = page.locator(".region h2").inner_text()
    visit(page, f"events?{types}")
    expect(page.locator("tbody")).to_contain_text(f"job {without_device}, attempt 1")

    page.get_by_label("Device").fill(region)

    expect(page.locator("summary").first).to_contain_text(f"job {job}, attempt 1: exited")
    assert set(types_shown(page).all_inner_texts()) == {"job-started", "job-exited"}
    page.get_by_label("Device").fill("n1/fpga0/1")
    expect(page.get_by_text("No events match.")).to_be_visible()


@pytest.mark.parametrize(
    ("query", "advice"),
    [("type=job-exited,nonsense", "nonsense is not a type"), ("device=n1", "NODE/DEVICE"), ("job=x", "by its id")],
)
def test_a_mistake_in_a_filter_is_explained_in_place_of_the_rows(page, query, advice):
    visit(page, f"events?{query}")
    expect(page.locator(".card")).to_contain_text(advice)


def test_every_row_says_in_words_what_has_happened(page, local):
    local.refab("nodes", "cordon", "n1")
    local.refab("nodes", "uncordon", "n1")
    visit(page, "events?last=3600&type=node-,image-,core-,region-")
    expect(page.locator("tbody")).to_contain_text("n1 is ready (taints: cordoned)")
    texts = page.locator("summary").all_inner_texts()
    assert "mixed is added" in texts
    assert not [text for text in texts if len(text.split()) < 3]


def test_the_events_of_a_long_period_are_read_only_as_far_back_as_fills_the_page(page, local):
    finished(local, ["true"], array="1-160")
    with page.expect_request(lambda request: "mark_live" in request.url) as reading:
        visit(page, f"events?type=job-started,job-exited&last={30 * 86400}")

    expect(page.get_by_text("These are the latest 300.")).to_be_visible()
    [since] = parse_qs(urlsplit(reading.value.url).query)["since"]
    assert time.time() - int(since) < 86400
