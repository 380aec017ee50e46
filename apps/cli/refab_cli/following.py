"""Follows jobs until they end: it draws progress, says why they wait, and copies their output."""

import queue
import shutil
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from refab import Client, OutputLost, RefabError, Refused, Unreachable
from refab.connection import WATCH_RETRY_TIMEOUT
from refab.operations.jobs import deadline_after, seconds_until
from refab_cli.interrupts import interruptible
from refab_cli.output import format_bar, format_counts, notice
from refab_common.contracts.requests.scheduler import Explanation, Progress

PENDING_NOTICE_SECONDS = 2.0
MOST_JOBS_EXPLAINED = 5
REDRAW_SECONDS = 0.5
LONGEST_CHECK_SECONDS = 300.0
"""The pause between two checks of why a job waits grows up to this, so that idle commands cost the cluster little."""


def wait_with_bar(client: Client, ids: Sequence[str], timeout: float | None = None) -> Progress:
    """Waits for the jobs, with a progress bar if standard error is a terminal. It also reports trouble with pools."""
    has_bar = sys.stderr.isatty()
    pools = PoolNotices()
    pause = PENDING_NOTICE_SECONDS
    check_at = time.monotonic() + pause
    deadline = deadline_after(timeout)

    def wait(seconds: float, until_change: bool = False) -> Progress:
        return client.wait(*ids, timeout=max(0, min(seconds, seconds_until(deadline))), until_change=until_change)

    def draw(line: str) -> None:
        if has_bar:
            print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)

    progress = None
    is_quiet = False
    try:
        while True:
            before = progress
            asked_at = time.monotonic()
            try:
                if has_bar and not is_quiet:
                    progress = wait(REDRAW_SECONDS)
                else:
                    progress = wait(check_at - time.monotonic(), until_change=has_bar)
            except Unreachable:  # Such a short wait gives up before a restart of the cluster is over.
                progress = wait(WATCH_RETRY_TIMEOUT)
            if progress.settled or time.monotonic() >= deadline:
                return progress
            # An early answer with the same counts means that something else changes, such as a workflow's steps.
            is_quiet = progress == before and time.monotonic() - asked_at >= REDRAW_SECONDS
            if time.monotonic() >= check_at:
                pause = min(2 * pause, LONGEST_CHECK_SECONDS)
                check_at = time.monotonic() + pause
                if progress.jobs["pending"]:
                    draw("")
                    with suppress(RefabError):
                        for id in ids[:MOST_JOBS_EXPLAINED]:
                            pools.report(client.why(id, failures=False))
            draw(format_bar(progress.jobs)[: shutil.get_terminal_size().columns - 1])
    finally:
        draw("")


class PoolNotices:
    """A printer of trouble with the pools that a job waits for. It reports each kind once for each pool."""

    def __init__(self) -> None:
        self._reported: set[tuple[str, str]] = set()

    def report(self, why: Explanation) -> None:
        for name, note in why.pools.items():
            if note.code != "ready" and (name, note.code) not in self._reported:
                self._reported.add((name, note.code))
                notice(f"refab: job {why.id} waits for pool {name}: " + note.message.replace("\n", "\n    "))


def check_succeeded(client: Client, ids: Sequence[str], progress: Progress) -> None:
    """Raises, with the first few reasons, unless every job succeeded."""
    if not progress.settled:
        raise RefabError(f"timed out with {format_counts(progress.jobs)}; the jobs carry on")
    if progress.jobs["succeeded"] < sum(progress.jobs.values()):
        explanations = [client.why(id, failures=False) for id in ids[:MOST_JOBS_EXPLAINED]]
        reasons = [f"\n{why.id} {why.state}: {why.message}" for why in explanations if why.state != "succeeded"]
        unsuccessful = next((why.id for why in explanations if why.state != "succeeded"), "ID")
        raise RefabError(f"{format_counts(progress.jobs)}; see `refab why {unsuccessful}`{''.join(reasons)}")


def follow_job(client: Client, id: str, relay: Callable[[Client, str], bool]) -> int:
    """Follows a job to its end, and returns its exit status. If this command is interrupted, the job is cancelled.

    `relay` passes on the job's output until it ends, and returns False if some of it was lost.
    """
    with interruptible():
        try:
            is_complete = relay(client, id)
        except (KeyboardInterrupt, OSError):
            with suppress(Refused):
                client.cancel(id)
                notice(f"refab: cancelled job {id}")
            raise
        except RefabError:
            notice(f"refab: job {id} carries on; follow it with `refab logs -f {id}`")
            raise
    job = client.job(id, all_attempts=False)
    if job.state == "succeeded":
        return 0 if is_complete else 1
    for warning in job.warnings:
        notice(f"refab: {warning}")
    # A plain non-zero exit speaks for itself, as it would in a shell. A signal looks the same in the status.
    has_exited = job.state == "failed" and job.attempts and job.attempts[-1].outcome == "exited"
    if not has_exited or (job.reason and job.reason.code == "signal"):
        why = client.why(id, failures=False)
        notice(f"refab: job {id} {why.state}: {why.message}" + (f"\nrefab: {why.advice}" if why.advice else ""))
    return (_status_of_gang(client, id) if job.counts and job.spec.gang else job.exit_code) or 1


def _status_of_gang(client: Client, id: str) -> int | None:
    """Returns the status of the first member that failed. The others were evicted, or failed because of it."""
    attempts = [member.attempts[-1] for member in client.jobs(id, all_attempts=False) if member.attempts]
    failed = [attempt for attempt in attempts if attempt.exit_code and attempt.outcome != "evicted"]
    return min(failed, key=lambda attempt: attempt.ended_at or 0).exit_code if failed else None


class PendingNotices:
    """A printer of why a job waits or is suspended. It reports after a moment, and whenever the cause changes."""

    def __init__(self, client: Client, id: str) -> None:
        self._client = client
        self._id = id
        self._reported = ""
        self._pools = PoolNotices()
        self._began_at = time.monotonic()
        self._due = self._began_at + PENDING_NOTICE_SECONDS

    @property
    def seconds_left(self) -> float:
        return max(0, self._due - time.monotonic())

    def check(self) -> bool:
        """Asks why the job waits, and prints a new cause. Returns whether the job may still be pending."""
        is_pending = True
        with suppress(RefabError):  # The caller decides when the cluster has been unreachable for too long.
            why = self._client.why(self._id, failures=False)
            is_pending = why.state == "pending"
            if is_pending and why.code != self._reported:
                self._reported = why.code
                notice(f"refab: job {self._id} is pending: {why.message}")
            elif why.code == "suspended" and self._reported != "suspended":
                self._reported = why.code
                notice(f"refab: job {self._id} is {why.message}\nrefab: {why.advice}")
            self._pools.report(why)
        waited = time.monotonic() - self._began_at
        self._due = time.monotonic() + min(max(PENDING_NOTICE_SECONDS, waited / 4), LONGEST_CHECK_SECONDS)
        return is_pending


def copy_output(client: Client, id: str, may_be_suspended: bool = False) -> bool:
    """Copies the job's two streams to ours until it ends. Returns False if some output was lost.

    A thread reads each stream, and queues its bytes and then None or an exception.
    """
    arrivals: queue.Queue[tuple[bool, bytes | Exception | None]] = queue.Queue(8)

    def read(stderr: bool) -> None:
        try:
            for data in client.stream_logs(id, stderr, follow=True):
                arrivals.put((stderr, data))
            arrivals.put((stderr, None))
        except Exception as error:
            arrivals.put((stderr, error))

    for stderr in (False, True):
        threading.Thread(target=read, args=(stderr,), daemon=True).start()
    notices = PendingNotices(client, id)
    open_streams = 2
    is_complete = True
    may_be_pending = True
    while open_streams:
        try:
            stderr, arrival = arrivals.get(timeout=notices.seconds_left if may_be_pending or may_be_suspended else None)
        except queue.Empty:
            may_be_pending = notices.check()
            continue
        may_be_pending = False
        if isinstance(arrival, bytes):
            stream = (sys.stderr if stderr else sys.stdout).buffer
            stream.write(arrival)
            stream.flush()
            continue
        open_streams -= 1
        if isinstance(arrival, OutputLost):
            is_complete = False
            notice(f"refab: {arrival}")
        elif arrival:
            raise arrival
    return is_complete
