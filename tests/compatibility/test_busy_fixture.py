"""What the first release stored while it was busy opens whole. If a test fails, mend the code and not the fixture."""

import json
import sqlite3
from collections import defaultdict
from contextlib import closing

import pytest
from compatibility import schemas, stored

from refab import Client, Refused
from refab_common.bus.credentials import Key
from refab_common.bus.wire import read_event
from refab_common.contracts.base import Message
from refab_common.contracts.jobs import Shape
from refab_replay.engine import Replay
from refab_replay.files import read_lines
from refab_replay.outcome import Outcome
from refab_worker.staging.scratch import StagingState
from support.cluster import LocalCluster
from support.waiting import wait_until

FIXTURE = stored.FOLDER / "busy-1"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())
IDS, TOLD = EXPECTED["ids"], EXPECTED["told"]
SAMPLES = [json.loads(line) for line in (FIXTURE / "samples.jsonl").read_text().splitlines()]
SETTINGS = stored.FOR_GOOD | {
    "REFAB_JOB_FILE_RETENTION": "36500d",
    "REFAB_POOL_POLL_INTERVAL": "200ms",
    "REFAB_PILOT_BACKOFF": "100ms",
    "REFAB_PILOT_MISSING_PATIENCE": "1s",
}


def lost_fields(old, new, where=""):
    """Unlike `stored.differences`, this also reports a missing field that was null, since it may have been renamed."""
    if isinstance(old, dict) and isinstance(new, dict):
        gone = [f"{where}/{key} is gone" for key in old if key not in new]
        return gone + [
            found for key in old if key in new for found in lost_fields(old[key], new[key], f"{where}/{key}")
        ]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [found for at in range(len(old)) for found in lost_fields(old[at], new[at], f"{where}/{at}")]
    return [] if old == new else [f"{where} was {old!r}, and is {new!r}"]


def lost_from_records(service, records):
    """Has today's core read the records and write them again. `records` has JSON values by kind and key."""
    core = schemas.new_core(service)
    core.reindex = lambda: None  # Samples come from different clusters, and nothing can be derived from them.
    core.restore({kind: {key: json.dumps(value) for key, value in values.items()} for kind, values in records.items()})
    again = {kind: {key: json.loads(body) for key, body in bodies.items()} for kind, bodies in core.snapshot().items()}
    return lost_fields(records, again, service)


@pytest.fixture
def home(tmp_path):
    return stored.unpack(FIXTURE / "home", tmp_path / "home")


def records_in(home):
    """By the name of each database's folder, then by kind and key."""
    found = defaultdict(lambda: defaultdict(dict))
    for path in home.glob("data/*/state.sqlite"):
        with closing(sqlite3.connect(path)) as database:
            for kind, key, body in database.execute(
                "SELECT kind, key, body FROM records WHERE kind NOT LIKE 'runtime-%'"
            ):
                found[path.parent.name][kind][key] = json.loads(body)
    return found


def test_every_record_of_the_home_opens_whole(home):
    found = records_in(home)
    assert any(job["slot"] and job["started_at"] for job in found["scheduler"]["tried"].values())
    assert "sent" in [load["stage"] for load in found["accelerator"]["loads"].values()]
    for folder, records in found.items():
        assert lost_from_records(folder.partition(".")[0], records) == []
    for id, queue in found["scheduler"]["lines"].items():
        assert Shape.model_validate(queue["shape"]).id == id


def test_every_sample_of_a_record_or_a_message_opens_whole():
    schemas.message_types()  # This imports, and so registers, every message.
    lost, records = [], defaultdict(lambda: defaultdict(dict))
    for number, sample in enumerate(SAMPLES):
        if sample["of"] == "message":
            message = Message.registry[sample["kind"]].model_validate(sample["value"], extra="ignore")
            lost += lost_fields(sample["value"], message.model_dump(mode="json"), sample["kind"])
        else:
            records[sample["of"]][sample["kind"]][f"line {number + 1}"] = sample["value"]
    assert lost + [found for service in records for found in lost_from_records(service, records[service])] == []


def test_the_sandbox_note_opens_whole():
    (path,) = FIXTURE.glob("home/data/worker.n1/scratch/*.json")
    again = StagingState.model_validate_json(path.read_text()).model_dump_json()
    assert lost_fields(json.loads(path.read_text()), json.loads(again)) == []


def outcomes(job):
    return [attempt.outcome for attempt in job.attempts]


def forget_the_pilot_as_a_cause(home):
    """The fixture has no bus, so each service sends its outbox again, after the events that caused those in it.

    Each would wait ten seconds for the events of the pilot's worker, which is gone.
    """
    for path in home.glob("data/*/state.sqlite"):
        with closing(sqlite3.connect(path)) as database, database:
            for number, causes in database.execute("SELECT last_number, causes FROM outbox").fetchall():
                kept = {source: last for source, last in json.loads(causes).items() if "worker:site-" not in source}
                database.execute("UPDATE outbox SET causes = ? WHERE last_number = ?", (json.dumps(kept), number))


@pytest.mark.heavy
def test_the_home_starts_as_after_a_reboot_and_its_work_carries_on(home, tmp_path):
    forget_the_pilot_as_a_cause(home)
    with LocalCluster(home, env=SETTINGS) as cluster:
        client = cluster.client

        def ended(name, state="succeeded"):
            return cluster.await_state(IDS[name], state)

        for name in ("plain", "sandboxed", "function", "whole", "suspended"):
            assert outcomes(ended(name)) == ["lost", "exited"], name
        for name in ("loading", "dependent"):
            assert outcomes(ended(name)) == ["exited"], name
        assert [ended(name).counts["succeeded"] for name in ("array", "gang")] == [6, 2]
        assert outcomes(ended("once", "held")) == ["lost"]
        ended("workflow")
        assert [node.state for node in client.graph(IDS["workflow"]).nodes] == ["succeeded"] * 3
        assert client.logs(IDS["plain"], attempt=2) == b"begun\ndone\n"
        client.fetch(IDS["sandboxed"], tmp_path)
        assert (tmp_path / "made.txt").read_text() == "an input\n"
        # Only the launcher's journal knew that this job had ended.
        (attempt,) = ended("unreported", "failed").attempts
        assert (attempt.exit_code, attempt.stdout_bytes, attempt.stderr_bytes) == (3, 5, 3)

        assert_nothing_is_forgotten(client)
        cluster.await_state(IDS["draining"], "pending")
        codes = [client.why(IDS[name]).code for name in ("held", "quarantined", "draining")]
        assert codes == ["held-by-user", "image-quarantined", "tainted"]
        client.release(IDS["held"])
        client.uncordon("n2")
        for name in ("held", "draining", "piloted"):
            ended(name)
        client.remove_pool("site", now=True)
        wait_until(lambda: not client.pools(), "the pool's pilots to end")
        assert not any(client.set_aside().events.values())


def assert_nothing_is_forgotten(client):
    told = stored.plain(
        {
            "jobs": {job.id: job for job in client.jobs()},
            "images": client.images(),
            "namespaces": {one.name: one for one in client.namespaces()},
            "users": {user.name: user for user in client.users()},
            "tokens": client.tokens(),
        }
    )
    for topic in ("images", "users", "tokens"):
        assert stored.differences(TOLD[topic], told[topic], topic) == []
    for id, job in TOLD["jobs"].items():
        lasting = job if job["state"] == "succeeded" else {key: job[key] for key in ("spec", "owner", "submitted_at")}
        assert stored.differences(lasting, told["jobs"][id], id) == []
    assert client.logs(IDS["finished"]) == b"out\n"
    assert told["namespaces"]["lab"]["max_cpus"] == 2
    assert [pool.name for pool in client.pools()] == ["site"]
    assert next(node for node in client.nodes() if node.name == "n1").labels["rack"] == "7"
    assert next(device for device in client.devices() if device.name == "spare").regions[0].state == "drained"
    assert Client(client.url, EXPECTED["nekot"][::-1]).whoami().user.name == "member"
    key, token_claims = Key.make(), client.join_token().token
    with pytest.raises(Refused, match="another host"):
        Client(client.url, token_claims).join("enrolled", key.public, key.sign(token_claims.encode()).hex())


def test_the_backup_restores_and_its_unfinished_jobs_wait_for_a_release(tmp_path):
    cluster = LocalCluster(tmp_path / "home", env=SETTINGS)
    cluster.refab("restore", FIXTURE / "backup.tar.gz")
    with cluster:
        client = cluster.client
        assert_nothing_is_forgotten(client)
        names = ("plain", "array", "gang", "sandboxed", "function", "whole", "loading", "dependent")
        for name in names:
            cluster.await_state(IDS[name], "held")
        assert client.why(IDS["plain"]).code == "restored"
        for name in (*names, "workflow"):
            client.release(IDS[name])
        for name in (*names, "workflow"):
            cluster.await_state(IDS[name], "succeeded")
        assert not any(client.set_aside().events.values())


def test_the_export_opens_whole_and_replays_to_its_end():
    lines = list(read_lines(export := FIXTURE / "events.jsonl.gz"))
    events = [read_event(line.type, line.text).model_dump(mode="json") for line in lines]
    assert lost_fields([line.event["data"] for line in lines], events) == []
    assert {"workflow-started", "pilot-requested", "reprogram-requested"} <= {line.type for line in lines}

    replay = Replay(export)
    for step in replay.steps():
        replay.run(step)
    assert (replay.events, +replay.skipped) == (len(lines), {})
    assert {"workflow", "provisioner", "accelerator", "worker:n1"} <= replay.replicas.keys()
    states = {job.id: job.state for job in Outcome(replay).jobs()}
    assert states == {id: job["state"] for id, job in TOLD["jobs"].items()}
