"""Asks the other services what has become of a watched job, array or workflow, and writes the message about its end."""

import asyncio
import hashlib
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from nats.aio.client import Client

from refab_common.bus.rpc import ask, ask_until_answered
from refab_common.contracts.jobs import Job, State, Stream
from refab_common.contracts.jobs.display import format_counts
from refab_common.contracts.jobs.notify import Notify
from refab_common.contracts.requests.monitor import GetPeaks, ReadOutput
from refab_common.contracts.requests.scheduler import AwaitJob, ListJobs
from refab_common.contracts.workflows import Describe, GetGraph, GraphNode, ListWorkflows
from refab_common.errors import NotFound, RefabError, Unreachable
from refab_common.units import format_duration, format_size
from refab_notifier.channels import NotificationsFile
from refab_notifier.event_handlers import watch_of
from refab_notifier.store import Store, Watch
from refab_notifier.text import last_lines, one_line, title_of

CHECKS_AT_ONCE = 50
JOBS_READ = 500
"""Of the jobs of an array or a workflow, at most this many in each state are read."""
JOBS_SHOWN = 3
LINES_SHOWN = 10
TAIL_BYTES = 16 * 1024
LATE_OUTPUT_SECONDS = 5
"""Output can reach the monitor after its job has ended."""
DONE_BY_A_PERSON = ("cancelled", "held-by-user", "restored")
"""A job that was cancelled or held for one of these reasons has not failed."""
_NEWS = {"succeeded": "succeeded", "failed": "failed", "cancelled": "was cancelled", "held": "is held"}

log = logging.getLogger(__name__)


class Members(NamedTuple):
    """The jobs behind a watch. For a single job, that is the job itself."""

    jobs: Sequence[Job]
    is_partial: bool = False
    """Whether there are more jobs than were read."""
    workflow_nodes: Sequence[GraphNode] = ()
    """The nodes that have failed without a job, for example because their file could not be read."""
    rescues: int = 0

    @property
    def in_trouble(self) -> list[Job]:
        return [job for job in self.jobs if job.reason and job.reason.code not in DONE_BY_A_PERSON]

    def all_ended_before(self, moment: float, top: Job) -> bool:
        """A restored cluster learns again from its workers of results that an earlier notifier has announced."""
        ends = [job.attempts[-1].ended_at if job.attempts and job.state != "cancelled" else None for job in self.jobs]
        return len(ends) == _size(top) and all(end and end < moment for end in ends)


class Summaries:
    """The writer of messages about results. It checks the watches that events have marked as changed.

    A *watch* is a job, an array or a workflow whose owner wants to be notified. Each that has ended gets one message.
    """

    def __init__(self, bus: Client, store: Store, file: NotificationsFile) -> None:
        self._bus = bus
        self._store = store
        self._file = file

    async def watch_unfinished(self) -> None:
        """Finds what was submitted before this notifier existed, or has changed in events that the bus has lost."""
        after = None
        while True:
            query = ListJobs(state=("pending", "running", "held"), fold=True, after=after)
            page = await ask_until_answered(self._bus, query)
            for job in page.jobs:
                if job.spec.notify and not job.workflow:
                    self._store.put_watch(watch_of(job.id, job.owner, job.spec))
            if not (after := page.next):
                break
        with suppress(Unreachable):  # A cluster works without the workflow service.
            await self._watch_unfinished_workflows()
        self._store.check_unfinished_watches()

    async def _watch_unfinished_workflows(self) -> None:
        after = "0"
        while after:
            page = await ask(self._bus, ListWorkflows(after=int(after)))
            for view in page.workflows:
                if view.ended_at is None and not self._store.watch(view.id):
                    wanted = Notify.union([(await ask(self._bus, Describe(id=view.id))).job.spec])
                    if wanted.notify:
                        title = title_of("workflow", view.id, view.name)
                        self._store.put_watch(Watch(view.id, view.owner, title, "workflow", wanted))
            after = page.next or ""

    async def check_changed(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for watch in self._store.changed_watches(CHECKS_AT_ONCE):
                tasks.create_task(self._check(watch))

    async def _check(self, watch: Watch) -> None:
        try:
            has_ended = await self._summarise_if_settled(watch)
        except Unreachable:
            return  # The watch stays marked, so it is looked at again.
        except NotFound:  # Its record has expired, or the cluster was restored from a backup that lacks it.
            has_ended = True
        except (RefabError, ValueError, LookupError):  # One job must not stop the messages about all others.
            log.exception("no message could be written for %s", watch.title)
            has_ended = False
        self._store.note_checked(watch, has_ended)

    async def _summarise_if_settled(self, watch: Watch) -> bool:
        """Returns whether it has ended. One that is held has *settled* too, because it waits for a person."""
        if watch.kind == "workflow":
            top = (await ask(self._bus, Describe(id=watch.id), retry_timeout=0)).job
        else:
            top = await ask(self._bus, AwaitJob(job=watch.id), retry_timeout=0)
        if top.state not in _NEWS:
            return False
        has_ended = top.state != "held"
        members = await self._members(watch, top)
        has_failed = top.state == "failed" or (top.state != "succeeded" and bool(members.in_trouble))
        occasions = {"end", "fail"} if has_failed else {"end"} if has_ended else set()
        if occasions.intersection(watch.wanted.notify) and not members.all_ended_before(self._store.since, top):
            title = f"{title_of(watch.kind, top.id, top.name)} {_NEWS[top.state]}"
            channels = self._file.chosen(watch.wanted.notify_via)
            self._store.queue(_key(top, members), channels, top.owner, title, await self._body(top, members))
        return has_ended

    async def _members(self, watch: Watch, top: Job) -> Members:
        if watch.kind != "workflow":
            return await self._jobs(ListJobs(job=top.id)) if top.counts else Members([top])
        pages = [await ask(self._bus, GetGraph(id=top.id))]
        while after := pages[-1].next:
            pages.append(await ask(self._bus, GetGraph(id=top.id, after=after)))
        nodes = [node for page in pages for node in page.nodes if node.kind in ("job", "file")]
        nodes.sort(key=lambda node: node.state not in ("failed", "held"))
        ids = [int(id) for node in nodes for id in node.jobs]
        read = await self._jobs(ListJobs(among=tuple(ids[:JOBS_READ]))) if ids else Members([])
        # A job's failure does not count if its node has succeeded anyway, as a `post` step can make it.
        forgiven = {id for node in nodes if node.state == "succeeded" for id in node.jobs}
        jobs = [job for job in read.jobs if job.state == "succeeded" or job.id.partition(".")[0] not in forgiven]
        without_job = [node for node in nodes if node.state == "failed" and not node.jobs]
        rescues = pages[0].workflow.rescues if pages[0].workflow else 0
        return Members(jobs, read.is_partial or len(ids) > JOBS_READ, without_job, rescues)

    async def _jobs(self, query: ListJobs) -> Members:
        states: tuple[State, ...] = ("failed", "held", "cancelled", "succeeded")
        jobs: list[Job] = []
        is_partial = False
        for state in states:
            found: list[Job] = []
            after = None
            while len(found) < JOBS_READ:  # A page can be shorter than its limit, so that it fits in one message.
                changes = {"state": state, "limit": JOBS_READ - len(found), "compact": True, "after": after}
                page = await ask(self._bus, query.model_copy(update=changes))
                found += page.jobs
                if not (after := page.next):
                    break
            jobs += found
            is_partial |= bool(after)
        return Members(jobs, is_partial)

    async def _body(self, top: Job, members: Members) -> str:
        if not top.counts:
            return "\n".join([*await self._describe(top, LINES_SHOWN), "", f"`refab why {top.id}` has more."])
        lines = [f"Jobs: {format_counts(top.counts)}"]
        if measured := [job for job in members.jobs if job.peak_memory_bytes is not None]:
            highest = max(measured, key=lambda job: job.peak_memory_bytes or 0)
            peak = f"{await self._peak(highest)} (job {highest.id})"
            if members.is_partial:
                lines.append(
                    f"Highest peak memory among {len(measured)} of its jobs: {peak}. Others may have used more."
                )
            else:
                lines.append(f"Highest peak memory: {peak}")
        for node in members.workflow_nodes[:JOBS_SHOWN]:
            lines += [
                "",
                f"The node {one_line(node.name)} failed: {one_line(node.reason.message if node.reason else '')}",
            ]
        for job in members.in_trouble[:JOBS_SHOWN]:
            lines += ["", f"{title_of('job', job.id, job.name)} {_NEWS[job.state]}"]
            lines += await self._describe(job, LINES_SHOWN // 2)
        return "\n".join([*lines, "", f"`refab why {top.id}` has more."])

    async def _describe(self, job: Job, line_count: int) -> list[str]:
        lines = [f"Cause: {one_line(job.reason.message)}" if job.reason else f"Exit code: {job.exit_code}"]
        if not job.attempts:
            return lines
        attempt = job.attempts[-1]
        if attempt.started_at and attempt.ended_at:
            run_time = format_duration(max(0, attempt.ended_at - attempt.started_at))
            lines.append(f"Ran: {run_time} on {attempt.node}, in attempt {attempt.number}")
        requested = format_size(attempt.requested_memory_bytes or job.spec.memory_bytes)
        lines.append(f"Peak memory: {await self._peak(job)}, of {requested} requested")
        if (usage := attempt.usage) and usage.gpu_peak_memory_bytes is not None:
            bound = "at least " if usage.gpu_peak_is_lower_bound else ""
            lines.append(f"Peak GPU memory: {bound}{format_size(usage.gpu_peak_memory_bytes)} ({usage.gpu_method})")
        return lines + await self._end_of_output(job, line_count)

    async def _peak(self, job: Job) -> str:
        attempt = job.attempts[-1]
        if attempt.peak_memory_bytes is not None:
            is_lower_bound = attempt.usage and attempt.usage.peak_is_lower_bound
            return f"{'at least ' if is_lower_bound else ''}{format_size(attempt.peak_memory_bytes)}"
        with suppress(RefabError):  # Only the monitor has measurements of an attempt whose node was lost.
            for peak in (await ask(self._bus, GetPeaks(attempts=((job.id, attempt.number),)))).peaks:
                return f"at least {format_size(peak.memory_bytes)}"
        return "not measured"

    async def _end_of_output(self, job: Job, line_count: int) -> list[str]:
        attempt = job.attempts[-1]
        # A batch script usually sends both streams to one file, and all its output is then stored as stdout.
        is_joined = job.spec.terminal or (job.spec.stderr and job.spec.stderr == job.spec.stdout)
        stream: Stream = "stdout" if is_joined else "stderr"
        length = attempt.stdout_bytes if is_joined else attempt.stderr_bytes
        if length == 0:
            return []
        query = ReadOutput(job=job.id, attempt=attempt.number, stream=stream, size=1)
        try:
            last_byte = {"offset": length - 1, "patience": LATE_OUTPUT_SECONDS} if length else {}
            length = (await ask(self._bus, query.model_copy(update=last_byte))).length
            offset = max(0, length - TAIL_BYTES)
            tail = b""
            while offset < length:
                chunk = await ask(self._bus, query.model_copy(update={"offset": offset, "size": length - offset}))
                if not (chunk.data or chunk.gap):
                    break
                tail = b"" if chunk.gap else tail + chunk.data
                offset = chunk.gap.end if chunk.gap else offset + len(chunk.data)
        except RefabError:
            return ["The output cannot be shown, because the monitor does not answer."]
        lines = last_lines(tail, line_count)
        heading = "Last lines of output:" if is_joined else "Last lines of stderr:"
        return [heading, *(f"    {line}" for line in lines)] if lines else []


def _size(top: Job) -> int:
    return sum(top.counts.values()) if top.counts else 1


def _key(top: Job, members: Members) -> str:
    """Identifies a result by its content, so that it is announced once however many events tell of it.

    If a job is rescued and fails again, it has one more attempt, and so that is another result.
    """
    attempts = [(job.id, job.attempt_count) for job in members.jobs if job.state != "succeeded"]
    result = (top.submitted_at, sorted((top.counts or {}).items()), members.rescues, attempts)
    return f"{top.id} {top.state} {hashlib.sha256(repr(result).encode()).hexdigest()[:16]}"
