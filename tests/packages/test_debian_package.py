"""Builds the Debian package, checks it with lintian, and uses it in containers of Debian 12 that run systemd."""

import json
import os
import shutil
import subprocess
import tomllib
from contextlib import contextmanager
from pathlib import Path

import pytest

from refab_common.system.slurm_programs import PROGRAMS
from refab_ops.compose.certificates import ensure_certificate
from support.containers import stand_ins
from support.containers.engine import docker, running_engine
from support.programs.debian_packages import install_packages
from support.waiting import wait_until

REPOSITORY = Path(__file__).parents[2]
VERSION = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["version"]
NEXT_VERSION = f"{VERSION}.1"
SOURCES = ("apps", "libs", "services", "debian", "deploy/systemd", "constraints.txt", "pyproject.toml", "README.md")
# The containers have no route out, so the image has the package's dependencies.
IMAGE_PACKAGES = ("apt", "systemd-sysv", "python3", "ca-certificates", "libstdc++6", "passwd", "nats-server")


def run(*command, **options):
    fast = {"DPKG_DEB_COMPRESSOR_TYPE": "gzip", "DPKG_DEB_COMPRESSOR_LEVEL": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | fast, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    install_packages("build-essential", "debhelper", "lintian", "python3-pip", "python3-venv")
    source = tmp_path_factory.mktemp("build") / "refab"
    source.mkdir()
    run("cp", "--recursive", "--parents", *SOURCES, source, cwd=REPOSITORY)
    run("dpkg-buildpackage", "--build=binary", "--no-sign", "--post-clean", cwd=source)
    (built,) = source.parent.glob("*.deb")
    return built


def test_lintian_finds_no_error(package):
    run("lintian", "--fail-on=error", package)


def test_it_has_the_projects_version_and_only_one_command(package):
    assert run("dpkg-deb", "--field", package, "Version").strip() == VERSION
    paths = [line.split()[5] for line in run("dpkg-deb", "--contents", package).splitlines()]
    assert [path for path in paths if path.startswith(("./usr/bin/", "./usr/sbin/", "./bin/", "./sbin/"))] == [
        "./usr/bin/",
        "./usr/bin/refab",
    ]
    assert not {os.path.basename(path) for path in paths} & set(PROGRAMS)


class Machine:
    """A container that has booted systemd, and whose only source of packages is the mounted folder /packages."""

    def __init__(self, name):
        self.name = name
        self.address = json.loads(docker("inspect", name).stdout)[0]["NetworkSettings"]["IPAddress"]

    def sh(self, script, user="root", check=True):
        done = docker("exec", "--user", user, "--workdir=/tmp", self.name, "bash", "-ec", script, check=False)
        assert not (check and done.returncode), f"{script}\n{done.stdout}{done.stderr}\n{self.journal()}"
        return (done.stdout if check else done.stdout + done.stderr).strip()

    def journal(self):
        return docker("exec", self.name, "journalctl", "--lines=30", "--unit=refab-worker", check=False).stdout

    def unit_state(self):
        return self.sh(
            "systemctl is-enabled refab-worker || true; systemctl is-active refab-worker", check=False
        ).split()

    def await_boot(self):
        state = "systemctl is-system-running"
        wait_until(lambda: self.sh(state, check=False) in ("running", "degraded"), "systemd to boot", 120)


@contextmanager
def booted(name, image, packages):
    # The image's NATS is for `refab up`, and its own unit stays off.
    boot = ["/sbin/init", "systemd.mask=nats-server.service"]
    docker("run", "--detach", "--name", name, "--hostname", name, f"--volume={packages}:/packages:ro", image, *boot)
    try:
        machine = Machine(name)
        machine.await_boot()
        machine.sh("echo 'deb [trusted=yes] file:/packages ./' > /etc/apt/sources.list; useradd -m -u 1234 ada")
        machine.sh("apt-get update; apt-get install --yes refab")
        yield machine
    finally:
        docker("kill", name, check=False)


def publish(package, repository):
    shutil.copy(package, repository)
    (repository / "Packages").write_text(run("dpkg-scanpackages", ".", cwd=repository))


def next_release(package, folder):
    """Returns the same package with a higher version, which a worker that runs its code reports."""
    run("dpkg-deb", "--raw-extract", package, root := folder / "next")
    for file in (root / "DEBIAN/control", *root.glob("usr/lib/refab/lib/*/site-packages/refab-*/METADATA")):
        file.write_text(file.read_text().replace(f"\nVersion: {VERSION}\n", f"\nVersion: {NEXT_VERSION}\n"))
    run("dpkg-deb", "--build", root, built := folder / f"refab_{NEXT_VERSION}.deb")
    return built


def test_a_node_is_installed_joined_upgraded_rebooted_and_purged(package, tmp_path, monkeypatch):
    def refab(command, arguments=""):
        return json.loads(head.sh(f"refab {command} --json {arguments}", user="ada"))

    def job_state(job):
        return refab("show", job)["state"]

    def worker_version():
        vitals = "[p.vitals.version for p in refab.Client().health().parts if p.name == 'worker:node' and p.vitals]"
        return head.sh(f'/usr/lib/refab/bin/python -c "import refab; print(*{vitals})"', user="ada")

    def run_a_job():
        assert head.sh("refab run --require node=node -- sh -c 'echo $(id -un) $(hostname)'", user="ada") == "ada node"

    monkeypatch.setenv("DOCKER_HOST", "none")  # So podman is used. Docker runs systemd only in a privileged container.
    (repository := tmp_path / "packages").mkdir()
    publish(package, repository)
    with running_engine():
        image = stand_ins.debian_image(*IMAGE_PACKAGES)
        with booted("head", image, repository) as head, booted("node", image, repository) as node:
            assert node.unit_state() == ["disabled", "inactive"]
            assert node.sh("refab --version", user="ada") == f"refab {VERSION}"

            ensure_certificate(repository, "head", [head.address, "127.0.0.1"])
            (repository / "head.key").chmod(0o644)
            tls = "REFAB_TLS_CERT=/packages/head.pem REFAB_TLS_KEY=/packages/head.key REFAB_TLS_CA=/packages/ca.pem"
            head.sh(f"{tls} refab up --detach --listen-all", user="ada")
            made = refab("nodes join-token")
            url = f"https://{head.address}:{made['url'].rpartition(':')[2]}"
            join = f"REFAB_JOIN_TOKEN={made['token']} refab nodes join {url} --ca /packages/ca.pem"

            assert "as root" in node.sh(join, user="ada", check=False)
            assert "token" in node.sh(join.replace(made["token"], made["token"][:-8] + "0" * 8), check=False)
            assert node.unit_state() == ["disabled", "inactive"]
            assert "Node node has joined" in node.sh(join)
            assert node.unit_state() == ["enabled", "active"]
            run_a_job()
            assert node.sh(f"grep -rlF {made['token']} /etc /var/lib/refab || true") == ""
            assert "has joined as node" in node.sh(f"{join} --node other", check=False)

            node.sh("echo REFAB_STOP_GRACE=7s >> /etc/refab/worker.env")
            waiting = "echo before; until [ -e /tmp/gate ]; do sleep 0.2; done; echo after"
            job = refab("submit", f"--require node=node -- sh -c '{waiting}'")["id"]
            wait_until(lambda: job_state(job) == "running", "the job to run")
            assert worker_version() == VERSION
            publish(next_release(package, tmp_path), repository)
            node.sh("apt-get update; apt-get upgrade --yes")
            wait_until(lambda: worker_version() == NEXT_VERSION, "the new worker", 120)
            assert job_state(job) == "running"
            node.sh("touch /tmp/gate")
            wait_until(lambda: job_state(job) == "succeeded", "the job to succeed")
            assert len(refab("show", job)["attempts"]) == 1
            assert head.sh(f"refab logs {job}", user="ada") == "before\nafter"
            assert node.sh("tail -n 1 /etc/refab/worker.env") == "REFAB_STOP_GRACE=7s"

            docker("restart", "--time=90", "node")
            node.await_boot()
            run_a_job()

            node.sh("apt-get remove --yes refab; test -e /var/lib/refab/worker.node/bus.creds")
            assert {one["name"]: one["state"] for one in refab("nodes")}["node"] == "stopped"
            node.sh("apt-get purge --yes refab")
            assert node.sh("find /etc /usr /var/lib /opt -name '*refab*'") == ""
            assert node.sh("grep -ls '[r]efab' /proc/[0-9]*/cmdline || true") == ""
