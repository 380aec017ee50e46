"""Staying with jobs until they end."""

import queue
import signal
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from refab import Client, OutputLost, RefabError, Refused
from refab_cli.output import format_counts, notice
from refab_common.contracts.requests import Progress

PENDING_NOTICE_SECONDS = 2.0
NAMED_JOBS = 5


def check_succeeded(client: Client, ids: Sequence[str], progress: Progress) -> None:
    """Raises, with the first few reasons, unless every job succeeded."""
    if not progress.settled:
        raise RefabError(f"timed out with {format_counts(progress.jobs)}; the jobs carry on")
    if progress.jobs["succeeded"] < sum(progress.jobs.values()):
        explanations = [client.why(id) for id in ids[:NAMED_JOBS]]
        reasons = [f"\n{why.id} {why.state}: {why.message}" for why in explanations if why.state != "succeeded"]
        raise RefabError(f"{format_counts(progress.jobs)}; see `refab why ID`{''.join(reasons)}")


def attend(client: Client, id: str) -> int:
    """Copy the job's output to ours, and return its exit status. A job that nobody attends any more is cancelled."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        is_whole = _copy_output(client, id)
    except (KeyboardInterrupt, OSError):
        with suppress(Refused):
            client.cancel(id)
            notice(f"refab: cancelled job {id}")
        raise
    except RefabError:
        notice(f"refab: job {id} carries on; follow it with `refab logs -f {id}`")
        raise
    job = client.job(id)
    if job.state == "succeeded":
        return 0 if is_whole else 1
    # A plain non-zero exit speaks for itself, as it would in a shell.
    if not (job.state == "failed" and job.attempts and job.attempts[-1].outcome == "exited"):
        _explain(client, id)
    return job.exit_code or 1


def _explain(client: Client, id: str) -> None:
    why = client.why(id)
    notice(f"refab: job {id} {why.state}: {why.message}" + (f"\nrefab: {why.advice}" if why.advice else ""))


def _copy_output(client: Client, id: str) -> bool:
    """False if some of it was lost."""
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
    open_streams, is_whole, may_be_pending, said = 2, True, True, None
    next_look = time.monotonic() + PENDING_NOTICE_SECONDS
    while open_streams:
        try:
            stderr, arrival = arrivals.get(timeout=max(0, next_look - time.monotonic()) if may_be_pending else None)
        except queue.Empty:
            with suppress(RefabError):  # The readers decide when the cluster has been away for too long.
                why = client.why(id)
                may_be_pending = why.state == "pending"
                if may_be_pending and why.code != said:
                    said = why.code
                    notice(f"refab: job {id} is pending: {why.message}")
            next_look = time.monotonic() + PENDING_NOTICE_SECONDS
            continue
        may_be_pending = False
        if isinstance(arrival, bytes):
            stream = (sys.stderr if stderr else sys.stdout).buffer
            stream.write(arrival)
            stream.flush()
            continue
        open_streams -= 1
        if isinstance(arrival, OutputLost):
            is_whole = False
            notice(f"refab: {arrival}")
        elif arrival:
            raise arrival
    return is_whole
