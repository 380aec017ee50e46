"""What outside consumers get from a live cluster, as the CloudEvents SDK for Python reads it."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import nats
import pytest

from refab_ops.local_cluster.ports import free_port
from support.cluster import LocalCluster
from support.programs.tools import installed_once
from support.waiting import wait_until

RECEIVER = Path(__file__).parents[2] / "examples/cloudevents_receiver.py"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("home"), "nodes: [{name: lab.1, cpus: 2}]") as cluster:
        cluster.client.run("true", array="1-5", folder="/")
        yield cluster


def test_the_sdk_reads_each_forwarded_event(cluster, tmp_path):
    pip = [sys.executable, "-m", "pip", "--python", None, "install", "--quiet", "cloudevents==2.2.0"]
    python = installed_once("cloudevents", [sys.executable, "-m", "venv", "--without-pip", None], pip) / "python"
    port, printed = free_port(), tmp_path / "printed"
    forward = ["events", "forward", f"http://127.0.0.1:{port}", "--since", "1h"]
    with (
        printed.open("w") as output,
        subprocess.Popen([python, RECEIVER, str(port)], stdout=output, stderr=subprocess.DEVNULL) as receiver,
        subprocess.Popen([sys.executable, "-P", "-m", "refab_cli", *forward], env=cluster.env) as forwarder,
    ):
        try:
            wait_until(lambda: printed.read_text().count(" job-finished ") == 5, "the stored events")
            cluster.client.run("true", folder="/")
            wait_until(lambda: printed.read_text().count(" job-finished ") == 6, "the live events")
            expected = {event["id"] for event in cluster.client.events() if event["type"] != "step-recorded"}
            wait_until(lambda: expected <= {line.partition(" ")[0] for line in printed.read_text().splitlines()}, "all")
            forwarder.terminate()
            assert cluster.json(*forward, "--type", "job-finished", "--until", "0s") == {"sent": 6}
        finally:
            forwarder.terminate()
            receiver.terminate()


def test_an_observer_finds_every_message_labelled_as_a_batch(cluster):
    observer = cluster.client.add_observer("labels")
    (credential := cluster.home / "labels.creds").write_text(observer.credential)

    async def read_all(stream):
        async with await nats.connect(observer.bus_urls[0], user_credentials=str(credential)) as client:
            jetstream = client.jetstream(timeout=60)
            last = (await jetstream.stream_info(stream)).state.last_seq
            return [await jetstream.get_msg(stream, number + 1) for number in range(last)]

    for stream in ("REFAB_EVENTS", "REFAB_STEPS"):
        messages = wait_until(lambda stream=stream: asyncio.run(read_all(stream)), f"messages in {stream}")
        assert {one.headers["Content-Type"] for one in messages} == {"application/cloudevents-batch+json"}
        assert {event["specversion"] for one in messages for event in json.loads(one.data)} == {"1.0"}
