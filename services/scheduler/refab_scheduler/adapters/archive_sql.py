"""The parts of the archive's schema that SQLAlchemy cannot declare: the view `attempts`, and checks on new rows.

A fresh database and the migrations `scheduler_2` and `scheduler_3` run these statements. None of them copies a row, so
they need no room however large the archive is. To change them, add a migration that replaces what they made.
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


def create_newest_view_and_checks(connection: Connection) -> None:
    create_view_and_checks(connection)
    add_earlier_attempts_to_view(connection)


def create_view_and_checks(connection: Connection) -> None:
    for statement in _for_sqlite() if connection.dialect.name == "sqlite" else _for_postgres():
        connection.exec_driver_sql(statement)


def add_earlier_attempts_to_view(connection: Connection) -> None:
    for statement in _whole_view_for_sqlite() if connection.dialect.name == "sqlite" else _whole_view_for_postgres():
        connection.exec_driver_sql(statement)


_SQLITE_JOB = "json_extract(j.body, '$.id') AS job, j.submission, j.position, j.state AS job_state"
_POSTGRES_JOB = "j.body ->> 'id' AS job, j.submission, j.position, j.state AS job_state"
_POSTGRES_IN_RECORD = "archived_jobs() j, json_array_elements(j.body -> 'attempts') WITH ORDINALITY a (value, number)"


def _sqlite_columns(attempt: str) -> str:
    return ", ".join(f"json_extract({attempt}, '$.{path}') AS {name}" for name, (path, _) in ATTEMPT_COLUMNS.items())


def _postgres_columns(attempt: str) -> str:
    return ", ".join(
        f"({attempt} #>> '{{{path.replace('.', ',')}}}')::{kind} AS {name}"
        for name, (path, kind) in ATTEMPT_COLUMNS.items()
    )


def _for_sqlite() -> list[str]:
    view = f"""CREATE VIEW attempts AS SELECT {_SQLITE_JOB}, a.key + 1 AS number, {_sqlite_columns("a.value")}
        FROM jobs j, json_each(j.body, '$.attempts') a"""
    # SQLite can add a CHECK only by copying the table. These triggers also see the commit's INSERT ... ON CONFLICT.
    trigger = "CREATE TRIGGER {0}_valid BEFORE INSERT ON {0} WHEN NOT ({1}) BEGIN SELECT RAISE(ABORT, '{0}_valid'); END"
    return [view, *(trigger.format(table, check.format(row="NEW.")) for table, check in CHECKS.items())]


def _whole_view_for_sqlite() -> list[str]:
    earlier = "coalesce(json_extract(j.body, '$.earlier_attempts'), 0)"
    view = f"""CREATE VIEW attempts AS
        SELECT {_SQLITE_JOB}, {earlier} + a.key + 1 AS number, {_sqlite_columns("a.value")}
            FROM jobs j, json_each(j.body, '$.attempts') a
        UNION ALL SELECT {_SQLITE_JOB}, e.number, {_sqlite_columns("e.body")}
            FROM earlier_attempts e JOIN jobs j USING (submission, position) WHERE e.number <= {earlier}"""
    return ["DROP VIEW attempts", view]


def _for_postgres() -> list[str]:
    # A restore drops the tables, which PostgreSQL refuses if a view names one. It does not look inside a function.
    # Its text cannot hold the character 0, which a job's error message can.
    function = r"""CREATE OR REPLACE FUNCTION archived_jobs()
        RETURNS TABLE (submission bigint, "position" bigint, state text, body json) LANGUAGE sql STABLE
        AS $$ SELECT submission, position, state, replace(body, '\u0000', '\ufffd')::json FROM jobs $$"""
    view = f"""CREATE OR REPLACE VIEW attempts AS
        SELECT {_POSTGRES_JOB}, a.number, {_postgres_columns("a.value")} FROM {_POSTGRES_IN_RECORD}"""
    constraint = "ALTER TABLE {0} ADD CONSTRAINT {0}_valid CHECK ({1})"
    return [function, view, *(constraint.format(table, check.format(row="")) for table, check in CHECKS.items())]


def _whole_view_for_postgres() -> list[str]:
    function = r"""CREATE OR REPLACE FUNCTION archived_attempts()
        RETURNS TABLE (submission bigint, "position" bigint, number bigint, body json) LANGUAGE sql STABLE
        AS $$ SELECT submission, position, number, replace(body, '\u0000', '\ufffd')::json FROM earlier_attempts $$"""
    earlier = "coalesce((j.body ->> 'earlier_attempts')::bigint, 0)"
    view = f"""CREATE OR REPLACE VIEW attempts AS
        SELECT {_POSTGRES_JOB}, {earlier} + a.number AS number, {_postgres_columns("a.value")}
            FROM {_POSTGRES_IN_RECORD}
        UNION ALL SELECT {_POSTGRES_JOB}, e.number, {_postgres_columns("e.body")}
            FROM archived_attempts() e JOIN archived_jobs() j USING (submission, position)
            WHERE e.number <= {earlier}"""
    return [function, view]
