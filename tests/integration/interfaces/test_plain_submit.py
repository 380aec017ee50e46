"""`refab submit -- COMMAND` leaves validation to the gateway, so that it can start quickly."""

import json
import socket
import subprocess
import sys

import pytest

from refab import transport
from support.cluster import LocalCluster
from support.command_line.in_process import run_in_this_process

HEAVY_MODULES = {
    *("pydantic", "pydantic_core", "rich", "yaml", "asyncio", "logging", "importlib.metadata"),
    *("refab.client", "refab_common.contracts", "refab_jobfiles", "refab_cli.commands.jobs.showing"),
}
LIST_MODULES = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr)); "


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("home")) as cluster:
        yield cluster


def test_it_imports_nothing_heavy_and_submits_all_that_was_asked_for(cluster, tmp_path):
    words = "submit --json --hold --function gzip:2 --memory 1G --retries 2 --no-rerun --env A=b -- echo hi"
    command = [sys.executable, "-c", LIST_MODULES + "import refab_cli.__main__", *words.split()]
    done = subprocess.run(command, env=cluster.env, cwd=tmp_path, capture_output=True, text=True, check=True)

    warning, modules = done.stderr.splitlines()
    assert "refab_cli.plain_submission" in modules.split()
    assert HEAVY_MODULES.intersection(modules.split()) == set()
    expected = cluster.client.submit(
        ["echo", "hi"], folder=tmp_path, hold=True, function="gzip:2", memory="1G", retries=2, rerun=False
    )
    submitted = json.loads(done.stdout)
    assert submitted == expected.model_dump(mode="json") | {"id": submitted["id"]}
    assert warning == f"warning: {expected.warnings[0]}"
    assert cluster.client.job(submitted["id"]).spec == cluster.client.job(expected.id).spec


@pytest.mark.parametrize(("export", "output"), [("all", b"inherited given\n"), ("NONE", b"given\n")])
def test_the_job_gets_its_environment(cluster, export, output):
    words = ["submit", "--export", export, "--env", "B=given", "--", "sh", "-c", "echo $A $B $REFAB_MY_TOKEN"]
    id = run_in_this_process(words, cluster.env | {"A": "inherited", "REFAB_MY_TOKEN": "hush"}).stdout.strip()

    cluster.client.wait(id)
    assert cluster.client.logs(id) == output


@pytest.mark.parametrize(
    "options",
    ["--cpus 0", "--retries -1 --priority 9999999999", "--gang 2 --array 1-2", "--export some"],
)
def test_a_bad_option_gets_the_error_of_a_dry_run_whatever_the_cluster_does(cluster, options, monkeypatch):
    words = ["submit", *options.split(), "--", "true"]
    expected = run_in_this_process([words[0], "--dry-run", *words[1:]], cluster.env).stderr
    jobs_before = len(cluster.client.jobs())
    monkeypatch.setattr(transport.time, "sleep", lambda _: pytest.fail("it waited for the cluster"))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        stopped = {"REFAB_URL": f"http://127.0.0.1:{closed.getsockname()[1]}", "REFAB_TOKEN": "any"}
        for variables in ({}, {"REFAB_TOKEN": "refab_unknown_token"}, stopped):
            done = run_in_this_process(words, cluster.env | variables)
            assert (done.returncode, done.stdout, done.stderr) == (2, "", expected)
    assert len(cluster.client.jobs()) == jobs_before


def test_a_submission_whose_reply_is_lost_is_repeated_and_gives_one_job(cluster, monkeypatch):
    send = transport.Transport._send

    def lose_the_reply(self, *arguments):
        monkeypatch.undo()
        send(self, *arguments)[0].close()
        raise ConnectionResetError

    monkeypatch.setattr(transport.Transport, "_send", lose_the_reply)
    id = cluster.refab("submit", "--name", "repeated", "--", "true").stdout.strip()

    assert transport.Transport._send is send
    assert [job.id for job in cluster.client.jobs(name="repeated")] == [id]
