"""What a restore finds in its place: whether a cluster runs there, and what state it would replace."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import nats.errors
from nats.aio.client import Client
from nats.js.errors import NotFoundError
from sqlalchemy import Connection, inspect, select
from sqlalchemy.exc import DBAPIError

from refab_common.bus.streams import BUS_TIMEOUT, CONTROL_STREAM, OUTPUT_STREAM, USAGE_STREAM
from refab_common.contracts.requests.gateway import ReadFile
from refab_common.contracts.restoring import RESTORATION
from refab_common.errors import Refused
from refab_common.storage.database import Postgres, Sqlite
from refab_common.storage.schema import source
from refab_common.storage.store import LEASE_SECONDS
from refab_common.subjects import REQUESTS
from refab_ops.backup.installation import DATABASES, Installation, is_missing, naming_failures
from refab_ops.backup.snapshot import read_records
from refab_ops.local_cluster.control import describe


@dataclass
class Found:
    has_state: bool = False
    last_job: int = 0


def survey(installation: Installation) -> Found:
    """Refuses a cluster that runs. Workers may: their jobs carry on."""
    processes = describe(installation.home) if installation.home else []
    if any(process.pid and not process.name.startswith("worker:") for process in processes):
        raise Refused(f"the cluster in {installation} is running; run `refab down` first")
    files = (installation.data / name for name in ("gateway/accounts.json", "monitor/output"))
    found = Found(has_state=any(path.exists() for path in files))
    for service in DATABASES:
        found.has_state |= installation.has_file_of(service)
        # One that cannot be read is a common reason for a restore.
        with _opened(installation, service) as connection, suppress(DBAPIError, ValueError, LookupError):
            if connection and inspect(connection).get_table_names():
                found.has_state = True
                if _is_led(connection):
                    raise _running(service)
                if service == "scheduler":
                    counted = [one["submission"] for one in read_records(connection, "counters").values()]
                    planned = [one["next_job"] for one in read_records(connection, RESTORATION).values()]
                    found.last_job = max(0, 0, *counted, *planned)
    return found


def _running(service: str) -> Refused:
    return Refused(f"the {service} is running; stop every service first. NATS, PostgreSQL and workers stay up")


@contextmanager
def _opened(installation: Installation, service: str) -> Iterator[Connection | None]:
    if not (installation.settings.database_url or installation.has_file_of(service)):
        yield None
        return
    with naming_failures(service), installation.engine(service) as engine:
        try:
            connection = engine.connect()
        except Exception as error:
            if installation.settings.database_url and not is_missing(error):
                raise
            yield None
            return
        with connection:
            yield connection


def _is_led(connection: Connection) -> bool:
    """A lease that its holder did not give up is waited out. One that is renewed meanwhile has a leader."""
    clock = (Sqlite if connection.dialect.name == "sqlite" else Postgres).clock
    lease, first, deadline = select(source.c.lease_until, clock), None, time.monotonic() + LEASE_SECONDS
    while (row := connection.execute(lease).first()) and row[0] > row[1] and time.monotonic() < deadline:
        if (first := first or row[0]) != row[0]:
            return True
        connection.rollback()
        time.sleep(0.1)
    return False


async def refuse_a_gateway(bus: Client) -> None:
    """It holds no lease. Any answer will do, also that the request is empty."""
    with suppress(nats.errors.NoRespondersError):
        await bus.request(f"{REQUESTS}.{ReadFile.service}.{ReadFile.type}", b"{}", BUS_TIMEOUT)
        raise _running("gateway")


async def delete_streams(bus: Client) -> None:
    for stream in (CONTROL_STREAM, USAGE_STREAM, OUTPUT_STREAM):
        with suppress(NotFoundError):
            await bus.jetstream(timeout=BUS_TIMEOUT).delete_stream(stream)
