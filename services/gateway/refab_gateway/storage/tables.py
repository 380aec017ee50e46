"""The tables of the gateway's database. A change to them needs a migration in `migrations/`."""

import secrets

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Connection,
    Double,
    ForeignKey,
    Integer,
    MetaData,
    Table,
    Text,
    inspect,
    select,
    update,
)

metadata = MetaData()

# One row, which tells each gateway when another has changed something. Every writer locks it first, so that a check
# and the write that depends on it are never interleaved with another writer's.
state = Table(
    "state",
    metadata,
    Column("id", Integer, CheckConstraint("id = 1"), primary_key=True, autoincrement=False),
    # A new random value for each change to users or tokens. A counter could repeat itself after a restore.
    Column("accounts_version", Text, nullable=False),
    # The date of the bus's account, which rises with each revocation and each start of a gateway. NATS servers that
    # compare their versions of the account keep the later one.
    Column("keys_revised_at", BigInteger, nullable=False),
)

users = Table(
    "users",
    metadata,
    Column("name", Text, primary_key=True),
    # A row without a role only holds the tokens of a first operator, whom the gateway's settings describe.
    Column("role", Text, CheckConstraint("role IN ('viewer', 'user', 'operator')")),
    Column("unix_user", Text),
    Column("namespaces", JSON),
)

# When a user of each name was last removed. Jobs from before then must not act for a later user of that name.
removed_users = Table(
    "removed_users",
    metadata,
    Column("name", Text, primary_key=True),
    Column("removed_at", Double, nullable=False),
)

tokens = Table(
    "tokens",
    metadata,
    Column("id", Text, primary_key=True),
    # The SHA-256 of the secret. A secret of 192 random bits needs neither salt nor a slow hash.
    Column("digest", Text, nullable=False, unique=True),
    Column("user", Text, ForeignKey("users.name", ondelete="CASCADE"), nullable=False, index=True),
    Column("note", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("expires_at", Double),
    # The ids of the token that created this one, and of its creators. It is no foreign key, as a token outlives them.
    Column("made_with", JSON, nullable=False),
)

# The latest tokens that were revoked or have expired. They give no access, and only explain a refusal.
ended_tokens = Table(
    "ended_tokens",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("ended_at", Double, nullable=False),
    Column("is_revoked", Boolean, nullable=False),
)

# The hosts and observers that have been given a credential for the bus.
enrolments = Table(
    "enrolments",
    metadata,
    Column("kind", Text, CheckConstraint("kind IN ('worker', 'observer')"), primary_key=True),
    Column("name", Text, primary_key=True),
    Column("public_key", Text, nullable=False, unique=True),
    Column("issued_at", BigInteger, nullable=False),
    Column("expires_at", BigInteger),
    Column("pilot", Text),
)

revoked_keys = Table(
    "revoked_keys",
    metadata,
    Column("public_key", Text, primary_key=True),
    # The bus refuses the key's credentials that were issued up to this time.
    Column("revoked_at", BigInteger, nullable=False),
    # By then all of those have expired, and the row can go.
    Column("expires_at", BigInteger),
)

# The workers' keys whose valid credentials all read only their own node's events.
restricted_keys = Table(
    "restricted_keys",
    metadata,
    Column("public_key", Text, primary_key=True),
    # The key has no valid credential from before this time.
    Column("issued_at", BigInteger, nullable=False),
    Column("expires_at", BigInteger),
)

# A join token is signed and not stored. It gets a row when the first host uses it.
join_tokens = Table(
    "join_tokens",
    metadata,
    Column("id", Text, primary_key=True),
    Column("expires_at", BigInteger, nullable=False),
    Column("is_revoked", Boolean, nullable=False),
)

join_token_uses = Table(
    "join_token_uses",
    metadata,
    Column("join_token", Text, ForeignKey("join_tokens.id", ondelete="CASCADE"), primary_key=True),
    Column("public_key", Text, primary_key=True),
)

# The JSON files of the first release whose content is in these tables. See `json_import.py`.
imported_files = Table(
    "imported_files",
    metadata,
    Column("name", Text, primary_key=True),
    Column("digest", Text, nullable=False),
)

# What each namespace keeps in the file store. `stored_bytes` is the sum of its rows in `stored_files`. The limit is a
# copy of the scheduler's, so that one transaction can check it.
namespace_storage = Table(
    "namespace_storage",
    metadata,
    Column("namespace", Text, primary_key=True),
    Column("stored_bytes", BigInteger, nullable=False),
    Column("max_bytes", BigInteger),
)

stored_files = Table(
    "stored_files",
    metadata,
    Column("kind", Text, primary_key=True),
    # An upload that has not finished has a random id here.
    Column("digest", Text, primary_key=True),
    Column("namespace", Text, primary_key=True),
    # It is null once a second user of the namespace has stored the same content.
    Column("owner", Text),
    Column("size", BigInteger, nullable=False),
    Column("used_at", Double, nullable=False),
)

# The columns are the fields of `AuditEntry`, and `details` is its JSON text.
audit_log = Table(
    "audit_log",
    metadata,
    Column("id", Text, primary_key=True),
    Column("at", Double, nullable=False),
    Column("action", Text, nullable=False),
    Column("outcome", Text, nullable=False),
    Column("user", Text),
    Column("credential", Text),
    Column("address", Text),
    Column("target", Text),
    Column("details", Text, nullable=False),
    Column("count", Integer, nullable=False),
)


def has_state(connection: Connection) -> bool:
    """Says whether a gateway has ever started on this database."""
    return inspect(connection).has_table(state.name) and connection.scalar(select(state.c.id)) is not None


def lock_for_writing(connection: Connection) -> None:
    """Other writers wait until this transaction ends."""
    connection.execute(update(state).values(id=1))


def mark_accounts_changed(connection: Connection) -> None:
    """Makes every gateway read the users and tokens again."""
    connection.execute(update(state).values(accounts_version=secrets.token_hex(8)))
