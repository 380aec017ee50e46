"""Reads and writes what a service must not lose: its lease, its records, its outbox and its position in the stream."""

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
from refab_common.storage.schema import outbox, records, source, step_outbox

LEASE_SECONDS = 3.0

# A leader that was frozen inside a transaction still locks the lease's row, and its other connections may be queued
# for that lock. This ends all of them.
_END_STALLED_WRITERS = text("""
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE datname = current_database() AND usename = current_user AND backend_xid IS NOT NULL AND EXISTS (
    SELECT FROM pg_stat_activity WHERE backend_xid = (SELECT xmax FROM source) AND wait_event = 'ClientRead'
    AND state_change < clock_timestamp() - interval '1 second'
)""")

_STEPS = (
    select(step_outbox.c.packets)
    .where(step_outbox.c.last_number > bindparam("after"), step_outbox.c.last_number <= bindparam("up_to"))
    .order_by(step_outbox.c.last_number)
    .limit(200)
)


class Position(NamedTuple):
    """The last message that a reader has taken from the stream.

    The sequence number alone is not enough. If the bus loses its latest messages, it gives their numbers to new ones.
    """

    sequence: int = 0
    id: str = ""


class Term(NamedTuple):
    """What a new leader needs to continue where the previous one stopped. A *term* is its time as the leader."""

    source: str
    """`NAME/INCARNATION`, under which the service publishes. The incarnation is random, and made with the database."""
    last_number: int
    """The number of the last event that the service has committed."""
    position: Position
    away: float
    """Seconds since a leader was last known to be there."""
    last_at: float = 0
    """The time of the last step."""
    last_step: int = 0
    """The number of the last step record that the service has committed."""
    causes: Mapping[str, int] = {}
    """As in `OutboxRow`, for the steps since the service's last event."""


class OutboxRow(NamedTuple):
    """The messages of one commit."""

    causes: dict[str, int]
    """The highest number of each source among the inputs behind these packets."""
    packets: list[Packet]


@dataclass
class Commit:
    """Everything that one transaction writes. `rows` holds the new rows of each archive table.

    `last_number` is that of the service's last event, and `packets` are the messages to publish. `causes` is as in
    `OutboxRow`.
    """

    at: float
    last_number: int = 0
    position: Position = field(default_factory=Position)
    records: Changes = field(default_factory=dict)
    rows: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    causes: dict[str, int] = field(default_factory=dict)
    packets: list[Packet] = field(default_factory=list)
    needs_sync: bool = True
    """Without a sync, a power loss can undo the commit, until a later one is synced. Such a commit has no events."""

    @property
    def event_packets(self) -> list[Packet]:
        """The packets without those of step records."""
        return [packet for packet in self.packets if not packet.holds_step_records]


class Store:
    """One process's access to its service's database. The Service of the current term is its only user.

    Each new leader raises the *epoch* in the table `source`. Every commit begins with an UPDATE of that row that
    matches only this process's epoch, which is called the *fence*. A leader that has been replaced therefore cannot
    write, however long it was frozen.

    A step's events go into the *outbox* table in the same transaction as its records, and are published from there.
    """

    def __init__(self, database: Database, name: str, archive_tables: Mapping[str, Table]) -> None:
        self.database = database
        self.name = name
        self._epoch = 0
        self._leads_until = 0.0
        self._has_unsynced_commit = False
        fenced = update(source).where(source.c.epoch == bindparam("own_epoch"))
        progress = ("last_number", "read_sequence", "read_id")
        self._store_progress_sql = database.compile(
            fenced.values({name: bindparam(name) for name in progress}), [*progress, "own_epoch"]
        )
        lease = fenced.values(lease_until=database.clock + bindparam("seconds", type_=Double))
        self._renew_sql = database.compile(lease, ["seconds", "own_epoch"])
        # A lease that was given up is stored as minus the time of that moment, from which `Term.away` is counted.
        self._give_up_sql = database.compile(fenced.values(lease_until=-database.clock), ["own_epoch"])
        self._put_record = database.upsert(records)
        self._add_to_outbox = database.upsert(outbox)
        self._add_to_step_outbox = database.upsert(step_outbox)
        drop = delete(records).where(records.c.kind == bindparam("of"), records.c.key == bindparam("at"))
        self._drop_record = database.compile(drop, ["of", "at"])
        self._archive = {
            name: (database.upsert(table), itemgetter(*table.c.keys())) for name, table in archive_tables.items()
        }

    async def take_lease(self) -> Term | None:
        """Makes this process the leader, or returns None if another one holds the lease."""
        clock = self.database.clock
        asked_at = time.monotonic()
        # A lease that ends too far ahead was written before the clock was set back.
        expired = (source.c.lease_until < clock) | (source.c.lease_until > clock + 2 * LEASE_SECONDS)

        def take(connection: Connection) -> Term | None:
            # Read first, because any write would wait for a lock that the leader holds.
            if (has_expired := connection.scalar(select(expired).where(source.c.name == self.name))) is None:
                fresh = {"epoch": 0, "lease_until": 0, "last_number": 0, "read_sequence": 0, "read_id": ""}
                first = self.database.insert(source).values(name=self.name, incarnation=secrets.token_hex(4), **fresh)
                connection.execute(first.on_conflict_do_nothing())
            elif not has_expired:
                return None
            elif connection.dialect.name == "postgresql":
                connection.execute(_END_STALLED_WRITERS)
                if not connection.scalar(select(source.c.name).with_for_update(skip_locked=True)):
                    return None
            if other := connection.scalar(select(source.c.name).where(source.c.name != self.name)):
                raise RefabError(f"this database belongs to {other}; give {self.name} one of its own")
            until, now = connection.execute(select(source.c.lease_until, clock)).one()
            last_seen = -until if until < 0 else until - LEASE_SECONDS
            away = max(0, now - last_seen) if until else 0
            claim = update(source).values(epoch=source.c.epoch + 1, lease_until=clock + LEASE_SECONDS)
            if not connection.execute(claim.where(expired)).rowcount:
                return None
            row = connection.execute(select(source)).one()
            self._epoch = row.epoch
            self._leads_until = asked_at + LEASE_SECONDS
            last_at = connection.scalar(select(outbox.c.at).order_by(outbox.c.last_number.desc()).limit(1))
            position = Position(row.read_sequence, row.read_id)
            term = Term(f"{row.name}/{row.incarnation}", row.last_number, position, round(away, 3), last_at or 0)
            latest = select(step_outbox).order_by(step_outbox.c.last_number.desc()).limit(1)
            if step := connection.execute(latest).first():
                return term._replace(last_at=step.at, last_step=step.last_number, causes=json.loads(step.causes))
            return term

        return await self.database.run(take)

    async def renew_lease(self) -> None:
        asked_at = time.monotonic()
        await self._write(self._renew_sql, (LEASE_SECONDS,))
        self._leads_until = asked_at + LEASE_SECONDS

    @property
    def surely_leads(self) -> bool:
        """Whether the lease cannot have run out yet, by this process's own clock."""
        return time.monotonic() < self._leads_until

    async def give_up_lease(self) -> None:
        await self._write(self._give_up_sql, ())

    async def _write(self, fence: str, values: tuple[object, ...], *writes: Write, sync: bool = True) -> None:
        if not await self.database.write(Write(fence, [(*values, self._epoch)]), [w for w in writes if w.rows], sync):
            raise LeadershipLost(f"another {self.name} has taken over")
        self._has_unsynced_commit = not sync

    async def load(self) -> Snapshot:
        snapshot: Snapshot = {}
        for kind, key, body in await self.database.run(lambda connection: connection.execute(select(records)).all()):
            snapshot.setdefault(kind, {})[key] = body
        return snapshot

    async def commit(self, commit: Commit) -> None:
        writes = [
            Write(self._put_record, [(*at, body) for at, body in commit.records.items() if body]),
            Write(self._drop_record, [at for at, body in commit.records.items() if not body]),
        ]
        for table, rows in commit.rows.items():
            sql, in_order = self._archive[table]
            writes.append(Write(sql, list(map(in_order, rows))))
        if events := commit.event_packets:
            row = (commit.last_number, commit.at, json.dumps(commit.causes), join_packets(events))
            writes.append(Write(self._add_to_outbox, [row]))
        if steps := [packet for packet in commit.packets if packet.holds_step_records]:
            row = (steps[-1].last, commit.at, "{}" if events else json.dumps(commit.causes), join_packets(steps))
            writes.append(Write(self._add_to_step_outbox, [row]))
        progress = (commit.last_number, *commit.position)
        await self._write(self._store_progress_sql, progress, *writes, sync=commit.needs_sync)

    async def outbox_after(self, number: int) -> list[OutboxRow]:
        """Returns the next commits whose events come after that number, oldest first."""
        page = select(outbox).where(outbox.c.last_number > number).order_by(outbox.c.last_number).limit(100)
        rows = await self.database.run(lambda connection: connection.execute(page).all())
        return [OutboxRow(json.loads(row.causes), split_packets(row.packets)) for row in rows]

    async def step_records(self, after: int, up_to: int) -> list[Packet]:
        """Returns the next step records in that range of numbers, oldest first.

        It first makes sure that they are on the disk, or a power loss could give their numbers to other records.
        """
        if self._has_unsynced_commit:
            await self.renew_lease()  # A synced write also syncs the commits before it.
        rows = await self.database.run(
            lambda connection: connection.scalars(_STEPS, {"after": after, "up_to": up_to}).all()
        )
        return [packet for packets in rows for packet in split_packets(packets)]

    async def prune_outbox(self, confirmed: int, before: float) -> None:
        """Deletes the commits that are older than `before`, as far as the bus has confirmed their events."""
        await self._prune(outbox, confirmed, before)

    async def prune_step_outbox(self, confirmed: int, before: float) -> None:
        """Like `prune_outbox`. It keeps the last row, from which the next term learns where the numbers go on."""
        last = select(func.max(step_outbox.c.last_number))
        highest = await self.database.run(lambda connection: connection.scalar(last)) or 0
        await self._prune(step_outbox, min(confirmed, highest - 1), before)

    async def _prune(self, table: Table, up_to: int, before: float) -> None:
        # The delete stops at the first row that is recent enough to stay, so it never scans the others.
        first_to_keep = select(table.c.last_number).where(table.c.at >= before).order_by(table.c.last_number).limit(1)
        old = table.c.last_number < func.coalesce(first_to_keep.scalar_subquery(), up_to + 1)
        statement = delete(table).where(old, table.c.last_number <= up_to)
        await self.database.run(lambda connection: connection.execute(statement))
