"""Connects a process to NATS with its addresses, credential and certificate authority, and explains any failure."""

import asyncio
import logging
import random
import ssl
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any
from urllib.parse import urlsplit

import nats.errors
from nats.aio.client import Client

from refab_common.bus.credentials import Credential
from refab_common.compat import PERMISSION_DENIED, close_socket, silence_tls_eof_warning
from refab_common.errors import BadInput
from refab_common.settings import RuntimeSettings
from refab_common.subjects import REPLIES

BUS_ERRORS = (nats.errors.Error, ConnectionError, TimeoutError)
CLOSE_ERRORS = (*BUS_ERRORS, OSError, RuntimeError)
"""A client that is closed while the bus is away writes its unsent data, for which uvloop raises a RuntimeError."""
RELOAD_SECONDS = 1.0
"""How long a server may take to reload its certificate."""

on_refusal = ContextVar[Callable[[str], None] | None]("on_refusal", default=None)
"""Is called when the bus refuses the credential. A service keeps trying, but a removed host must end its jobs."""

log = logging.getLogger(__name__)
silence_tls_eof_warning()


class _CredentialRefused(ConnectionError):
    pass


def options_for(settings: RuntimeSettings, name: str) -> dict[str, Any]:
    """Returns the connection options that both nats-py and FastStream take, apart from the addresses."""
    options: dict[str, Any] = {"name": name, "error_cb": report_error}
    if settings.nats_credentials:
        options["user_credentials"] = str(settings.nats_credentials)
        options["inbox_prefix"] = f"{REPLIES}.{Credential.read(settings.nats_credentials).name}"
    if any(url.startswith("tls://") for url in settings.nats_urls):
        try:
            options["tls"] = ssl.create_default_context(cafile=settings.tls_ca)
        except OSError as error:
            raise BadInput(f"REFAB_TLS_CA: {settings.tls_ca} is not a readable certificate ({error})") from None
    return options


async def connect(settings: RuntimeSettings, name: str, **more: Any) -> Client:
    """Connects to one of the servers, or raises a ConnectionError with each one's problem. It never reconnects."""
    options = options_for(settings, name) | more
    # Give up on a slow server early only if there is another one to try.
    options.setdefault("connect_timeout", 5 if len(settings.nats_urls) == 1 else 2)
    if not (report_refusal := on_refusal.get()):
        return await _connect_to_any(settings, options)
    # Only a second refusal counts, because a server that reloads its certificate refuses whoever is just connecting.
    with suppress(_CredentialRefused):
        return await _connect_to_any(settings, options)
    await asyncio.sleep(RELOAD_SECONDS)
    try:
        return await _connect_to_any(settings, options)
    except _CredentialRefused as refusal:
        report_refusal(str(refusal))
        raise


async def _connect_to_any(settings: RuntimeSettings, options: dict[str, Any]) -> Client:
    problems = []
    refused = False
    for url in random.sample(settings.nats_urls, len(settings.nats_urls)):
        client = Client()
        try:
            await client.connect(url, allow_reconnect=False, max_reconnect_attempts=1, reconnect_time_wait=0, **options)
            return client
        except (*BUS_ERRORS, OSError) as error:
            problems.append(f"{urlsplit(url).netloc.rpartition('@')[2]} {_describe_failure(error, settings)}")
            refused = refused or _is_refusal(error)
            close_socket(client)
    problem = "; ".join(sorted(problems)) or "REFAB_NATS_URL names no server"
    raise (_CredentialRefused if refused else ConnectionError)(problem)


def was_denied(client: Client, subject: str) -> bool:
    """Says whether the server refused a publish to this subject. The sender of a request sees only a timeout."""
    return f'{PERMISSION_DENIED} for publish to "{subject.lower()}"' in str(client.last_error)


def _is_refusal(error: Exception) -> bool:
    return any(word in str(error).lower() for word in ("authorization violation", "revoked", "authentication expired"))


def _describe_failure(error: Exception, settings: RuntimeSettings) -> str:
    if _is_refusal(error):
        if path := settings.nats_credentials:
            return f"refuses the credential {path}: it was revoked, has expired, or is another cluster's"
        return "demands a credential; name its file in REFAB_NATS_CREDENTIALS"
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"has a certificate that is not trusted ({error.verify_message}); check REFAB_TLS_CA and the tls:// URL"
    if isinstance(error, nats.errors.SecureConnWantedError):
        return "does not offer TLS, which a tls:// URL demands"
    if isinstance(error, nats.errors.NoServersError | TimeoutError):
        return "does not answer"
    return f"failed: {str(error).removeprefix('nats: ')}"


async def report_error(error: Exception) -> None:
    """Replaces nats-py's error callback, which would log a traceback for each failed connection."""
    if PERMISSION_DENIED in str(error):
        log.error("the bus does not let this credential do that (%s); check REFAB_NATS_CREDENTIALS", error)
    else:
        log.debug("bus error: %r", error)
