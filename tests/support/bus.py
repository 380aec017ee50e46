"""Trying credentials and certificates on a real bus."""

import asyncio
import socket
import ssl
from pathlib import Path

import trustme

from refab_common.bus.connection import connect
from refab_common.bus.setup import Tls
from refab_common.settings import RuntimeSettings
from support.waiting import wait_until


def is_let_in(settings: RuntimeSettings) -> bool:
    """Any failure but a refusal of the credential is raised."""

    async def enter() -> None:
        await (await connect(settings, "test")).close()

    try:
        asyncio.run(enter())
    except ConnectionError as error:
        if "refuses the credential" not in str(error):
            raise
        return False
    return True


def issue(authority: trustme.CA, folder: Path, *names: str) -> Tls:
    """Writes a certificate for loopback, over the one that the folder may have."""
    leaf, tls = authority.issue_cert("127.0.0.1", *names), Tls(*(folder / f"{part}.pem" for part in Tls._fields))
    for pem, path in zip((leaf.cert_chain_pems[0], leaf.private_key_pem, authority.cert_pem), tls, strict=True):
        pem.write_to_path(str(path))
    return tls


def await_reload(log: Path) -> None:
    """Of a NATS server. Until it is over, the server hangs up on whoever is in the middle of connecting."""
    wait_until(lambda: "Reloaded server configuration" in log.read_text(), "NATS to reload")


def names_shown(port: int, tls: Tls) -> list[str]:
    """In the certificate of a NATS server, which greets before the handshake."""
    with socket.create_connection(("127.0.0.1", port), timeout=30) as plain:
        with plain.makefile("rb", buffering=0) as greeting:
            greeting.readline()
        with ssl.create_default_context(cafile=tls.ca).wrap_socket(plain, server_hostname="127.0.0.1") as secure:
            return [str(name[1]) for name in (secure.getpeercert() or {})["subjectAltName"]]
