"""A Compose deployment of the first release, with its own files and code, is upgraded and has its backup restored."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from compatibility import released

from refab import Client, Refused
from refab_common.bus.credentials import Key
from support.deployment.compose import REPOSITORY, Project, copy_deployment_files
from support.deployment.rehearsal import Rehearsal, free_ports
from support.tools import find_tool
from support.waiting import wait_until

pytestmark = pytest.mark.skipif(not released.is_in_history(), reason="the first release is not in this clone's history")


@pytest.fixture
def first_release(tmp_path, wget, openssl_on_path):
    """The running deployment. Its checkout has just been updated to today's files."""
    source = tmp_path / "source"
    variables = released.unpack(source)
    program = source / "bin/refab"
    program.parent.mkdir()
    words = ["env", f"PYTHONPATH={variables['PYTHONPATH']}", sys.executable, "-P", "-m", "refab_cli"]
    program.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
    program.chmod(0o755)
    ports = dict(zip(("GATEWAY_PORT", "BUS_PORT"), free_ports(2), strict=True))
    project = Project(tmp_path, find_tool("docker-compose", "docker-compose"), source, **ports)
    project.refab("deploy", "--no-start", "--tls", **variables)
    with Rehearsal(project, program, [wget]) as rehearsal:
        rehearsal.up()
        assert "REFAB_DATABASE_URL" not in rehearsal.variables("gateway")
        copy_deployment_files(REPOSITORY, project.folder)
        yield rehearsal


def join(client, node):
    token, key = client.join_token().token, Key.make()
    Client(client.url, token, client.ca).join(node, key.public, key.sign(token.encode()).hex())


def fill(client):
    """Returns a check that all of it is still there."""
    client.add_user("ada", namespaces="optics")
    kept, revoked = client.create_token("ada"), client.create_token("ada")
    client.revoke_token(revoked.id)
    client.add_observer("audit")
    join(client, "n2")
    job = client.submit(["echo", "hi"]).id
    client.wait(job, timeout=180)
    wait_until(lambda: client.logs(job) == b"hi\n", "the job's output to be stored", 180)
    before = client.users(), client.tokens(), client.observers()

    def check(rehearsal):
        assert "/refab_gateway" in rehearsal.variables("gateway")["REFAB_DATABASE_URL"]
        assert (client.users(), client.tokens(), client.observers()) == before
        assert Client(client.url, kept.token, client.ca).whoami().user.namespaces == ("optics",)
        with pytest.raises(Refused, match="revoked"):
            Client(client.url, revoked.token, client.ca).whoami()
        with pytest.raises(Refused, match="another host"):
            join(client, "n2")
        assert client.logs(job) == b"hi\n"
        query = "SELECT tableowner FROM pg_tables WHERE tablename = 'users' UNION ALL SELECT name FROM users"
        assert rehearsal.exec("postgres", "psql", "-At", "refab_gateway", "postgres", "-c", query).stdout.split() == [
            b"refab_gateway",
            b"ada",
        ]

    return check


def test_deploy_gives_the_gateway_its_database_and_keeps_the_certificates(first_release, monkeypatch):
    project = first_release.project
    check = fill(project.deployment.client())
    certificates = {path: path.read_bytes() for path in project.deployment.certificates.iterdir()}
    monkeypatch.setattr("refab_ops.compose.startup.compose", lambda _, *words: first_release.compose(*words))

    project.deploy()
    check(first_release)
    assert {path: path.read_bytes() for path in project.deployment.certificates.iterdir()} == certificates

    project.deploy()  # A second run changes nothing.
    check(first_release)


def test_make_restore_gives_an_old_backup_the_gateways_database(first_release):
    project = first_release.project
    client = project.deployment.client()
    check = fill(client)
    (project.folder / "copy").write_bytes(backup := first_release.exec("tools", "refab", "backup", "-").stdout)
    client.add_user("later")
    first_release.compose("build")

    project.take_calls()
    installed = [f"BIN={Path(sys.executable).parent}", "INSTALLED="]
    subprocess.run(["make", "restore", "FILE=copy", *installed], cwd=project.folder, env=project.env, check=True)
    for words in project.take_calls():
        first_release.compose(*words, input=backup)

    check(first_release)
