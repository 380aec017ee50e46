"""The view of finished attempts, and the checks on the archive's rows."""

from alembic import op

from refab_scheduler.adapters.archive_sql import create_view_and_checks

revision = "scheduler_2"
down_revision = "scheduler_1"


def upgrade() -> None:
    create_view_and_checks(op.get_bind())
