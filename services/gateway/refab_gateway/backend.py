"""What the routes work with."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field
from typing import cast

from nats.aio.client import Client
from pydantic_core import PydanticSerializationError
from starlette.requests import Request as HttpRequest

from refab_common.bus.rpc import ask
from refab_common.contracts.base import Reply, Request
from refab_common.errors import BadInput, NoRecord, Unreachable
from refab_common.settings import RuntimeSettings
from refab_gateway.auth.accounts import Accounts
from refab_gateway.auth.hosts import Hosts
from refab_gateway.filestore.file_ownership import Holdings
from refab_gateway.filestore.store import FileStore
from refab_gateway.queries import workflows


@dataclass(frozen=True)
class Backend:
    bus: Client
    runtime: RuntimeSettings
    files: FileStore
    accounts: Accounts
    holdings: Holdings
    hosts: Hosts
    allows_own_images: bool
    bus_addresses: tuple[str, ...] = ()
    """For workers that join."""
    changing_namespaces: asyncio.Lock = field(default_factory=asyncio.Lock)
    """A change reads a namespace and writes it back whole."""
    replies: Counter[int] = field(default_factory=Counter)
    """By HTTP status."""

    async def ask(self, request: Request[Reply], *, service: str | None = None, retry_timeout: float = 2) -> Reply:
        """The patience is short because the client knows how long it wants to wait, and asks again."""
        if not self.bus.is_connected:
            raise Unreachable("the bus (NATS) does not answer; check `refab status` and its log")
        try:
            return await ask(self.bus, request, service=service, retry_timeout=retry_timeout)
        except PydanticSerializationError:  # JSON and Python both take more than the bus's messages can hold.
            raise BadInput("the request holds text that is not valid Unicode, or a time that is out of range") from None
        except NoRecord as refusal:
            return cast(Reply, await workflows.answer(self, request, refusal))


def backend_of(request: HttpRequest) -> Backend:
    backend: Backend = request.app.state.backend
    return backend
