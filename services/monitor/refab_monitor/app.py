"""The monitor service: peaks from the usage stream, and job output from the output stream."""

import asyncio
from pathlib import Path

from sqlalchemy import BigInteger, Column, Integer, MetaData, Table, Text, select

from refab_common.contracts.requests import GetPeaks, OutputChunk, Peaks, ReadOutput
from refab_common.core import handles
from refab_common.retention import Retention
from refab_common.runtime.process import serve_terms
from refab_common.runtime.service import Duty, Service
from refab_common.runtime.settings import RuntimeSettings, from_environment
from refab_common.runtime.streams import USAGE_STREAM
from refab_monitor.domain.core import MonitorCore, MonitorSettings
from refab_monitor.output_keeper import OutputKeeper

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
        self._output = OutputKeeper(self.folder / "output", Retention.from_environment(), self.committed, self.until)

    @handles
    async def get_peaks(self, query: GetPeaks) -> Peaks:
        known = {job: self.core.peak(job, attempt) for job, attempt in query.attempts.items()}
        ended = select(peaks).where(peaks.c.job.in_([job for job, peak in known.items() if peak is None]))
        rows = await self.database.run(lambda connection: connection.execute(ended).all())
        known |= {row.job: row.memory_bytes for row in rows if row.attempt == query.attempts[row.job]}
        return Peaks(peaks={job: peak for job, peak in known.items() if peak is not None})

    @handles
    async def read_output(self, query: ReadOutput) -> OutputChunk:
        return await self._output.read(query)

    def duties(self) -> list[Duty]:
        return [self._output.store, self._output.discard, self._output.sweep]


async def serve(stop: asyncio.Event) -> None:
    settings, runtime = from_environment(MonitorSettings), from_environment(RuntimeSettings)
    await serve_terms(lambda: Monitor(MonitorCore(settings), runtime), stop)
