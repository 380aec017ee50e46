"""The column by which a finished array is found from the Slurm id of one of its jobs.

This revision also stands for the records of changed jobs and of advance reservations, which older releases lack.
"""

from alembic import op
from sqlalchemy import BigInteger, Column, text

revision = "scheduler_4"
down_revision = "scheduler_3"


def upgrade() -> None:
    op.add_column("submissions", Column("first_slurm_id", BigInteger))
    only_arrays = text("first_slurm_id IS NOT NULL")
    op.create_index(
        "arrays_by_slurm_id", "submissions", ["first_slurm_id"], sqlite_where=only_arrays, postgresql_where=only_arrays
    )
