"""The drivers are run here against the vendors' real tools, which are unpacked from Debian's packages."""

import shlex

import pytest

from refab_ops.programs.system_packages import unpack_package, user_cache
from support.hardware.cards import drive, host, stored  # noqa: F401


@pytest.fixture(scope="session")
def debian_program():
    """Gives the command that runs a program of any Debian release, with that release's own C library."""

    def command(package, release, program):
        root = unpack_package(package, user_cache() / release, release)
        libraries = [*root.glob("lib/*-linux-gnu"), *root.glob("usr/lib/*-linux-gnu")]
        loader = next(file for folder in libraries for file in folder.glob("ld-linux*"))
        return [str(loader), "--library-path", ":".join(map(str, libraries)), str(root / "usr/bin" / program)]

    return command


@pytest.fixture
def install(host):  # noqa: F811
    """Puts a real command on the fake host's PATH, in place of the stand-in."""

    def install_as(name, command):
        (host.root / "bin" / name).unlink(missing_ok=True)
        host.write(f"bin/{name}", f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n').chmod(0o755)

    return install_as
