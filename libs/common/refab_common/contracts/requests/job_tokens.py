"""The two queries with which the gateway checks a job token, which is the credential of one attempt of a job."""

from refab_common.contracts.base import Digest, Model, Query

JOB_TOKEN_PREFIX = "refabjob_"
"""A job token consists of this prefix, the job's id, the attempt's ticket and a secret, with underscores between."""


class RunningAttempt(Model):
    job: str
    node: str
    owner: str
    unix_user: str | None
    namespace: str


class GetRunningAttempt(Query[RunningAttempt], wire_type="get-running-attempt"):
    """Is refused unless the attempt with this ticket is still on a node, and was assigned since the last restore."""

    service = "scheduler"
    job: str
    ticket: int


class JobTokenDigest(Model):
    digest: Digest


class GetJobTokenDigest(Query[JobTokenDigest], wire_type="get-job-token-digest"):
    """Asks a worker for the SHA-256 of the token that it gives an attempt. The token itself never crosses the bus."""

    job: str
    ticket: int
