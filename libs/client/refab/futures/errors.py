"""The errors that a future can have, besides the exception that its function raised."""

from refab_common.errors import RefabError


class CallFailed(RefabError):
    """A call gave neither a result nor an exception of its own, for example because its process crashed.

    `code` names the cause, as it does in `refab why`, and `state` is that of the job `job_id`.
    """

    job_id: str
    state: str


def call_failed(job_id: str, state: str, code: str, cause: str) -> CallFailed:
    error = CallFailed(f"job {job_id} {cause}")
    error.job_id = job_id
    error.state = state
    error.code = code
    return error


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that a call has raised. Its text is the traceback on the node."""
