"""The archive of finished submissions and jobs. A job's `position` is its index, and `body` is a record as JSON."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Integer, Text

revision = "scheduler_1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "submissions",
        Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True, autoincrement=False),
        Column("owner", Text, nullable=False),
        Column("namespace", Text, nullable=False),
        Column("name", Text, nullable=False),
        Column("submitted_at", Double, nullable=False),
        Column("ended_at", Double, nullable=False, index=True),
        Column("succeeded", BigInteger, nullable=False),
        Column("failed", BigInteger, nullable=False),
        Column("cancelled", BigInteger, nullable=False),
        Column("body", Text, nullable=False),
    )
    op.create_table(
        "jobs",
        Column("submission", BigInteger, primary_key=True, autoincrement=False),
        Column("position", BigInteger, primary_key=True, autoincrement=False),
        Column("state", Text, nullable=False),
        Column("body", Text, nullable=False),
        sqlite_with_rowid=False,
    )
    searched = ["id", "owner", "namespace", "name", "submitted_at", "ended_at", "succeeded", "failed", "cancelled"]
    op.create_index("submissions_searched", "submissions", searched)
    op.create_index("jobs_by_state", "jobs", ["submission", "state", "position"])
