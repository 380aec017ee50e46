"""What `refab deploy` writes. tests/containers runs it."""

import gzip
import shutil
import stat
import subprocess

import pytest
import trustme
from compatibility import released
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.x509.verification import PolicyBuilder, Store

from refab_common.errors import BadInput, RefabError
from refab_ops.compose import certificates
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
    files = (path for path in project.folder.rglob("*") if path.is_file() and not path.match("worker/*.creds"))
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


@pytest.mark.parametrize(
    ("earlier", "host"),
    [
        ({"listen": "0.0.0.0", "host": "head"}, "head"),
        ({"listen": "192.0.2.1", "host": "head"}, "head"),
        ({"listen": "192.0.2.1"}, "192.0.2.2"),
        ({"host": "localhost"}, "192.0.2.2"),
    ],
)
def test_a_new_address_keeps_the_name_by_which_hosts_know_the_deployment(project, earlier, host):
    project.deployment.choose(Choices(**earlier))
    project.deployment.choose(Choices(listen="192.0.2.2"))
    assert project.deployment["URL"] == f"https://{host}:8400"


def test_a_new_name_or_authority_gets_new_certificates_for_the_same_key(project):
    folder = project.deployment.certificates
    states = [deploy(project, tls=True), deploy(project, host="head")]
    (folder / "ca.pem").unlink()
    states.append(deploy(project))
    assert len({state[folder / "gateway.pem"] for state in states}) == 3
    assert len({state[folder / "gateway.key"] for state in states}) == 1


def check_trust(folder):
    authority, server = (x509.load_pem_x509_certificate((folder / f"{n}.pem").read_bytes()) for n in ("ca", "gateway"))
    PolicyBuilder().store(Store([authority])).build_server_verifier(x509.DNSName("head")).verify(server, [])


@pytest.mark.skipif(not released.is_in_history(), reason="the first release is not in this clone's history")
@pytest.mark.usefixtures("openssl_on_path")
@pytest.mark.slow
def test_the_first_releases_certificates_are_kept_and_renewed_under_their_authority(project, tmp_path, monkeypatch):
    project.refab("deploy", "--no-start", "--tls", "--host", "head", **released.unpack(tmp_path / "source"))
    folder = project.deployment.certificates
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert before.items() <= deploy(project).items()

    monkeypatch.setattr(certificates, "RENEWAL_DAYS", certificates.SERVER_DAYS)
    renewed = {path.name for path, _ in before.items() - deploy(project).items()}
    assert renewed == {"gateway.pem", "nats.pem", "postgres.pem"}
    check_trust(folder)


@pytest.mark.parametrize("key_type", trustme.KeyType)
def test_a_labs_own_authority_signs_unless_its_key_is_wrong_or_locked(tmp_path, key_type):
    own = trustme.CA(key_type=key_type)
    own.cert_pem.write_to_path(tmp_path / "ca.pem")
    key = serialization.load_pem_private_key(own.private_key_pem.bytes(), None)
    passphrase = serialization.BestAvailableEncryption(b"secret")
    unusable = {
        "is not the key of": trustme.CA().private_key_pem.bytes(),
        "without a passphrase": key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, passphrase
        ),
    }
    for said, content in unusable.items():
        (tmp_path / "ca.key").write_bytes(content)
        with pytest.raises(RefabError, match=said):
            certificates.ensure_certificate(tmp_path, "gateway", ["head"])

    own.private_key_pem.write_to_path(tmp_path / "ca.key")
    certificates.ensure_certificate(tmp_path, "gateway", ["head"])
    check_trust(tmp_path)


def test_the_gateways_password_is_added_to_a_deployment_of_the_first_release(project):
    deploy(project)
    env_file = project.deployment.env_file
    earlier = [line for line in env_file.read_text().splitlines() if "GATEWAY_PASSWORD" not in line]
    env_file.write_text("\n".join(earlier))
    deploy(project)
    assert env_file.read_text().splitlines()[:-1] == earlier
    assert len(project.deployment["GATEWAY_PASSWORD"]) == 48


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
    assert not make(project, "backup", "echo state | gzip")
    assert make(project, "backup", "echo other | gzip")
    assert (gzip.decompress(copy.read_bytes()), stat.S_IMODE(copy.stat().st_mode)) == (b"state\n", 0o600)


@pytest.mark.parametrize("is_whole", [True, False])
def test_make_restore_stops_nothing_for_a_file_that_is_cut_off(project, is_whole):
    deploy(project)
    (project.folder / "copy").write_bytes(gzip.compress(b"state")[: None if is_whole else -1])
    assert (make(project, "restore", "touch called") == 0) == (project.folder / "called").exists() == is_whole


def test_without_an_engine_it_says_so(project):
    project.add_program("docker", "#!/bin/sh\necho 'Cannot connect to the Docker daemon' >&2; exit 1\n")
    done = project.refab("deploy", check=False)
    assert done.returncode == 1
    assert "no Docker engine answers (Cannot connect to the Docker daemon)" in done.stderr
    shutil.rmtree(project.programs)
    assert "no `docker` program" in project.refab("deploy", check=False, PATH=str(project.programs)).stderr
