"""The operations that look up jobs, wait for them and change their state."""

import math
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from typing import Any, get_args

from refab.connection import WATCH_RETRY_TIMEOUT, Operation, Reply, call, checked_id, new_key, with_query
from refab.job_list import JobList
from refab_common.contracts.jobs import Attempt, Job, State
from refab_common.contracts.requests.scheduler import AttemptPage, Explanation, JobPage, Progress
from refab_common.errors import BadInput, Unreachable
from refab_common.job_options.value_types import JobOrId, job_ids
from refab_common.limits import LONGEST_WAIT_SECONDS
from refab_common.units import parse_duration

LATEST_ATTEMPTS = 10
"""How many attempts the client asks for together with a job. It fetches earlier ones in pages."""
LONGEST_POLL = 2.0
"""The seconds for which a short request waits for something to happen. A worker allows no longer wait."""

Moment = datetime | float | str
"""A time: a datetime, seconds since 1970, RFC 3339 text, or a duration before now such as "90m"."""
States = str | Iterable[str]
"""One state, several that are separated by commas, or a list of them."""


def get_job(id: JobOrId, all_attempts: bool = True) -> Operation[Job]:
    job = yield from call(Job, with_query(f"/jobs/{checked_id(id)}", max_attempts=LATEST_ATTEMPTS))
    return (yield from with_all_attempts(job)) if all_attempts else job


def get_attempts(id: JobOrId, after: int) -> Operation[AttemptPage]:
    return call(AttemptPage, with_query(f"/jobs/{checked_id(id)}/attempts", after=after, limit=1000))


def with_all_attempts(job: Job) -> Operation[Job]:
    if not job.earlier_attempts:
        return job
    attempts: list[Attempt] = []
    after: int | None = 0
    while after is not None and after < job.earlier_attempts:
        page = yield from get_attempts(job.current_job or job.id, after)
        attempts += page.attempts
        after = page.next
    return job.with_earlier(attempts)


def list_jobs(
    id: JobOrId | None,
    *,
    state: States | None,
    user: str | None,
    namespace: str | None,
    name: str | None,
    since: Moment | None,
    active_since: Moment | None,
    fold: bool,
    all_attempts: bool,
) -> Operation[JobList]:
    filters = {
        "job": id and checked_id(id),
        "state": state if state is None or isinstance(state, str) else ",".join(state),
        "user": user,
        "namespace": namespace,
        "name": name,
        "since": seconds_since_1970(since),
        "active_since": seconds_since_1970(active_since),
    }
    form = {"fold": fold, "compact": True, "max_attempts": LATEST_ATTEMPTS}
    jobs = JobList()
    after = None
    while True:
        page = yield from call(JobPage, with_query("/jobs", **filters, **form, after=after))
        for job in page.jobs:
            jobs.append((yield from with_all_attempts(job)) if all_attempts else job)
        if not (after := page.next):
            return jobs


def explain(id: JobOrId, failures: bool) -> Operation[Explanation]:
    return call(Explanation, f"/jobs/{checked_id(id)}/why" + ("" if failures else "?failures=false"))


def checked_ids(ids: Iterable[JobOrId | Iterable[JobOrId]]) -> list[str] | None:
    """Returns the ids in the arguments of `wait`, or None if those are only empty lists."""
    jobs = [checked_id(id) for given in ids for id in job_ids(given)]
    return None if ids and not jobs else jobs


def wait(jobs: list[str] | None, deadline: float, until_change: bool) -> Operation[Progress]:
    while True:
        patience = min(seconds_until(deadline), LONGEST_WAIT_SECONDS)
        try:
            progress = yield from get_progress(jobs, patience, retry_timeout=0, until_change=until_change)
        except (Unreachable, BadInput) as error:
            # A short wait can be repeated without passing the deadline. An older gateway allows no other kind.
            if isinstance(error, BadInput) and not str(error).startswith("patience"):
                raise
            left = seconds_until(deadline)
            progress = yield from get_progress(jobs, min(left, LONGEST_POLL), min(left, WATCH_RETRY_TIMEOUT))
        if progress.settled or until_change or time.monotonic() >= deadline:
            return progress


def get_progress(
    jobs: list[str] | None, patience: float, retry_timeout: float, until_change: bool = False
) -> Operation[Progress]:
    """Counts the jobs by state, as soon as they have all ended or are held, or else after `patience` seconds."""
    if jobs is None:
        return Progress(jobs=dict.fromkeys(get_args(State), 0), settled=True)
    body: dict[str, object] = {"jobs": jobs, "patience": patience}
    if until_change:
        body["until_change"] = True
    return (yield from call(Progress, "/jobs/wait", body, retry_timeout, patience))


def change_jobs(
    reply: type[Reply], action: str, id: JobOrId | None, filters: dict[str, Any], **options: object
) -> Operation[Reply]:
    body = options | filters | {"key": new_key()}
    if id is None:
        return call(reply, f"/jobs/{action}", body)
    if filters:
        return call(reply, f"/jobs/{action}", body | {"job": checked_id(id)})
    return call(reply, f"/jobs/{checked_id(id)}/{action}", body)


def filter_fields(name: str | None, user: str | None, namespace: str | None, state: States | None) -> dict[str, Any]:
    """The conditions that were given, as the HTTP API takes them."""
    states = state if state is None or isinstance(state, str) else list(state)
    fields = {"name": name, "user": user, "namespace": namespace, "state": states}
    return {key: value for key, value in fields.items() if value is not None}


def deadline_after(timeout: str | float | None) -> float:
    if timeout is None:
        return math.inf
    return time.monotonic() + (timeout if isinstance(timeout, int | float) else parse_duration(timeout))


def seconds_until(deadline: float) -> float:
    return max(0, deadline - time.monotonic())


def seconds_since_1970(moment: Moment | None) -> float | None:
    if not isinstance(moment, str):
        return moment.timestamp() if isinstance(moment, datetime) else moment
    with suppress(BadInput):
        return max(0, time.time() - parse_duration(moment))
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(moment).timestamp()
    raise BadInput(f"{moment!r} is not a time; write it like 90m, 2030-01-31 or 2030-01-31T08:00Z")
