"""Makes images that stand in for those of a registry, from Debian's and conda-forge's packages and PyPI's wheels.

Each image's files are cached as a tar file in ~/.cache/refab/stand-ins. Delete that folder to get newer packages.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path

from refab_common.system.file_locks import locked
from refab_ops.programs.system_packages import user_cache
from support.containers.engine import docker
from support.programs.debian_packages import install_packages

HERE = Path(__file__).parent
_PATH = "ENV PATH=/opt/postgres/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_BASE_PACKAGES = ("python3-venv", "wget", "passwd", "ca-certificates", "libstdc++6")


def debian_image(*packages: str) -> str:
    """Returns the name of an image of Debian 12 that has only its essential packages and these."""
    return _import(_debian(*packages), 'CMD ["bash"]')


def python_image(*projects: Path) -> str:
    """Its pip needs no network, because the image has a wheel of each pinned dependency of these projects."""

    def fill(root: Path) -> None:
        (root / "usr/local/bin/python").symlink_to("/usr/bin/python3")
        _write(root / "etc/pip.conf", "[global]\nno-index = true\nfind-links = /opt/wheels\n")
        wheel = [sys.executable, "-m", "pip", "wheel", "--quiet", "--wheel-dir", root / "opt/wheels"]
        for project in projects:
            command = [*wheel, "--constraint", "constraints.txt", ".[s3]", "hatchling"]
            # The projects share most of their pins, and asking the index takes much longer than not asking.
            offline = [*command, "--no-index", "--find-links", root / "opt/wheels"]
            if subprocess.run(offline, cwd=project, capture_output=True).returncode:
                subprocess.run(command, cwd=project, check=True)
        for own in root.glob("opt/wheels/refab-*"):
            own.unlink()

    pins = [(project / "constraints.txt").read_text() for project in projects]
    return _import(_on_base("python", pins, fill), 'CMD ["python"]')


def nats_image(program: Path) -> str:
    entry_point = '#!/bin/sh\ncase "$1" in -*) set -- nats-server "$@" ;; esac\nexec "$@"\n'

    def fill(root: Path) -> None:
        shutil.copy(program, root / "usr/local/bin/nats-server")
        _write(root / "usr/local/bin/docker-entrypoint.sh", entry_point)

    version = subprocess.check_output([program, "--version"], text=True)
    return _import(_on_base("nats", [version, entry_point], fill), 'ENTRYPOINT ["docker-entrypoint.sh"]')


def postgres_image() -> str:
    entry_point = (HERE / "postgres-entrypoint.sh").read_text()

    def fill(root: Path) -> None:
        create = ["micromamba", "create", "-qy", "-c", "conda-forge", "--relocate-prefix", "/opt/postgres"]
        subprocess.run([*create, "-p", root / "opt/postgres", "postgresql=17"], check=True)
        _write(root / "usr/local/bin/docker-entrypoint.sh", entry_point)
        # The official image has this user too.
        _write(root / "etc/passwd", "root:x:0:0::/root:/bin/sh\npostgres:x:70:70::/var/lib/postgresql:/bin/sh\n")
        (data := root / "var/lib/postgresql/data").mkdir(parents=True)
        return {data: 70}

    changes = ("USER 70:70", "STOPSIGNAL SIGINT", "ENV PGDATA=/var/lib/postgresql/data")
    return _import(_on_base("postgres", [entry_point], fill), 'ENTRYPOINT ["docker-entrypoint.sh"]', *changes)


def prometheus_image(program: Path) -> str:
    def fill(root: Path) -> dict[Path, int]:
        shutil.copy(program, root / "usr/local/bin/prometheus")
        (root / "prometheus").mkdir()
        return {root / "prometheus": 65534}

    version = subprocess.check_output([program, "--version"], text=True)
    return _import(_on_base("prometheus", [version], fill), 'ENTRYPOINT ["prometheus"]')


def _debian(*packages: str) -> Path:
    def make(tar: Path) -> None:
        install_packages("mmdebstrap")
        options = ["--quiet", "--variant=essential", f"--include={','.join(packages)}"]
        # The first leaves out what no test reads, and the second the waits for the disk.
        options += ["--dpkgopt=path-exclude=/usr/share/locale/*", "--dpkgopt=force-unsafe-io"]
        subprocess.run(["mmdebstrap", *options, "bookworm", tar], check=True)

    return _cached("debian", list(packages), make)


def _on_base(name: str, inputs: list[str], fill: Callable[[Path], dict[Path, int] | None]) -> Path:
    """`fill` puts files in a folder, and may return the owners of those that do not belong to root."""

    def make(tar: Path) -> None:
        (root := tar.with_name("root")).joinpath("usr/local/bin").mkdir(parents=True)
        owners = fill(root) or {}

        def with_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
            member.uid = member.gid = owners.get(root / member.name, 0)
            member.uname = member.gname = ""
            member.mode |= 0o755 if member.mode & 0o100 else 0o644  # Whatever the umask was.
            return member

        with tarfile.open(_debian(*_BASE_PACKAGES)) as base, tarfile.open(tar, "w") as archive:
            archive.add(root, ".", filter=with_owner)
            for member in base:
                if not os.path.lexists(root / member.name):  # podman refuses a path that appears twice.
                    archive.addfile(member, base.extractfile(member) if member.isfile() else None)

    return _cached(name, [*_BASE_PACKAGES, *inputs], make)


def _cached(name: str, inputs: list[str], make: Callable[[Path], None]) -> Path:
    (folder := user_cache() / "stand-ins").mkdir(parents=True, exist_ok=True)
    tar = folder / f"{name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]}.tar"
    with locked(tar.with_suffix(".lock")):
        if not tar.exists():
            print(f"Making {tar}", file=sys.stderr)
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                make(draft := Path(scratch, tar.name))
                draft.rename(tar)
    return tar


def _import(tar: Path, *changes: str) -> str:
    """The name is not a registry's, so that a developer's own images are never replaced."""
    name = f"localhost/refab-stand-in:{tar.stem}"
    if docker("image", "inspect", name, check=False).returncode:
        docker("import", *(f"--change={change}" for change in (_PATH, *changes)), tar, name)
    return name


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
