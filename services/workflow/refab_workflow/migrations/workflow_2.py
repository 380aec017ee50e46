"""The records of the kind `earlier-jobs`. No table changes, but an older release must refuse the database."""

revision = "workflow_2"
down_revision = "workflow_1"


def upgrade() -> None:
    pass
