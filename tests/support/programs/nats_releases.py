"""Provides other releases of `nats-server` than the machine's own, from other releases of Debian.

Run as a program, it prints the path of the newest one, which `make test-new-nats` gives to the tests.
"""

from pathlib import Path

from refab_ops.programs.system_packages import unpack_package, user_cache


def nats_server_of(debian_release: str) -> Path:
    """Debian 12 (`bookworm`) has NATS 2.9, and Debian 13 (`trixie`) has 2.10. Their programs run on either."""
    return unpack_package("nats-server", user_cache() / debian_release, debian_release) / "usr/sbin/nats-server"


def new_nats_server() -> Path:
    """Returns the server of Debian's unstable release, which has 2.15 or later, as the Dockerfile does."""
    return nats_server_of("sid")


if __name__ == "__main__":
    print(new_nats_server())
