"""What `refab deploy` writes. tests/deployment runs it."""

import gzip
import shutil
import stat
import subprocess

import pytest

from refab_common.errors import BadInput
from refab_ops.compose.deployment import Choices, Deployment
from refab_ops.compose.mounts import write_mounts
from support.deployment.compose import REPOSITORY, Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def deploy(project, **choices):
    (deployment := project.deployment).choose(Choices(**choices))
    write_mounts(deployment)
    # The worker's credential is signed anew for the same key, which undoes a `refab nodes remove`.
    files = (path for path in project.folder.rglob("*") if path.is_file() and not path.match("*worker*/bus.creds"))
    return {path: path.read_bytes() for path in files if not path.match("worker.*.creds")}


def test_secrets_are_fresh_closed_and_kept(project, tmp_path):
    first = deploy(project, tls=True, standby=True)
    assert deploy(project) == first
    deployment = project.deployment
    originals = [deployment.env_file, *deployment.secrets.glob("bus/*"), *deployment.certificates.glob("*.key")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in originals} == {0o600}
    deploy(other := Project(tmp_path / "other"))
    assert other.deployment["TOKEN"] != deployment["TOKEN"]


def test_a_choice_stays_until_it_is_changed_and_so_do_the_operators_lines(project):
    (project.folder / ".env").write_text("# Ours\nREFAB_DEPLOY_GATEWAY_PORT='9000'\n")
    deploy(project, listen="0.0.0.0", host="head", monitoring=True)
    deploy(project, standby=True)
    chosen = project.deployment
    assert (chosen["URL"], chosen.standby, chosen.monitoring) == ("https://head:9000", True, True)
    deploy(project, listen="127.0.0.1", tls=False, monitoring=False)
    chosen = project.deployment
    assert (chosen["URL"], chosen.standby, chosen.monitoring) == ("http://127.0.0.1:9000", True, False)
    assert chosen.env_file.read_text().startswith("# Ours\n")
    assert not list(chosen.mounted.glob("*/server.key"))


def test_a_new_name_or_authority_gets_new_certificates_for_the_same_key(project):
    folder = project.deployment.certificates
    states = [deploy(project, tls=True), deploy(project, host="head")]
    (folder / "ca.pem").unlink()
    states.append(deploy(project))
    assert len({state[folder / "gateway.pem"] for state in states}) == 3
    assert len({state[folder / "gateway.key"] for state in states}) == 1


def test_lost_passwords_are_not_made_anew(project):
    deploy(project)
    project.deployment.env_file.unlink()
    with pytest.raises(BadInput, match="Put the file back"):
        deploy(project)
    assert not project.deployment.env_file.exists()


@pytest.mark.parametrize("choice", [{"listen": "everywhere"}, {"host": "a b"}, {"host": "a\nB=$C"}])
def test_a_bad_address_writes_nothing(project, choice):
    with pytest.raises(BadInput, match=f"--{next(iter(choice))}"):
        deploy(project, **choice)
    assert not project.deployment.env_file.exists()


def test_a_folder_without_the_compose_file_is_refused(tmp_path):
    with pytest.raises(BadInput, match=r"no docker-compose\.yml"):
        Deployment(tmp_path).choose(Choices())


def make(project, target, docker):
    project.add_program("docker", f"#!/bin/sh\n{docker}\n")
    command = ["make", "--file", REPOSITORY / "Makefile", target, "FILE=copy"]
    return subprocess.run(command, cwd=project.folder, env=project.env, capture_output=True).returncode


def test_make_backup_leaves_a_whole_file_or_none_and_replaces_none(project):
    copy = project.folder / "copy"
    assert make(project, "backup", "echo noise; echo state | gzip")
    assert not list(project.folder.glob("copy*"))
    assert not make(project, "backup", "test -e built || echo building | tee built; echo state | gzip")
    assert make(project, "backup", "echo other | gzip")
    assert (gzip.decompress(copy.read_bytes()), stat.S_IMODE(copy.stat().st_mode)) == (b"state\n", 0o600)


@pytest.mark.parametrize("is_whole", [True, False])
def test_make_restore_stops_nothing_for_a_file_that_is_cut_off(project, is_whole):
    (project.folder / "copy").write_bytes(gzip.compress(b"state")[: None if is_whole else -1])
    assert (make(project, "restore", "touch called") == 0) == (project.folder / "called").exists() == is_whole


def test_without_an_engine_it_says_so(project):
    project.add_program("docker", "#!/bin/sh\necho 'Cannot connect to the Docker daemon' >&2; exit 1\n")
    done = project.refab("deploy", check=False)
    assert done.returncode == 1
    assert "no Docker engine answers (Cannot connect to the Docker daemon)" in done.stderr
    shutil.rmtree(project.programs)
    assert "no `docker` program" in project.refab("deploy", check=False, PATH=str(project.programs)).stderr
