"""Turns the end of a call's job into a value or an exception. This is the only place where a result is unpickled."""

import io
import json
import pickle
from typing import Any

from refab.futures.errors import CallFailed, RemoteTraceback, call_failed
from refab.futures.pickling import sent_classes
from refab_common.contracts.requests.python_calls import SettledCall


class _Unpickler(pickle.Unpickler):
    """An unpickler that leaves this process's own classes as they are.

    A result brings the definition of its class back. cloudpickle would replace the methods and attributes of the
    original with those copies, and the methods would then no longer see the program's global variables.
    """

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if (module, name) == ("cloudpickle.cloudpickle", "_class_setstate"):
            return lambda cls, state: cls if cls in sent_classes else found(cls, state)
        return found


def has_usable_result(call: SettledCall) -> bool:
    return call.location is not None and call.state in ("succeeded", "failed")


def read_outcome(job_id: str, call: SettledCall, result: bytes | None) -> tuple[object, BaseException | None]:
    """Returns the call's value and None, or None and the exception for its future."""
    if result is None:
        return None, _job_error(job_id, call)
    try:
        file = io.BytesIO(result)
        header = json.loads(file.readline())
        if header["code"] == "raised":
            return None, _raised_exception(job_id, header, file.read())
        if header["code"] != "returned":
            return None, call_failed(job_id, call.state, header["code"], f"failed: {header['message']}")
        # A job can fail after its function has returned, for example because an output file is missing.
        return (_Unpickler(file).load(), None) if call.state == "succeeded" else (None, _job_error(job_id, call))
    except Exception as cause:
        error = call_failed(
            job_id, call.state, "unreadable-result", f"has a result that cannot be unpickled here: {cause!r}"
        )
        error.__cause__ = cause
        return None, error


def _raised_exception(job_id: str, header: dict[str, str], pickled: bytes) -> BaseException:
    error: object = None
    problem = "it cannot be pickled"
    if pickled:
        try:
            error = _Unpickler(io.BytesIO(pickled)).load()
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
