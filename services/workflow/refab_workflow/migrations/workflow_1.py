"""Creates the archive of finished workflows."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Integer, Text

revision = "workflow_1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "ended_workflows",
        Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True, autoincrement=False),
        Column("ended_at", Double, nullable=False, index=True),
        Column("summary", Text, nullable=False),
        Column("records", Text, nullable=False),
    )
