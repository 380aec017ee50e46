"""Every service's database as of one instant, and the events that were then on their way between them."""

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, MetaData, select, update

from refab_common.bus.wire import type_in
from refab_common.contracts.events import LocalInput
from refab_common.contracts.workflows import WORKFLOW_TARGET
from refab_common.errors import RefabError, Refused
from refab_common.runtime.service import APPLIED, SENT
from refab_common.storage import formats, schema
from refab_common.storage.outbox import split_packets
from refab_common.storage.upgrade import stored_revisions, versions
from refab_ops.backup.installation import DATABASES, Installation, is_missing, naming_failures
from refab_ops.local_cluster.store_versions import revisions_of

ROWS_AT_ONCE = 2000

_VOID = ("allocation", "region-lock", "region-unlock", "build-", "demand-")
"""How the types of event begin that are about allocations, locks and demand, none of which outlives a restore."""


@dataclass
class Copy:
    """A transaction that sees one service's database as it was at the cut."""

    service: str
    connection: Connection
    source: str
    last_number: int

    def records(self, kind: str) -> dict[str, Any]:
        return read_records(self.connection, kind)

    def rows(self) -> Iterator[tuple[str, list[dict[str, Any]]]]:
        """By table, in parts. The outbox stays behind, as the bus does."""
        with naming_failures(self.service):
            (found := MetaData()).reflect(self.connection)
            for name in sorted(found.tables.keys() - {versions.name, schema.outbox.name}):
                result = self.connection.execute(select(found.tables[name]).execution_options(yield_per=ROWS_AT_ONCE))
                for part in result.mappings().partitions():
                    yield name, [{str(column): value for column, value in row.items()} for row in part]


def read_records(connection: Connection, kind: str) -> dict[str, Any]:
    rows = connection.execute(select(schema.records).where(schema.records.c.kind == kind))
    return {row.key: json.loads(row.body) for row in rows}


@contextmanager
def cut(installation: Installation) -> Iterator[tuple[float, dict[str, Copy]]]:
    """Every commit changes its `source` row. So no service commits while those rows are locked, for a moment."""
    with ExitStack() as stack:
        pairs = {name: pair for name in DATABASES if (pair := _connect(installation, name, stack))}
        for service, (lock, _) in pairs.items():
            with naming_failures(service):
                lock.execute(update(schema.source).values(epoch=schema.source.c.epoch))
        at, copies = time.time(), {}
        for service, (_, reader) in pairs.items():
            with naming_failures(service):
                # The other databases may take long to copy, and a service's session must not idle in a transaction.
                is_sqlite = reader.dialect.name == "sqlite"
                reader.exec_driver_sql("BEGIN" if is_sqlite else "SET LOCAL idle_in_transaction_session_timeout = 0")
                if row := reader.execute(select(schema.source)).first():
                    copies[service] = Copy(service, reader, f"{row.name}/{row.incarnation}", row.last_number)
        for service, (lock, _) in pairs.items():
            with naming_failures(service):
                lock.rollback()
        yield at, copies


def _connect(installation: Installation, service: str, stack: ExitStack) -> tuple[Connection, Connection] | None:
    """None for a service that has never run."""
    if not (installation.settings.database_url or installation.has_file_of(service)):
        return None
    with naming_failures(service):
        engine = stack.enter_context(installation.engine(service))
        try:
            lock, reader = (stack.enter_context(engine.connect()) for _ in range(2))
        except Exception as error:
            if is_missing(error):
                return None
            raise
        if not (found := stored_revisions(lock)):
            return None
        formats.check_revisions(f"the {service}'s database", found, revisions_of(service))
    if reader.dialect.name != "sqlite":
        reader.execution_options(isolation_level="REPEATABLE READ")
    return lock, reader


def unapplied(reader: Copy, copies: dict[str, Copy]) -> list[LocalInput]:
    """From the other services' outboxes, in the order of their commits. Workers send their own again."""
    from refab_replay.cores import CORES  # A restore has no need of the cores.

    core = CORES[reader.service]
    wanted = {
        method.handles.type for method in (getattr(core, name) for name in dir(core)) if hasattr(method, "handles")
    }
    wanted = {kind for kind in wanted if not kind.startswith(_VOID)}
    applied, found = reader.records(APPLIED), list[tuple[float, LocalInput]]()
    # The monitor reads another stream, and the workflow service only what is addressed to it.
    for writer in () if reader.service == "monitor" else copies.values():
        done, target = applied.get(writer.source, 0), WORKFLOW_TARGET if reader.service == "workflow" else None
        last = writer.records(SENT).get(target, 0) if target else writer.last_number
        if done > writer.last_number:
            raise RefabError(f"the {writer.service}'s database is older than the {reader.service}'s; try again")
        if writer is reader or done >= last:
            continue
        later = select(schema.outbox).where(schema.outbox.c.last_number > done).order_by(schema.outbox.c.last_number)
        for row in writer.connection.execute(later.execution_options(yield_per=100)):
            for packet in split_packets(row.packets):
                if packet.last <= done or (target and not packet.subject.endswith(f".{target}")):
                    continue
                if (packet.previous if target else packet.first - 1) <= done:
                    done = packet.last
                    events = json.loads(packet.data) if type_in(packet.subject) in wanted else ()
                    found += ((row.at, LocalInput.model_validate(event)) for event in events)
        if done < last:
            raise Refused(
                f"the {reader.service} has yet to read events that the {writer.service} no longer keeps; "
                "start it, let it catch up, and take the backup then"
            )
    return [event for _, event in sorted(found, key=lambda one: one[0])]
