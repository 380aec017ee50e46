"""Starts the gateway, which serves the HTTP API to people, and the file store to workers over the bus."""

import asyncio
import logging
import socket
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from refab_common.bus.long_operations import LongOperations
from refab_common.bus.responder import Answer, answering
from refab_common.bus.streams import MARKS_STREAM, keep_sessions
from refab_common.compat import StrictTaskGroup
from refab_common.contracts.health import GetVitals, Vitals
from refab_common.contracts.image_builds import KeepBuiltImage
from refab_common.contracts.image_files import AddStoredImage
from refab_common.contracts.requests.admission import AdmissionStatus, GetAdmissionStatus, ReviewNodePriorities
from refab_common.contracts.requests.credentials import GetRestrictedCredential, RevokeEarlierCredentials
from refab_common.contracts.requests.gateway import ReadFile
from refab_common.contracts.transfers import FindMissingFiles, WriteFile
from refab_common.contracts.workflows import PrepareTask
from refab_common.errors import RefabError
from refab_common.runtime.health import keep_health_file_fresh, running_version, vitals_of
from refab_common.runtime.relay_server import relay_messages
from refab_common.settings import RuntimeSettings, from_environment
from refab_gateway.admission_webhook import AdmissionSettings, AdmissionWebhook
from refab_gateway.application import make_api
from refab_gateway.audit.entries import new_entry
from refab_gateway.audit.log import AuditLog
from refab_gateway.auth.accounts import Accounts
from refab_gateway.auth.hosts import Hosts
from refab_gateway.backend import Backend
from refab_gateway.events.index.indexer import keep_index_current
from refab_gateway.filestore.file_ownership import FileOwnership
from refab_gateway.filestore.quotas import StorageQuotas
from refab_gateway.filestore.store import FileStore
from refab_gateway.http.connections import CONNECTION, Connection, ConnectionLimits, raise_open_file_limit
from refab_gateway.http.header_limit import HeaderLimitProtocol
from refab_gateway.http.tls import renewing_context
from refab_gateway.images.builds import keep_built_image
from refab_gateway.images.cleanup import sweep_files
from refab_gateway.images.stored import add_stored_image
from refab_gateway.job_file_cleanup import sweep_job_files
from refab_gateway.job_file_receiver import JobFileReceiver
from refab_gateway.queries.storage_limits import keep_storage_limits_copied
from refab_gateway.routes.workflows import prepare_task, review_priorities_from_file
from refab_gateway.settings import GatewaySettings
from refab_gateway.slurm_settings import SlurmSettings
from refab_gateway.storage.database import GatewayDatabase
from refab_gateway.storage.event_index import EventIndex

GRACE_SECONDS = 1.0
"""How long a gateway that is stopping waits for the requests that are under way."""
STORE_CHECK_SECONDS = 2.0
"""How long a starting gateway waits for the marks on the bus. It must serve `refab doctor` even without JetStream."""

log = logging.getLogger(__name__)


async def serve(stop: asyncio.Event) -> None:
    runtime = from_environment(RuntimeSettings)
    settings = from_environment(GatewaySettings)
    running_version()  # It is remembered now, because an upgrade replaces the files under a running process.
    async with asyncio.TaskGroup() as tasks:
        serving = tasks.create_task(_run(runtime, settings))
        await stop.wait()
        serving.cancel()


async def _run(runtime: RuntimeSettings, settings: GatewaySettings) -> None:
    connections = ConnectionLimits(settings.user_connections, raise_open_file_limit())
    slurm = from_environment(SlurmSettings)
    admission = from_environment(AdmissionSettings)
    folder = runtime.folder_of("gateway")
    files = FileStore(settings.file_store, folder)
    image_operations = LongOperations()
    answers: dict[Any, Answer] = {
        GetVitals: partial(_get_vitals, folder),
        GetAdmissionStatus: partial(_get_admission_status, admission),
        ReadFile: files.read,
        GetRestrictedCredential: lambda query: hosts.restricted_form_of(query),
        RevokeEarlierCredentials: lambda query: hosts.revoke_earlier_credentials(query),
        WriteFile: lambda piece: receiver.receive_piece(piece),
        FindMissingFiles: lambda query: receiver.find_missing(query),
        KeepBuiltImage: partial(keep_built_image, files, image_operations),
        PrepareTask: lambda query: prepare_task(backend, query),
        ReviewNodePriorities: lambda query: review_priorities_from_file(backend, query),
        AddStoredImage: lambda query: add_stored_image(backend, receiver, image_operations, query),
    }
    async with (
        aclosing(AdmissionWebhook(admission)) if admission.admission_url else nullcontext() as webhook,
        aclosing(GatewayDatabase(runtime.database_url, folder, runtime)) as database,
    ):
        accounts = Accounts(database, settings.user, settings.unix_user, settings.token)
        await accounts.cache.check()  # This also prepares the database, unless it cannot be reached.
        quotas = StorageQuotas(database, files)
        await quotas.refresh()
        hosts = Hosts(database, runtime, settings.nats_issuer, settings.unrestricted_joins)
        async with answering(runtime, "gateway", answers) as bus, StrictTaskGroup() as tasks:
            index = EventIndex(folder)
            audit = AuditLog(database, settings.audit_retention, settings.token)
            backend = Backend(
                bus=bus,
                runtime=runtime,
                files=files,
                quotas=quotas,
                accounts=accounts,
                file_ownership=FileOwnership(folder, files),
                hosts=hosts,
                event_index=index,
                audit=audit,
                allows_own_images=settings.own_images,
                bus_addresses=tuple(settings.bus_addresses.replace(",", " ").split()),
                slurm=slurm,
                has_notifier=settings.has_notifier,
                admission=webhook,
            )
            receiver = JobFileReceiver(backend)
            session_tasks = (database.store_check.watch, partial(relay_messages, "gateway"))
            tasks.create_task(keep_sessions(runtime, "gateway", *session_tasks, streams=[MARKS_STREAM]))
            with suppress(TimeoutError):
                await asyncio.wait_for(database.store_check.has_reported.wait(), STORE_CHECK_SECONDS)
            tasks.create_task(accounts.cache.keep_fresh())
            tasks.create_task(quotas.keep_fresh())
            tasks.create_task(keep_storage_limits_copied(backend))
            started_with = _audited_settings(settings) | admission.summary
            audit.add(new_entry("gateway.start", target=socket.gethostname(), details=started_with))
            tasks.create_task(audit.keep_writing())
            tasks.create_task(keep_health_file_fresh(runtime, lambda: bus.is_connected))
            tasks.create_task(hosts.watch(bus, backend.ask))
            tasks.create_task(keep_index_current(index, runtime))
            tasks.create_task(sweep_files(backend, settings.file_sweep_interval))
            tasks.create_task(sweep_job_files(backend, settings.file_sweep_interval, settings.job_file_retention))
            await _serve_http(make_api(backend, settings, connections), settings, connections)


def _audited_settings(settings: GatewaySettings) -> dict[str, object]:
    """Whoever sets the gateway's variables changes these without a request, so each start records them."""
    return {"first_operator": settings.user, **settings.model_dump(include={"audit_retention", "own_images"})}


async def _get_admission_status(settings: AdmissionSettings, query: GetAdmissionStatus) -> AdmissionStatus:
    return AdmissionStatus(has_webhook=bool(settings.admission_url))


async def _get_vitals(folder: Path, query: GetVitals) -> Vitals:
    return vitals_of(folder)


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves the signal handlers to the process, which may run other services too."""
        yield


class _Protocol(HeaderLimitProtocol):
    on_closed: Callable[[], None]

    def connection_lost(self, exc: Exception | None) -> None:
        self.on_closed()
        super().connection_lost(exc)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise RefabError(
            f"cannot listen on {host}:{port} ({error.strerror}); set REFAB_GATEWAY_HOST or REFAB_GATEWAY_PORT"
        ) from None


async def _serve_http(api: ASGIApp, settings: GatewaySettings, connections: ConnectionLimits) -> None:
    tls = renewing_context(settings.tls_cert, settings.tls_key) if settings.tls_cert or settings.tls_key else None
    listener = _listen(settings.gateway_host, settings.gateway_port)
    config = uvicorn.Config(
        api,
        http=_Protocol,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,
    )
    server = _Server(config)

    def make_protocol(connection: Connection) -> asyncio.Protocol:
        protocol = _Protocol(config, server.server_state, app_state={CONNECTION: connection})
        protocol.on_closed = partial(connections.note_closed, connection)
        return protocol

    running = asyncio.create_task(server.serve(sockets=[]))  # `connections` accepts them in its place.
    log.info("listening on %s:%d", settings.gateway_host, settings.gateway_port)
    try:
        with listener:
            await connections.accept(listener, tls, make_protocol)
    finally:
        server.should_exit = True
        await asyncio.wait([running], timeout=GRACE_SECONDS)
        # Streams never end by themselves. Their clients resume them with the next gateway.
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await asyncio.wait([running], timeout=GRACE_SECONDS)
