"""Turns the end of a call's job into a value or an exception. This is the only place where a result is unpickled."""

import json
import pickle

from refab.futures.errors import CallFailed, RemoteTraceback, call_failed
from refab_common.contracts.requests.python_calls import SettledCall


def has_usable_result(call: SettledCall) -> bool:
    return call.location is not None and call.state in ("succeeded", "failed")


def read_outcome(job_id: str, call: SettledCall, result: bytes | None) -> tuple[object, BaseException | None]:
    """Returns the call's value and None, or None and the exception for its future."""
    if result is None:
        return None, _job_error(job_id, call)
    try:
        header_end = result.index(b"\n")
        header = json.loads(result[:header_end])
        pickled = memoryview(result)[header_end + 1 :]
        if header["code"] == "raised":
            return None, _raised_exception(job_id, header, pickled)
        if header["code"] != "returned":
            return None, call_failed(job_id, call.state, header["code"], f"failed: {header['message']}")
        # A job can fail after its function has returned, for example because an output file is missing.
        return (pickle.loads(pickled), None) if call.state == "succeeded" else (None, _job_error(job_id, call))
    except Exception as cause:
        error = call_failed(
            job_id, call.state, "unreadable-result", f"has a result that cannot be unpickled here: {cause!r}"
        )
        error.__cause__ = cause
        return None, error


def _raised_exception(job_id: str, header: dict[str, str], pickled: memoryview) -> BaseException:
    error: object = None
    problem = "it cannot be pickled"
    if pickled:
        try:
            error = pickle.loads(pickled)
        except Exception as cause:
            problem = f"it cannot be unpickled here ({cause!r})"
    if not isinstance(error, BaseException):
        error = call_failed(job_id, "failed", "unreadable-exception", f"raised {header['summary']}, and {problem}")
    error.__cause__ = RemoteTraceback(f"job {job_id} on {header['node']}:\n{header['traceback'].rstrip()}")
    return error


def _job_error(job_id: str, call: SettledCall) -> CallFailed:
    code, cause = (call.reason.code, call.reason.message) if call.reason else ("no-result", "it stored no result")
    if call.state == "held":
        advice = f"after `refab release {job_id}`, Executor.future({job_id!r}) gives a new future for it"
        return call_failed(job_id, call.state, code, f"is held: {cause}; {advice}")
    if call.state == "cancelled":
        return call_failed(job_id, call.state, code, f"was cancelled while it ran: {cause}")
    return call_failed(job_id, call.state, code, f"failed: {cause}; `refab logs {job_id} --stderr` may say more")
