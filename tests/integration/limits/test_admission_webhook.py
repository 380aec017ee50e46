"""The admission webhook on a real cluster. The example runs as a process, behind a relay that the tests control."""

import json
import os
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import refab
from refab import BadInput, Client, ImageConfig, Refused, Unreachable, Workflow
from refab_common.contracts.base import Done
from refab_common.contracts.requests.scheduler import Submitted, SubmittedBatch
from support.cluster import LocalCluster
from support.waiting import wait_until

EXAMPLE = Path(__file__).parents[3] / "examples/admission_webhook.py"
SECRET = "a secret of some length"
DAY = 86400
AMENDED = "the site's admission webhook changed time_limit from none to 86400: jobs here run for at most a day"
SPEC = {"command": ["true"], "folder": "/", "hold": True}


def post(url, body, signature):
    request = urllib.request.Request(url, body, {"Refab-Signature": signature})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return reply.read()


class Relay(ThreadingHTTPServer):
    """Keeps the gateway's requests and passes them to the example, unless `answer` gives a status and a body."""

    def __init__(self, example_url):
        super().__init__(("127.0.0.1", 0), RelayHandler)
        self.example_url = example_url
        self.requests = []
        self.answer = None

    def say(self, **verdict):
        self.answer = lambda request: (200, json.dumps({"jobs": [verdict] * len(request["jobs"])}).encode())

    def seen(self, *keys):
        return [(one["operation"], *(job.get(key) for key in keys)) for one in self.requests for job in one["jobs"]]


class RelayHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        relay = self.server
        body = self.rfile.read(int(self.headers["Content-Length"]))
        relay.requests.append(request := json.loads(body))
        signature = self.headers["Refab-Signature"]
        status, reply = relay.answer(request) if relay.answer else (200, post(relay.example_url, body, signature))
        with suppress(ConnectionError):  # The gateway hangs up on a late answer.
            self.send_response(status)
            self.end_headers()
            self.wfile.write(reply)

    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def relay():
    env = os.environ | {"REFAB_ADMISSION_SECRET": SECRET}
    with subprocess.Popen([sys.executable, EXAMPLE, "0"], env=env, stdout=subprocess.PIPE, text=True) as example:
        try:
            with Relay(f"http://127.0.0.1:{example.stdout.readline().split()[-1]}/") as server:
                threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
                yield server
                server.shutdown()
        finally:
            example.terminate()


def variables(relay, **others):
    url = f"http://127.0.0.1:{relay.server_port}/private-path"
    return {"REFAB_ADMISSION_URL": url, "REFAB_ADMISSION_SECRET": SECRET, "REFAB_ADMISSION_TIMEOUT": "4s"} | others


@pytest.fixture(scope="module")
def local(tmp_path_factory, relay):
    with LocalCluster(
        tmp_path_factory.mktemp("admission"), "nodes: [{name: n1, cpus: 4}]", variables(relay)
    ) as cluster:
        cluster.refab("namespaces", "set", "short", "--max-time", "1h")
        cluster.client.add_user("ada", namespaces=["default", "short"])
        cluster.ada = Client(cluster.client.url, cluster.client.create_token("ada").token)
        yield cluster


@pytest.fixture
def hook(relay):
    relay.requests.clear()
    relay.answer = None
    return relay


def submit_once(client, **body):
    """Without the client's retries."""
    return client._call(Submitted, "/jobs", {"spec": SPEC} | body, retry_timeout=0)


def ids(local):
    return [job.id for job in local.client.jobs()]


def test_an_amendment_is_applied_told_and_kept_with_the_job(local, hook):
    submitted = local.refab("submit", "--hold", "--env", "PASSWORD=unsent", "--json", "--", "true")

    id = json.loads(submitted.stdout)["id"]
    assert AMENDED in submitted.stderr
    assert local.client.job(id).spec.time_limit == DAY
    assert AMENDED in " ".join(local.refab("show", id).stdout.split())
    assert "unsent" not in json.dumps(hook.requests)


def test_a_refusal_reaches_the_user_in_the_hooks_words(local, hook):
    before = ids(local)

    with pytest.raises(Refused, match="refused the job: only operators may raise a priority; ask the help desk"):
        local.ada.submit(["true"], priority=1)
    with pytest.raises(Refused, match="refused job 2 of the 2: only operators"):
        local.ada._call(SubmittedBatch, "/jobs/batch", {"jobs": [{"spec": SPEC}, {"spec": SPEC | {"priority": 1}}]})

    assert ids(local) == before
    assert hook.requests[0]["caller"] == {"name": "ada", "role": "user", "job": None}
    assert hook.seen("kind", "owner", "namespace")[0] == ("submit", "job", "ada", "default")


def test_the_example_refuses_a_caller_without_the_secret(hook):
    with pytest.raises(urllib.error.HTTPError, match="401") as refusal:
        post(hook.example_url, b"{}", "sha256=" + "0" * 64)
    refusal.value.close()


def test_it_sees_batches_arrays_and_gangs(local, hook):
    client = local.client
    submitted = [
        *client.submit_many([["true"]] * 101, hold=True),
        client.submit(["true"], array="1-3", hold=True),
        client.submit(["true"], gang=2, hold=True),
    ]

    assert [len(request["jobs"]) for request in hook.requests] == [100, 1, 1, 1]
    assert all(AMENDED in one.warnings for one in submitted)
    assert {client.job(one.id).spec.time_limit for one in submitted[-4:]} == {DAY}


def test_it_sees_updates_and_rescues(local, hook):
    ada = local.ada
    id = ada.submit(["true"], hold=True, time="1h", name="changing").id
    hook.requests.clear()

    with pytest.raises(Refused, match="refused the update: only operators"):
        ada.update(id, priority=3)
    for updated in (ada.update(id, time="2d"), ada.update(where_name="changing", time="2d")):
        assert "changed time_limit from 172800 to 86400" in updated.warnings[0]
    assert ada.job(id).spec.time_limit == DAY
    ada.cancel(id)
    with pytest.raises(Refused, match="refused the rescue: only operators"):
        ada.rescue(id, priority=3)
    hook.say(allowed=True, changes={"retries": 2})
    assert "set retries to 2" in ada.rescue(id).warnings[0]

    assert (ada.job(id).spec.retries, ada.job(id).spec.priority) == (2, 0)
    assert hook.seen("kind", "id", "owner", "changes") == [
        ("update", "job", id, "ada", {"priority": 3}),
        ("update", "job", id, "ada", {"time_limit": 2 * DAY}),
        ("update", "filter", None, "ada", {"time_limit": 2 * DAY}),
        ("rescue", "job", id, "ada", {"priority": 3}),
        ("rescue", "job", id, "ada", {}),
    ]
    assert hook.requests[0]["jobs"][0]["spec"]["priority"] == 3


def test_it_sees_a_workflows_nodes_and_its_updates_and_rescues(local, hook):
    client = local.client
    workflow = Workflow("two")
    workflow.add("a", ["true"])
    workflow.add("b", ["true"])

    submitted = client.submit_workflow(workflow, hold=True)
    updated = client.update(submitted.id, time="2d")
    client.cancel(submitted.id)
    local.await_state(submitted.id, "cancelled")
    rescued = client.rescue(submitted.id, workflow, time="3d")

    assert f"the node a and 1 more: {AMENDED}" in submitted.warnings
    assert "from 172800 to 86400" in updated.warnings[0]
    assert "from 259200 to 86400" in rescued.warnings[0]
    assert f"the node a and 1 more: {AMENDED}" in rescued.warnings
    nodes = [("submit", "workflow-node", "a"), ("submit", "workflow-node", "b")]
    assert hook.seen("kind", "node") == [*nodes, ("update", "workflow", None), *nodes, ("rescue", "workflow", None)]
    client.cancel(submitted.id)


def test_changes_that_come_without_a_spec_are_refused_unless_it_allows_them_for_any_spec(local, hook):
    ada = local.ada
    workflow = Workflow("unseen")
    workflow.add("a", ["true"])
    id = ada.submit_workflow(workflow, hold=True).id
    job = ada.submit(["true"], hold=True, name="unseen").id
    hook.say(allowed=True)

    for update in (lambda: ada.update(id, cpus=3), lambda: ada.update(where_name="unseen", cpus=3)):
        with pytest.raises(Refused, match=r"must see the whole spec .* give the id of a job or an array"):
            update()
    ada.cancel(id)
    local.await_state(id, "cancelled")
    with pytest.raises(Refused, match=r"must see the whole spec .* put the options in the workflow's file"):
        ada.rescue(id, cpus=3)

    assert ada.job(job).spec.cpus == 1
    assert ada.rescue(id, workflow).jobs == 1
    ada.cancel(id)


def test_no_job_of_an_array_gets_options_that_it_has_not_seen_together(local, hook):
    ada = local.ada
    hook.say(allowed=True)
    id = ada.submit(["true"], array="1-3", hold=True, time="1m", begin="+1h").id
    ada.update(f"{id}.3", cpus=4)

    with pytest.raises(Refused, match=rf"job {id}\.3 would get other options"):
        ada.update(id, time="9h")
    assert hook.requests[-1]["jobs"][0]["spec"]["cpus"] == 1
    ada.cancel(id)
    with pytest.raises(Refused, match=rf"job {id}\.3 would get other options"):
        ada.rescue(id, time="9h")
    assert ada.rescue(f"{id}.3", time="2m").jobs == 1
    hook.say(allowed=True, for_any_spec=True)
    assert ada.rescue(id, time="9h").jobs == 2
    ada.cancel(id)


def test_two_updates_at_once_do_not_add_up_to_a_spec_that_it_has_not_seen(local, hook):
    id = local.ada.submit(["true"], hold=True, time="1m").id

    def allow_after_another_update(request):
        hook.say(allowed=True)
        local.ada.update(id, cpus=4)
        return hook.answer(request)

    hook.answer = allow_after_another_update
    with pytest.raises(Refused, match="would get other options"):
        local.ada.update(id, time="9h")

    assert (local.ada.job(id).spec.cpus, local.ada.job(id).spec.time_limit) == (4, 60)


def test_it_sees_and_amends_the_sum_of_a_nodes_priority_and_its_jobs(local, hook):
    ada = local.ada
    node = {"name": "a", "priority": 5, "job": {"spec": SPEC | {"priority": 4}}}
    hook.say(allowed=True, changes={"priority": 2})

    ada._call(Done, "/drafts/summed", {"nodes": [node]})
    id = ada.reserve_id("default")
    ada._call(Done, "/workflows", {"id": id, "draft": "summed", "nodes": 1, "name": "summed"})

    assert [spec["priority"] for _, spec in hook.seen("spec")] == [9]
    assert ada.job(wait_until(lambda: ada.job(f"{id}.0").current_job, "the node's job")).spec.priority == 2
    ada.cancel(id)


def test_a_groups_priority_is_refused_unless_it_allows_that_for_any_spec(local, hook):
    def add(priority):
        local.ada._call(Done, "/drafts/ranked", {"nodes": [{"name": "a", "priority": priority}]})

    with pytest.raises(Refused, match="refused the priority 5 of the group a: only operators"):
        add(5)
    add(-5)
    hook.say(allowed=True, changes={"priority": 2})
    with pytest.raises(Refused, match="refused the priority 5 of the group a, and would allow 2"):
        add(5)
    hook.say(allowed=True)
    with pytest.raises(Refused, match="move the priority 5 of the group a to the nodes within it"):
        add(5)


@pytest.mark.heavy
def test_it_sees_the_summed_priorities_of_nodes_that_are_read_from_files(local, hook, tmp_path):
    (tmp_path / "a.sub").write_text("executable = /bin/true\npriority = 1\nqueue\n")
    (tmp_path / "inner.dag").write_text("JOB A a.sub\nPRIORITY A 20\n")
    (tmp_path / "w.dag").write_text("SUBDAG EXTERNAL S inner.dag\nPRIORITY S 300\n")
    hook.say(allowed=True)

    id = local.await_state(local.json("submit", "w.dag", cwd=tmp_path)["id"], "succeeded").id

    assert [spec["priority"] for _, spec in hook.seen("spec")] == [321]
    assert [job.spec.priority for job in local.client.jobs(id)] == [321]


def test_a_draft_cannot_be_started_in_another_namespace_than_the_hook_saw(local, hook):
    ada = local.ada
    ada._call(Done, "/drafts/d1", {"nodes": [{"name": "a", "job": {"spec": SPEC}}], "namespace": "default"})
    start = {"draft": "d1", "nodes": 1, "name": "moved", "hold": True}

    with pytest.raises(BadInput, match="0 of the workflow's 1 nodes"):
        ada._call(Done, "/workflows", start | {"id": ada.reserve_id("short"), "namespace": "short"})
    ada._call(Done, "/workflows", start | {"id": ada.reserve_id("default"), "namespace": "default"})


def test_it_sees_the_job_that_builds_an_image(local, hook, tmp_path, caplog):
    (tmp_path / "top.v").write_text("")
    build = {"sources": ["top.v"], "folder": tmp_path, "command": "cp top.v out.bin", "output": "out.bin"}

    with local.frozen("inventory"):  # The accelerator service must know the node's tools without asking for them now.
        local.client.add_image(ImageConfig(name="built", type="emulated", functions={"f": 1}, build=build))
        job = wait_until(lambda: local.client.build_image("built").job, "the build's job")

    assert hook.seen("kind") == [("submit", "image-build")]
    assert AMENDED in caplog.text
    assert local.client.job(job).spec.time_limit == DAY


@pytest.mark.parametrize(
    ("verdict", "said"),
    [
        ({"allowed": True, "changes": {"owner": "root"}}, "it may not change 'owner'"),
        ({"allowed": True, "changes": {"namespace": "default"}}, "it may not change 'namespace'"),
        ({"allowed": True, "changes": {"stored_inputs": "0" * 64}}, "it may not change 'stored_inputs'"),
        ({"allowed": True, "changes": {"cpus": -1}}, "cannot use .cpus"),
        ({"allowed": True, "changes": {"time_limit": 7200}}, "namespace short"),
        ({"allowed": True, "change": {"cpus": 2}}, "cannot use .*change"),
        ({"allowed": "no"}, "cannot use .*allowed"),
    ],
)
def test_an_amendment_is_validated_and_stays_within_the_namespaces_limits(local, hook, verdict, said):
    hook.say(allowed=True)
    id = local.ada.submit(["true"], hold=True, time="1m", namespace="short").id
    hook.say(**verdict)

    with pytest.raises(Refused, match=said):
        local.ada.submit(["true"], time="1m", namespace="short")
    with pytest.raises(Refused, match=said):
        local.ada.update(id, time="2m")
    assert local.ada.job(id).spec.time_limit == 60


def test_a_repeated_request_gets_its_first_reply_whatever_the_hook_now_says(local, hook):
    ada = local.ada
    first = submit_once(ada, key="once")
    update = {"changes": {"time_limit": 2 * DAY}, "key": "once"}
    updated = ada._call(Submitted, f"/jobs/{first.id}/update", update)
    hook.say(allowed=False, message="the quota is spent")
    hook.requests.clear()

    assert submit_once(ada, key="once") == first
    assert ada._call(Submitted, f"/jobs/{first.id}/update", update) == updated
    assert hook.requests == []
    assert AMENDED in first.warnings
    assert "to 86400" in updated.warnings[0]
    batch = ada._call(SubmittedBatch, "/jobs/batch", {"jobs": [{"spec": SPEC, "key": "once"}, {"spec": SPEC}]})
    assert batch.accepted == (first,)
    assert "the quota is spent" in batch.refusal.message
    with pytest.raises(Refused, match="the quota is spent"):  # Keys are each user's own.
        submit_once(local.client, key="once")


def test_nothing_is_accepted_while_it_is_down_and_jobs_can_still_be_cancelled(local, hook):
    id = submit_once(local.ada).id
    before = ids(local)
    hook.answer = lambda request: (500, b"")

    with pytest.raises(Unreachable, match=r"webhook is down \(it answered with HTTP 500\)"):
        submit_once(local.ada)

    assert ids(local) == before
    assert local.ada.cancel(id).jobs == 1
    (start,) = local.client.audit(action="gateway.start")
    assert start.details["admission_webhook"] == f"127.0.0.1:{hook.server_port}"


@pytest.mark.heavy
def test_it_sees_python_calls_sbatch_and_a_jobs_own_token(local, hook, tmp_path, caplog):
    with refab.Executor(client=local.client) as executor:
        assert executor.submit(abs, -3).result() == 3
    assert hook.requests[0]["jobs"][0]["spec"]["call"]
    assert AMENDED in caplog.text

    (tmp_path / "script").write_text("#!/bin/sh\n#SBATCH --hold\ntrue\n")
    sbatch = Path(local.refab("slurm-path").stdout.strip()) / "sbatch"
    done = subprocess.run([sbatch, "script"], env=local.env, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert AMENDED in done.stderr

    inner = "import refab; refab.Client().submit(['true'], priority=1)"
    outer = local.client.run([sys.executable, "-c", inner], folder=tmp_path)
    assert outer.state == "failed"
    assert hook.requests[-1]["caller"] == {"name": outer.owner, "role": "user", "job": outer.id}


@pytest.mark.heavy
def test_it_sees_the_jobs_that_a_workflow_reads_from_files_and_those_wait_while_it_is_down(local, hook, tmp_path):
    (tmp_path / "a.sub").write_text("executable = /bin/true\ngetenv = true\nqueue\n")
    (tmp_path / "w.dag").write_text("JOB A a.sub\n")
    hook.answer = lambda request: (503, b"")

    id = local.json("submit", "w.dag", cwd=tmp_path)["id"]
    wait_until(lambda: len(hook.requests) > 1, "a second try")
    hook.answer = None
    local.await_state(id, "succeeded")

    assert AMENDED in local.client.workflow(id).warnings[0]
    assert local.client.job(local.client.job(f"{id}.0").current_job).spec.time_limit == DAY
    hook.say(allowed=False, message="not today")
    refused = local.await_state(local.json("submit", "w.dag", cwd=tmp_path)["id"], "failed")
    assert "not today" in local.refab("why", f"{refused.id}.0").stdout


@pytest.mark.heavy
def test_a_site_may_let_requests_through_after_the_timeout(hook, tmp_path):
    given = variables(hook, REFAB_ADMISSION_WHEN_DOWN="allow", REFAB_ADMISSION_TIMEOUT="1s")
    test_is_over = threading.Event()
    hook.answer = lambda request: (test_is_over.wait(), (500, b""))[1]
    with LocalCluster(tmp_path, "nodes: [{name: n1, cpus: 1}]", given) as local:
        try:
            submitted = submit_once(local.client)
        finally:
            test_is_over.set()

        assert "is down, and has not checked this" in submitted.warnings[0]
        assert local.client.job(submitted.id).spec.admission_notes == submitted.warnings[:1]
        assert [one.details for one in local.client.audit(action="admission")] == [{"operation": "submit"}]
        assert "it did not answer within 1 s" in local.logs()
        hook.answer = lambda request: (200, b"<html>")  # A reply that makes no sense may have meant a refusal.
        with pytest.raises(Refused, match="cannot use"):
            submit_once(local.client)
