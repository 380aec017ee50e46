"""Keeps the index of the control stream in an SQLite file in the gateway's data folder.

The file is a cache. It is not backed up or migrated, and the gateway builds it again if it is missing or damaged. A
message's *sequence* is its number in the stream.
"""

import asyncio
import sqlite3
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from refab_common.bus.streams import CONTROL_STREAM, Session

FILE_NAME = "event-index-1.cache"
BLOCK_MESSAGES = 250_000
"""The entries are sorted by block first. New entries then lie close together, and old ones are cheap to delete."""
PAGE_MESSAGES = 1000

_SCHEMA = """
CREATE TABLE IF NOT EXISTS entries (block INT, key TEXT, sequence INT, PRIMARY KEY (block, key, sequence))
    WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS sources (source TEXT PRIMARY KEY, number INT, block INT) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS position (id INT PRIMARY KEY, sequence INT, stored_at REAL);
"""

Result = TypeVar("Result")


@dataclass
class Position:
    """The last message that the index covers."""

    sequence: int = 0
    stored_at: float = 0
    last_numbers: dict[str, int] = field(default_factory=dict)
    """For each service or worker, the number of its last event. A reader that goes on from here skips repeated ones."""

    async def is_on_bus(self, session: Session) -> bool:
        """False if the bus has lost the message. Its sequences may then stand for other messages than they did."""
        message = await session.message(CONTROL_STREAM, seq=self.sequence) if self.sequence else None
        return bool(message and message.time and abs(message.time.timestamp() - self.stored_at) < 1e-5)


class EventIndex:
    """The sequences of the messages that have each key. The indexer writes it, and requests read it.

    Gateways that share a data folder share the file, and each adds what the others have not yet added.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME
        self._thread = ThreadPoolExecutor(1, "event-index")
        self._database: sqlite3.Connection | None = None

    async def _run(self, work: Callable[[sqlite3.Connection], Result], writes: bool = False) -> Result:
        def in_transaction() -> Result:
            if not self._database:
                self.path.touch(0o600)
                database = sqlite3.connect(self.path, isolation_level=None)
                database.executescript(_SCHEMA)
                self._database = database
            with self._database:
                self._database.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                return work(self._database)

        return await asyncio.get_running_loop().run_in_executor(self._thread, in_transaction)

    async def position(self) -> Position:
        def read(database: sqlite3.Connection) -> Position:
            row = database.execute("SELECT sequence, stored_at FROM position").fetchone()
            numbers = dict(database.execute("SELECT source, number FROM sources"))
            return Position(row[0], row[1], numbers) if row else Position()

        return await self._run(read)

    async def find(self, firsts: Mapping[str, int], last: int) -> dict[str, list[int]]:
        """Returns a page of each key's sequences, from the given one on. Only an empty page means there are no more."""

        def page(database: sqlite3.Connection, key: str, first: int) -> list[int]:
            query = "SELECT sequence FROM entries WHERE block = ? AND key = ? AND sequence BETWEEN ? AND ?"
            query += " ORDER BY sequence LIMIT ?"
            for block in range(first // BLOCK_MESSAGES, last // BLOCK_MESSAGES + 1):
                if rows := database.execute(query, (block, key, first, last, PAGE_MESSAGES)).fetchall():
                    return [sequence for (sequence,) in rows]
            return []

        return await self._run(lambda database: {key: page(database, key, first) for key, first in firsts.items()})

    async def count_back(self, key: str, before: int, count: int) -> int:
        """Returns the first sequence of the key's last `count` messages before `before`, or 0 if there are fewer."""

        def read(database: sqlite3.Connection) -> int:
            query = "SELECT sequence FROM entries WHERE block = ? AND key = ? AND sequence < ?"
            query += " ORDER BY sequence DESC LIMIT ?"
            (oldest_block,) = database.execute("SELECT coalesce(min(block), 0) FROM entries").fetchone()
            found: list[int] = []
            for block in range(before // BLOCK_MESSAGES, oldest_block - 1, -1):
                found += (row[0] for row in database.execute(query, (block, key, before, count - len(found))))
                if len(found) == count:
                    return found[-1]
            return 0

        return await self._run(read)

    async def add(self, after: int, entries: list[tuple[str, int]], reached: Position) -> bool:
        """Adds the keys and sequences of the messages that follow `after`. Returns False if that would leave a gap.

        `reached.last_numbers` needs only the sources of these messages.
        """

        def write(database: sqlite3.Connection) -> bool:
            (covered,) = database.execute("SELECT coalesce(max(sequence), 0) FROM position").fetchone()
            if after <= covered < reached.sequence:
                block = reached.sequence // BLOCK_MESSAGES
                rows = [(sequence // BLOCK_MESSAGES, key, sequence) for key, sequence in entries]
                sources = [(source, number, block) for source, number in reached.last_numbers.items()]
                database.executemany("INSERT OR IGNORE INTO entries VALUES (?, ?, ?)", rows)
                database.executemany("REPLACE INTO sources VALUES (?, ?, ?)", sources)
                database.execute("REPLACE INTO position VALUES (1, ?, ?)", (reached.sequence, reached.stored_at))
            return bool(after <= covered)

        return await self._run(write, writes=True)

    async def drop_before(self, sequence: int) -> None:
        """Deletes the blocks whose messages have all expired from the stream."""

        def delete(database: sqlite3.Connection) -> None:
            database.execute("DELETE FROM entries WHERE block < ?", (sequence // BLOCK_MESSAGES,))
            database.execute("DELETE FROM sources WHERE block < ?", (sequence // BLOCK_MESSAGES,))

        await self._run(delete, writes=True)

    async def clear(self) -> None:
        def delete(database: sqlite3.Connection) -> None:
            for table in ("entries", "sources", "position"):
                database.execute(f"DELETE FROM {table}")

        await self._run(delete, writes=True)

    async def close(self, remove_file: bool = False) -> None:
        """The next call opens the file again."""

        def close() -> None:
            if self._database:
                self._database.close()
            self._database = None
            if remove_file:
                self.path.unlink(missing_ok=True)

        await asyncio.get_running_loop().run_in_executor(self._thread, close)
