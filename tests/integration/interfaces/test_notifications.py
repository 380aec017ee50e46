"""Notifications from a real cluster, received by a real mail server and a real web server."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from refab import BadInput, Client, Refused, Workflow
from refab_common.units import MIB
from refab_ops.local_cluster.ports import free_port
from refab_ops.programs.nats_binary import find_nats_server
from support.cluster import LocalCluster, fetch
from support.receivers.notifications import Receivers
from support.waiting import wait_until

CLUSTER = """
nodes:
  - name: n1
    cpus: 8
    memory: 8G
    devices: [{name: fpga0, driver: emulated, type: emu, load_time: 1ms, fail_loads: 100}]
images: [{name: mixed, type: emu, functions: {gzip: 2}}, {name: other, type: emu, functions: {sha256: 2}}]
"""
FAILS = ["sh", "-c", "echo not this; seq 100 >&2; echo 'ValueError: @channel' >&2; exit 3"]


@pytest.fixture(scope="module")
def receivers():
    with Receivers() as servers:
        yield servers


@pytest.fixture(scope="module")
def local(tmp_path_factory, receivers):
    home = tmp_path_factory.mktemp("home")
    channels = {
        "mail": {"url": receivers.mail_url + "{address}", "address": "{user}@example.org"},
        "hook": {"url": receivers.webhook_url + "hook"},
        "chat": {"url": receivers.chat_url + "{address}", "addresses": {"ana": "anastoken"}},
    }
    operators = {"ops": {"url": receivers.webhook_url + "ops"}}
    file = {"channels": channels, "operator_channels": operators, "alert_interval": "1s", "low_disk": "1000T"}
    (home / "notifications.yaml").write_text(yaml.safe_dump(file, sort_keys=False))
    (home / "notifications.yaml").chmod(0o600)
    with LocalCluster(home, CLUSTER) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def ana(local):
    local.client.add_user("ana", unix_user=local.client.whoami().user.unix_user)
    return Client(local.client.url, local.client.create_token("ana").token)


def titles(local, receivers, *names):
    """Returns the titles of all messages about these, once a later job's mail shows that no more are on their way."""
    last = local.client.submit(["true"], notify="end").id
    receivers.await_about(f"Job {last} (true) succeeded")
    wait_until(lambda: not any(one.waiting for one in local.client.notification_channels()), "the queue to be empty")
    return [[one.title.rpartition(") ")[2] for one in receivers.received if f"({name})" in one.title] for name in names]


@contextmanager
def frozen(local, part):
    os.kill(pid := local.pid(part), signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@contextmanager
def scratch_bus(folder):
    port = free_port()
    options = [
        "--jetstream",
        "--addr",
        "127.0.0.1",
        "--port",
        str(port),
        "--store_dir",
        folder,
        "--log",
        folder / "log",
    ]
    with subprocess.Popen([find_nats_server(), *options]) as server:
        try:
            wait_until(lambda: (folder / "log").exists() and "is ready" in (folder / "log").read_text(), "NATS")
            yield f"nats://127.0.0.1:{port}"
        finally:
            server.kill()


def test_the_owner_hears_the_cause_the_peak_and_the_last_lines_by_mail_webhook_and_chat(ana, receivers):
    job = ana.submit(FAILS, name="train", notify="end,fail", notify_via=["mail", "hook", "chat"])
    assert job.warnings == ()
    messages = receivers.await_about(f"Job {job.id} (train) failed", 3)
    assert sorted(one.to for one in messages) == ["/hook", "/hooks/anastoken", "ana@example.org"]
    for message in messages:
        body = message.body.replace("\u200b", "")
        assert f"Cause: {ana.job(job.id).reason.message}" in body
        assert re.search(r"Peak memory: (at least )?[0-9.]+ ?\w+, of", body)
        assert re.search(r"stderr:\s+92\s+93.*100\s+ValueError: @channel", body, re.DOTALL)
        assert "not this" not in body
        assert ("@channel" in message.body) == (message.to == "ana@example.org")


def test_each_occasion_is_announced_only_if_it_was_asked_for(local, receivers):
    client = local.client
    local.refab("submit", "--name", "everything", "--notify", "all", "--retries", "1", "--", "false")
    client.submit(["true"], name="fine", notify="fail")
    client.submit(["false"], name="silent")
    client.submit(["true"], name="stuck", notify="fail", folder="/no/such/folder")
    client.submit(["true"], name="paused", notify="end,fail", hold=True)
    client.cancel(client.submit(["true"], name="unwanted", notify="fail", hold=True).id)
    client.cancel(client.submit(["true"], name="dropped", notify="end", hold=True).id)
    receivers.await_about("(everything) failed")
    receivers.await_about("(stuck) is held")
    assert titles(local, receivers, "everything", "fine", "silent", "stuck", "paused", "unwanted", "dropped") == [
        ["has started", "will run again", "failed"],
        *([], [], ["is held"], [], [], ["was cancelled"]),
    ]


def test_an_array_sends_one_summary_and_another_after_a_rescue(local, receivers):
    script = 'echo "bad $REFAB_ARRAY_INDEX" >&2; test $((REFAB_ARRAY_INDEX % 10)) != 0'
    array = local.client.submit(script, array="1-40", name="sweep", notify="all").id
    [summary] = receivers.await_about(f"Array {array} (sweep) failed")
    assert re.search(r"Jobs: .*36 succeeded.*4 failed.*Highest peak memory: .*bad 10", summary.body, re.DOTALL)
    local.client.rescue(array)
    receivers.await_about(f"Array {array} (sweep) failed", 2)
    assert titles(local, receivers, "sweep") == [["has started", "failed", "failed"]]


@pytest.mark.parametrize(
    ("size", "peak"),
    [
        (300, r"memory: .*\(job \d+\.300\)\n"),
        pytest.param(510, r"memory among 500 of its jobs: .* Others may have used more", marks=pytest.mark.heavy),
    ],
)
def test_the_summary_of_an_array_has_the_highest_peak_or_says_that_it_may_not(local, receivers, size, peak):
    script = f"test $REFAB_ARRAY_INDEX != {size} || dd if=/dev/zero of=/dev/null bs=64M count=1"
    array = local.client.submit(script, array=f"1-{size}", name="large", notify="end").id
    [summary] = receivers.await_about(f"Array {array} (large) succeeded")
    assert re.search(f"Highest peak {peak}", summary.body)


def test_an_array_or_a_workflow_that_needs_its_owner_says_so(local, receivers):
    local.client.submit(["true"], array="1-3", name="lost", notify="fail", folder="/no/such/folder")
    flow = Workflow("waiting")
    flow.add("last", ["true"], parents=flow.add("first", ["true"], folder="/no/such/folder"))
    local.client.submit_workflow(flow, notify="fail")
    for name in ("lost", "waiting"):
        assert "/no/such/folder" in receivers.await_about(f"({name}) is held")[0].body
    assert titles(local, receivers, "lost", "waiting") == [["is held"], ["is held"]]


def test_a_workflow_sends_one_summary_for_itself_and_its_jobs(local, receivers, tmp_path):
    nodes = {"a": {"command": "true", "notify": "end"}, "b": {"command": FAILS, "parents": "a"}}
    (tmp_path / "flow.yaml").write_text(yaml.safe_dump({"name": "flow", "notify": ["begin"], "nodes": nodes}))
    local.refab("submit", "flow.yaml", cwd=tmp_path)
    built = Workflow("built")
    built.add("only", ["true"])
    local.client.submit_workflow(built, notify="end", notify_via="hook")
    [summary] = receivers.await_about("(flow) failed")
    assert re.search(r"1 succeeded.*1 failed.*Cause: .*ValueError", summary.body, re.DOTALL)
    assert receivers.await_about("(built) succeeded")[0].to == "/hook"
    assert titles(local, receivers, "flow", "built", "a") == [["has started", "failed"], ["succeeded"], []]


def test_notify_none_silences_a_dag_whose_submit_files_ask_for_a_message(local, receivers, tmp_path):
    (tmp_path / "a.sub").write_text("executable = /bin/false\nnotification = Error\nqueue\n")
    (tmp_path / "flow.dag").write_text("JOB a a.sub\n")
    silent = local.json("submit", "--name", "silent", "--notify", "none", "flow.dag", cwd=tmp_path)["id"]
    local.await_state(silent, "failed")
    local.refab("submit", "--name", "loud", "flow.dag", cwd=tmp_path)
    receivers.await_about("(loud) failed")
    assert titles(local, receivers, "silent", "loud") == [[], ["failed"]]


def test_sbatch_mails_the_owner_and_not_the_address_in_the_script(local, receivers, tmp_path):
    script = "#!/bin/sh\n#SBATCH --mail-type=FAIL --mail-user=eve@example.org\necho broken >&2; exit 1\n"
    (tmp_path / "job.sh").write_text(script)
    sbatch = Path(local.refab("slurm-path").stdout.strip()) / "sbatch"
    done = subprocess.run([sbatch, "job.sh"], cwd=tmp_path, env=local.env, capture_output=True, text=True, check=True)
    assert "--mail-user: this address is ignored" in done.stderr
    [mail] = receivers.await_about("(job.sh) failed")
    assert mail.to == f"{local.client.whoami().user.name}@example.org"
    assert re.search(r"Last lines of output:\s+broken", mail.body)


def test_users_choose_only_among_the_operators_channels(local, ana, receivers):
    assert [(one.name, one.is_default) for one in ana.notification_channels()] == [
        *(("mail", True), ("hook", False), ("chat", False))
    ]
    for channel in (receivers.webhook_url, "eve@example.org", "ops"):
        with pytest.raises(BadInput, match=r"only operators set addresses|choose among mail, hook, chat"):
            ana.submit(["true"], notify="end", notify_via=channel)
    with pytest.raises(Refused):
        ana.send_test_notification("mail")
    assert "no effect without" in ana.submit(["true"], notify_via="chat").warnings[0]
    assert "chat has no address for" in local.client.submit(["true"], notify="end", notify_via="chat").warnings[0]


def test_an_operator_tests_a_channel(local, ana, receivers):
    assert local.client.send_test_notification("chat", "ana").problem is None
    assert [one.to for one in receivers.about("channel chat works")] == ["/hooks/anastoken"]


def test_the_alert_rules_use_only_metrics_and_labels_that_exist(local):
    rules = yaml.safe_load((Path(__file__).parents[3] / "deploy/alerts.yml").read_text())["groups"][0]["rules"]

    def scrape():
        families = text_string_to_metric_families(fetch(local, "/metrics"))
        samples = [sample for family in families for sample in family.samples]
        up = {sample.labels["service"] for sample in samples if sample.name == "refab_up" and sample.value}
        labels = {sample.name: sample.labels.keys() for sample in samples}
        return {"notifier", "worker:n1"} <= up and "refab_notifications_waiting" in labels and labels

    labels = wait_until(scrape, "a scrape that every part answers")
    named = [(rule, name) for rule in rules for name in re.findall(r"refab_\w+", rule["expr"])]
    assert len(named) >= len(rules)
    for rule, name in named:
        used = re.findall(r"(?:\{|\$labels\.)(\w+)", rule["expr"] + rule["annotations"]["summary"])
        assert labels[name] >= set(used), rule["alert"]


def test_operators_hear_of_disks_that_are_low_in_one_message(local, receivers):
    alerts = receivers.await_about("The disk of gateway is nearly full")
    assert [one.to for one in alerts] == ["/ops"]
    assert len(receivers.await_about("The disk of worker:n1 is nearly full")) == 1


@pytest.mark.heavy
def test_deliveries_are_retried_survive_a_restart_and_hold_up_no_job(local, receivers):
    receivers.is_refusing = True
    try:
        assert local.client.run(["true"], name="refused", notify="end").state == "succeeded"
        wait_until(lambda: receivers.refusals >= 2, "a retry")
        findings = local.json("doctor", check=False)["findings"]
        assert any("waiting for mail" in one["message"] and one["level"] == "warning" for one in findings)
        assert local.refab("notifications", "test", "--channel", "hook", check=False).returncode == 1
        with frozen(local, "notifier"):
            unseen = local.client.submit(["true"], name="unseen", notify="end")
            assert "the notifier does not answer" in unseen.warnings[0]
            local.await_state(unseen.id, "succeeded")
            os.kill(local.pid("notifier"), signal.SIGKILL)
    finally:
        receivers.is_refusing = False
    receivers.await_about("(refused) succeeded")
    assert titles(local, receivers, "refused", "unseen") == [["succeeded"], ["succeeded"]]


@pytest.mark.heavy
def test_nothing_is_sent_twice_after_a_wiped_bus_or_a_restore(local, receivers, tmp_path):
    local.client.run(["false"], name="before", notify="all", retries=1)
    held = local.client.submit(["true"], name="after", notify="end", hold=True).id
    twice = local.client.submit(["true"], name="twice", notify="end", hold=True).id
    expected = ["has started", "will run again", "failed"]
    assert titles(local, receivers, "before") == [expected]
    local.refab("backup", tmp_path / "backup")
    local.refab("down")
    shutil.rmtree(local.home / "data/nats")
    local.up()
    assert titles(local, receivers, "before") == [expected]

    local.client.release(twice)
    receivers.await_about("(twice) succeeded")
    local.refab("down")
    local.refab("restore", tmp_path / "backup", "--force")
    local.up()
    local.await_state(twice, "succeeded")  # It ends a second time, because the worker still has its result.
    assert titles(local, receivers, "before", "twice") == [expected, ["succeeded"]]

    # A backup does not hold the notifier's database, so a new machine starts without one.
    local.refab("down")
    shutil.rmtree(local.home / "data/notifier")
    local.refab("restore", tmp_path / "backup", "--force")
    local.up()
    assert titles(local, receivers, "before", "twice", "after") == [expected, ["succeeded"], []]
    local.client.release(held)
    receivers.await_about("(after) succeeded")


@pytest.mark.heavy
def test_a_replay_sends_nothing(local, receivers, tmp_path):
    local.client.run(["true"], name="replayed", notify="begin,end")
    assert titles(local, receivers, "replayed") == [["has started", "succeeded"]]
    (export := tmp_path / "export.jsonl").write_text(local.refab("events", "export").stdout)
    local.refab("events", "replay", export, "--verify")
    with scratch_bus(tmp_path) as url:
        local.refab("events", "replay", export, "--into", url)
        variables = {"REFAB_NATS_URL": url, "REFAB_DATA_DIR": str(tmp_path / "data")}
        variables["REFAB_NOTIFICATIONS_FILE"] = str(local.home / "notifications.yaml")
        command = [sys.executable, "-m", "refab_cli", "serve", "notifier"]
        done = subprocess.run(command, env=local.env | variables, capture_output=True, text=True, timeout=60)
    assert (done.returncode, "sends nothing for a replay" in done.stderr) == (1, True)
    assert titles(local, receivers, "replayed") == [["has started", "succeeded"]]


@pytest.mark.heavy
def test_operators_hear_of_a_quarantine_and_an_unreachable_node(local, receivers):
    local.refab("down")
    local.env |= {"REFAB_HEARTBEAT_INTERVAL": "500ms", "REFAB_UNREACHABLE_AFTER": "3s"}
    local.up()
    jobs = [local.client.submit(["true"], function=name).id for name in ("gzip", "sha256")]
    assert receivers.await_about("Quarantine: ")[0].to == "/ops"
    for job in jobs:
        local.client.cancel(job)
    with frozen(local, "worker:n1"):
        assert [one.to for one in receivers.await_about("The node n1 is unreachable")] == ["/ops"]


@pytest.mark.heavy
def test_a_full_disk_is_reported_even_if_it_is_the_notifiers_own_and_no_message_is_lost(local, receivers):
    folder = local.home / "data/notifier"
    on_small_disk = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=80m tmpfs "$0" && exec "$@"', folder]
    if subprocess.run([*on_small_disk, "true"]).returncode:
        pytest.skip("this machine allows no mount")
    local.refab("down")
    subprocess.run([*on_small_disk, sys.executable, "-m", "refab_cli", "up", "--detach"], env=local.env, check=True)
    titles(local, receivers)
    ballast = Path(f"/proc/{local.pid('notifier')}/root{folder}/ballast")
    with pytest.raises(OSError, match="No space left"):
        ballast.write_bytes(bytes(80 * MIB))
    assert local.client.run(["true"], name="meanwhile", notify="end").state == "succeeded"
    assert [one.to for one in receivers.await_about("The disk of notifier is full")] == ["/ops"]
    wait_until(lambda: "cannot write" in str(local.client.notification_channels()[0].problem), "the database to fail")
    ballast.unlink()
    assert titles(local, receivers, "meanwhile") == [["succeeded"]]
