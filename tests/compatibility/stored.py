"""A home as text, and what its cluster says of itself."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from pydantic_core import to_jsonable_python

FOLDER = Path(__file__).parent

FOR_GOOD = {
    f"REFAB_{name}": "36500d"
    for name in ("JOB_RETENTION", "WORKFLOW_RETENTION", "USAGE_RETENTION", "LOG_RETENTION", "OWN_IMAGE_EXPIRY")
}
"""So that nothing in a fixture expires, however old it gets."""


def dump(database: Path) -> str:
    """`iterdump` would write the outbox's events in hexadecimal."""

    def literal(value) -> str:
        if isinstance(value, bytes):
            return f"CAST({literal(value.decode())} AS BLOB)"
        return (
            "'" + value.replace("'", "''") + "'" if isinstance(value, str) else "NULL" if value is None else repr(value)
        )

    lines = []
    with closing(sqlite3.connect(database)) as connection:
        for kind, name, sql in connection.execute(
            "SELECT type, name, sql FROM sqlite_master WHERE sql NOT NULL"
        ).fetchall():
            rows = connection.execute(f"SELECT * FROM {name}") if kind == "table" else ()
            lines += [f"{sql};", *(f"INSERT INTO {name} VALUES({','.join(map(literal, row))});" for row in rows)]
    return "\n".join(lines) + "\n"


def unpack(stored: Path, home: Path) -> Path:
    shutil.copytree(stored, home, copy_function=shutil.copyfile)
    for path in home.glob("data/*/state.sql"):
        with closing(sqlite3.connect(path.with_suffix(".sqlite"))) as connection:
            connection.executescript(f"PRAGMA journal_mode = WAL; BEGIN; {path.read_text()} COMMIT;")
        path.unlink()
    return home


def account(client, operator: str) -> dict:
    """All that the cluster tells of its past. It leaves out wording, and whatever depends on the machine or the day."""
    jobs = list(client.jobs())
    told = {
        "jobs": {job.id: job for job in jobs},
        "output": {job.id: [client.logs(job.id, stderr).decode() for stderr in (False, True)] for job in jobs},
        "series": {job.id: client.usage_series(job.id) for job in jobs if job.name == "measured"},
        "profile": client.usage_profile("measured", operator),
        "workflows": {one.id: [one, client.graph(one.id)] for one in client.workflows()},
        "images": client.images(),
        "devices": [[device.node, device.name, device.type] for device in client.devices()],
        "namespaces": {one.name: one for one in client.namespaces()},
        "users": {user.name: user for user in client.users() if user.name in (operator, "member")},
        "tokens": client.tokens(),
    }
    return plain(told)


def plain(value):
    def trimmed(fields: dict) -> dict:
        return {key: value for key, value in fields.items() if key != "message" and value is not None}

    return json.loads(json.dumps(to_jsonable_python(value)), object_hook=trimmed)


def differences(old, new, where=""):
    """A later release may add to what an earlier one said."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [found for key in old for found in differences(old[key], new.get(key), f"{where}/{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        pairs = enumerate(zip(old, new, strict=True))
        return [found for at, pair in pairs for found in differences(*pair, f"{where}/{at}")]
    return [] if old == new else [f"{where} was {old!r}, and is {new!r}"]
