"""An array's failures, changing and rescuing jobs, a job's GPU charts, and the page of accounts."""

import json
import re
from datetime import datetime, timedelta

import pytest
from playwright.sync_api import expect

from refab import BadInput, Client, Workflow
from refab_common.units import GIB, parse_duration, parse_size
from support.browsers.dashboard import button, changed_replies, section, send_dialog, signed_in_as, visit
from support.waiting import wait_until

CLUSTER = (
    "nodes: [{name: n1, cpus: 900, memory: 8G}, {name: n2, cpus: 2, memory: 8G, gpus: 1, labels: {kind: emulated}}]"
)
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def settings(gpu):
    return gpu.settings


@pytest.fixture(scope="module", autouse=True)
def other_user(local):
    local.client.set_namespace("elsewhere")
    local.client.add_user("other", namespaces="elsewhere")


def enabled_buttons(page):
    return page.locator(".title").get_by_role("button", disabled=False)


def test_an_arrays_failures_are_grouped_and_rescued_with_new_options(page, local, tmp_path):
    script = f"""[ -e {tmp_path}/mended ] && exit
    case $REFAB_ARRAY_INDEX in
      1) ;;
      2) echo '{MARKUP}' >&2; exit 3;;
      *) echo "cannot open input $REFAB_ARRAY_INDEX" >&2; exit 1;;
    esac"""
    array = local.client.submit(script, array="1-12", hold=True).id
    visit(page, f"jobs/{array}")
    expect(enabled_buttons(page)).to_have_text(["Release", "Cancel", "Change…"])
    expect(section(page, "Failures")).to_be_hidden()
    local.client.release(array)

    groups = page.locator(".failure-group")
    expect(groups).to_have_text(
        [re.compile("10 jobs.*cannot open input 3.*and 2 more"), re.compile(f"1 job.*{array}.2")]
    )
    expect(groups.last.locator("pre")).to_have_text(MARKUP)
    expect(groups.last.get_by_role("link")).to_have_attribute("href", f"#/jobs/{array}.2")
    expect(enabled_buttons(page)).to_have_text(["Rescue…"])
    with signed_in_as(page, local, "other"):
        expect(groups).to_have_text([re.compile("11 jobs.*may not read the output")])
        assert "cannot open" not in page.inner_text("main")
        expect(page.locator(".title button")).to_have_count(0)

    (tmp_path / "mended").touch()
    button(page, "Rescue…").click()
    send_dialog(page, "Rescue", {"Memory": "0.25g"})
    expect(page.locator("#feedback")).to_have_text(f"Rescued job {array}, with 11 jobs to run.")
    expect(page.locator(".title .badge")).to_have_text("succeeded")
    expect(section(page, "Failures")).to_be_hidden()
    expect(enabled_buttons(page)).to_have_count(0)
    assert local.client.job(f"{array}.2").spec.memory_bytes == GIB / 4


def test_a_change_sends_only_what_was_filled_in_and_a_refusal_keeps_the_form(page, local):
    job = local.client.submit(["sleep", "100"], hold=True, time="1h", retries=2).id
    visit(page, f"jobs/{job}")
    button(page, "Change…").click()
    expect(page.get_by_label("Time limit")).to_have_attribute("placeholder", "1h")
    problem = send_dialog(page, "Change", {}).get_by_role("alert")
    expect(problem).to_contain_text("at least one field")
    send_dialog(page, "Change", {"Name": MARKUP, "CPUs": "2", "Time limit": "-", "Memory": "lots"})
    expect(problem).to_contain_text("“lots” is not a size")
    send_dialog(page, "Change", {"Memory": "1G", "Reservation": "unknown"})
    expect(problem).to_contain_text("no reservation 'unknown'")
    send_dialog(page, "Change", {"Reservation": ""})

    expect(page.get_by_role("dialog")).to_have_count(0)
    expect(page.locator(".subject")).to_have_text(MARKUP)
    spec = local.client.job(job).spec
    assert (spec.cpus, spec.memory_bytes, spec.time_limit, spec.retries) == (2, GIB, None, 2)

    local.client.release(job)
    expect(page.locator(".title .badge")).to_have_text("running")
    button(page, "Change…").click()
    expect(page.get_by_role("dialog").locator("label")).to_have_text(["Name", "Time limit"])
    send_dialog(page, "Change", {"Time limit": "02:00:00"})
    expect(section(page, "Request")).to_contain_text("Time limit2h")
    expect(page.get_by_role("dialog")).to_have_count(0)
    local.client.cancel(job)


def test_a_user_changes_and_rescues_their_own_job(page, local):
    with signed_in_as(page, local, "other"):
        settings = json.loads((local.home / "client.json").read_text())
        client = Client(**settings | {"token": local.client.create_token("other").token})
        job = client.submit(["true"], begin="+1h").id
        visit(page, f"jobs/{job}")
        button(page, "Change…").click()
        send_dialog(page, "Change", {"Retries": "3"})
        expect(page.locator("#feedback")).to_have_text(f"Changed job {job}.")
        local.client.cancel(job)
        button(page, "Rescue…").click()
        send_dialog(page, "Rescue", {})
        expect(page.locator("#feedback")).to_have_text(f"Rescued job {job}, with 1 job to run.")
    assert (local.client.job(job).state, local.client.job(job).spec.retries) == ("pending", 3)


def test_a_change_that_reaches_only_some_jobs_says_so(page, local):
    array = local.client.submit(["sleep", "100"], array="1-3", cpus=500).id
    local.await_state(f"{array}.1", "running")
    visit(page, f"jobs/{array}")
    button(page, "Change…").click()
    dialog = send_dialog(page, "Change", {"Memory": "1G", "Time limit": "3h"})
    expect(dialog).to_contain_text(f"2 jobs ({array}.[2-3]): changed")
    expect(dialog).to_contain_text(f"1 job ({array}.1): changed --time; did not change --memory")
    button(dialog, "Close").click()
    local.client.cancel(array)


def test_a_workflow_is_rescued_from_its_own_page(page, local, tmp_path):
    flow = Workflow("flow")
    flow.add("check", ["test", "-e", str(tmp_path / "mended")])
    workflow = local.client.submit_workflow(flow).id
    local.await_state(workflow, "failed")
    visit(page, f"jobs/{local.client.graph(workflow).nodes[0].id}")
    expect(button(page, "Change…")).to_be_disabled()
    expect(button(page, "Rescue…")).to_have_count(0)

    (tmp_path / "mended").touch()
    visit(page, f"workflows/{workflow}")
    button(page, "Rescue…").click()
    send_dialog(page, "Rescue", {})
    expect(page.locator(".title .badge")).to_have_text("succeeded")


def test_sizes_and_durations_are_read_as_the_command_reads_them(page):
    read = """async ([name, texts]) => {
      const parse = (await import("./dashboard/forms/values.js"))[name];
      return texts.map((text) => { try { return parse(text); } catch { return null; } });
    }"""
    texts = ["512", "2G", "2 GB", "1.5gib", "3ki", "7b", ".5t", "200ms", "90s", "1h 30m", "01:30:00", "2-00:00:00"]
    texts += ["", "-1", "1,5G", "2x", "1:30", "1e3", "h", "1h30"]

    def expected(parse, text):
        try:
            return parse(text)
        except BadInput:
            return None

    for name, parse in (("parseSize", parse_size), ("parseDuration", parse_duration)):
        assert page.evaluate(read, [name, texts]) == [expected(parse, text) for text in texts]


def highest_value(chart, top):
    """The highest value of a chart's area, where `top` is the value of its highest grid line."""
    lines = chart.locator("line.grid").evaluate_all("(all) => all.map((it) => it.y2.baseVal.value)")
    return top * chart.locator("path.used").evaluate("(area) => area.getBBox().height") / (max(lines) - min(lines))


def test_a_jobs_gpu_memory_and_utilisation_are_charted_and_the_peak_is_a_lower_bound(page, local, gpu):
    job = gpu.run_job(local, share="20G", memory="15G", percent=60, busy_seconds=2)
    usage = job.attempts[-1].usage
    visit(page, f"jobs/{job.id}")
    memory, utilisation = section(page, "GPU memory"), section(page, "GPU utilisation")

    expect(memory).to_contain_text(re.compile("at least 15 GiB on one GPU, and a share of 20 GiB.*a lower bound"))
    expect(utilisation).to_contain_text(f"a mean utilisation of {int(usage.gpu_utilization * 100 + 0.5)}%")
    expect(memory.locator("svg text").last).to_have_text("24 GiB")
    assert highest_value(memory, top=24) == pytest.approx(15, rel=0.01)
    expect(utilisation.locator("svg text").last).to_have_text("100%")
    assert highest_value(utilisation, top=100) == pytest.approx(60, abs=15)


def test_only_a_measured_gpu_gets_charts(page, local):
    visit(page, f"jobs/{local.client.run(['true'], gpus=1, require='kind=emulated').id}")
    expect(section(page, "GPU memory")).to_contain_text("emulated, so nothing is measured")
    visit(page, f"jobs/{local.client.run(['true']).id}")
    expect(section(page, "Memory")).to_contain_text(re.compile("peak|No samples"))
    expect(section(page, "GPU memory")).to_be_hidden()


def test_the_accounts_agree_with_the_command_and_cover_only_the_users_namespaces(page, local):
    local.client.run(["sleep", "0.5"], cpus=900)
    wait_until(lambda: not local.client.jobs(state="running"), "the end of all jobs")
    [row] = local.json("accounting")
    visit(page, "accounting")
    cells = section(page, "Totals").get_by_role("cell")
    expect(cells).to_contain_text([row["key"], str(row["jobs"]), f"{row['cpu_hours']:.2f}"])
    expect(section(page, "Over time").locator("rect").last).to_be_visible()
    page.get_by_label("Chart").select_option("FPGA hours")
    expect(section(page, "Over time")).to_contain_text("No user has had FPGA hours")

    with signed_in_as(page, local, "other"):
        expect(page.get_by_text("Only your namespaces are counted: elsewhere.")).to_be_visible()
        expect(section(page, "Totals")).to_contain_text("No user has had anything")


def test_two_hundred_users_are_charted_by_day(page, local):
    local.client.run(["true"])
    three_days_ago = (datetime.now().astimezone() - timedelta(days=3)).replace(hour=0, minute=0, second=0)

    def multiply(reply):
        rows = [reply["rows"][-1] | {"key": f"user-{number}", "cpu_hours": number} for number in range(1, 201)]
        if "start" in rows[0]:
            rows.append(rows[-1] | {"start": three_days_ago.isoformat(), "cpu_hours": 5})
        return {"rows": rows, "is_complete": False}

    visit(page, "")
    with changed_replies(page, "accounting", multiply):
        visit(page, "accounting?last=7d")
        chart = section(page, "Over time")
        expect(chart.locator(".legend span")).to_have_text([*(f"user-{200 - at}" for at in range(6)), "194 more"])
        expect(chart.locator("rect").first).to_have_text(re.compile(f"^{three_days_ago:%-d %b}t?, user-200: 5.00 CPU"))
        expect(chart.locator("rect").last).to_contain_text(f"194 more: {sum(range(195)):,}.00 CPU hours")
        expect(page.get_by_text("1 to 50 of 200")).to_be_visible()
        expect(page.get_by_text("still being counted")).to_be_visible()
        page.get_by_label("User", exact=True).fill("user-77")
        expect(chart.locator(".legend span")).to_have_text(["user-77"])
        expect(page.locator("td.name")).to_have_text(["user-77"])
