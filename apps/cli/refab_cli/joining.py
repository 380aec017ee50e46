"""From a join token to a bus that answers. The worker only ever dials out."""

import secrets
import socket
import time
from collections.abc import Sequence
from urllib.parse import urlsplit

from refab import Client
from refab_common.contracts.pools import Admission
from refab_common.errors import Unreachable

DIAL_SECONDS = 3.0


def join(urls: Sequence[str], token: str, patience: float) -> tuple[str, Admission | None]:
    """Tries the gateway's addresses in turn. Returns the bus's URL, with its credentials."""
    clients, key = [Client(url, token) for url in urls], secrets.token_hex(8)
    deadline, pause = time.monotonic() + patience, 0.1
    while True:
        problems = []
        for client in clients:
            try:
                with client:
                    joined = client.join(key)
                return _first_open(joined.bus_urls), joined.admission
            except Unreachable as error:
                problems.append(str(error).partition("; check the URL")[0])
        if time.monotonic() >= deadline:
            raise Unreachable(f"could not join: {'; '.join(problems)}")
        time.sleep(pause := min(2 * pause, 5, max(0, deadline - time.monotonic())))


def _first_open(bus_urls: Sequence[str]) -> str:
    problems = []
    for url in bus_urls:
        bus = urlsplit(url)
        try:
            socket.create_connection((bus.hostname, bus.port or 4222), DIAL_SECONDS).close()
            return url
        except (OSError, ValueError) as error:
            problems.append(f"{bus.netloc.rpartition('@')[2]} ({getattr(error, 'strerror', None) or error})")
    raise Unreachable(f"the bus does not answer at {', '.join(problems)}; see the gateway's REFAB_BUS_ADDRESSES")
