"""Opens every service's database as of one instant, and finds the events that were then in transit between them."""

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Engine, MetaData, select, update

from refab_common.bus.wire import type_in
from refab_common.contracts.base import Event
from refab_common.contracts.events import LocalInput
from refab_common.contracts.workflows import WORKFLOW_TARGET
from refab_common.errors import RefabError, Refused
from refab_common.runtime.service import APPLIED, SENT
from refab_common.storage import formats, schema
from refab_common.storage.outbox import split_packets
from refab_common.storage.upgrade import stored_revisions, versions
from refab_gateway.storage.tables import has_state
from refab_ops.backup.installation import Installation, naming_failures
from refab_ops.local_cluster.store_versions import revisions_of
from refab_ops.services import SERVICES

ROWS_AT_ONCE = 2000

_DROPPED_TYPES = ("allocation", "region-lock", "region-unlock", "build-", "demand-")
"""Prefixes of the event types that are about allocations, locks and demand, none of which outlives a restore."""


@dataclass
class DatabaseSnapshot:
    """A read transaction that sees one service's database as it was at the instant of the backup."""

    service: str
    connection: Connection
    source: str = ""
    """The name under which the service numbers its events. The gateway makes none."""
    last_number: int = 0

    def records(self, kind: str) -> dict[str, Any]:
        return read_records(self.connection, kind)

    def rows(self) -> Iterator[tuple[str, list[dict[str, Any]]]]:
        """Yields a table's name and a batch of its rows. A table comes after those that its foreign keys refer to.

        The outboxes are left out, because a restore starts with an empty bus.
        """
        with naming_failures(self.service):
            metadata = MetaData()
            left_out = (versions.name, schema.outbox.name, schema.step_outbox.name)
            metadata.reflect(self.connection, only=lambda name, _: name not in left_out)
            for table in metadata.sorted_tables:
                result = self.connection.execute(select(table).execution_options(yield_per=ROWS_AT_ONCE))
                for batch in result.mappings().partitions():
                    yield table.name, [{str(column): value for column, value in row.items()} for row in batch]


def read_records(connection: Connection, kind: str) -> dict[str, Any]:
    rows = connection.execute(select(schema.records).where(schema.records.c.kind == kind))
    return {row.key: json.loads(row.body) for row in rows}


@contextmanager
def open_snapshots(
    installation: Installation, services: Iterable[str] = SERVICES
) -> Iterator[tuple[float, dict[str, DatabaseSnapshot]]]:
    """Yields the instant, and a snapshot for each of the services that has ever run.

    Every commit of a leader changes its row in the table `source`. So while those rows are locked no leader commits,
    and read transactions that begin meanwhile all see the same instant.
    """
    with ExitStack() as stack:
        lockers, readers = {}, {}
        for service in services:
            if engine := find_database(installation, service, stack):
                with naming_failures(service):
                    lockers[service] = stack.enter_context(engine.connect())
                    readers[service] = stack.enter_context(engine.connect())
        for service, locker in lockers.items():
            with naming_failures(service):
                locker.execute(update(schema.source).values(epoch=schema.source.c.epoch))
        taken_at = time.time()
        snapshots = {service: snapshot for service in readers if (snapshot := _begin(service, readers[service]))}
        for service, locker in lockers.items():
            with naming_failures(service):
                locker.rollback()
        yield taken_at, snapshots


def find_database(installation: Installation, service: str, stack: ExitStack) -> Engine | None:
    """Returns None for a service that has never run."""
    places = [installation]
    if service == "gateway":  # A gateway that is not given REFAB_DATABASE_URL uses SQLite, whatever the others do.
        places.append(installation.on_sqlite())
    unused = None
    for place in places:
        connection = stack.enter_context(place.connect_if_exists(service))
        if connection is None:
            continue
        # Close it even if the database is empty. PostgreSQL ends an idle transaction, which would fail the backup.
        with naming_failures(service), connection:
            if found := stored_revisions(connection):
                formats.check_revisions(f"the {service}'s database", found, revisions_of(service))
                if service != "gateway" or has_state(connection):
                    return connection.engine
                unused = unused or connection.engine  # A restore made it, and no gateway has started on it.
    return unused


def _begin(service: str, reader: Connection) -> DatabaseSnapshot | None:
    with naming_failures(service):
        if reader.dialect.name == "sqlite":
            reader.exec_driver_sql("BEGIN")
        else:
            reader.execution_options(isolation_level="REPEATABLE READ")
            # This transaction idles while the other databases are copied, which a service's own may not do.
            reader.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
        # The first read fixes what the transaction sees.
        if row := reader.execute(select(schema.source)).first():
            return DatabaseSnapshot(service, reader, f"{row.name}/{row.incarnation}", row.last_number)
        return DatabaseSnapshot(service, reader) if service == "gateway" else None


def unapplied_events(reader: DatabaseSnapshot, snapshots: dict[str, DatabaseSnapshot]) -> list[LocalInput]:
    """The events that other services had committed and this one had not yet applied, in the order of their commits.

    Workers' events are not among them, because workers send those again after a restore.
    """
    from refab_replay.cores import make_core  # Importing every core is slow, and a restore does not need them.

    if reader.service in ("monitor", "gateway"):  # The monitor reads another stream, and the gateway applies none.
        return []
    # The core has to be created, because its parts handle events too.
    core = make_core(reader.service, {"settings": {}, "policy": {}}, None)
    handled = {kind.type for kind in core.handlers if issubclass(kind, Event)}
    wanted = {kind for kind in handled if not kind.startswith(_DROPPED_TYPES)}
    writers = (snapshot for snapshot in snapshots.values() if snapshot is not reader)
    found = [entry for writer in writers for entry in _unapplied_of(writer, reader, wanted)]
    return [event for _, event in sorted(found, key=lambda entry: entry[0])]


def _unapplied_of(
    writer: DatabaseSnapshot, reader: DatabaseSnapshot, wanted: set[str]
) -> Iterator[tuple[float, LocalInput]]:
    """Yields the wanted events in one writer's outbox, each with the time of its commit.

    The reader's `APPLIED` records hold the number of the last event that it applied from each source. The writer's
    `SENT` records hold the number of the last event that it addressed to each target. A packet is one bus message,
    which holds the events with the numbers `first` to `last`.
    """
    applied = reader.records(APPLIED).get(writer.source, 0)
    # The workflow service reads only the events that are addressed to it, so its numbers have gaps.
    target = WORKFLOW_TARGET if reader.service == "workflow" else None
    last = writer.records(SENT).get(target, 0) if target else writer.last_number
    if applied > writer.last_number:
        raise RefabError(f"the {writer.service}'s database is older than the {reader.service}'s; try again")
    if applied >= last:
        return
    later = select(schema.outbox).where(schema.outbox.c.last_number > applied).order_by(schema.outbox.c.last_number)
    for row in writer.connection.execute(later.execution_options(yield_per=100)):
        for packet in split_packets(row.packets):
            if packet.last <= applied or (target and not packet.subject.endswith(f".{target}")):
                continue
            previous_number = packet.previous if target else packet.first - 1
            if previous_number <= applied:  # Otherwise the outbox has lost the events in between.
                applied = packet.last
                if type_in(packet.subject) in wanted:
                    yield from ((row.at, LocalInput.model_validate(event)) for event in json.loads(packet.data))
    if applied < last:
        raise Refused(
            f"the {reader.service} has yet to read events that the {writer.service} no longer keeps; "
            "start it, let it catch up, and take the backup then"
        )
