"""Creates the tables for the peaks of attempts that have ended, and for every attempt's series.

A peak is the most memory that an attempt used. Its `profile` is the key of the job's owner and name. A series is an
attempt's usage over time, with one row in `points` for each numbered span of time (`slot`).
"""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Integer, Text

revision = "monitor_1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "peaks",
        Column("job", Text, primary_key=True),
        Column("attempt", Integer, primary_key=True, autoincrement=False),
        Column("at", Double, nullable=False),
        Column("memory_bytes", BigInteger, nullable=False),
        Column("cpus", Double, nullable=False),
        Column("usage", Text),
        Column("profile", Text),
        sqlite_with_rowid=False,
    )
    op.create_index("peaks_by_profile", "peaks", ["profile", "at"])
    op.create_table(
        "points",
        Column("job", Text, primary_key=True),
        Column("attempt", Integer, primary_key=True, autoincrement=False),
        Column("slot", Integer, primary_key=True, autoincrement=False),
        Column("at", Double, nullable=False),
        Column("memory_bytes", BigInteger, nullable=False),
        Column("cpu_seconds", Double, nullable=False),
        sqlite_with_rowid=False,
    )
