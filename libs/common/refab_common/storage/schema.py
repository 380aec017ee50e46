"""The tables that every service's database has."""

from sqlalchemy import BigInteger, Column, Double, Integer, LargeBinary, MetaData, Table, Text

metadata = MetaData()

source = Table(
    "source",
    metadata,
    Column("name", Text, primary_key=True),
    Column("incarnation", Text, nullable=False),
    Column("epoch", BigInteger, nullable=False),
    Column("lease_until", Double, nullable=False),
    Column("last_number", BigInteger, nullable=False),
    Column("read_sequence", BigInteger, nullable=False),
    Column("read_id", Text, nullable=False),
)
"""The only row holds the service's lease, the number of its last event, and its position in the stream.

`incarnation` is a random id that is made with the database. `epoch` rises with each new leader, so that a replaced one
cannot write. `read_sequence` and `read_id` identify the last message that was read.
"""

records = Table(
    "records",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("body", Text, nullable=False),
    sqlite_with_rowid=False,
)
"""The state of the core, as JSON."""

outbox = Table(
    "outbox",
    metadata,
    Column("last_number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True, autoincrement=False),
    Column("at", Double, nullable=False),
    Column("causes", Text, nullable=False),
    Column("packets", LargeBinary, nullable=False),
)
"""The events of recent commits, which are published again if the bus loses them.

A row is one commit, and `packets` holds its messages. `causes` gives, for each publisher, the highest number among its
events that led to them.
"""

step_outbox = outbox.to_metadata(metadata, name="step_outbox")
"""The step records of recent commits, which are numbered and published apart from the other events.

The last row is never deleted, because it says where the numbers go on. `causes` is for the steps since the service's
last event, and becomes part of the next row of `outbox`.
"""
