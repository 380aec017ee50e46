"""The parts of the archive's schema that SQLAlchemy cannot declare: the view `attempts`, and checks on new rows.

A fresh database and the migration `scheduler_2` both run these statements. None of them copies a row, so the
migration needs no room however large the archive is. To change them, add a migration that replaces what they made.
"""

from sqlalchemy import Connection

ATTEMPT_COLUMNS = {
    "node": ("node", "text"),
    "started_at": ("started_at", "double precision"),
    "ended_at": ("ended_at", "double precision"),
    "outcome": ("outcome", "text"),
    "exit_code": ("exit_code", "bigint"),
    "reason": ("reason.code", "text"),
    "message": ("reason.message", "text"),
    "peak_memory_bytes": ("peak_memory_bytes", "bigint"),
    "requested_memory_bytes": ("requested_memory_bytes", "bigint"),
}
"""Each column's path in the JSON of an `AttemptRecord`, and its type."""

CHECKS = {
    "jobs": "{row}position >= 0 AND {row}state IN ('succeeded', 'failed', 'cancelled', 'pending')",
    "submissions": "{row}succeeded >= 0 AND {row}failed >= 0 AND {row}cancelled >= 0",
}
"""Each table's condition on a new row. `{row}` is the prefix with which the database names that row's columns."""


def create_view_and_checks(connection: Connection) -> None:
    for statement in _for_sqlite() if connection.dialect.name == "sqlite" else _for_postgres():
        connection.exec_driver_sql(statement)


def _for_sqlite() -> list[str]:
    columns = (f"json_extract(a.value, '$.{path}') AS {name}" for name, (path, _) in ATTEMPT_COLUMNS.items())
    view = f"""CREATE VIEW attempts AS
        SELECT json_extract(j.body, '$.id') AS job, j.submission, j.position, j.state AS job_state,
            a.key + 1 AS number, {", ".join(columns)}
        FROM jobs j, json_each(j.body, '$.attempts') a"""
    # SQLite can add a CHECK only by copying the table. These triggers also see the commit's INSERT ... ON CONFLICT.
    trigger = "CREATE TRIGGER {0}_valid BEFORE INSERT ON {0} WHEN NOT ({1}) BEGIN SELECT RAISE(ABORT, '{0}_valid'); END"
    return [view, *(trigger.format(table, check.format(row="NEW.")) for table, check in CHECKS.items())]


def _for_postgres() -> list[str]:
    # A restore drops the tables, which PostgreSQL refuses if a view names one. It does not look inside a function.
    # Its text cannot hold the character 0, which a job's error message can.
    function = r"""CREATE OR REPLACE FUNCTION archived_jobs()
        RETURNS TABLE (submission bigint, "position" bigint, state text, body json) LANGUAGE sql STABLE
        AS $$ SELECT submission, position, state, replace(body, '\u0000', '\ufffd')::json FROM jobs $$"""
    columns = (
        f"(a.value #>> '{{{path.replace('.', ',')}}}')::{kind} AS {name}"
        for name, (path, kind) in ATTEMPT_COLUMNS.items()
    )
    view = f"""CREATE OR REPLACE VIEW attempts AS
        SELECT j.body ->> 'id' AS job, j.submission, j.position, j.state AS job_state, a.number, {", ".join(columns)}
        FROM archived_jobs() j, json_array_elements(j.body -> 'attempts') WITH ORDINALITY a (value, number)"""
    constraint = "ALTER TABLE {0} ADD CONSTRAINT {0}_valid CHECK ({1})"
    return [function, view, *(constraint.format(table, check.format(row="")) for table, check in CHECKS.items())]
