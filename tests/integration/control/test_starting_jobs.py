"""Start conditions, `refab queue`, plain scripts and the client's forms of a job's id, on a real cluster."""

import json
import time
from datetime import timedelta
from unittest.mock import Mock

import pytest

from refab import BadInput, Refused
from support.cluster import LocalCluster


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("home"), "nodes: [{name: n1, cpus: 4, memory: 4G}]") as cluster:
        yield cluster


def submit(local, *words, **options):
    return local.refab("submit", *words, **options).stdout.strip()


def test_a_job_begins_at_its_time_and_another_gives_up_at_its_own(local, tmp_path):
    (tmp_path / "job.yaml").write_text("command: 'true'\ncpus: 99\nstart_by: +3s\n")
    never = submit(local, "job.yaml", cwd=tmp_path)
    later = local.client.submit("true", begin=timedelta(seconds=1))
    local.client.wait([later, never], timeout=60)
    job = local.client.job(later)
    assert job.attempts[0].started_at >= job.spec.begin > job.submitted_at - 1
    assert (job.state, local.client.why(never).code) == ("succeeded", "start-by-passed")


def test_the_queue_shows_what_is_unfinished_and_why(local):
    client = local.client
    held = client.submit("true", array="1-3", name="listed", hold=True)
    later = submit(local, "--name", "listed", "--begin", "+1h", "--exclusive", "--", "true")
    single = submit(local, "--name", "listed", "--singleton", "--", "true")
    assert 3500 < client.job(later).spec.begin - time.time() <= 3600
    entries = json.loads(local.refab("queue", "--name", "listed", "--json").stdout)
    assert [(one["id"], one["jobs"], one["reason"]["code"]) for one in entries] == [
        (single, 1, "singleton"),
        (later, 1, "begin-time"),
        (held.id, 3, "held-by-user"),
    ]
    assert f"{held.id}[1-3]" in local.refab("queue").stdout
    client.cancel(later)
    client.release(held)
    assert client.wait(held, client.job(single), timeout=60).jobs["succeeded"] == 4
    assert client.queue(name="listed") == []


def test_an_exclusive_job_may_use_more_memory_than_it_names(local):
    job = local.client.run(["python3", "-c", "b'x' * 100_000_000"], memory="16M", exclusive=True)
    assert (job.state, job.attempts[0].requested_memory_bytes) == ("succeeded", 4 << 30)


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (["--begin", "soon"], "is not a time"),
        (["--begin", "+2h", "--start-by", "+1h"], "change one of the two"),
        (["--start-by", "2001-01-01"], "which has passed"),
        (["--after", "each:1"], "add --array"),
    ],
)
def test_a_bad_start_condition_is_explained(local, words, error):
    assert error in local.refab("submit", *words, "--", "true", check=False).stderr


def test_an_array_follows_an_archived_array_by_index_and_is_rescued_after_it(local, tmp_path):
    client = local.client
    parent = client.submit("test -e mended -o $REFAB_ARRAY_INDEX != 2", array="1-3", folder=tmp_path)
    client.wait(parent, timeout=60)
    with pytest.raises(Refused, match="lacks 4-5"):
        client.submit("true", array="1-5", after=f"each:{parent.id}")
    child = client.submit("true", array="1-3", after=f"each:{parent.id}")
    client.wait(child, timeout=60)
    assert [job.state for job in client.jobs(child)] == ["succeeded", "cancelled", "succeeded"]
    (tmp_path / "mended").touch()
    client.rescue(parent)
    client.rescue(child)
    assert client.run("true", after=[parent, child]).state == "succeeded"


@pytest.mark.parametrize("options", [[], ["--sandbox"]])
def test_a_plain_script_runs_with_its_arguments(local, tmp_path, options):
    (tmp_path / "plain.sh").write_text('GREETING=hello\necho "$GREETING: $*"\n')
    job = submit(local, *options, "plain.sh", "--", "-n", "two", cwd=tmp_path)
    local.client.wait(job, timeout=60)
    assert (local.client.logs(job), local.client.job(job).name) == (b"hello: -n two\n", "plain.sh")


def test_a_yaml_file_with_a_mistake_still_gets_the_yaml_error(local, tmp_path):
    (tmp_path / "job").write_text("command: echo hi\ncpsu: 2\n")
    assert "cpsu" in local.refab("submit", "job", cwd=tmp_path, check=False).stderr


def test_a_node_of_a_workflow_is_told_that_it_cannot_wait_by_index(local, tmp_path):
    (tmp_path / "flow.yaml").write_text("nodes:\n  a: {command: 'true', array: 1-3, after: 'each:1'}\n")
    assert "whole of each of its `parents`" in local.refab("submit", "flow.yaml", cwd=tmp_path, check=False).stderr


def test_waiting_for_an_empty_list_returns_at_once(local):
    assert local.client.wait(local.client.submit_many([])).settled


def test_a_bad_wait_is_sent_once(local, monkeypatch):
    send = Mock(wraps=local.client._transport.call)
    monkeypatch.setattr(local.client._transport, "call", send)
    with pytest.raises(BadInput, match="more than 50,000"):
        local.client.wait(range(1, 50_002))
    assert send.call_count == 1


def test_a_gateway_that_refuses_long_waits_gets_short_ones(local, monkeypatch):
    monkeypatch.setattr("refab.operations.jobs.LONGEST_WAIT_SECONDS", 1000)
    assert local.client.wait(local.client.submit("true")).jobs["succeeded"] == 1
