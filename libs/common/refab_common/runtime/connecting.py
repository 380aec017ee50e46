"""The one way in which a process connects to NATS: its addresses, its credential and the authority it trusts."""

import logging
import random
import ssl
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import nats.errors
from nats.aio.client import Client

from refab_common.errors import BadInput
from refab_common.runtime.settings import RuntimeSettings

BUS_ERRORS = (nats.errors.Error, ConnectionError, TimeoutError)

log = logging.getLogger(__name__)


def options_for(settings: RuntimeSettings, name: str) -> dict[str, Any]:
    """What nats-py and FastStream take, besides the addresses."""
    options: dict[str, Any] = {"name": name, "error_cb": report_error}
    if settings.nats_credentials:
        options["user_credentials"] = str(settings.nats_credentials)
    if any(url.startswith("tls://") for url in settings.nats_urls):
        try:
            options["tls"] = ssl.create_default_context(cafile=settings.tls_ca)
        except OSError as error:
            raise BadInput(f"REFAB_TLS_CA: {settings.tls_ca} is not a readable certificate ({error})") from None
    return options


async def connect(settings: RuntimeSettings, name: str, **more: Any) -> Client:
    """A connection that does not reconnect, to any one server. Otherwise a ConnectionError with each one's cause."""
    options = options_for(settings, name) | more
    problems = []
    for url in random.sample(settings.nats_urls, len(settings.nats_urls)):
        client = Client()
        try:
            await client.connect(url, allow_reconnect=False, max_reconnect_attempts=1, reconnect_time_wait=0, **options)
            return client
        except (*BUS_ERRORS, OSError) as error:
            problems.append(f"{urlsplit(url).netloc.rpartition('@')[2]}: {_cause(error)}")
            if client._transport:  # nats-py leaves the socket open.
                with suppress(AttributeError):
                    client._transport.close()
    raise ConnectionError("; ".join(sorted(problems)))


def _cause(error: Exception) -> str:
    if isinstance(error, nats.errors.NoServersError | TimeoutError):
        return "no answer"
    return str(error).removeprefix("nats: ")


async def report_error(error: Exception) -> None:
    """nats-py would log a traceback for each failed connection, which the caller sees anyway."""
    log.debug("bus error: %r", error)
