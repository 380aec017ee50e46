"""Creates the table `step_outbox`, which `storage/schema.py` explains."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Integer, LargeBinary, Text

revision = "runtime_2"
down_revision = "runtime_1"


def upgrade() -> None:
    op.create_table(
        "step_outbox",
        Column("last_number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True, autoincrement=False),
        Column("at", Double, nullable=False),
        Column("causes", Text, nullable=False),
        Column("packets", LargeBinary, nullable=False),
    )
