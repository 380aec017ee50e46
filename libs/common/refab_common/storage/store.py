"""A service's truth: its lease, records, outbox and input position, written in one fenced transaction."""

import json
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple

from sqlalchemy import Connection, Double, Table, bindparam, delete, func, select, text, update

from refab_common.core import Changes, Snapshot
from refab_common.errors import LeadershipLost, RefabError
from refab_common.storage.database import Database, Write
from refab_common.storage.outbox import Packet, join_packets, split_packets
from refab_common.storage.schema import outbox, records, source

LEASE_SECONDS = 3.0

# A leader that was stopped inside a transaction still has the lease's row locked, and may have more that wait for it.
_END_STALLED_WRITERS = text("""
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE datname = current_database() AND usename = current_user AND backend_xid IS NOT NULL AND EXISTS (
    SELECT FROM pg_stat_activity WHERE backend_xid = (SELECT xmax FROM source) AND wait_event = 'ClientRead'
    AND state_change < clock_timestamp() - interval '1 second'
)""")


class Position(NamedTuple):
    """A stream sequence alone is not enough: after a lost tail it names another message."""

    sequence: int = 0
    id: str = ""


class Term(NamedTuple):
    source: str
    last_number: int
    position: Position
    away: float
    """Seconds since a leader was last known to be there."""
    last_at: float = 0
    """The time of the last step."""


class OutboxRow(NamedTuple):
    causes: dict[str, int]
    """The highest number of each source among the inputs behind these packets."""
    packets: list[Packet]


@dataclass
class Commit:
    at: float
    last_number: int = 0
    position: Position = field(default_factory=Position)
    records: Changes = field(default_factory=dict)
    rows: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    causes: dict[str, int] = field(default_factory=dict)
    packets: list[Packet] = field(default_factory=list)


class Store:
    def __init__(self, database: Database, name: str, history: Mapping[str, Table]) -> None:
        self._database, self._name, self._epoch = database, name, 0
        self._leads_until = 0.0
        fenced = update(source).where(source.c.epoch == bindparam("mine"))
        progress = ("last_number", "read_sequence", "read_id")
        self._advance = database.compile(
            fenced.values({name: bindparam(name) for name in progress}), [*progress, "mine"]
        )
        lease = fenced.values(lease_until=database.clock + bindparam("seconds", type_=Double))
        self._lease = database.compile(lease, ["seconds", "mine"])
        # A lease that was given up is negative, which keeps the time of that.
        self._resign = database.compile(fenced.values(lease_until=-database.clock), ["mine"])
        self._put, self._post = database.upsert(records), database.upsert(outbox)
        drop = delete(records).where(records.c.kind == bindparam("of"), records.c.key == bindparam("at"))
        self._drop = database.compile(drop, ["of", "at"])
        self._archive = {name: (database.upsert(table), itemgetter(*table.c.keys())) for name, table in history.items()}

    async def take_lease(self) -> Term | None:
        clock, asked_at = self._database.clock, time.monotonic()
        # A lease that ends too far ahead was written before the clock was set back.
        over = (source.c.lease_until < clock) | (source.c.lease_until > clock + 2 * LEASE_SECONDS)

        def take(connection: Connection) -> Term | None:
            # A look comes first, because any write would wait for a lock that the leader holds.
            if (is_over := connection.scalar(select(over).where(source.c.name == self._name))) is None:
                fresh = {"epoch": 0, "lease_until": 0, "last_number": 0, "read_sequence": 0, "read_id": ""}
                first = self._database.insert(source).values(name=self._name, incarnation=secrets.token_hex(4), **fresh)
                connection.execute(first.on_conflict_do_nothing())
            elif not is_over:
                return None
            elif connection.dialect.name == "postgresql":
                connection.execute(_END_STALLED_WRITERS)
                if not connection.scalar(select(source.c.name).with_for_update(skip_locked=True)):
                    return None
            if other := connection.scalar(select(source.c.name).where(source.c.name != self._name)):
                raise RefabError(f"this database belongs to {other}; give {self._name} one of its own")
            until, now = connection.execute(select(source.c.lease_until, clock)).one()
            away = max(0, now - (-until if until < 0 else until - LEASE_SECONDS)) if until else 0
            claim = update(source).values(epoch=source.c.epoch + 1, lease_until=clock + LEASE_SECONDS)
            if not connection.execute(claim.where(over)).rowcount:
                return None
            row = connection.execute(select(source)).one()
            self._epoch, self._leads_until = row.epoch, asked_at + LEASE_SECONDS
            last_at = connection.scalar(select(outbox.c.at).order_by(outbox.c.last_number.desc()).limit(1))
            position = Position(row.read_sequence, row.read_id)
            return Term(f"{row.name}/{row.incarnation}", row.last_number, position, round(away, 3), last_at or 0)

        return await self._database.run(take)

    async def renew_lease(self) -> None:
        asked_at = time.monotonic()
        await self._write(self._lease, (LEASE_SECONDS,))
        self._leads_until = asked_at + LEASE_SECONDS

    @property
    def surely_leads(self) -> bool:
        return time.monotonic() < self._leads_until

    async def give_up_lease(self) -> None:
        await self._write(self._resign, ())

    async def _write(self, fence: str, values: tuple[object, ...], *writes: Write) -> None:
        if not await self._database.write(Write(fence, [(*values, self._epoch)]), [w for w in writes if w.rows]):
            raise LeadershipLost(f"another {self._name} has taken over")

    async def load(self) -> Snapshot:
        snapshot: Snapshot = {}
        for kind, key, body in await self._database.run(lambda connection: connection.execute(select(records)).all()):
            snapshot.setdefault(kind, {})[key] = body
        return snapshot

    async def commit(self, commit: Commit) -> None:
        writes = [
            Write(self._put, [(*at, body) for at, body in commit.records.items() if body]),
            Write(self._drop, [at for at, body in commit.records.items() if not body]),
        ]
        for table, rows in commit.rows.items():
            sql, in_order = self._archive[table]
            writes.append(Write(sql, list(map(in_order, rows))))
        if commit.packets:
            row = (commit.last_number, commit.at, json.dumps(commit.causes), join_packets(commit.packets))
            writes.append(Write(self._post, [row]))
        await self._write(self._advance, (commit.last_number, *commit.position), *writes)

    async def outbox_after(self, number: int) -> list[OutboxRow]:
        page = select(outbox).where(outbox.c.last_number > number).order_by(outbox.c.last_number).limit(100)
        rows = await self._database.run(lambda connection: connection.execute(page).all())
        return [OutboxRow(json.loads(row.causes), split_packets(row.packets)) for row in rows]

    async def prune_outbox(self, confirmed: int, before: float) -> None:
        # Bounded by the first young row, so that the delete never scans those that stay.
        young = select(outbox.c.last_number).where(outbox.c.at >= before).order_by(outbox.c.last_number).limit(1)
        old = outbox.c.last_number < func.coalesce(young.scalar_subquery(), confirmed + 1)
        statement = delete(outbox).where(old, outbox.c.last_number <= confirmed)
        await self._database.run(lambda connection: connection.execute(statement))
