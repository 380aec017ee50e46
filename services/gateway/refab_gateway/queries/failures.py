"""Groups the failed jobs of an array or a workflow by their cause and by their last line of stderr."""

import asyncio
import posixpath
import re
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from refab_common.contracts.base import Reason
from refab_common.contracts.jobs import Job, parse_job_id
from refab_common.contracts.jobs.failures import FailureGroup
from refab_common.contracts.requests.monitor import MOST_LAST_LINES, LastLine, ReadLastLines, StreamEnd
from refab_common.contracts.requests.scheduler import Explanation, ListJobs
from refab_common.contracts.workflows import GetGraph, GraphNode
from refab_common.errors import RefabError
from refab_gateway.auth.callers import Caller
from refab_gateway.auth.privacy import code_only
from refab_gateway.backend import Backend
from refab_gateway.queries.jobs import is_workflow_or_node

MOST_FAILURES = 5000
"""Only the first so many failures are grouped, which limits the work that one request causes."""
LISTING_SECONDS = 10.0
"""No more jobs are listed after this long. Jobs with very long commands come only a few at a time."""
LATE_OUTPUT_SECONDS = 5.0
"""Output can reach the monitor after its job has ended. The gateway waits until none has come for this long."""
REPLY_SECONDS = 15.0
"""The gateway stops waiting for output this long after it began, because a client gives up after 20 s of silence."""
POLL_SECONDS = 0.2
SHOWN_CHARACTERS = 300
COMPARED_CHARACTERS = 200
IDS_PER_QUERY = 1000

NOT_ALLOWED = LastLine(no_line_reason="you may not read the output")
NEVER_STARTED = LastLine(no_line_reason="no command was started")
MONITOR_DOWN = LastLine(no_line_reason="the monitor, which stores the output, does not answer")

_PATH_OR_NUMBER = re.compile(
    r"""
    (['"])[~.]*/[^'"]*\1                                      # a path in quotes, which may contain spaces
    | (?<![^\s'"(\[=:,])[^\s'"(\[=:,]*[/\\][^\s'"]*           # any other path
    | (?<![\w.-])[\w.-]+\.[a-z][a-z0-9]{0,4}(?![\w.])         # a file's name
    | \b0x[0-9a-fA-F]+ | \b(?=[a-f-]*\d)[0-9a-f-]{7,}\b       # an address, a hash or a UUID
    | \d[\d.]*(?:e[-+]?\d+)?(?:\s?(?:[KMGT]i?B|B|bytes?|ms|[dhms])(?![a-zA-Z]))?   # a number, with its unit
    """,
    re.VERBOSE,
)


@dataclass
class Failure:
    """One failed job, or one workflow node that failed without such a job."""

    id: str
    reason: Reason
    node: str | None = None
    """The node of the cluster on which its last attempt ran."""
    workflow_node: str | None = None
    stream_end: StreamEnd | None = None
    """The output that `line` has yet to be read from."""
    line: LastLine = NEVER_STARTED


async def with_failures(backend: Backend, caller: Caller, job: Job, why: Explanation) -> Explanation:
    """Adds the groups of failures to the explanation of a job, an array, a workflow or a workflow's node."""
    began = time.monotonic()
    failures: list[Failure] = []
    is_cut_short = False
    async for failure in _failures_of(backend, caller, job):
        if len(failures) == MOST_FAILURES or time.monotonic() > began + LISTING_SECONDS:
            is_cut_short = True
            break
        failures.append(failure)
    await _read_last_lines(backend, failures, began + REPLY_SECONDS)
    groups = await asyncio.to_thread(group_failures, failures)
    return why.model_copy(update={"failures": groups, "has_more_failures": is_cut_short})


async def _failures_of(backend: Backend, caller: Caller, job: Job) -> AsyncIterator[Failure]:
    if is_workflow_or_node(job):
        async for failure in _workflow_failures(backend, caller, job):
            yield failure
    elif job.counts and job.counts["failed"]:
        async for member in _failed_jobs(backend, ListJobs(job=job.id)):
            yield _failure_of(caller, member)
    elif job.state == "failed":
        yield _failure_of(caller, job)


async def _failed_jobs(backend: Backend, query: ListJobs) -> AsyncIterator[Job]:
    query = query.model_copy(update={"state": "failed", "compact": True})
    while True:
        page = await backend.ask(query)
        for job in page.jobs:
            yield job
        if page.next is None:
            return
        query = query.model_copy(update={"after": page.next})


async def _workflow_failures(backend: Backend, caller: Caller, top: Job) -> AsyncIterator[Failure]:
    """A failed job does not count if its node has succeeded anyway, as a `post` step or a retry can make it."""
    if top.state == "succeeded":
        return
    nodes = [node for node in await _nodes_within(backend, top.id) if node.state != "succeeded"]
    node_of_job = {int(job): node for node in nodes for job in node.jobs}
    numbers = sorted(node_of_job)
    explained: set[str] = set()
    for start in range(0, len(numbers), IDS_PER_QUERY):
        async for job in _failed_jobs(backend, ListJobs(among=tuple(numbers[start : start + IDS_PER_QUERY]))):
            node = node_of_job[parse_job_id(job.id)[0]]
            explained.add(node.id)
            yield _failure_of(caller, job, node.name)
    # These nodes have no failed job to show, for example because their file could not be read.
    for node in nodes:
        if node.state == "failed" and node.id not in explained and node.reason and node.reason.code != "node-failed":
            if caller.may_read(top):
                line = LastLine(no_line_reason="no record of a failed job is kept") if node.jobs else NEVER_STARTED
                yield Failure(node.id, node.reason, workflow_node=node.name, line=line)
            else:
                yield Failure(node.id, code_only(node.reason), workflow_node=node.name, line=NOT_ALLOWED)


async def _nodes_within(backend: Backend, id: str) -> list[GraphNode]:
    """Returns all nodes of a workflow. For a node's id, it returns that node and those that it contains."""
    workflow = id.partition(".")[0]
    pages = [await backend.ask(GetGraph(id=workflow))]
    while after := pages[-1].next:
        pages.append(await backend.ask(GetGraph(id=workflow, after=after)))
    nodes = {node.id: node for page in pages for node in page.nodes}

    def is_within(node: GraphNode) -> bool:
        while node.id != id and node.within in nodes:
            node = nodes[node.within]
        return node.id == id

    return [node for node in nodes.values() if id == workflow or is_within(node)]


def _failure_of(caller: Caller, job: Job, workflow_node: str | None = None) -> Failure:
    reason = job.reason or Reason(code="failed", message="it failed")
    if not caller.may_read(job):
        return Failure(job.id, code_only(reason), workflow_node=workflow_node, line=NOT_ALLOWED)
    failure = Failure(job.id, reason, workflow_node=workflow_node)
    if job.attempts:
        last = job.attempts[-1]
        failure.node = last.node
        if _has_one_stream(job):
            failure.stream_end = StreamEnd(job=job.id, attempt=last.number, stream="stdout", length=last.stdout_bytes)
        else:
            failure.stream_end = StreamEnd(job=job.id, attempt=last.number, stream="stderr", length=last.stderr_bytes)
    return failure


def _has_one_stream(job: Job) -> bool:
    """Whether the job's stderr is stored as part of its stdout, because both go to a terminal or to the same file."""
    spec = job.spec
    paths = [posixpath.normpath(posixpath.join(spec.folder, path)) for path in (spec.stdout, spec.stderr) if path]
    return spec.terminal is not None or (len(paths) == 2 and paths[0] == paths[1])


async def _read_last_lines(backend: Backend, failures: list[Failure], deadline: float) -> None:
    unread = [(failure, failure.stream_end) for failure in failures if failure.stream_end]
    for failure, _ in unread:
        failure.line = MONITOR_DOWN
    last_progress = time.monotonic()
    while unread:
        for start in range(0, len(unread), MOST_LAST_LINES):
            batch = unread[start : start + MOST_LAST_LINES]
            try:
                reply = await backend.ask(ReadLastLines(ends=tuple(end for _, end in batch)), retry_timeout=0)
            except RefabError:  # The causes are worth showing without the lines.
                return
            for (failure, _), line in zip(batch, reply.lines, strict=True):
                failure.line = line
        late = [(failure, end) for failure, end in unread if failure.line.may_arrive]
        now = time.monotonic()
        if len(late) < len(unread):
            last_progress = now
        if not late or now - last_progress > LATE_OUTPUT_SECONDS or now > deadline:
            return
        unread = late
        await asyncio.sleep(POLL_SECONDS)


def words_of(line: str) -> str:
    """Returns a line without its paths, numbers and punctuation, which is the form in which lines are compared."""
    return " ".join(re.findall(r"[^\W\d_]+", _PATH_OR_NUMBER.sub(" ", line)))[:COMPARED_CHARACTERS]


def _cause_of(failure: Failure) -> tuple[str, str]:
    """Different exit codes and signals are different causes, but different nodes and memory peaks are not."""
    code, message = failure.reason.code, failure.reason.message
    if code in ("exit-code", "signal"):
        return code, message.partition(" on ")[0]
    return code, words_of(message.replace(f" on {failure.node}", ""))


def group_failures(failures: Sequence[Failure]) -> tuple[FailureGroup, ...]:
    """Returns the largest group first. Groups of one size are in the order of their first jobs."""
    alike: defaultdict[object, list[Failure]] = defaultdict(list)
    for failure in failures:
        alike[_cause_of(failure), words_of(failure.line.text or ""), failure.line.no_line_reason].append(failure)
    return tuple(map(_as_group, sorted(alike.values(), key=len, reverse=True)))


def _as_group(members: list[Failure]) -> FailureGroup:
    first = members[0]
    message, line = first.reason.message, first.line.text
    nodes = {member.node for member in members}
    if len(nodes) > 1 and not message.startswith("member "):  # A gang's message is about the one member to blame.
        message = message.replace(f" on {first.node}", f" on {len(nodes)} nodes")
    return FailureGroup(
        code=first.reason.code,
        message=message,
        count=len(members),
        jobs=tuple(member.id for member in members),
        last_line=f"{line[:SHOWN_CHARACTERS]}..." if line and len(line) > SHOWN_CHARACTERS else line,
        no_line_reason=first.line.no_line_reason,
        workflow_nodes=tuple(dict.fromkeys(member.workflow_node for member in members if member.workflow_node)),
    )
