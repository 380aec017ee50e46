"""One live run with reprogramming, a retry and a killed scheduler, and all that can be done with its events."""

import asyncio
import json
import os
import re
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path

import pytest
from typer.testing import CliRunner

from refab_cli.main import app
from refab_common.bus.connection import connect
from refab_common.bus.streams import CONTROL_STREAM
from refab_common.errors import Refused
from refab_ops.local_cluster.home import HomePaths
from refab_ops.local_cluster.identity import bus_settings
from refab_replay.testing import replayed
from support.cluster import LocalCluster
from support.waiting import wait_until

pytestmark = pytest.mark.heavy

CLUSTER = """
nodes:
  - name: n1
    cpus: 2
    devices: [{name: fpga0, driver: emulated, type: emu, load_time: 300ms}, {name: idle, driver: emulated, type: odd}]
images:
  - {name: zip, type: emu, functions: {gzip: 2}}
  - {name: sum, type: emu, functions: {sha256: 1}}
"""
EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replay")
    with LocalCluster(folder / "home", CLUSTER, {"REFAB_SNAPSHOT_INTERVAL": "1s"}) as live:
        client, live.folder = live.client, folder
        wait_until(lambda: knows_the_node(client), "the scheduler to hear of the node")
        script = "echo ran >> runs; test $REFAB_ATTEMPT = 2"
        live.retried = client.submit(script, function="gzip", retries=1, folder=folder, env={"TOKEN": "hunter2"}).id
        client.wait(live.retried)
        live.blocker = client.submit("until test -e go; do sleep 0.02; done", cpus=2, folder=folder).id
        live.await_state(live.blocker, "running")
        live.behind = client.submit(["true"], function="sha256").id
        live.array = client.submit(["true"], array="1-40").id
        live.held = client.submit(["true"], hold=True).id
        live.kill("scheduler")
        client.release(live.held)
        (folder / "go").touch()
        assert client.wait(live.behind, live.array, live.held, timeout=120).jobs["succeeded"] == 42
        missing = client.submit(["true"], function="missing").id
        wait_until(lambda: client.why(missing).code == "no-image", "the accelerator's verdict")
        wait_until(lambda: not any(node.cpus.used for node in client.nodes()), "every allocation to be released")
        live.export = folder / "events.jsonl"
        await_snapshots(live)  # All that came before them has been published.
        live.export.write_text(refab(live, "events", "export"))
        yield live


def knows_the_node(client):
    """Until the scheduler does, a job's wait has another cause."""
    changes = {event["id"] for event in client.events(types="node-changed")}
    steps = [event for event in client.events(types="step-recorded") if event["source"].startswith("scheduler/")]
    return any(changes.intersection(map(str, step["data"]["inputs"])) for step in steps)


def await_snapshots(live):
    since, wanted = time.time(), {"scheduler", "inventory", "accelerator", "worker"}

    def taken():
        stored = live.client.events(types="core-restored", since=since)
        return {event["data"]["core"] for event in stored if datetime.fromisoformat(event["time"]).timestamp() > since}

    wait_until(lambda: taken() >= wanted, "new snapshots")


def refab(live, *words):
    result = CliRunner().invoke(app, list(map(str, words)), env={"REFAB_HOME": str(live.home)}, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def on_bus(live, action):
    async def run():
        async with await connect(bus_settings(HomePaths(live.home)), "test") as client:
            return await action(client.jetstream())

    return asyncio.run(run())


def test_it_replays_to_the_same_jobs_and_devices_and_verifies_without_a_cluster(live, tmp_path):
    command = [sys.executable, "-m", "refab_cli", "events", "replay", live.export, "--verify", "--json"]
    elsewhere = os.environ | {"REFAB_HOME": str(tmp_path)}

    report = json.loads(subprocess.run(command, env=elsewhere, cwd=tmp_path, capture_output=True, check=True).stdout)

    assert report["jobs"] == json.loads(refab(live, "jobs", "--json"))
    assert report["devices"] == json.loads(refab(live, "devices", "--json"))
    assert (report["difference"], report["skipped"]) == (None, {})
    events = [json.loads(line) for line in live.export.read_text().splitlines()]
    assert {"device-reprogrammed", "job-requeued"} <= {event["type"] for event in events}
    assert any(event["data"].get("away") for event in events if event["source"].startswith("scheduler/"))
    assert ((live.folder / "runs").read_text(), list(tmp_path.iterdir())) == ("ran\nran\n", [])


def test_events_are_filtered_by_node_device_and_time(live):
    def export(*options):
        return [json.loads(line) for line in refab(live, "events", "export", *options).splitlines()]

    def started(*options):
        return {event["data"]["job"] for event in export("--type", "job-started", *options)}

    assert len(started("--node", "n1")) == 44
    assert started("--device", "n1/fpga0") == {live.retried, live.behind}
    assert {event["type"] for event in export("--device", "n1/idle")} == {"node-reported", "node-changed"}
    assert export("--node", "n2") == []
    (blocker,) = export("--job", live.blocker, "--type", "job-submitted")
    assert started("--until", blocker["time"]) == {live.retried}
    assert live.retried not in started("--since", blocker["time"])
    tail = refab(live, "events", "tail", "--device", "n1/fpga0", "--since", "1h", "--until", blocker["time"])
    assert tail.count('"type":"device-reprogrammed"') == 1


def test_a_story_follows_causes_across_the_services(live):
    story = json.loads(refab(live, "events", "story", live.retried, "--json"))

    by_id, chain = {event["id"]: event for event in story}, [next(e for e in story if e["type"] == "job-started")]
    while cause := by_id.get(chain[0].get("cause")):
        chain.insert(0, cause)
    assert {event["source"].partition("/")[0] for event in chain} == {
        "scheduler",
        "accelerator",
        "inventory",
        "worker:n1",
    }
    assert [chain[0]["type"], chain[-1]["text"]] == ["allocation-failed", f"job {live.retried}, attempt 1, on n1"]
    table = refab(live, "events", "story", live.retried)
    assert re.search(r"accelerator +device-reprogrammed +\d+ +n1/fpga0/0 got zip", table)


def test_why_splits_a_wait_into_timed_causes(live):
    def causes(id):
        waited, job = json.loads(refab(live, "why", id, "--json"))["waited"], live.client.job(id)
        ran = sum(attempt.ended_at - attempt.started_at for attempt in job.attempts[:-1])
        assert waited["seconds"] == pytest.approx(job.attempts[-1].started_at - job.submitted_at - ran, abs=1e-4)
        return {part["cause"]: part for part in waited["parts"]}

    assert causes(live.retried).keys() == {"load", "dispatch"}
    assert causes(live.retried)["load"]["seconds"] >= 0.2
    assert causes(f"{live.array}.40")["outage"]["detail"] == "the scheduler was down"
    assert "jobs-ahead" in causes(f"{live.array}.40")
    assert "held" in causes(live.held)
    assert re.search(r"Waited .*\n.*load +", refab(live, "why", live.retried), re.DOTALL)
    assert json.loads(refab(live, "why", live.array, "--json"))["waited"] is None


def test_a_redacted_export_verifies(live, tmp_path):
    (file := tmp_path / "redacted").write_text(text := refab(live, "events", "export", "--redact"))

    owner = live.client.job(live.retried).owner
    assert not re.search(rf"hunter2|REFAB_ATTEMPT|{live.folder.name}|\b{owner}\b|\"environment\":\"", text)
    assert [job.state for job in replayed(file).jobs()] == [job.state for job in live.client.jobs()]


def test_into_refuses_a_live_cluster(live, monkeypatch):
    bus = bus_settings(HomePaths(live.home))
    with pytest.raises(Refused, match="may be a cluster's bus"):
        refab(live, "events", "replay", live.export, "--into", bus.nats_url)
    monkeypatch.setenv("REFAB_NATS_CREDENTIALS", str(bus.nats_credentials))
    with pytest.raises(Refused, match="this is a cluster's bus"):
        refab(live, "events", "replay", live.export, "--into", bus.nats_url)

    assert (live.folder / "runs").read_text() == "ran\nran\n"


def test_the_example_consumer_reads_the_live_bus_and_a_scratch_one(live, nats_server, tmp_path, monkeypatch):
    monkeypatch.setenv("REFAB_NATS_CREDENTIALS", str(nats_server.secrets.service_file))
    events = [json.loads(line) for line in live.export.read_text().splitlines()]
    finished = [f"{event['data']['job']} succeeded\n" for event in events if event["type"] == "job-finished"]
    seconds = live.client.job(live.retried).attempts[0].started_at - live.client.job(live.retried).submitted_at
    began = time.monotonic()
    refab(live, "events", "replay", live.export, "--into", nats_server.url, "--speed", 20)
    assert time.monotonic() - began >= seconds / 20
    refab(live, "events", "replay", live.export, "--into", nats_server.url)

    added = json.loads(refab(live, "observers", "add", "example", "--out", tmp_path / "it.creds", "--json"))
    for bus in ([*added["bus_urls"], added["file"]], [nats_server.url, nats_server.secrets.service_file]):
        with subprocess.Popen(
            [sys.executable, EXAMPLES / "consumer.py", *bus], stdout=subprocess.PIPE, text=True
        ) as one:
            try:
                assert [one.stdout.readline() for _ in finished] == finished
            finally:
                one.kill()
    assert len(finished) == 44


def test_an_export_stays_replayable_when_old_events_are_gone(live, tmp_path):
    client, file = live.client, tmp_path / "late"
    file.write_text(refab(live, "events", "export", "--since", "1s", "--replayable"))
    assert list(replayed(file).devices()) == list(client.devices())

    async def expire_all_but_five(jetstream):
        for most in (5, -1):
            await jetstream.update_stream((await jetstream.stream_info(CONTROL_STREAM)).config, max_msgs=most)

    on_bus(live, expire_all_but_five)

    await_snapshots(live)
    client.wait(id := client.submit(["true"], function="gzip").id)
    wait_until(lambda: list(client.events(job=id, types="allocation-released")), "the release")
    await_snapshots(live)
    file.write_text(refab(live, "events", "export"))

    assert file.read_text().count('"type":"job-submitted"') == 1
    outcome = replayed(file)
    assert list(outcome.jobs()) == client.jobs()[-2:]
    assert list(outcome.devices()) == list(client.devices())
    assert json.loads(refab(live, "why", live.retried, "--json"))["waited"] is None
