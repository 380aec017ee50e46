"""Defines the list in which the clients return jobs."""

from collections import Counter
from typing import Any, SupportsIndex, overload

from refab_common.contracts.jobs import Job
from refab_common.contracts.jobs.display import MOST_ROWS, Row, format_counts, html_table, text_table
from refab_common.contracts.jobs.status import JOB_COLUMNS, job_row
from refab_common.units import plural


class JobList(list[Job]):
    """An ordinary list of jobs, which a notebook shows as a table. A slice of it is a `JobList` too."""

    @overload
    def __getitem__(self, index: SupportsIndex) -> Job: ...
    @overload
    def __getitem__(self, index: slice) -> "JobList": ...
    def __getitem__(self, index: SupportsIndex | slice) -> "Job | JobList":
        if isinstance(index, slice):
            return JobList(super().__getitem__(index))
        return super().__getitem__(index)

    def _repr_html_(self) -> str:
        return html_table(JOB_COLUMNS, self._rows(), self._caption())

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(text_table(JOB_COLUMNS, self._rows(), self._caption()))

    def _rows(self) -> list[Row]:
        return [job_row(job) for job in self[-MOST_ROWS:]]

    def _caption(self) -> str:
        counts: Counter[Any] = Counter()
        for job in self:
            counts.update(job.counts or [job.state])
        if not counts.total():
            return "No jobs."
        caption = f"{plural(counts.total(), 'job')}: {format_counts(counts)}."
        if len(self) > MOST_ROWS:
            caption += f" Only the last {MOST_ROWS} of {len(self)} rows are shown."
        return caption
