"""The Python client, which can ask a cluster for everything that the `refab` command can."""

import json
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal, Unpack, get_args

from refab.calls.accounts import AccountCalls
from refab.calls.attempts import LATEST_ATTEMPTS
from refab.calls.entering import EnteringCalls
from refab.calls.hardware import HardwareCalls
from refab.calls.hosts import HostCalls
from refab.calls.job_control import JobControlCalls, States
from refab.calls.namespaces import NamespaceCalls
from refab.calls.output import OutputCalls
from refab.calls.output import OutputLost as OutputLost
from refab.calls.pools import PoolCalls
from refab.calls.reservations import ReservationCalls
from refab.calls.submitting import SubmitCalls, make_submission
from refab.calls.watching import WatchingCalls
from refab.calls.workflows import WorkflowCalls
from refab.connection import CALL_RETRY_TIMEOUT, WATCH_RETRY_TIMEOUT, checked_id, with_query
from refab.job_list import JobList
from refab.replies import SetAside, Status, SubmittedJob, Wait
from refab.signature import with_job_keywords
from refab_common.contracts.base import Done
from refab_common.contracts.jobs import Job, State
from refab_common.contracts.requests.scheduler import Explanation, JobPage, Progress, Submitted
from refab_common.contracts.requests.worker import TerminalChunk, WriteTerminal
from refab_common.errors import BadInput, RefabError, Unreachable
from refab_common.job_options.value_types import JobOrId, Word, job_ids
from refab_common.limits import LONGEST_WAIT_SECONDS
from refab_common.units import parse_duration

if TYPE_CHECKING:
    from refab.job_keywords import JobKeywords

LONGEST_POLL = 2.0
"""The seconds for which a short request waits for something to happen. A worker allows no longer wait."""

Moment = datetime | float | str
"""A time: a datetime, seconds since 1970, RFC 3339 text, or a duration before now such as "90m"."""

log = logging.getLogger(__name__)


class Client(
    AccountCalls,
    EnteringCalls,
    HardwareCalls,
    HostCalls,
    JobControlCalls,
    NamespaceCalls,
    OutputCalls,
    PoolCalls,
    ReservationCalls,
    SubmitCalls,
    WatchingCalls,
    WorkflowCalls,
):
    """A connection to one Refab cluster. Threads can share it.

    The methods about jobs and events are defined here, and each base class adds those of one other topic.
    `FileCalls`, `ImageBuildCalls` and `UsageCalls` come in through the classes that need them.
    """

    @with_job_keywords
    def run(
        self,
        command: str | Iterable[Word],
        *,
        timeout: str | float | None = None,
        image: Word | None = None,
        namespace: str | None = None,
        env: Mapping[str, str] | None = None,
        export: str = "all",
        key: str | None = None,
        **options: "Unpack[JobKeywords]",
    ) -> Job:
        """Submits a job or an array as `submit` does, and returns it when it has ended or is held.

        A job that fails raises nothing, so look at its `state`. At the `timeout`, the job is returned as it is, and
        goes on. A KeyboardInterrupt cancels it.
        """
        deadline = _deadline_after(timeout)
        (spec,) = self._make_specs("run", [command], options)
        body, image_file = make_submission(self.store_inputs(spec), image, namespace, env, export, key)
        id = None
        try:
            # A short job needs only this request.
            patience = min(_seconds_until(deadline), LONGEST_POLL)
            reply = self._call_with_image(SubmittedJob, "/jobs/run", body | {"patience": patience}, image_file)
            id = reply.id
            for warning in reply.warnings:
                log.warning("job %s: %s", id, warning)
            if reply.job.state not in ("pending", "running") and not reply.job.counts:
                return self._with_all_attempts(reply.job)
            self.wait(id, timeout=_seconds_until(deadline))
            return self.job(id)
        except KeyboardInterrupt:
            with suppress(RefabError):  # The job may have ended meanwhile.
                # If the reply was cut off, repeating the submission with its key tells the job's id.
                self.cancel(id or self._call(Submitted, "/jobs", body, retry_timeout=0).id)
            raise

    def wait(
        self, *ids: JobOrId | Iterable[JobOrId], timeout: str | float | None = None, until_change: bool = False
    ) -> Progress:
        """Returns when every job has ended or is held, or at the timeout with `settled` false.

        Each argument is an id, what `submit` returned, a `Job`, or a list of those.
        With `until_change`, it also returns when any of the jobs changes, and after at most a minute.
        """
        deadline = _deadline_after(timeout)
        jobs = [checked_id(id) for given in ids for id in job_ids(given)]
        if ids and not jobs:
            return Progress(jobs=dict.fromkeys(get_args(State), 0), settled=True)
        while True:
            patience = min(_seconds_until(deadline), LONGEST_WAIT_SECONDS)
            body = {"jobs": jobs, "patience": patience, "until_change": until_change}
            try:
                progress = self._long_poll(Progress, "/jobs/wait", body, patience)
            except (Unreachable, BadInput) as error:
                # A short wait can be repeated without passing the deadline. An older gateway allows no other kind.
                if isinstance(error, BadInput) and not str(error).startswith("patience"):
                    raise
                left = _seconds_until(deadline)
                body = {"jobs": jobs, "patience": min(left, LONGEST_POLL)}
                progress = self._call(Progress, "/jobs/wait", body, retry_timeout=min(left, WATCH_RETRY_TIMEOUT))
            if progress.settled or until_change or time.monotonic() >= deadline:
                return progress

    def job(self, id: JobOrId, *, all_attempts: bool = True) -> Job:
        """Returns one job. For an array's id, the entry's `counts` gives the number of its jobs in each state.

        Without `all_attempts`, it has only its latest ten attempts, which is quicker if it has had thousands.
        """
        return self._get_job(id, all_attempts)

    def jobs(
        self,
        id: JobOrId | None = None,
        *,
        state: States | None = None,
        user: str | None = None,
        namespace: str | None = None,
        name: str | None = None,
        since: Moment | None = None,
        fold: bool = False,
        all_attempts: bool = True,
    ) -> list[Job]:
        """Returns the jobs that match, in the order of their ids. With `fold`, an array is one entry.

        `state` can be a list of states, of which a job must have one.
        """
        filters = {
            "job": id and checked_id(id),
            "state": state if state is None or isinstance(state, str) else ",".join(state),
            "user": user,
            "name": name,
            "since": _seconds_since_1970(since),
        }
        form = {"fold": fold, "compact": True, "max_attempts": LATEST_ATTEMPTS}
        jobs = [
            job for page in self._pages(JobPage, "/jobs", **filters, namespace=namespace, **form) for job in page.jobs
        ]
        return JobList(map(self._with_all_attempts, jobs) if all_attempts else jobs)

    def why(self, id: JobOrId, *, failures: bool = True) -> Explanation:
        """Says why a job waits, is held or has failed, and what would change that.

        Its `failures` groups the failed jobs by their cause and their last line of stderr. For a large array that takes
        a moment, which `failures=False` saves.
        """
        return self._call(Explanation, f"/jobs/{checked_id(id)}/why" + ("" if failures else "?failures=false"))

    def read_terminal(self, id: JobOrId, offset: int = 0, patience: float = LONGEST_POLL) -> TerminalChunk:
        """Returns what a job's terminal has shown from `offset` on. It waits up to `patience` seconds for output."""
        path = with_query(f"/jobs/{checked_id(id)}/terminal", offset=offset, patience=patience)
        return self._call(TerminalChunk, path, retry_timeout=WATCH_RETRY_TIMEOUT)

    def write_terminal(self, id: JobOrId, data: bytes, offset: int, size: tuple[int, int] | None = None) -> None:
        """Types up to 64 KiB. `offset` is how many bytes were typed before, and `size` is rows and columns."""
        keys = WriteTerminal(job=checked_id(id), data=data, offset=offset, size=size)
        self._call(Done, f"/jobs/{keys.job}/terminal", keys.model_dump(mode="json"))

    def status(self) -> Status:
        """Raises Unreachable at once unless the gateway, the scheduler and the inventory all answer."""
        return self._call(Status, "/status", retry_timeout=0)

    def events(
        self,
        *,
        job: JobOrId | None = None,
        node: str | None = None,
        device: str | None = None,
        types: Iterable[str] = (),
        since: Moment | None = None,
        until: Moment | None = None,
        follow: bool = False,
        on_skip: Callable[[str], None] = log.warning,
    ) -> Iterator[dict[str, Any]]:
        """Yields the stored events in order as CloudEvents, and with `follow` all later ones.

        `device` is NODE/DEVICE. `on_skip` is told of each malformed message in the stream.
        """
        filters = {"job": job and checked_id(job), "type": [types] if isinstance(types, str) else list(types)}
        where = {"node": node, "device": device}
        end = _seconds_since_1970(until)
        start: str | float | None = _seconds_since_1970(since)
        seen: dict[tuple[str, bool], int] = {}

        def path() -> str:
            return with_query("/events", **filters, **where, since=start, until=end, follow=follow, notices=True)

        retry_timeout = WATCH_RETRY_TIMEOUT if follow else CALL_RETRY_TIMEOUT
        for line in self._resumable_lines(path, retry_timeout, only_until_first_line=not follow):
            event = json.loads(line)
            if "id" not in event:
                on_skip(event["notice"])
                continue
            # A broken stream is resumed by time, which repeats some events, so each source's last number is kept.
            # Usage samples are numbered separately from their source's other events.
            series = (event["source"], event["type"] == "job-usage-sampled")
            number = int(event["id"].rpartition("/")[2])
            if number > seen.get(series, 0):
                seen[series] = number
                start = event["time"]
                yield event

    def story(self, id: JobOrId) -> Iterator[dict[str, Any]]:
        """Yields the job's events except its usage samples. Each has a `text` that says what it means."""
        return map(json.loads, self._resumable_lines(lambda: f"/jobs/{checked_id(id)}/story", CALL_RETRY_TIMEOUT, True))

    def waited(self, id: JobOrId) -> Wait:
        """Returns how long a job that has started or ended had to wait, divided by cause."""
        return self._call(Wait, f"/jobs/{checked_id(id)}/waited?conditions=true")

    def set_aside(self, service: str | None = None) -> SetAside:
        """Returns the events that a service (`scheduler`, `worker:NODE`), or any service, could not apply."""
        return self._call(SetAside, with_query("/set-aside", service=service))

    def resolve_set_aside(self, service: str, event: str, action: Literal["retry", "discard"]) -> None:
        self._call(Done, with_query("/set-aside", service=service), {"input": event, "action": action})


def _deadline_after(timeout: str | float | None) -> float:
    seconds = parse_duration(timeout) if isinstance(timeout, str) else math.inf if timeout is None else timeout
    return time.monotonic() + seconds


def _seconds_until(deadline: float) -> float:
    return max(0, deadline - time.monotonic())


def _seconds_since_1970(moment: Moment | None) -> float | None:
    if not isinstance(moment, str):
        return moment.timestamp() if isinstance(moment, datetime) else moment
    with suppress(BadInput):
        return max(0, time.time() - parse_duration(moment))
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(moment).timestamp()
    raise BadInput(f"{moment!r} is not a time; write it like 90m, 2030-01-31 or 2030-01-31T08:00Z")
