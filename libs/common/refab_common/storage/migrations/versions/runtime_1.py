"""Creates the tables that every service has: `source`, `records` and `outbox`.

`storage/schema.py` explains their columns.
"""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Integer, LargeBinary, Text

revision = "runtime_1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "source",
        Column("name", Text, primary_key=True),
        Column("incarnation", Text, nullable=False),
        Column("epoch", BigInteger, nullable=False),
        Column("lease_until", Double, nullable=False),
        Column("last_number", BigInteger, nullable=False),
        Column("read_sequence", BigInteger, nullable=False),
        Column("read_id", Text, nullable=False),
    )
    op.create_table(
        "records",
        Column("kind", Text, primary_key=True),
        Column("key", Text, primary_key=True),
        Column("body", Text, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "outbox",
        Column("last_number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True, autoincrement=False),
        Column("at", Double, nullable=False),
        Column("causes", Text, nullable=False),
        Column("packets", LargeBinary, nullable=False),
    )
