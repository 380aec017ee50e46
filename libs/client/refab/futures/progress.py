"""Draws the progress bar of `Executor.map`, in a notebook or on a terminal."""

import html
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from importlib import import_module
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

REDRAW_SECONDS = 0.1


class ProgressBar:
    """Counts futures as they end, whether or not anybody reads their results. Elsewhere it draws nothing."""

    def __init__(self, title: str, futures: Sequence[Future[Any]]) -> None:
        self._title = title
        self._total = len(futures)
        self._ended = 0
        self._unsuccessful = 0
        self._lock = threading.Lock()
        self._drawn_at = 0.0
        self._display = _NotebookBar() if _is_in_notebook() else _TerminalBar()
        self._draw()
        for future in futures:
            future.add_done_callback(self._count)

    def _count(self, future: Future[Any]) -> None:
        with self._lock:
            self._ended += 1
            if future.cancelled() or future.exception() is not None:
                self._unsuccessful += 1
            # Drawing is skipped only among many futures, where the next one is likely to end soon.
            if self._total - self._ended < 100 or time.monotonic() - self._drawn_at > REDRAW_SECONDS:
                self._draw()

    def _draw(self) -> None:
        self._drawn_at = time.monotonic()
        text = f"{self._title}: {self._ended} of {self._total} ended"
        if self._unsuccessful:
            text += f", {self._unsuccessful} failed or cancelled"
        self._display.draw(text, self._ended, self._total)


def _is_in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


class _NotebookBar:
    def __init__(self) -> None:
        self._handle: Any = None

    def draw(self, text: str, ended: int, total: int) -> None:
        markup = f'<progress value="{ended}" max="{total}"></progress> {html.escape(text)}'
        content = {"text/html": markup, "text/plain": text}
        if self._handle:
            self._handle.update(content, raw=True)
        else:
            self._handle = import_module("IPython.display").display(content, raw=True, display_id=True)


class _TerminalBar:
    def __init__(self) -> None:
        console = Console(stderr=True)
        columns = (BarColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn())
        self._progress = Progress(*columns, console=console, disable=not console.is_terminal, redirect_stdout=False)
        self._task = self._progress.add_task("")
        self._progress.start()

    def draw(self, text: str, ended: int, total: int) -> None:
        self._progress.update(self._task, description=text, completed=ended, total=total)
        if ended == total and not self._progress.disable:
            self._progress.stop()
