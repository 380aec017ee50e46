"""Puts new jobs and changes of jobs to the admission webhook, and applies its amendments.

A review is the gateway's last step before it sends a command, so the webhook sees the namespace and the image that
the job really gets. The scheduler then checks the amended job against the namespace's limits, as it does any other.
"""

import json
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from refab_common.contracts.jobs import Job, JobSpec
from refab_common.contracts.jobs.changes import NO_CHANGES, SpecChanges, check_changed_spec
from refab_common.contracts.requests.job_filters import JobFilter
from refab_common.errors import BadInput, Refused
from refab_common.job_options.updatable import UPDATABLE_FIELDS
from refab_common.validation import checked
from refab_gateway.admission_webhook import NAME, AdmissionWebhook, Verdict, WebhookDown
from refab_gateway.audit.entries import new_entry
from refab_gateway.auth.callers import Caller
from refab_gateway.backend import Backend, refusing_unsendable
from refab_gateway.queries.jobs import is_workflow_or_node

AMENDABLE_FIELDS = (*UPDATABLE_FIELDS, "command", "variables", "container", "hold", "rerun", "signal", "comment")
"""Other fields name things that the gateway has already checked or looked up, such as stored files and images."""
MOST_JOBS_IN_A_CALL = 100
LONGEST_MESSAGE = 1000
LONGEST_VALUE = 200
NOT_CHECKED = f"{NAME} is down, and has not checked this"
_ADVICE = {
    "update": "give the id of a job or an array, and not a workflow or a filter",
    "rescue": "put the options in the workflow's file, and rescue it without any",
}


class NewJob(NamedTuple):
    spec: JobSpec
    owner: str
    namespace: str
    kind: Literal["job", "workflow-node", "image-build"] = "job"
    node: str | None = None
    """The name of a workflow's node."""


class ReviewedChanges(NamedTuple):
    """The result of the review of an update or a rescue. Its fields are those of `UpdateJobs`."""

    changes: SpecChanges
    admission_notes: tuple[str, ...] = ()
    reviewed_options: SpecChanges | None = None


async def review_new_jobs(backend: Backend, caller: Caller, jobs: Sequence[NewJob]) -> list[JobSpec]:
    """Returns the amended specs, whose `admission_notes` tell of the amendments. It raises if any job is refused."""
    if not (webhook := backend.admission):
        return [job.spec for job in jobs]
    specs = []
    is_down = False
    for start in range(0, len(jobs), MOST_JOBS_IN_A_CALL):
        part = jobs[start : start + MOST_JOBS_IN_A_CALL]
        described = [job._asdict() | {"spec": _as_json(job.spec)} for job in part]
        verdicts = None if is_down else await _ask(backend, webhook, caller, "submit", described)
        if verdicts is None:
            is_down = True  # A large workflow would otherwise wait for one timeout after another.
            specs += [job.spec.model_copy(update={"admission_notes": (NOT_CHECKED,)}) for job in part]
            continue
        for number, (job, verdict) in enumerate(zip(part, verdicts, strict=True), start + 1):
            what = f"job {number} of the {len(jobs)}" if len(jobs) > 1 else "the job"
            _check_allowed(verdict, f"the node {job.node}" if job.node else what)
            specs.append(_amended(webhook, job.spec, verdict))
    return specs


def _amended(webhook: AdmissionWebhook, spec: JobSpec, verdict: Verdict) -> JobSpec:
    amended = spec
    if verdict.changes:
        try:
            _check_fields(verdict.changes, AMENDABLE_FIELDS)
            amended = checked(JobSpec, **dict(spec) | verdict.changes)
            if spec.stored_inputs and amended.all_inputs != spec.all_inputs:
                raise BadInput("it changes which files the job needs, and those are stored already")
        except BadInput as error:
            raise webhook.wrong_reply(str(error)) from None
    before = {name: getattr(spec, name) for name in verdict.changes or ()}
    after = {name: getattr(amended, name) for name in before}
    return amended.model_copy(update={"admission_notes": tuple(_notes(before, after, verdict))})


async def review_group_priorities(
    backend: Backend, caller: Caller, priorities: dict[str, int], owner: str, namespace: str
) -> None:
    """A group's members can come in other parts of the graph, so its priority is reviewed as an update of any job."""
    if not (priorities and (webhook := backend.admission)):
        return
    shared = {"kind": "node-priority", "id": None, "owner": owner, "namespace": namespace, "spec": None}
    described = [shared | {"node": node, "changes": {"priority": priority}} for node, priority in priorities.items()]
    if (verdicts := await _ask(backend, webhook, caller, "update", described)) is None:
        return
    for (node, priority), verdict in zip(priorities.items(), verdicts, strict=True):
        what = f"the priority {priority} of the group {node}"
        _check_allowed(verdict, what)
        if (amended := (verdict.changes or {}).get("priority", priority)) != priority:
            raise Refused(f"{NAME} refused {what}, and would allow {_shown(amended)}")
        if not verdict.for_any_spec:
            raise Refused(f"{NAME} must see each job's whole priority, so move {what} to the nodes within it")


async def review_changes(
    backend: Backend,
    caller: Caller,
    operation: Literal["update", "rescue"],
    target: Job | JobFilter,
    changes: SpecChanges | None,
) -> ReviewedChanges:
    """Unless the webhook allows the changes for any spec, they may lead only to the spec that it was shown."""
    asked = changes or NO_CHANGES
    if not (webhook := backend.admission):
        return ReviewedChanges(asked)
    spec = None
    described: dict[str, Any]
    if isinstance(target, JobFilter):
        described = {"kind": "filter", "id": target.job, "owner": target.user, "namespace": target.namespace}
        described["filter"] = target.model_dump(mode="json")
    else:
        spec = None if is_workflow_or_node(target) else target.spec
        kind = "job" if spec else "workflow" if target.id == target.workflow else "workflow-node"
        described = {"kind": kind, "id": target.id, "owner": target.owner, "namespace": target.namespace}
    described |= {"spec": spec and _as_json(asked.applied_to(spec)), "changes": _as_json(asked)}
    if (verdicts := await _ask(backend, webhook, caller, operation, [described])) is None:
        return ReviewedChanges(asked, (NOT_CHECKED,))
    (verdict,) = verdicts
    _check_allowed(verdict, f"the {operation}")
    try:
        _check_fields(verdict.changes or {}, UPDATABLE_FIELDS)
        amendments = checked(SpecChanges, **verdict.changes or {})
        if spec and amendments:
            check_changed_spec(spec, (asked | amendments).applied_to(spec))
    except BadInput as error:
        raise webhook.wrong_reply(str(error)) from None
    amended = asked | amendments
    # The jobs of an array can differ, so an amendment is told even if the array's own spec has that value already.
    notes = tuple(_notes(asked.values, amendments.values, verdict))
    if verdict.for_any_spec or not asked:
        return ReviewedChanges(amended, notes)
    if not spec:
        raise Refused(f"{NAME} must see the whole spec of each job that gets new options; {_ADVICE[operation]}")
    return ReviewedChanges(amended, notes, SpecChanges.all_of(amended.applied_to(spec)))


async def _ask(
    backend: Backend, webhook: AdmissionWebhook, caller: Caller, operation: str, jobs: list[dict[str, Any]]
) -> list[Verdict] | None:
    """Returns None if the webhook is down and the site lets requests through then."""
    about = {"operation": operation, "caller": {"name": caller.name, "role": caller.role, "job": caller.job}}
    try:
        return await webhook.ask(about, jobs)
    except WebhookDown:
        if not webhook.allows_when_down:
            raise
    backend.audit.add_counted(new_entry("admission.skip", user=caller.name, details={"operation": operation}))
    return None


def _check_allowed(verdict: Verdict, what: str) -> None:
    if not verdict.allowed:
        raise Refused(f"{NAME} refused {what}: {(verdict.message or 'it gave no reason')[:LONGEST_MESSAGE]}")


def _check_fields(changes: dict[str, Any], amendable: Collection[str]) -> None:
    if others := changes.keys() - set(amendable):
        raise BadInput(f"it may not change {min(others)!r:.100}")


def _notes(before: dict[str, Any], after: dict[str, Any], verdict: Verdict) -> Iterator[str]:
    """All amendments are in one note, because commands print only the first few of their warnings."""
    amendments = [
        f"changed {name} from {_shown(before[name])} to {_shown(value)}"
        if name in before
        else f"set {name} to {_shown(value)}"
        for name, value in after.items()
        if name not in before or before[name] != value
    ]
    message = (verdict.message or "")[:LONGEST_MESSAGE]
    if amendments:
        yield f"{NAME} {' and '.join(amendments)}" + (f": {message}" if message else "")
    elif message:
        yield f"{NAME} says: {message}"


def _shown(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = "none" if value is None else json.dumps(value, default=str)
    return text if len(text) <= LONGEST_VALUE else f"{text[:LONGEST_VALUE]}..."


def _as_json(model: JobSpec | SpecChanges) -> dict[str, Any]:
    with refusing_unsendable():
        return model.model_dump(mode="json", exclude={"admission_notes"})
