"""The peaks of attempts that have ended."""

from alembic import op
from sqlalchemy import BigInteger, Column, Integer, Text

revision = "monitor_1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "peaks",
        Column("job", Text, primary_key=True),
        Column("attempt", Integer, primary_key=True, autoincrement=False),
        Column("memory_bytes", BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )
