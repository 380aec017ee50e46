"""Creates the table of removed users."""

from alembic import op
from sqlalchemy import Column, Double, Text

revision = "gateway_2"
down_revision = "gateway_1"


def upgrade() -> None:
    op.create_table(
        "removed_users",
        Column("name", Text, primary_key=True),
        Column("removed_at", Double, nullable=False),
    )
