"""`Client.run` on a real cluster."""

import signal
import subprocess
import sys

import pytest

from refab import BadInput
from support.cluster import LocalCluster
from support.waiting import wait_until


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("home"), "nodes: [{name: n1, cpus: 2, memory: 4G}]") as cluster:
        yield cluster


@pytest.mark.parametrize("longest_poll", [0, 50], ids=["in several requests", "in one request"])
@pytest.mark.parametrize(
    ("command", "options", "state", "exit_code"),
    [
        (["echo", "hi"], {"memory": "64M"}, "succeeded", 0),
        ("exit 3", {"retries": 2}, "failed", 3),
        ("true", {"hold": True}, "held", None),
    ],
)
def test_it_returns_the_job_as_a_later_lookup_does(
    local, monkeypatch, longest_poll, command, options, state, exit_code
):
    monkeypatch.setattr("refab.client.LONGEST_POLL", longest_poll)
    job = local.client.run(command, **options)
    assert (job.state, job.exit_code) == (state, exit_code)
    assert job == local.client.job(job.id)


def test_a_short_job_takes_one_request(local, monkeypatch):
    monkeypatch.setattr("refab.client.LONGEST_POLL", 15)
    monkeypatch.setattr(local.client, "wait", None)
    monkeypatch.setattr(local.client, "job", None)
    assert local.client.run("true").state == "succeeded"


def test_it_waits_for_all_of_an_array(local):
    job = local.client.run("exit $((REFAB_ARRAY_INDEX == 1))", array="1-5")
    assert {state: count for state, count in job.counts.items() if count} == {"succeeded": 4, "failed": 1}


def test_at_the_timeout_the_job_goes_on(local, tmp_path):
    job = local.client.run("until test -e go; do sleep 0.05; done", folder=tmp_path, timeout="200ms")
    assert job.state in ("pending", "running")
    (tmp_path / "go").touch()
    assert local.client.wait(job.id, timeout=60).jobs["succeeded"] == 1


def test_a_bad_timeout_submits_nothing(local):
    with pytest.raises(BadInput, match="soon"):
        local.client.run("true", name="bad-timeout", timeout="soon")
    assert local.client.jobs(name="bad-timeout") == []


@pytest.mark.parametrize("longest_poll", [0, 15], ids=["after the first reply", "before the first reply"])
def test_ctrl_c_cancels_the_job(local, longest_poll):
    name = f"interrupted-{longest_poll}"
    program = (
        "import signal, refab.client\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"refab.client.LONGEST_POLL = {longest_poll}\n"
        f"refab.Client().run('sleep 600', name={name!r})"
    )
    with subprocess.Popen([sys.executable, "-c", program], env=local.env, stderr=subprocess.PIPE) as process:
        wait_until(lambda: local.client.jobs(name=name, state="running"), "the job to run")
        process.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in process.communicate(timeout=60)[1]
    (job,) = local.client.jobs(name=name)
    assert local.client.wait(job.id, timeout=60).jobs["cancelled"] == 1
