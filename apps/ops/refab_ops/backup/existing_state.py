"""Finds out whether a cluster runs where a backup is to be restored, and what state the restore would replace."""

import time
from contextlib import suppress
from dataclasses import dataclass

import nats.errors
from nats.aio.client import Client
from nats.js.errors import NotFoundError
from sqlalchemy import Connection, inspect, select
from sqlalchemy.exc import DBAPIError

from refab_common.bus.streams import ALL_STREAMS, BUS_TIMEOUT
from refab_common.contracts.requests.gateway import ReadFile
from refab_common.contracts.restoring import RESTORATION
from refab_common.errors import Refused
from refab_common.storage.database import Postgres, Sqlite
from refab_common.storage.schema import source
from refab_common.storage.store import LEASE_SECONDS
from refab_common.subjects import REQUESTS
from refab_ops.backup.installation import Installation, naming_failures
from refab_ops.backup.snapshot import read_records
from refab_ops.local_cluster.supervision.control import describe
from refab_ops.services import SERVICES


@dataclass
class ExistingState:
    """What a restore would replace."""

    has_state: bool = False
    last_job: int = 0
    """The highest job id that it has given out, which the restored cluster must not give out again."""


def find_existing_state(installation: Installation) -> ExistingState:
    """Refuses a cluster whose services run. Its workers may run, so that their jobs carry on."""
    processes = describe(installation.home) if installation.home else []
    if any(process.pid and not process.name.startswith("worker:") for process in processes):
        raise Refused(f"the cluster in {installation} is running; run `refab down` first")
    files = (installation.data / name for name in ("gateway/accounts.json", "monitor/output"))
    found = ExistingState(has_state=any(path.exists() for path in files))
    for service in SERVICES:
        found.has_state |= installation.has_sqlite_file(service)
        # A database that cannot be read is a common reason for a restore, so it is no reason to refuse one.
        unreadable = suppress(DBAPIError, ValueError, LookupError)
        with naming_failures(service), installation.connect_if_exists(service) as connection, unreadable:
            if connection and inspect(connection).get_table_names():
                found.has_state = True
                if _has_leader(connection):
                    raise _running(service)
                if service == "scheduler":
                    # A `RESTORATION` record is left by an earlier restore that the scheduler has not yet applied.
                    counted = [one["submission"] for one in read_records(connection, "counters").values()]
                    planned = [one["next_job"] for one in read_records(connection, RESTORATION).values()]
                    found.last_job = max([*counted, *planned], default=0)
    return found


def _running(service: str) -> Refused:
    return Refused(f"the {service} is running; stop every service first. NATS, PostgreSQL and workers stay up")


def _has_leader(connection: Connection) -> bool:
    """A killed leader leaves its lease behind. So this waits until the lease either runs out or is renewed.

    The lease is kept in the only row of the table `source`.
    """
    clock = (Sqlite if connection.dialect.name == "sqlite" else Postgres).clock
    unexpired_lease = select(source.c.lease_until).where(source.c.lease_until > clock)
    deadline = time.monotonic() + LEASE_SECONDS
    first = lease_until = connection.scalar(unexpired_lease)
    while lease_until and lease_until == first and time.monotonic() < deadline:
        connection.rollback()
        time.sleep(0.1)
        lease_until = connection.scalar(unexpired_lease)
    return lease_until not in (None, first)


async def refuse_running_gateway(bus: Client) -> None:
    """A gateway holds no lease, so it is sent an empty request. Any answer, even an error, shows that it runs."""
    with suppress(nats.errors.NoRespondersError):
        await bus.request(f"{REQUESTS}.{ReadFile.service}.{ReadFile.type}", b"{}", BUS_TIMEOUT)
        raise _running("gateway")


async def delete_streams(bus: Client) -> None:
    for stream in ALL_STREAMS:
        with suppress(NotFoundError):
            await bus.jetstream(timeout=BUS_TIMEOUT).delete_stream(stream)
