"""Keeps the description of a job small enough for a message, so that no job can break a reply that includes it."""

from typing import Any

from refab_common.contracts.base import Model, Reason
from refab_common.contracts.jobs import Attempt, Job, JobSpec

LARGEST_JOB_BYTES = 900_000
LONGEST_MESSAGE = 4000
"""The most characters of a reason's message. A worker's message can quote much of the job's spec."""
LEFT_OUT = "(left out)"
SPEC_LEFT_OUT = "its description is too large to show, so its command and its longest options are left out here"
_LONGEST_KEPT_OPTION = 10_000


def json_bytes(model: Model, **options: Any) -> int:
    return len(model.__pydantic_serializer__.to_json(model, **options))


def shortened(reason: Reason | None) -> Reason | None:
    """Cuts the middle out of a very long message, and says so in its place."""
    if reason is None or len(reason.message) <= LONGEST_MESSAGE:
        return reason
    kept = LONGEST_MESSAGE // 2 - 25
    head, tail = reason.message[:kept], reason.message[-kept:]
    return Reason(code=reason.code, message=f"{head} [{len(reason.message) - 2 * kept} characters left out] {tail}")


def with_short_reason(attempt: Attempt) -> Attempt:
    return attempt.model_copy(update={"reason": shortened(attempt.reason)})


def fitted(job: Job) -> Job:
    """Returns the job itself if it fits in a message, and otherwise a shorter form that is only for showing to users.

    That form has only the last attempt. Its spec is cut too only if it is over the limit on new submissions.
    """
    if json_bytes(job) <= LARGEST_JOB_BYTES:
        return job
    job = job.with_latest(1)
    attempts = tuple(map(with_short_reason, job.attempts))
    job = job.model_copy(update={"attempts": attempts, "reason": shortened(job.reason)})
    if json_bytes(job) <= LARGEST_JOB_BYTES:
        return job
    kept = {name: value for name, value in job.spec if json_bytes(job.spec, include={name}) <= _LONGEST_KEPT_OPTION}
    options: dict[str, Any] = {"folder": f"/{LEFT_OUT}"} | kept | {"command": (LEFT_OUT,)}
    spec = JobSpec.model_construct(**options)
    return job.model_copy(update={"spec": spec, "warnings": (SPEC_LEFT_OUT,)})
