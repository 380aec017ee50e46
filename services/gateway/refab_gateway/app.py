"""The gateway: the HTTP door for people, and the file store for workers."""

import asyncio
import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from refab_common.bus.responder import Answer, answering
from refab_common.compat import StrictTaskGroup
from refab_common.contracts.image_builds import KeepBuiltImage
from refab_common.contracts.image_files import AddStoredImage
from refab_common.contracts.requests.gateway import ReadFile
from refab_common.contracts.transfers import FindMissingFiles, WriteFile
from refab_common.contracts.workflows import PrepareTask
from refab_common.errors import RefabError
from refab_common.runtime.health import keep_health_file_fresh, running_version
from refab_common.settings import RuntimeSettings, from_environment
from refab_gateway.auth.accounts import Accounts
from refab_gateway.auth.hosts import Hosts
from refab_gateway.backend import Backend
from refab_gateway.filestore.file_ownership import Holdings
from refab_gateway.filestore.job_files import Reception, sweep_job_files
from refab_gateway.filestore.store import FileStore
from refab_gateway.http.application import make_api
from refab_gateway.http.header_limit import BoundedHeads
from refab_gateway.http.tls import renewing_context
from refab_gateway.images.builds import BuiltImageKeeper
from refab_gateway.images.cleanup import sweep_files
from refab_gateway.images.stored import StoredImages
from refab_gateway.routes.workflows import prepare_task
from refab_gateway.settings import GatewaySettings

GRACE_SECONDS = 1.0

log = logging.getLogger(__name__)


async def serve(stop: asyncio.Event) -> None:
    runtime, settings = from_environment(RuntimeSettings), from_environment(GatewaySettings)
    files = FileStore(settings.file_store, folder := runtime.folder_of("gateway"))
    reception, bus_addresses = Reception(files), tuple(settings.bus_addresses.replace(",", " ").split())
    answers: dict[Any, Answer] = {
        ReadFile: files.read,
        WriteFile: reception.write,
        FindMissingFiles: reception.find_missing,
        KeepBuiltImage: BuiltImageKeeper(files).keep,
    }

    running_version()

    async def open_doors() -> None:
        stored_images = StoredImages()
        answers[PrepareTask] = lambda query: prepare_task(backend, query)
        answers[AddStoredImage] = lambda query: stored_images.add(backend, query)
        async with answering(runtime, "gateway", answers) as bus:
            backend = Backend(
                bus,
                runtime,
                files,
                Accounts(folder, settings.user, settings.unix_user, settings.token),
                Holdings(folder, files),
                Hosts(folder, runtime, settings.nats_issuer),
                settings.own_images,
                bus_addresses,
            )
            async with StrictTaskGroup() as tasks:
                tasks.create_task(keep_health_file_fresh(runtime, lambda: bus.is_connected))
                tasks.create_task(backend.hosts.watch(bus, backend.ask))
                tasks.create_task(sweep_files(backend, settings.file_sweep_interval))
                tasks.create_task(sweep_job_files(backend, settings.file_sweep_interval, settings.job_file_retention))
                await _serve_http(make_api(backend, settings), settings)

    async with asyncio.TaskGroup() as tasks:
        serving = tasks.create_task(open_doors())
        await stop.wait()
        serving.cancel()


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """They belong to the process, which may run other services too."""
        yield


async def _serve_http(api: ASGIApp, settings: GatewaySettings) -> None:
    host, port = settings.gateway_host, settings.gateway_port
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise RefabError(
            f"cannot listen on {host}:{port} ({error.strerror}); set REFAB_GATEWAY_HOST or REFAB_GATEWAY_PORT"
        ) from None
    config = uvicorn.Config(
        api,
        http=BoundedHeads,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,
    )
    if settings.tls_cert or settings.tls_key:
        config.load()
        config.ssl = renewing_context(settings.tls_cert, settings.tls_key)
    server = _Server(config)
    running = asyncio.create_task(server.serve([listener]))
    log.info("listening on %s:%d", host, port)
    try:
        await asyncio.shield(running)
    finally:
        server.should_exit = True
        await asyncio.wait([running], timeout=GRACE_SECONDS)
        # Streams never end by themselves. Their clients resume them with the next gateway.
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await asyncio.wait([running], timeout=GRACE_SECONDS)
