"""The Python client, which can ask a cluster for everything that the `refab` command can."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, Unpack

from refab.calls.accounts import AccountCalls
from refab.calls.entering import EnteringCalls
from refab.calls.hardware import HardwareCalls
from refab.calls.hosts import HostCalls
from refab.calls.job_control import JobControlCalls
from refab.calls.namespaces import NamespaceCalls
from refab.calls.output import OutputCalls
from refab.calls.output import OutputLost as OutputLost
from refab.calls.pools import PoolCalls
from refab.calls.reservations import ReservationCalls
from refab.calls.submitting import SubmitCalls
from refab.calls.watching import WatchingCalls
from refab.calls.workflows import WorkflowCalls
from refab.connection import CALL_RETRY_TIMEOUT, WATCH_RETRY_TIMEOUT, checked_id, with_query
from refab.operations.jobs import (
    LONGEST_POLL,
    Moment,
    States,
    checked_ids,
    deadline_after,
    explain,
    list_jobs,
    seconds_until,
    wait,
)
from refab.operations.streams import EventReader
from refab.operations.submitting import find_submitted, make_submission
from refab.replies import SetAside, Status, SubmittedJob, Wait
from refab.signature import with_job_keywords
from refab_common.contracts.base import Done
from refab_common.contracts.jobs import Job
from refab_common.contracts.requests.scheduler import Explanation, Progress
from refab_common.contracts.requests.worker import TerminalChunk, WriteTerminal
from refab_common.errors import RefabError
from refab_common.job_options.value_types import JobOrId, Word
from refab_common.validation import checked

if TYPE_CHECKING:
    from refab.job_keywords import JobKeywords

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
        deadline = deadline_after(timeout)
        (spec,) = self._make_specs("run", [command], options)
        body, image_file = make_submission(self.store_inputs(spec, namespace), image, namespace, env, export, key)
        id = None
        try:
            # A short job needs only this request.
            patience = min(seconds_until(deadline), LONGEST_POLL)
            reply = self._call_with_image(SubmittedJob, "/jobs/run", body | {"patience": patience}, image_file)
            id = reply.id
            for warning in reply.warnings:
                log.warning("job %s: %s", id, warning)
            if reply.job.state not in ("pending", "running") and not reply.job.counts:
                return self._with_all_attempts(reply.job)
            self.wait(id, timeout=seconds_until(deadline))
            return self.job(id)
        except KeyboardInterrupt:
            with suppress(RefabError):  # The job may have ended meanwhile.
                # If the reply was cut off, repeating the submission with its key tells the job's id.
                self.cancel(id or self._perform(find_submitted(body)).id)
            raise

    def wait(
        self, *ids: JobOrId | Iterable[JobOrId], timeout: str | float | None = None, until_change: bool = False
    ) -> Progress:
        """Returns when every job has ended or is held, or at the timeout with `settled` false.

        Each argument is an id, what `submit` returned, a `Job`, or a list of those.
        With `until_change`, it also returns when any of the jobs changes, and after at most a minute.
        """
        deadline = deadline_after(timeout)
        return self._perform(wait(checked_ids(ids), deadline, until_change))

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
        active_since: Moment | None = None,
        fold: bool = False,
        all_attempts: bool = True,
    ) -> list[Job]:
        """Returns the jobs that match, in the order of their ids. With `fold`, an array is one entry.

        `state` can be a list of states, of which a job must have one. `since` leaves out the jobs that were submitted
        before that time, and `active_since` the jobs and whole arrays that had ended before it.
        """
        operation = list_jobs(
            id,
            state=state,
            user=user,
            namespace=namespace,
            name=name,
            since=since,
            active_since=active_since,
            fold=fold,
            all_attempts=all_attempts,
        )
        return self._perform(operation)

    def why(self, id: JobOrId, *, failures: bool = True) -> Explanation:
        """Says why a job waits, is held or has failed, and what would change that.

        Its `failures` groups the failed jobs by their cause and their last line of stderr. For a large array that takes
        a moment, which `failures=False` saves.
        """
        return self._perform(explain(id, failures))

    def read_terminal(self, id: JobOrId, offset: int = 0, patience: float = LONGEST_POLL) -> TerminalChunk:
        """Returns what a job's terminal has shown from `offset` on. It waits up to `patience` seconds for output."""
        path = with_query(f"/jobs/{checked_id(id)}/terminal", offset=offset, patience=patience)
        return self._call(TerminalChunk, path, retry_timeout=WATCH_RETRY_TIMEOUT)

    def write_terminal(self, id: JobOrId, data: bytes, offset: int, size: tuple[int, int] | None = None) -> None:
        """Types up to 64 KiB. `offset` is how many bytes were typed before, and `size` is rows and columns."""
        keys = checked(WriteTerminal, job=checked_id(id), data=data, offset=offset, size=size)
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

        `device` is NODE/DEVICE[/REGION]. `on_skip` is told of each malformed message in the stream.
        """
        reader = EventReader(
            job=job, node=node, device=device, types=types, since=since, until=until, follow=follow, on_skip=on_skip
        )
        for line in self._resumable_lines(reader.path, reader.retry_timeout, reader.only_until_first_line):
            if event := reader.read(line):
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
