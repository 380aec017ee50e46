"""Records how far each service's database has come, so that one that is missing or out of date can be recognised.

A *mark* identifies a database and counts its changes. A *witness* is anything outside the database that holds a mark
of it, such as a file or another service. `runtime/store_check.py` keeps the witnesses up to date, and
docs/operations/lost-databases.md explains the rules to operators.
"""

import json
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter
from sqlalchemy import Connection, delete, func, insert, inspect, select

from refab_common.contracts.base import Model
from refab_common.errors import StoreLost
from refab_common.storage.formats import MARKS_FILE, MARKS_FOLDER
from refab_common.storage.schema import records, source, step_outbox
from refab_common.system.atomic_files import write_atomically

MARK_RECORD = "runtime-mark"
"""Both the kind and the key of the record in which a database keeps its own mark."""

JOB_SERVICES = ("scheduler", "inventory", "accelerator", "workflow")
"""These refer to each other's jobs, nodes and images, so they can start afresh only together."""
_CONTENTS = {
    **dict.fromkeys(JOB_SERVICES, "all jobs, workflows, namespaces, nodes and images"),
    "provisioner": "all pools",
    "monitor": "the recorded usage of earlier jobs",
    "gateway": "all users, tokens and enrolled hosts",
}
MARKED_SERVICES = tuple(_CONTENTS)
"""Workers are not among them, because a worker with a new folder simply joins as a new worker."""


class Mark(Model):
    """One state of a service's database. `Mark()` is that of an empty one."""

    restored_at: float = 0
    """When a restore last replaced the database. That makes all marks with an earlier time void."""
    incarnation: str = ""
    """The database's random id."""
    number: int = 0
    """The number of the service's last event, or of the gateway's last write."""
    last_step: int = 0
    """The number of its last step record. This is all that rises for the monitor, which publishes no events."""
    last_job: int = 0
    """The last id that the scheduler has given out. If its database is lost, new ids must begin after it."""

    def supersedes(self, other: "Mark") -> bool:
        """Of two databases that were made without a restore between them, the one that was known first stays."""
        if self.restored_at != other.restored_at:
            return self.restored_at > other.restored_at
        if not other.incarnation:
            return bool(self.incarnation)
        return self.incarnation == other.incarnation and (self.number, self.last_step) > (other.number, other.last_step)

    def fault_against(self, known: "Mark") -> str | None:
        """Says what is wrong with a database in this state, if a witness holds the mark `known`."""
        is_other_database = self.restored_at == known.restored_at and known.incarnation not in ("", self.incarnation)
        if not (known.supersedes(self) or is_other_database):
            return None
        is_unused = not (self.number or self.last_step or self.restored_at)
        if is_unused and (not self.incarnation or self.incarnation != known.incarnation):
            return "is missing or empty"
        return "is an old copy" if known.supersedes(self) else "is not the one that this cluster has used"


Marks = dict[str, Mark]
"""Marks by the name of their service."""


def merged(*all_marks: Mapping[str, Mark]) -> Marks:
    """Returns the latest mark of each service."""
    latest: Marks = {}
    for marks in all_marks:
        for service, mark in marks.items():
            if service not in latest or mark.supersedes(latest[service]):
                latest[service] = mark
    return latest


def time_after(known: Marks) -> float:
    """Returns a value for `restored_at` that makes all these marks void, even if the clock has been set back."""
    return max([time.time(), *(mark.restored_at + 1 for mark in known.values())])


@dataclass
class StoreState:
    """What a service's database says about itself.

    Always read it after the witnesses. Otherwise a database that is in use could seem older than they know it to be.
    """

    service: str
    mark: Mark
    is_marked: bool = False
    """False for a new database, and for one that only releases without marks have used."""
    last_used_at: float = 0
    """About when a leader last held the database's lease. The gateway has no lease."""

    @classmethod
    def read(cls, service: str, connection: Connection | None) -> "StoreState":
        if connection is None or not inspect(connection).has_table(records.name):
            return cls(service, Mark())
        stored = connection.scalar(select(records.c.body).where(records.c.kind == MARK_RECORD))
        fields = json.loads(stored or "{}")
        last_used_at = 0
        # Every commit already updates these rows, so the mark costs it nothing.
        if row := connection.execute(select(source).where(source.c.name == service)).first():
            fields |= {"incarnation": row.incarnation, "number": row.last_number}
            last_used_at = abs(row.lease_until)  # It is negative once the lease has been given up.
            if inspect(connection).has_table(step_outbox.name):
                fields["last_step"] = connection.scalar(select(func.max(step_outbox.c.last_number))) or 0
        if service == "scheduler":
            counters = connection.scalar(select(records.c.body).where(records.c.kind == "counters"))
            fields["last_job"] = json.loads(counters or "{}").get("submission", 0)
        return cls(service, Mark.model_validate(fields), is_marked=stored is not None, last_used_at=last_used_at)

    def check_against_event(self, witness: str, event_source: str, number: int) -> None:
        """Raises StoreLost if the database lacks an event that the service has published under that source.

        Events are exact where a mark can be a few seconds old, and they are all that earlier releases left behind.
        """
        name, _, incarnation = event_source.partition("/")
        if name == self.service and self.mark.incarnation in ("", incarnation):
            known = self.mark.model_copy(update={"incarnation": incarnation, "number": number})
            self.check_against({witness: {self.service: known}})

    def check_against(self, witnesses: Mapping[str, Marks]) -> None:
        """Raises StoreLost if a witness knows of a later state. The error names the witness by its key."""
        for witness, marks in witnesses.items():
            if self.service in marks and (fault := self.mark.fault_against(marks[self.service])):
                raise store_lost(self.service, f"{fault}, according to {witness}")

    def is_from_earlier_release(self, data_dir: Path, witnesses: Mapping[str, Marks], has_content: bool) -> bool:
        """Says whether a release without marks made or restored the database, in which case no mark applies to it.

        Such a release's restore gives the database a new incarnation. It also empties the service's folder, unless
        that is on a volume that it cannot reach. An old copy from before the upgrade has no mark either, but the
        witnesses know its incarnation, or the service has written its file of marks since the copy was last used.
        """
        if self.is_marked or not has_content:
            return False
        with suppress(FileNotFoundError):
            if (data_dir / self.service / MARKS_FILE).stat().st_mtime > self.last_used_at:
                return False
        known = {marks[self.service].incarnation for marks in witnesses.values() if self.service in marks}
        return self.mark.incarnation not in known


def store_mark(connection: Connection, mark: Mark) -> None:
    connection.execute(delete(records).where(records.c.kind == MARK_RECORD))
    connection.execute(insert(records).values(kind=MARK_RECORD, key=MARK_RECORD, body=mark.model_dump_json()))


def count_write(connection: Connection) -> None:
    """Raises the number of the gateway's mark within a write's transaction, since the gateway has no events."""
    mark = StoreState.read("gateway", connection).mark
    store_mark(connection, mark.model_copy(update={"number": mark.number + 1}))


_marks_file = TypeAdapter(Marks)


def read_marks_files(data_dir: Path) -> dict[str, Marks]:
    """Returns the marks that all services have written in this data folder, by the path of each file."""
    found = {}
    for service in MARKED_SERVICES:
        for path in _paths_of(service, data_dir):
            # The files are not synced, so a power cut can leave one empty. That only loses a witness.
            with suppress(OSError, ValueError):
                found[str(path)] = _marks_file.validate_json(path.read_bytes())
    return found


def write_marks_files(service: str, data_dir: Path, marks: Marks) -> None:
    for path in _paths_of(service, data_dir):
        path.parent.mkdir(mode=0o700, exist_ok=True)
        write_atomically(path, _marks_file.dump_json(marks), sync=False)


def _paths_of(service: str, data_dir: Path) -> tuple[Path, Path]:
    """The first survives on a container's volume, and the second survives the loss of the service's whole folder."""
    return data_dir / service / MARKS_FILE, data_dir / MARKS_FOLDER / f"{service}.json"


def contents_of(service: str) -> str:
    """Says what is discarded if the service starts afresh."""
    return _CONTENTS[service]


def store_lost(service: str, problem: str) -> StoreLost:
    """Returns the error that refuses a database. Its first line is the cause, and the rest is advice."""
    return StoreLost(
        f"the {service}'s database {problem}.\n"
        "If its latest state is elsewhere, put that back, or correct REFAB_DATA_DIR or REFAB_DATABASE_URL. "
        "Otherwise stop the services, do one of the following, and start them again.\n"
        "To restore a backup, run `refab restore FILE --force`, or under Compose `make restore FILE=FILE`.\n"
        f"To start afresh, which discards {contents_of(service)}, run `refab backup rest.tar.gz --without {service}`, "
        f"or under Compose `make backup FILE=rest.tar.gz ARGS='--without {service}'`, and then restore that file."
    )
