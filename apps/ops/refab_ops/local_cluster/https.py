"""Checks the certificate that the environment names for a local cluster, and finds the host names in it."""

import os
import socket
import ssl
from contextlib import suppress
from pathlib import Path

from refab.transport import client_context
from refab_common.errors import BadInput
from refab_gateway.http.tls import load_certificate
from refab_ops.local_cluster.identity import HttpsConfig

LOOPBACK = ("127.0.0.1", "localhost")


def wanted_https(listen_all: bool) -> HttpsConfig | None:
    """Returns None if no certificate is set. Otherwise the cluster will be reached by the certificate's names."""
    paths = (os.environ.get(f"REFAB_TLS_{part}") for part in ("CERT", "KEY", "CA"))
    certificate, key, authority = (os.path.abspath(path) if path else "" for path in paths)
    if not (certificate or key):
        return None
    server = load_certificate(Path(certificate) if certificate else None, Path(key) if key else None)
    try:
        names = _names_in(server, client_context(authority or None))
    except ssl.SSLCertVerificationError as error:
        raise BadInput(
            f"{certificate} is not trusted ({error.verify_message}); name its authority's certificate in REFAB_TLS_CA"
        ) from None
    local = [name for name in LOOPBACK if name in names]
    # A wildcard or an IPv6 address cannot simply be put in a URL.
    public = [name for name in names if name not in LOOPBACK and not set(name) & {"*", ":"}] or [socket.getfqdn()]
    if not (local or listen_all):
        raise BadInput(f"{certificate} is for neither localhost nor 127.0.0.1; use one that is, or add --listen-all")
    hosts = {"local_host": (local or public)[0], "public_host": public[0]}
    return HttpsConfig(certificate=certificate, key=key, authority=authority or None, **hosts)


def _names_in(server: ssl.SSLContext, client: ssl.SSLContext) -> list[str]:
    """Runs a TLS handshake in memory, which also proves that a client will trust the certificate."""
    client.check_hostname = False
    to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = [client.wrap_bio(to_client, to_server), server.wrap_bio(to_server, to_client, server_side=True)]
    for end in ends * 3:  # The two ends take turns, and a handshake needs at most three rounds.
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    names = (ends[0].getpeercert() or {}).get("subjectAltName", ())
    return [str(name[1]) for name in names if name[0] in ("DNS", "IP Address")]
