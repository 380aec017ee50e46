"""Keeps a service from working on a database that is missing, or older than the rest of the cluster knows it to be.

`storage/marks.py` defines marks and witnesses. There are three kinds of witness: the files of marks in the data folder,
the report that each service keeps on the bus, and the service's own last event on the bus. This module asks them before
a service starts, and updates the first two every few seconds. None of that is on a job's path.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from nats.aio.msg import Msg
from pydantic import ValidationError
from sqlalchemy import Connection, exc

from refab_common.bus.connection import BUS_ERRORS
from refab_common.bus.publisher import last_span
from refab_common.bus.streams import MARKS_STREAM, Session, open_session
from refab_common.compat import cancellably
from refab_common.contracts.base import Model
from refab_common.errors import DatabaseAway, StoreLost
from refab_common.settings import RuntimeSettings
from refab_common.storage import marks
from refab_common.storage.database import Database
from refab_common.storage.marks import MARK_RECORD, MARKED_SERVICES, Mark, Marks, StoreState
from refab_common.storage.schema import records
from refab_common.subjects import MARKS
from refab_common.system.retry import keep_trying

REPORT_SECONDS = 5.0
"""How often a running service reads its own mark, and reports it if it has changed."""

_DATABASE_ERRORS = (DatabaseAway, exc.TimeoutError)

log = logging.getLogger(__name__)


class MarksReport(Model):
    """The latest marks that one service knows. The bus keeps the last report of each service."""

    marks: Marks
    refusal: str | None = None
    """The error with which the service has refused its database."""


async def read_report(session: Session, service: str) -> MarksReport | None:
    message = await session.message(MARKS_STREAM, subject=f"{MARKS}.{service}")
    return _parse(message.data or b"") if message else None


def _parse(data: bytes) -> MarksReport | None:
    try:
        return MarksReport.model_validate_json(data)
    except ValidationError:
        log.warning("skipped a malformed report on %s", MARKS)
        return None


class StoreCheck:
    """The check of one service's database in one process. It owns the service's report and its files of marks.

    The database must pass `verify` before anything else uses it, and `watch` runs for as long as the service works.
    Both raise StoreLost. The witnesses never get the mark of a database that has not passed, so a service that has
    refused its database refuses it again at each start.
    """

    def __init__(self, service: str, database: Database, settings: RuntimeSettings) -> None:
        self._service = service
        self._database = database
        self._settings = settings
        self._data_dir = settings.data_dir.absolute()
        self._witnesses = marks.read_marks_files(self._data_dir)
        self._known = marks.merged(*self._witnesses.values())
        """The latest mark of each service, which is what this one reports."""
        self._written: Marks | None = None
        self._is_verified = False
        self._update_is_due = asyncio.Event()
        self.has_reported = asyncio.Event()
        """It is set once `watch` has compared the database with the reports on the bus."""

    async def verify_with_bus(self) -> None:
        """Like `verify`, but it first waits for the bus, and asks the witnesses there too."""

        async def ask() -> None:
            async with open_session(self._settings, f"{self._service} store check", [MARKS_STREAM]) as session:
                span, _ = await asyncio.gather(last_span(session, self._service), self._read_reports(session))
                try:
                    if span:
                        state = await self._read_state()
                        state.check_against_event("its last event on the bus", span.source, span.last)
                    await self.verify()
                except StoreLost as error:
                    await self._refuse(session, error)

        async for attempt in keep_trying("the bus", BUS_ERRORS):
            with attempt:
                await cancellably(ask())

    async def verify(self, has_content: Callable[[Connection], bool] | None = None) -> None:
        """Checks a migrated database against the witnesses that are known so far, and marks it if it has no mark.

        The gateway publishes no events, so it passes `has_content`, which says whether an earlier release stored any.
        """
        witnesses = dict(self._witnesses)

        def transaction(connection: Connection) -> None:
            state = StoreState.read(self._service, connection)
            mark = Mark(incarnation=secrets.token_hex(4)) if has_content else Mark()
            is_used = has_content(connection) if has_content else bool(state.mark.incarnation)
            if state.is_from_earlier_release(self._data_dir, witnesses, is_used):
                mark = mark.model_copy(update={"restored_at": marks.time_after(self._known)})
            else:
                state.check_against(witnesses)
            if not state.is_marked:  # If two processes start at once, the first one's mark stays.
                row = {"kind": MARK_RECORD, "key": MARK_RECORD, "body": mark.model_dump_json()}
                connection.execute(self._database.insert(records).values(row).on_conflict_do_nothing())

        await self._database.run(transaction)
        self._is_verified = True
        self.report_soon()

    def report_soon(self) -> None:
        self._update_is_due.set()

    async def watch(self, session: Session) -> NoReturn:
        """Keeps the witnesses up to date, and ends the service if its database is lost while it runs."""
        await session.client.subscribe(f"{MARKS}.*", cb=self._on_report)
        await self._read_reports(session)
        reported: Marks | None = None
        while True:
            self._update_is_due.clear()
            try:
                await self.update_files()
            except StoreLost as error:
                await self._refuse(session, error)
            # News of other services alone is not worth a report, which every service would have to read.
            if reported is None or reported.get(self._service) != self._known.get(self._service):
                reported = self._known
                await self._report(session)
            self.has_reported.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(REPORT_SECONDS):
                    await self._update_is_due.wait()

    async def update_files(self) -> None:
        """Checks the database again, and writes what is known. An outage or a full disk only delays that."""
        if not self._is_verified:
            return
        witnesses = self._witnesses | {"the running service": self._known}
        with suppress(*_DATABASE_ERRORS):
            state = await self._read_state()
            state.check_against(witnesses)
            self._known = marks.merged(self._known, {self._service: state.mark})
        if self._known != self._written:
            with suppress(OSError):
                marks.write_marks_files(self._service, self._data_dir, self._known)
                self._written = self._known

    async def _read_state(self) -> StoreState:
        if self._database.is_deleted():  # SQLite would go on committing to a file that no restart can open.
            return StoreState.read(self._service, None)
        return await self._database.run(lambda connection: StoreState.read(self._service, connection))

    async def _read_reports(self, session: Session) -> None:
        reports = await asyncio.gather(*(read_report(session, service) for service in MARKED_SERVICES))
        for service, report in zip(MARKED_SERVICES, reports, strict=True):
            if report:
                self._take_report(service, report)

    async def _on_report(self, message: Msg) -> None:
        if report := _parse(message.data):
            self._take_report(message.subject.rpartition(".")[2], report)

    def _take_report(self, service: str, report: MarksReport) -> None:
        self._witnesses[f"the {service}'s report on the bus"] = report.marks
        for name, mark in report.marks.items():
            known = self._known.get(name, Mark())
            is_new_database = mark.supersedes(known) and mark.incarnation != known.incarnation
            if is_new_database or (name == self._service and known.fault_against(mark)):
                self.report_soon()
        self._known = marks.merged(self._known, report.marks)

    async def _report(self, session: Session, refusal: str | None = None) -> None:
        report = MarksReport(marks=self._known, refusal=refusal)
        await session.jetstream.publish(f"{MARKS}.{self._service}", report.model_dump_json().encode())

    async def _refuse(self, session: Session, error: StoreLost) -> NoReturn:
        """Leaves the error on the bus, where `refab doctor` finds it."""
        with suppress(*BUS_ERRORS):
            await self._report(session, refusal=str(error))
        raise error
