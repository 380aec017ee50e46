"""The monitor service: peaks from the usage stream, and job output from the output stream."""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path

import nats.errors
from sqlalchemy import BigInteger, Column, Integer, MetaData, Table, Text, select

from refab_common.contracts.output import Shipment, Synced
from refab_common.contracts.requests import GetPeaks, OutputChunk, Peaks, ReadOutput
from refab_common.core import handles
from refab_common.runtime.process import serve_terms
from refab_common.runtime.service import Duty, Service
from refab_common.runtime.settings import RuntimeSettings, from_environment
from refab_common.runtime.streams import OUTPUT_STREAM, USAGE_STREAM, Session
from refab_common.units import KIB
from refab_common.wire import OUTPUT
from refab_monitor.domain.core import MonitorCore, MonitorSettings
from refab_monitor.output import OutputFiles

log = logging.getLogger(__name__)

peaks = Table(
    "peaks",
    MetaData(),
    Column("job", Text, primary_key=True),
    Column("attempt", Integer, primary_key=True, autoincrement=False),
    Column("memory_bytes", BigInteger, nullable=False),
    sqlite_with_rowid=False,
)


class Monitor(Service[MonitorCore]):
    stream = USAGE_STREAM
    history = peaks.metadata
    migrations = (Path(__file__).parent / "migrations",)

    def __init__(self, core: MonitorCore, settings: RuntimeSettings) -> None:
        super().__init__(core, settings)
        self._files = OutputFiles(self.folder / "output", core.settings.log_segment_size)

    @handles
    async def get_peaks(self, query: GetPeaks) -> Peaks:
        known = {job: self.core.peak(job, attempt) for job, attempt in query.attempts.items()}
        ended = select(peaks).where(peaks.c.job.in_([job for job, peak in known.items() if peak is None]))
        rows = await self.database.run(lambda connection: connection.execute(ended).all())
        known |= {row.job: row.memory_bytes for row in rows if row.attempt == query.attempts[row.job]}
        return Peaks(peaks={job: peak for job, peak in known.items() if peak is not None})

    @handles
    async def read_output(self, query: ReadOutput) -> OutputChunk:
        path = self._files.path(query.job, query.attempt, query.stream)
        await self.until(lambda: self._files.length(path) > query.offset, query.patience)
        data, length = await asyncio.to_thread(self._files.read, path, query.offset, 512 * KIB)
        return OutputChunk(data=data, length=length, path=str(path))

    def duties(self) -> list[Duty]:
        return [self._store_output]

    async def _store_output(self, session: Session) -> None:
        subscription = await session.jetstream.pull_subscribe(f"{OUTPUT}.>", durable="monitor", stream=OUTPUT_STREAM)
        while True:
            with suppress(nats.errors.TimeoutError, TimeoutError):
                for message in await subscription.fetch(1, timeout=10):
                    # The worker sends it again until it is confirmed, so the bus need not.
                    await message.ack()
                    await self._store_shipment(session, message.data)

    async def _store_shipment(self, session: Session, message: bytes) -> None:
        try:
            shipment, contents = Shipment.unpack(message)
            lengths = await asyncio.to_thread(self._files.store, zip(shipment.pieces, contents, strict=True))
        except (ValueError, OSError) as error:
            log.error("job output was not stored: %s", error)
            return
        await session.client.publish(shipment.confirm_to, Synced(lengths=tuple(lengths)).model_dump_json().encode())
        async with self.committed:
            self.committed.notify_all()


async def serve(stop: asyncio.Event) -> None:
    settings, runtime = from_environment(MonitorSettings), from_environment(RuntimeSettings)
    await serve_terms(lambda: Monitor(MonitorCore(settings), runtime), stop)
