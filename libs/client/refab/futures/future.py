"""The futures of an executor, and the tables in which a notebook shows them."""

import reprlib
import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from refab.client import Client
from refab_common.contracts.jobs.display import MOST_ROWS, format_counts, html_fields, html_table, text_table
from refab_common.units import plural

Value = TypeVar("Value")

NOT_STARTED = ("pending", "held")
COLUMNS = ("Job", "Name", "State", "Result")


class JobFuture(Future[Value]):
    """A `concurrent.futures.Future` whose call is the job `job_id`.

    Once the job has started, the future counts as running until it is done, even while the job waits for a retry.
    """

    def __init__(self, client: Client, job_id: str, name: str) -> None:
        super().__init__()
        self.job_id = job_id
        self._client = client
        self._executor: object = None
        self._name = name
        self._deciding = threading.Lock()
        """It is held while a thread decides whether the future starts or is cancelled."""
        self._has_started = False
        self._is_cancelled = False

    def cancel(self) -> bool:
        """Cancels the job unless it has started, and says whether it is cancelled.

        To stop a call that is running, use `Client.cancel(future.job_id)`.
        """
        with self._deciding:
            if self._has_started:
                return False
            if self._is_cancelled:
                return True
            if not self._client.cancel(self.job_id, state=NOT_STARTED).jobs:
                return False
            self._is_cancelled = True
        self._announce_cancellation()
        return True

    def _note_cancelled(self) -> bool:
        """Takes the news that the job was cancelled. Returns False if it is too late to cancel the future."""
        with self._deciding:
            if self._has_started or self._is_cancelled:
                return self._is_cancelled
            self._is_cancelled = True
        self._announce_cancellation()
        return True

    def _announce_cancellation(self) -> None:
        super().cancel()
        self.set_running_or_notify_cancel()  # Only this wakes `wait` and `as_completed`.

    def _note_started(self) -> bool:
        """Returns False if the future is cancelled."""
        with self._deciding:
            if not (self._has_started or self._is_cancelled):
                self._has_started = self.set_running_or_notify_cancel()
            return self._has_started

    def _row(self) -> tuple[str, str, str, str]:
        """Its values for `COLUMNS`. They are what this process knows, so showing a future never waits."""
        if self.cancelled():
            return self.job_id, self._name, "cancelled", ""
        if not self.done():
            return self.job_id, self._name, "running" if self.running() else "pending", ""
        if (error := self.exception()) is not None:
            return self.job_id, self._name, "failed", f"{type(error).__name__}: {error}"
        return self.job_id, self._name, "succeeded", reprlib.repr(self.result())

    def __repr__(self) -> str:
        return f"<JobFuture of job {self.job_id} ({self._name}): {self._row()[2]}>"

    def _repr_html_(self) -> str:
        return html_fields(dict(zip(COLUMNS, self._row(), strict=True)))


class FutureList(list[JobFuture[Any]]):
    """An ordinary list of futures, which a notebook shows as a table."""

    def _repr_html_(self) -> str:
        return html_table(COLUMNS, *self._rows_and_caption())

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(text_table(COLUMNS, *self._rows_and_caption()))

    def _rows_and_caption(self) -> tuple[Sequence[Sequence[str]], str]:
        rows = [future._row() for future in self]
        caption = f"{plural(len(rows), 'future')}: {format_counts(Counter(state for _, _, state, _ in rows))}."
        if len(rows) > MOST_ROWS:
            caption += f" Only the first {MOST_ROWS} are shown."
        return rows[:MOST_ROWS], caption
