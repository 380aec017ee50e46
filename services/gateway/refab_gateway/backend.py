"""The gateway's access to the other services and to its own stores."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from nats.aio.client import Client
from pydantic_core import PydanticSerializationError

from refab_common.bus.encryption import KeyPair
from refab_common.bus.rpc import ask
from refab_common.contracts.base import Reply, Request
from refab_common.errors import BadInput, Unreachable
from refab_common.settings import RuntimeSettings
from refab_gateway.admission_webhook import AdmissionWebhook
from refab_gateway.audit.log import AuditLog
from refab_gateway.auth.accounts import Accounts
from refab_gateway.auth.hosts import Hosts
from refab_gateway.filestore.file_ownership import FileOwnership
from refab_gateway.filestore.quotas import StorageQuotas
from refab_gateway.filestore.store import FileStore
from refab_gateway.slurm_settings import SlurmSettings
from refab_gateway.storage.event_index import EventIndex

IMAGE_CHECKS_AT_ONCE = 4


@dataclass(frozen=True)
class Backend:
    """Everything that a route works with. A gateway has one, which all its requests share."""

    bus: Client
    runtime: RuntimeSettings
    files: FileStore
    quotas: StorageQuotas
    accounts: Accounts
    file_ownership: FileOwnership
    hosts: Hosts
    event_index: EventIndex
    audit: AuditLog
    allows_own_images: bool
    bus_addresses: tuple[str, ...] = ()
    """Where the workers that join find the bus."""
    slurm: SlurmSettings = field(default_factory=SlurmSettings)
    has_notifier: bool = False
    admission: AdmissionWebhook | None = None
    image_checks: defaultdict[str, asyncio.Semaphore] = field(
        default_factory=lambda: defaultdict(lambda: asyncio.Semaphore(IMAGE_CHECKS_AT_ONCE))
    )
    """By user: the limit on checks of uploaded images, each of which takes a thread and a copy of the file."""
    replies: Counter[int] = field(default_factory=Counter)
    """How many replies have been sent with each HTTP status."""
    keys: KeyPair = field(default_factory=KeyPair)
    """For the encrypted calls to workers' channels."""

    def check_bus(self) -> None:
        if not self.bus.is_connected:
            raise Unreachable("the bus (NATS) does not answer; check `refab status` and its log")

    async def ask(self, request: Request[Reply], *, service: str | None = None, retry_timeout: float = 2) -> Reply:
        """Sends a request to a service. It retries only briefly, since the client decides how long to keep trying."""
        self.check_bus()
        with refusing_unsendable():
            return await ask(self.bus, request, service=service, retry_timeout=retry_timeout)


@contextmanager
def refusing_unsendable() -> Iterator[None]:
    """Raises BadInput if a request turns out to hold what a message cannot, although it is valid."""
    try:
        yield
    except PydanticSerializationError:
        raise BadInput("the request holds text that is not valid Unicode, or a time that is out of range") from None
