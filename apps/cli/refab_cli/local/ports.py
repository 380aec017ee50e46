"""Loopback ports for servers that must come back on the same one."""

import random
import socket

from refab_common.errors import RefabError

# Below the kernel's range for outgoing connections, one of which could take the port while its server restarts.
_CANDIDATES = range(15000, 32000)


def free_port(preferred: int | None = None, besides: int | None = None) -> int:
    for port in (preferred, *random.SystemRandom().sample(_CANDIDATES, 100)):
        if port and port != besides and _is_free(port):
            return port
    raise RefabError("found no free port on 127.0.0.1; check that the loopback interface is up")


def _is_free(port: int) -> bool:
    try:
        # It does not listen: a child that another thread is just forking would keep the port taken for a moment.
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(("127.0.0.1", port))
    except OSError:
        return False
    return True
