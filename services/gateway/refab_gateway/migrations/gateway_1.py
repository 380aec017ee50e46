"""Creates the tables of users, tokens and hosts. `storage/tables.py` explains their columns."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, CheckConstraint, Column, Double, ForeignKey, Integer, Text

revision = "gateway_1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "state",
        Column("id", Integer, CheckConstraint("id = 1"), primary_key=True, autoincrement=False),
        Column("accounts_version", Text, nullable=False),
        Column("keys_revised_at", BigInteger, nullable=False),
    )
    op.create_table(
        "users",
        Column("name", Text, primary_key=True),
        Column("role", Text, CheckConstraint("role IN ('viewer', 'user', 'operator')")),
        Column("unix_user", Text),
        Column("namespaces", JSON),
    )
    op.create_table(
        "tokens",
        Column("id", Text, primary_key=True),
        Column("digest", Text, nullable=False, unique=True),
        Column("user", Text, ForeignKey("users.name", ondelete="CASCADE"), nullable=False, index=True),
        Column("note", Text, nullable=False),
        Column("created_at", Double, nullable=False),
        Column("expires_at", Double),
        Column("made_with", JSON, nullable=False),
    )
    op.create_table(
        "enrolments",
        Column("kind", Text, CheckConstraint("kind IN ('worker', 'observer')"), primary_key=True),
        Column("name", Text, primary_key=True),
        Column("public_key", Text, nullable=False, unique=True),
        Column("issued_at", BigInteger, nullable=False),
        Column("expires_at", BigInteger),
        Column("pilot", Text),
    )
    op.create_table(
        "revoked_keys",
        Column("public_key", Text, primary_key=True),
        Column("revoked_at", BigInteger, nullable=False),
        Column("expires_at", BigInteger),
    )
    op.create_table(
        "join_tokens",
        Column("id", Text, primary_key=True),
        Column("expires_at", BigInteger, nullable=False),
        Column("is_revoked", Boolean, nullable=False),
    )
    op.create_table(
        "join_token_uses",
        Column("join_token", Text, ForeignKey("join_tokens.id", ondelete="CASCADE"), primary_key=True),
        Column("public_key", Text, primary_key=True),
    )
    op.create_table(
        "imported_files",
        Column("name", Text, primary_key=True),
        Column("digest", Text, nullable=False),
    )
