"""Identifies the callers that send a job token, which is the credential of one attempt of a job."""

import hashlib
import hmac
import re
import time
from typing import NamedTuple

from refab_common.contracts.requests.job_tokens import (
    JOB_TOKEN_PREFIX,
    GetJobTokenDigest,
    GetRunningAttempt,
    RunningAttempt,
)
from refab_common.contracts.requests.scheduler import GetJob
from refab_common.contracts.workflows import Describe
from refab_common.errors import NotFound, Refused
from refab_gateway.auth.callers import Caller
from refab_gateway.backend import Backend

MAX_AGE_SECONDS = 1.0
"""For how long the result of a check is used. A token therefore outlives its attempt by at most this long."""
MOST_REMEMBERED = 10_000

_TOKEN = re.compile(JOB_TOKEN_PREFIX.encode() + rb"([0-9.]{1,40})_([0-9]{1,18})_[0-9a-f]{48}")
_NOT_VALID = (
    "the job token is wrong, or its attempt has ended or began before the cluster was restored; "
    "outside that attempt, run `refab login URL` or set REFAB_TOKEN"
)


class _Check(NamedTuple):
    began_at: float
    attempt: RunningAttempt


class JobTokenChecker:
    """Checks job tokens, and remembers each good one briefly. The gateway holds no key for them.

    It asks the scheduler on which node the attempt runs, and then that node's worker for the token's digest. So a
    worker cannot make a token for a job that runs elsewhere.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._checks: dict[bytes, _Check] = {}

    async def identify(self, secret: bytes) -> Caller:
        """Returns the job's owner, with no more than a user's role and with only the job's namespace."""
        attempt = await self._attempt_of(secret)
        try:
            owner = await self._backend.accounts.user(attempt.owner)
        except NotFound:
            raise Refused(f"the owner of job {attempt.job}, {attempt.owner}, is no longer a user") from None
        if owner.unix_user != attempt.unix_user:
            raise Refused(f"job {attempt.job} runs as another Unix user than {owner.name} now has")
        if owner.role != "operator" and attempt.namespace not in owner.namespaces:
            raise Refused(f"{owner.name} is no longer in {attempt.namespace}, the namespace of job {attempt.job}")
        removed_at = await self._backend.accounts.removal_time(owner.name)
        if removed_at and await self._submission_time(attempt.job) < removed_at:
            raise Refused(f"job {attempt.job} was submitted by an earlier user {owner.name}, who has been removed")
        return Caller(owner).within_job(attempt.job, attempt.namespace)

    async def _submission_time(self, id: str) -> float:
        """A workflow goes on submitting jobs after its owner is removed, so for those jobs its own time counts."""
        job = await self._backend.ask(GetJob(job=id))
        if job.workflow:
            job = (await self._backend.ask(Describe(id=job.workflow))).job
        return job.submitted_at

    async def _attempt_of(self, secret: bytes) -> RunningAttempt:
        digest = hashlib.sha256(secret).digest()
        now = time.monotonic()
        if (check := self._checks.get(digest)) and now - check.began_at < MAX_AGE_SECONDS:
            return check.attempt
        if not (match := _TOKEN.fullmatch(secret)):
            raise Refused(_NOT_VALID)
        job, ticket = match[1].decode(), int(match[2])
        try:
            attempt = await self._backend.ask(GetRunningAttempt(job=job, ticket=ticket))
        except Refused:
            raise Refused(_NOT_VALID) from None
        expected = await self._backend.ask(GetJobTokenDigest(job=job, ticket=ticket), service=f"worker:{attempt.node}")
        if not hmac.compare_digest(expected.digest, digest.hex()):
            raise Refused(_NOT_VALID)
        if len(self._checks) >= MOST_REMEMBERED:
            self._checks.clear()
        self._checks[digest] = _Check(now, attempt)
        return attempt
