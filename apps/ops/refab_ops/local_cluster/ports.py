"""Chooses loopback ports for servers that must get the same port again after a restart."""

import errno
import random
import socket
from collections import deque

from refab_common.errors import RefabError

# These lie below the kernel's range for outgoing connections, one of which could take a port during a restart.
_CANDIDATES = range(15000, 32000)
_MOST_CLAIMS = 32

_claims: deque[socket.socket] = deque()


def free_port(preferred: int | None = None, besides: int | None = None) -> int:
    for port in (preferred, *random.SystemRandom().sample(_CANDIDATES, 100)):
        if port and port != besides and _is_free(port) and (_claim(port) or port == preferred):
            return port
    raise RefabError("found no free port on 127.0.0.1; check that the loopback interface is up")


def _is_free(port: int) -> bool:
    try:
        # The probe does not listen. If it did, a child that another thread is forking would hold the port for a moment.
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(("127.0.0.1", port))
    except OSError:
        return False
    return True


def _claim(port: int) -> bool:
    """Keeps other Refab processes from choosing the port in the seconds before its server binds it."""
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0refab-port-{port}")  # Like a port, an abstract socket is unique in its network namespace.
    except OSError as error:
        claim.close()
        return error.errno != errno.EADDRINUSE
    _claims.append(claim)
    if len(_claims) > _MOST_CLAIMS:
        _claims.popleft().close()
    return True
