"""`Client.submit_many`, and the route beneath it, on a real cluster."""

import json
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest

from refab import BadInput, Client, NotFound, PartlySubmitted, Refused, Unreachable
from refab_ops.local_cluster.ports import free_port
from support.cluster import LocalCluster

CLUSTER = "nodes: [{name: n1, cpus: 4, memory: 4G}]\npolicy: {plugins: {ban: {}}}"
PLUGIN = """
from pathlib import Path
from refab.plugins import Plugin, Rejection

class Ban(Plugin):
    def admit(self, submission):
        if "banned" in submission.spec.command and not Path(submission.spec.folder, "permit").exists():
            return Rejection("that word is banned")
"""


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    (site / "ban.py").write_text(PLUGIN)
    (site / "ban-1.dist-info").mkdir()
    (site / "ban-1.dist-info/METADATA").write_text("Name: ban\nVersion: 1\n")
    (site / "ban-1.dist-info/entry_points.txt").write_text("[refab.plugins]\nban = ban:Ban\n")
    with LocalCluster(tmp_path_factory.mktemp("home"), CLUSTER, {"PYTHONPATH": str(site)}) as cluster:
        yield cluster


def outputs(client, submitted):
    assert client.wait(*(one.id for one in submitted), timeout=60).jobs["succeeded"] == len(submitted)
    return [client.logs(one.id).decode() for one in submitted]


def post(local, body):
    headers = {"Authorization": f"Bearer {local.client.token}"}
    with urlopen(Request(f"{local.client.url}/api/v1/jobs/batch", json.dumps(body).encode(), headers)) as reply:
        return json.load(reply)


def test_each_command_becomes_a_job_with_the_shared_options(local):
    commands = (command for command in (["echo", 1], "echo $WORD", ("echo", "a b")))
    submitted = local.client.submit_many(commands, memory="64M", env={"WORD": "hi"}, require=iter(["node=n1"]))

    assert outputs(local.client, submitted) == ["1\n", "hi\n", "a b\n"]
    specs = [local.client.job(one.id).spec for one in submitted]
    assert {(spec.memory_bytes, spec.require) for spec in specs} == {(64 << 20, ("node=n1",))}
    assert local.client.submit_many([]) == []


def test_the_events_of_one_type_are_consecutive_so_that_they_share_a_message(local):
    submitted = local.client.submit_many(["true"] * 3)
    outputs(local.client, submitted)
    events = local.client.events(types=["job-submitted", "build-requested"])
    assert [event["type"] for event in events][-6:] == ["job-submitted"] * 3 + ["build-requested"] * 3


def test_more_jobs_and_bytes_than_one_request_holds_keep_their_order(local):
    commands = [["echo", str(number), "x" * (100_000 if number < 90 else 1)] for number in range(1100)]
    submitted = local.client.submit_many(commands, hold=True, key="large")

    ids = [int(one.id) for one in submitted]
    assert ids == list(range(ids[0], ids[0] + 1100))
    assert all(list(local.client.job(submitted[at].id).spec.command) == commands[at] for at in (0, 89, 90, 1099))
    assert local.client.submit_many(commands, hold=True, key="large") == submitted


def test_each_job_gets_its_own_program_and_the_shared_inputs(local, tmp_path):
    (tmp_path / "data").write_text("data\n")
    for name in "ab":
        (tmp_path / name).write_text(f"#!/bin/sh\necho {name} $1; cat data\n")
        (tmp_path / name).chmod(0o755)
    submitted = local.client.submit_many([["./a", 1], ["./b", 2], ["./a", 3]], folder=tmp_path, input="data")

    assert outputs(local.client, submitted) == ["a 1\ndata\n", "b 2\ndata\n", "a 3\ndata\n"]


def test_the_jobs_can_wait_for_one_that_has_ended(local):
    first = local.client.submit("true").id
    local.client.wait(first)
    assert outputs(local.client, local.client.submit_many(["echo a", "echo b"], after=first)) == ["a\n", "b\n"]


@pytest.mark.parametrize(
    ("commands", "options", "error", "message"),
    [
        (["true", "true", []], {}, BadInput, r"commands\[2\]: .*command"),
        ("true", {}, BadInput, "takes a list of commands"),
        (["true", "true"], {"memry": 1}, TypeError, "submit_many.*memry"),
        (["true", "true"], {"namespace": "nowhere"}, NotFound, "nowhere"),
        (["true", "true"], {"image": "nothing"}, NotFound, "no image 'nothing'"),
        (["true", "true"], {"after": "999999"}, NotFound, "cannot wait for job 999999"),
        ([["echo", "banned"], "true"], {}, Refused, r"commands\[0\]: .*banned"),
    ],
)
def test_a_mistake_that_can_be_seen_at_the_start_submits_nothing(local, commands, options, error, message):
    with pytest.raises(error, match=message):
        local.client.submit_many(commands, name="mistake", **options)
    assert local.client.jobs(name="mistake") == []


def test_after_a_refusal_the_same_key_submits_only_the_others(local, tmp_path):
    commands = [["echo", word] for word in ("a", "b", "banned", "c")]
    with pytest.raises(PartlySubmitted, match=r"2 of 4 jobs .*commands\[2\]: .*banned") as raised:
        local.client.submit_many(commands, name="refused", folder=tmp_path)
    assert isinstance(raised.value.__cause__, Refused)
    assert [job.id for job in local.client.jobs(name="refused")] == [one.id for one in raised.value.submitted]

    (tmp_path / "permit").touch()
    submitted = local.client.submit_many(commands, name="refused", folder=tmp_path, key=raised.value.key)
    assert submitted[:2] == raised.value.submitted
    assert outputs(local.client, submitted) == ["a\n", "b\n", "banned\n", "c\n"]
    assert len(local.client.jobs(name="refused")) == 4


def test_a_cluster_that_does_not_answer_leaves_the_caller_the_key(local, monkeypatch):
    monkeypatch.setattr("refab.transport.FIRST_CONTACT_SECONDS", 0.1)
    with pytest.raises(PartlySubmitted, match="0 of 1 jobs") as raised:
        Client(f"http://127.0.0.1:{free_port()}", "token").submit_many(["true"], key="mine")
    assert raised.value.key == "mine"
    assert isinstance(raised.value.__cause__, Unreachable)


def test_the_route_needs_only_specs(local, tmp_path):
    spec = {"command": ["true"], "folder": str(tmp_path)}
    reply = post(local, {"jobs": [{"spec": spec}, {"spec": spec}]})
    assert len({one["id"] for one in reply["accepted"]}) == 2
    assert reply["refusal"] is None


@pytest.mark.parametrize(
    ("second", "message"),
    [({"namespace": "other"}, "namespace"), ({"spec": {"command": ["true"], "folder": "/", "cpu": 2}}, "cpu")],
)
def test_the_route_refuses_the_whole_batch_for_a_key_that_it_would_drop(local, second, message):
    job = {"spec": {"command": ["true"], "folder": "/", "name": "dropped"}}
    with pytest.raises(HTTPError) as raised:
        post(local, {"jobs": [job, job | second]})
    with raised.value as reply:
        assert reply.status == 400
        assert message in json.load(reply)["error"]["message"]
    assert local.client.jobs(name="dropped") == []
